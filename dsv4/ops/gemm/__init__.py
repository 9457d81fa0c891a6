"""The NVFP4 GEMM."""
