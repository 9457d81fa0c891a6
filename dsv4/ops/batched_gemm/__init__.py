"""The batched GEMM of the attention block's grouped output projection."""
