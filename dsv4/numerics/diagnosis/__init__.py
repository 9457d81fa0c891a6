"""Compares a result with its reference, identifies the cause of an error, and minimizes the case."""
