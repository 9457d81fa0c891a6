"""The tile sizes that host and device code share."""

ROWS_PER_GROUP = 8
"""Rows that are contiguous in shared memory: one period of the 128-byte swizzle."""
TILE_ROWS = 64
"""Keys or query rows in a pipeline stage."""
GROUPS_PER_TILE = TILE_ROWS // ROWS_PER_GROUP
