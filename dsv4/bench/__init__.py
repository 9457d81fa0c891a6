"""Benchmarks: cases, timing, roofline bounds and baselines."""
