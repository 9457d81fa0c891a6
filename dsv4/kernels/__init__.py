"""Device code, and each kernel's `config.py`, which is all that host code imports from here."""
