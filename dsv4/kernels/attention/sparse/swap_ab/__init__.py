"""Sparse attention with keys on the MMA's M dimension and heads on N."""
