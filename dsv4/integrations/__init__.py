"""dsv4's kernels behind other projects' interfaces."""
