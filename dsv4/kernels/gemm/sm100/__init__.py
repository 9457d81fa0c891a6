"""The GEMM on Blackwell's block-scaled `tcgen05.mma`."""
