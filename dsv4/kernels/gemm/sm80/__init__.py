"""The GEMM on `mma.sync`, for every supported GPU."""
