"""Flash attention over dense keys and values."""
