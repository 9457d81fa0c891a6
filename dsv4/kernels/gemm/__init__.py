"""The GEMM kernels, `out[M, N] = x[M, K] @ weights[N, K].T`, with the tile scheduler and epilogue that they share.

Names use the problem's M, N and K. Every mainloop swaps the MMA's operands: the weights are A and the activations are
B, so a tile can have as few as 8 tokens.
"""
