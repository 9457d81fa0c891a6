"""Typed wrappers of PTX instructions. No other package emits inline PTX.

Global addresses are Int64 and shared-memory addresses are Int32. Threads whose `predicate` is false skip the
instruction. A `dtype` is PTX's name of a type, such as "bf16".
"""
