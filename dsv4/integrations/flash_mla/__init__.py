"""FlashMLA's functions, with its argument names, shapes and LSE conventions, on dsv4's kernels."""

from dsv4.integrations.flash_mla.decode import FlashMLASchedMeta, flash_mla_with_kvcache, get_mla_metadata
from dsv4.integrations.flash_mla.prefill import flash_mla_sparse_fwd

__all__ = ["FlashMLASchedMeta", "flash_mla_sparse_fwd", "flash_mla_with_kvcache", "get_mla_metadata"]
