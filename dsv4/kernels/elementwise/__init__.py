"""Memory-bound kernels that work on one row at a time."""
