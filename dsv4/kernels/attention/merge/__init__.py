"""Merging attention results that were computed over disjoint sets of keys."""
