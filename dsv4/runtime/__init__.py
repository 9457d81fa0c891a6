"""Finding the target, compiling kernels, caching them on disk and loading them. Only `compiler` imports the DSL."""
