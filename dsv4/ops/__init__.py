"""Host code, with a package for each operation: validation, heuristics, launch plans and self-tests."""
