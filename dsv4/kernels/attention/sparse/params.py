"""The kernel arguments: their signature on the host, and the addresses and sizes that the device receives."""

from typing import Any, NamedTuple

import cutlass.cute as cute
from cutlass import BFloat16, Float32, Int32, Int64, Uint8
from cutlass.cute.runtime import make_fake_tensor

from dsv4.formats.kv_cache import HEAD_DIM, ROPE_DIM
from dsv4.kernels.attention.sparse.config import SparseConfig
from dsv4.kernels.common.control_flow import select
from dsv4.kernels.common.params import HeadsView, MatrixView, get_optional_address, make_strided_fake
from dsv4.kernels.common.ptx import memory
from dsv4.kernels.common.ptx.arith import ceil_div_u32
from dsv4.kernels.kv_formats.config import KvFormat
from dsv4.kernels.kv_formats.dequantizer import KvCacheView, PagesView

MAX_DECODE_TOKENS = 512
"""Larger batches are treated as prefill, whose tokens reuse cache rows from L2."""


class BlockTable(NamedTuple):
    rows: MatrixView
    height: Int32
    width: Int32
    requests: Int64


class KvSource(NamedTuple):
    """One index list and its cache."""

    indices: MatrixView
    width: Int32
    lengths: Int64
    table: BlockTable
    cache: KvCacheView


class SparseParams(NamedTuple):
    q: HeadsView
    out: HeadsView
    lse: Int64
    max_logits: MatrixView
    sink: Int64
    positions: Int64
    cos_sin: MatrixView
    cos_sin_rows: Int32
    workspace: Int64
    first: KvSource
    second: KvSource
    num_tokens: Int32
    num_heads: Int32
    scale: Float32
    """The softmax scale times log2(e): scores are in base 2."""
    empty_lse: Float32
    first_token: Int32
    """The token of CTA set 0 in the sm80 kernel, which may process a batch in several launches."""
    num_cta_sets: Int32
    num_splits: Int32
    prefetch: Int32
    """Whether CTA set i is likely to start on token i."""
    split_reciprocal: Int32
    """2^16 / `num_splits`, rounded up."""
    kv_cache_policy: Int64
    """The L2 eviction policy of cache rows."""


def _make_source_signature(kv_format: KvFormat) -> list[cute.Tensor]:
    if kv_format.has_page_scales:  # The row stride of such a page is nominal.
        alignment = kv_format.alignment
        strides = cute.sym_int64(divisibility=alignment), cute.sym_int64(), 1
        cache = [make_fake_tensor(Uint8, tuple(cute.sym_int() for _ in strides), strides, assumed_align=alignment)]
    else:
        cache = [make_strided_fake(Uint8 if kv_format.is_quantized else BFloat16, *[None] * 3, alignment=16)]
    if kv_format.has_separate_rope:
        cache += [make_strided_fake(Float32, None), make_strided_fake(BFloat16, None, None, ROPE_DIM, alignment=16)]
    return [*(make_strided_fake(Int32, *[None] * ndim) for ndim in (2, 1, 2, 1)), *cache]


def make_signature(config: SparseConfig) -> tuple[Any, ...]:
    """Fake arguments for `make_params`, which the compiled entry point enforces. Absent tensors are passed empty."""
    widths = config.kv_formats[0].key_dim, HEAD_DIM
    q, out = (make_strided_fake(BFloat16, None, None, width, alignment=16) for width in widths)
    lse, max_logits, sink = (make_strided_fake(Float32, *[None] * ndim) for ndim in (2, 2, 1))
    positions, cos_sin = make_strided_fake(Int64, None), make_strided_fake(Float32, None, ROPE_DIM)
    workspace, scalars = make_strided_fake(Uint8, None, alignment=16), [Float32(1)] * 2 + [Int32(1)] * 4
    sources = [tensor for kv_format in config.kv_formats for tensor in _make_source_signature(kv_format)]
    return q, out, lse, max_logits, sink, positions, cos_sin, workspace, *scalars, *sources


def _make_pages_view(tensor: cute.Tensor) -> PagesView:
    return PagesView(MatrixView.from_tensor(tensor), Int64(tensor.stride[1]) * (tensor.element_type.width // 8))


def _make_kv_source(*tensors: cute.Tensor) -> KvSource:
    indices, lengths, block_table, requests, pages, *separate = tensors
    page_count, page_size = map(Int32, pages.shape[:2])
    table = BlockTable(
        MatrixView.from_tensor(block_table),
        Int32(block_table.shape[0]),
        Int32(block_table.shape[1]),
        get_optional_address(requests),
    )
    null_view = MatrixView(Int64(0), Int64(0))
    if separate:
        scales, rope = MatrixView.from_tensor(separate[0]), _make_pages_view(separate[1])
    else:
        scales, rope = null_view, PagesView(null_view, Int64(0))
    capacity = select(table.height > 0, table.width, page_count) * page_size
    width = select(Int32(indices.shape[0]) == 0, capacity, Int32(indices.shape[1]))
    return KvSource(
        MatrixView.from_tensor(indices),
        width,
        get_optional_address(lengths),
        table,
        KvCacheView(_make_pages_view(pages), page_count, page_size, scales, rope),
    )


def make_params(arguments: tuple[Any, ...]) -> SparseParams:
    q, out, lse, max_logits, sink, positions, cos_sin, workspace, scale, empty_lse, *rest = arguments
    first_token, num_cta_sets, num_splits, prefetch, *sources = rest
    half = len(sources) // 2
    return SparseParams(
        q=HeadsView.from_tensor(q),
        out=HeadsView.from_tensor(out),
        lse=get_optional_address(lse),
        max_logits=MatrixView.from_tensor(max_logits),
        sink=get_optional_address(sink),
        positions=get_optional_address(positions),
        cos_sin=MatrixView.from_tensor(cos_sin),
        cos_sin_rows=Int32(cos_sin.shape[0]),
        workspace=get_optional_address(workspace),
        first=_make_kv_source(*sources[:half]),
        second=_make_kv_source(*sources[half:]),
        num_tokens=Int32(q.shape[0]),
        num_heads=Int32(q.shape[1]),
        scale=scale,
        empty_lse=empty_lse,
        first_token=first_token,
        num_cta_sets=num_cta_sets,
        num_splits=num_splits,
        prefetch=prefetch,
        split_reciprocal=ceil_div_u32(Int32(1 << 16), num_splits),
        kv_cache_policy=select(Int32(q.shape[0]) > MAX_DECODE_TOKENS, Int64(memory.EVICT_NORMAL), memory.EVICT_FIRST),
    )
