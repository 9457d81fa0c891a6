"""Calls that can be saved, replayed and minimized."""
