"""Sparse attention over index lists of KV cache rows."""
