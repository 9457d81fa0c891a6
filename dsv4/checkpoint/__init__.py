"""Reads safetensors checkpoints: their shards, config.json and tensor naming conventions."""
