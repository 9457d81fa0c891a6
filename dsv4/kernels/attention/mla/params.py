"""The kernel's arguments: their host signature, and the TMA descriptors, addresses and sizes on the device."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import cutlass.cute as cute
from cutlass import BFloat16, Float32, Int32, Int64, Uint8, Uint32, Uint64

from dsv4.formats.kv_cache import HEAD_DIM, ROPE_DIM
from dsv4.kernels.attention.mainloop_m64.config import ROWS_PER_GROUP
from dsv4.kernels.common.params import (
    HeadsView,
    MatrixView,
    get_address,
    get_optional_address,
    make_contiguous_fake,
    make_strided_fake,
)
from dsv4.kernels.common.ptx.tma import make_tma_descriptor


class FastDivisor(NamedTuple):
    """Division by a launch constant. A true division would take the scheduling warps five times as long."""

    value: Int32
    reciprocal: Uint32

    @classmethod
    def from_value(cls, value: Any) -> "FastDivisor":
        return cls(Int32(value), Uint32(Int64(2**32 - 1) // Int64(value)))

    def compute_divmod(self, dividend: Int32) -> tuple[Int32, Int32]:
        estimate = Int32(Uint64(Uint32(dividend)) * Uint64(self.reciprocal) >> 32)
        quotient = estimate + Int32(dividend - estimate * self.value >= self.value)
        return quotient, dividend - quotient * self.value

    def ceil_div(self, dividend: Int32) -> Int32:
        """The quotient, rounded up."""
        return self.compute_divmod(dividend + self.value - 1)[0]


class MlaGridParams(NamedTuple):
    """The launch parameters that `dsv4.ops.mla.heuristics` selects, in the same order."""

    num_cta_sets: FastDivisor
    ctas_per_set: FastDivisor
    num_splits: Int32
    max_imbalance_x16: Int32
    timeout_polls: Int32
    cta_sets_per_launch: Int32


class MlaParams(NamedTuple):
    out: HeadsView
    lse: Int64
    block_table: MatrixView
    seq_lens: Int64
    query_start: Int64
    """0 if every request has `tokens_per_request` tokens."""
    workspace: Int64
    num_tokens: Int32
    tokens_per_request: Int32
    num_heads: Int32
    head_groups: FastDivisor
    """Groups of eight heads in a token."""
    num_requests: Int32
    capacity: Int32
    """The maximum number of keys that a row of the block table can address."""
    num_pages: Int32
    page_size: FastDivisor
    scale: Float32
    """The softmax scale times log2(e): scores are kept in base 2."""
    empty_lse: Float32
    causal: Int32
    grid: MlaGridParams
    last_set_idx: Int32
    """The highest CTA set index in this launch."""


class BatchParams(NamedTuple):
    """The fields of `MlaParams` that describe the requests."""

    seq_lens: Int64
    query_start: Int64
    num_tokens: Int32
    num_requests: Int32
    causal: Int32
    tokens_per_request: Int32
    capacity: Int32


class MlaTmaDescriptors(NamedTuple):
    """The addresses of the TMA descriptors. A box is one row group by at most four chunks.

    Coordinates are (0, row, chunk of 64 channels, group, outer). For a cache they give a row within a row group of a
    page. For queries and outputs they give a head, group 0 and a token.
    """

    q_nope: Int64
    q_rope: Int64
    latent: Int64
    rope: Int64
    out: Int64


def make_signature() -> tuple[Any, ...]:
    """Fake arguments for `make_params`, which the compiled entry point enforces. Absent tensors are passed empty."""
    row_tensors = [
        make_strided_fake(BFloat16, None, None, width, alignment=16) for width in (*[HEAD_DIM, ROPE_DIM] * 2, HEAD_DIM)
    ]
    request_tensors = (
        make_strided_fake(Int32, None, None),
        make_strided_fake(Int32, None),
        make_strided_fake(Int32, None),
    )
    others = make_strided_fake(Float32, None, None), make_contiguous_fake(Uint8, None)
    return *row_tensors, *request_tensors, *others, *[Float32(1)] * 2, *[Int32(1)] * (3 + len(MlaGridParams._fields))


def _make_descriptor(tensor: cute.Tensor, is_paged: bool, is_store: bool = False) -> cute.CopyAtom:
    (outer, rows, width), (outer_stride, row_stride, _) = tensor.shape, tensor.stride
    one = (Int32(outer) >> 31) + 1  # The DSL drops a dimension that it knows to have size 1.
    extents = (
        64,
        ROWS_PER_GROUP if is_paged else rows,
        one * width // 64,
        Int32(rows) >> 3 if is_paged else one,
        outer,
    )
    strides = [cute.assume(Int64(x), 8) for x in (row_stride, one * 64, row_stride * ROWS_PER_GROUP, outer_stride)]
    return make_tma_descriptor(tensor, extents, strides, (64, ROWS_PER_GROUP, min(width // 64, 4), 1, 1), is_store)


def make_params(arguments: Sequence[Any]) -> tuple[list[cute.CopyAtom], MlaParams]:
    q_nope, q_rope, latent, rope, out, block_table, seq_lens, query_start, lse, workspace, *scalars = arguments
    scale, empty_lse, causal, tokens_per_request, capacity, *grid = scalars
    descriptors = [
        _make_descriptor(q_nope, False),
        _make_descriptor(q_rope, False),
        _make_descriptor(latent, True),
        _make_descriptor(rope, True),
        _make_descriptor(out, False, True),
    ]
    return descriptors, MlaParams(
        out=HeadsView.from_tensor(out),
        lse=get_address(lse),
        block_table=MatrixView.from_tensor(block_table),
        seq_lens=get_address(seq_lens),
        query_start=get_optional_address(query_start),
        workspace=get_address(workspace),
        num_tokens=Int32(out.shape[0]),
        tokens_per_request=tokens_per_request,
        num_heads=Int32(out.shape[1]),
        head_groups=FastDivisor.from_value((Int32(out.shape[1]) + (ROWS_PER_GROUP - 1)) >> 3),
        num_requests=Int32(seq_lens.shape[0]),
        capacity=capacity,
        num_pages=Int32(latent.shape[0]),
        page_size=FastDivisor.from_value(latent.shape[1]),
        scale=scale,
        empty_lse=empty_lse,
        causal=causal,
        grid=MlaGridParams(*map(FastDivisor.from_value, grid[:2]), *grid[2:]),
        last_set_idx=grid[0] - 1,
    )
