"""Compares one layer of a checkpoint, stage by stage, with dequantized BF16."""
