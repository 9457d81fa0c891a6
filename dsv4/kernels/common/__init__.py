"""Device code that all kernels share. Only `config` and `smem_allocator` can be imported without the DSL."""
