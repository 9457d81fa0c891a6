"""Quantizing activations to NVFP4."""
