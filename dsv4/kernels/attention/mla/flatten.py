"""Converts a paged batch to sparse attention's arguments: concatenated queries, and each token's request and length.

Each CTA handles one token. The kernel uses only instructions that Ampere and later GPUs have.
"""

from typing import Any

import cutlass.cute as cute
from cutlass import BFloat16, Int32, Int64

from dsv4.formats.kv_cache import HEAD_DIM, ROPE_DIM
from dsv4.formats.latent_cache import LATENT_DIM
from dsv4.kernels.attention.mla.config import FlattenConfig
from dsv4.kernels.attention.mla.params import BatchParams
from dsv4.kernels.attention.mla.tile_scheduler import MlaRequest
from dsv4.kernels.common.control_flow import Register, for_range, if_then, select
from dsv4.kernels.common.params import (
    HeadsView,
    get_address,
    get_optional_address,
    make_contiguous_fake,
    make_strided_fake,
)
from dsv4.kernels.common.ptx import memory
from dsv4.kernels.common.ptx.arith import divmod_u32
from dsv4.kernels.common.ptx.warp import get_lane_idx, get_thread_idx, shuffle_idx
from dsv4.kernels.common.reduce import scan_warp_inclusive

THREADS = 256
_VECTORS_PER_HEAD = LATENT_DIM // 8
"""16-byte vectors in a head."""


def _concat_queries(q_nope: HeadsView, q_rope: HeadsView, q: HeadsView, num_heads: Int32, token: Int32) -> None:
    with for_range(get_thread_idx(), num_heads * _VECTORS_PER_HEAD, THREADS) as element_idx:
        head, vector_idx = divmod_u32(element_idx, _VECTORS_PER_HEAD)
        row = select(
            vector_idx < HEAD_DIM // 8,
            q_nope.get_row_address(token, head),
            q_rope.get_row_address(token, head) - 2 * HEAD_DIM,
        )
        memory.store_global(
            q.get_row_address(token, head) + Int64(16 * vector_idx), memory.load_global(row + Int64(16 * vector_idx), 4)
        )


def _store_token_metadata(batch: BatchParams, token: Int32, requests: Int64, lengths: Int64) -> None:
    """Called by one warp. A token that is in no request gets an index outside the block table."""
    started_count = Register(Int32(0))
    with for_range(0, batch.num_requests + 1, 32) as first:
        request_idx = first + get_lane_idx()
        start = MlaRequest.load_global(batch, request_idx, memory.load_global_or).first_token
        started_count.value += Int32(start <= token)
    request_idx = shuffle_idx(scan_warp_inclusive(started_count.value), 31) - 1
    request = MlaRequest.load_global(batch, request_idx, memory.load_global_or)
    visible_keys = request.seq_len - select(batch.causal != 0, request.first_token + request.num_tokens - 1 - token, 0)
    for address, value in ((requests, request_idx), (lengths, visible_keys)):
        memory.store_global(address + Int64(token) * 4, [value], predicate=get_lane_idx() == 0)


class MlaFlattenKernel:
    @cute.jit
    def __call__(self, *arguments: Any) -> None:
        self.launch(*arguments)

    def launch(self, *arguments: Any) -> None:
        q_nope, q_rope, q, requests, lengths, seq_lens, query_start, *scalars, stream = arguments
        sizes = Int32(q.shape[0]), Int32(seq_lens.shape[0])
        batch = BatchParams(get_address(seq_lens), get_optional_address(query_start), *sizes, *scalars)
        rows, results = map(HeadsView.from_tensor, (q_nope, q_rope, q)), map(get_address, (requests, lengths))
        self.mla_flatten(*rows, Int32(q.shape[1]), batch, *results).launch(
            grid=(q.shape[0], 1, 1), block=(THREADS, 1, 1), stream=stream
        )

    @cute.kernel
    def mla_flatten(
        self,
        q_nope: HeadsView,
        q_rope: HeadsView,
        q: HeadsView,
        num_heads: Int32,
        batch: BatchParams,
        requests: Int64,
        lengths: Int64,
    ) -> None:
        self._flatten_token((q_nope, q_rope, q), num_heads, batch, (requests, lengths))

    def _flatten_token(
        self,
        rows: tuple[HeadsView, HeadsView, HeadsView],
        num_heads: Int32,
        batch: BatchParams,
        results: tuple[Int64, Int64],
    ) -> None:
        token = Int32(cute.arch.block_idx()[0])
        with if_then(get_thread_idx() >= THREADS - 32):
            _store_token_metadata(batch, token, *results)
        _concat_queries(*rows, num_heads, token)


def build(_: FlattenConfig) -> tuple[MlaFlattenKernel, tuple[Any, ...]]:
    rows = [make_strided_fake(BFloat16, None, None, width, alignment=16) for width in (HEAD_DIM, ROPE_DIM, LATENT_DIM)]
    results = [make_contiguous_fake(Int32, None, alignment=4) for _ in range(2)]
    return MlaFlattenKernel(), (
        *rows,
        *results,
        make_strided_fake(Int32, None),
        make_strided_fake(Int32, None),
        *[Int32(1)] * 3,
    )
