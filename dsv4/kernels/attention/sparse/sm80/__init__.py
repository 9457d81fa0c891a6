"""Sparse attention on `mma.sync`, for every supported GPU."""
