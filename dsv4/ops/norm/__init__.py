"""The attention block's RMS norm."""
