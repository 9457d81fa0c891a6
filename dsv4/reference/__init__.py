"""The library's operations in plain high-precision PyTorch, with the kernels' signatures."""

from dsv4.reference.attention import fmha_mixed_fp8_decode_raw, sparse_attention
from dsv4.reference.block import AttentionBlock
from dsv4.reference.cache import rope_and_insert
from dsv4.reference.dense import attention, attention_varlen, merge_attention
from dsv4.reference.linear import Nvfp4Linear, quantize_activation_nvfp4
from dsv4.reference.mla import mla_attention

__all__ = [
    "AttentionBlock",
    "Nvfp4Linear",
    "attention",
    "attention_varlen",
    "fmha_mixed_fp8_decode_raw",
    "merge_attention",
    "mla_attention",
    "quantize_activation_nvfp4",
    "rope_and_insert",
    "sparse_attention",
]
