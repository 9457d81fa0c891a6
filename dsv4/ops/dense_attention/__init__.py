"""Dense attention, batched or variable-length."""
