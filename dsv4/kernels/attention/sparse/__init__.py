"""The sparse attention kernels, and the modules that they share."""
