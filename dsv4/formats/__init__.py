"""Byte layouts and argument types, each defined once in plain PyTorch."""
