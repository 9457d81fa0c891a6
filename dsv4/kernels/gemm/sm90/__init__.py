"""The GEMM on Hopper's `wgmma`."""
