"""Sparse attention with 64 heads on the MMA's M dimension."""
