"""PyTorch modules over the kernels."""
