"""RoPE, quantization and insertion into the KV cache."""
