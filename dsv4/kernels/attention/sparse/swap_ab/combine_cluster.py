"""Split-KV reduction within a cluster, through distributed shared memory.

During the last PV MMA, one idle producer warp exchanges softmax states with the other CTAs and computes this CTA's
final output scales. The consumers scale their accumulators and send each chunk to the CTA that owns it. The owners add
the partial results in rank order and store them. Nothing is written to a CTA after its own chunks are complete, so it
may exit without a final cluster barrier.
"""

from collections.abc import Sequence
from typing import Any

from cutlass import Boolean, Float32, Int32

from dsv4.kernels.attention.softmax import INITIAL_ROW_MAX, SoftmaxState
from dsv4.kernels.attention.sparse.config import MAX_SPLITS
from dsv4.kernels.attention.sparse.epilogue import (
    FragmentWriter,
    OutputAccumulator,
    compute_output_scales,
    get_head_pair_idx,
    is_head_owner,
    load_sinks,
    pack_fragment,
    store_statistics,
)
from dsv4.kernels.attention.sparse.swap_ab.config import NUM_CONSUMER_WARPS
from dsv4.kernels.attention.sparse.swap_ab.cta_context import (
    NUM_CONSUMER_THREADS,
    STAGE_BYTES,
    SwapAbBarrier,
    SwapAbContext,
)
from dsv4.kernels.attention.sparse.swap_ab.softmax import load_row_max, load_softmax_states
from dsv4.kernels.common.control_flow import RegisterArray, for_range, select
from dsv4.kernels.common.ptx import memory, sync
from dsv4.kernels.common.ptx.arith import ceil_div_u32
from dsv4.kernels.common.ptx.warp import shuffle_xor

FRAGMENT_BYTES = 32 * 16
"""Partial results stay in FP32: where splits cancel, their rounding errors are large relative to the sum."""
CHUNK_BYTES = 2 * FRAGMENT_BYTES
"""The unit that a warp sends to one owner."""
CHUNKS_PER_8_HEADS = 16
SECOND_STAGE_CHUNKS = (STAGE_BYTES // CHUNK_BYTES - MAX_SPLITS + 1) // NUM_CONSUMER_WARPS
"""How many of each warp's chunks go to the owner's second stage at any split count. Later ones may reach the first."""


def get_warp_channel_tile(cta: SwapAbContext, warp: Int32, block_idx: Any) -> Int32:
    """The channel tile that consumer `warp` holds in accumulator block `block_idx`."""
    return 4 * warp + block_idx if cta.config.use_tcgen05 else (warp & 4) * 4 + (warp & 3) + 4 * block_idx


def expect_peer_bytes(cta: SwapAbContext) -> None:
    """Set the transaction counts of both mbarriers. One thread calls this, before the cluster barrier."""
    heads, num_splits = cta.config.heads, cta.params.num_splits
    owned_chunks = ceil_div_u32(heads // 8 * CHUNKS_PER_8_HEADS - cta.rank, num_splits)
    sync.mbarrier_arrive_expect_tx(cta.smem_base + cta.layout.states_full, num_splits * heads * 8)
    sync.mbarrier_arrive_expect_tx(cta.smem_base + cta.layout.partials_full, num_splits * owned_chunks * CHUNK_BYTES)


def _arrive_on_peers(cta: SwapAbContext, predicate: Boolean | bool = True) -> None:
    """Arrive on `peers_ready` in every CTA of the cluster, from the one warp in which `predicate` holds."""
    is_peer, mbarrier = cta.lane < cta.params.num_splits, cta.smem_base + cta.layout.peers_ready
    sync.mbarrier_arrive_remote(memory.mapa(mbarrier, select(is_peer, cta.lane, 0)), predicate=is_peer & predicate)


def combine_softmax_states(cta: SwapAbContext) -> None:
    """One warp calls this. Its lanes that hold the same head pair divide the peers among them."""
    layout, num_splits, num_pairs = cta.layout, cta.params.num_splits, cta.config.heads // 2
    first_peer, peer_step = cta.lane >> (num_pairs.bit_length() - 1), 32 // num_pairs
    peer_states, full = (
        cta.smem_base + layout.peer_states + 16 * get_head_pair_idx(cta),
        cta.smem_base + layout.states_full,
    )
    sinks = load_sinks(cta)
    sync.barrier_sync(SwapAbBarrier.ROW_SUMS, NUM_CONSUMER_THREADS + 32)
    own_states = load_softmax_states(cta, load_row_max(cta))
    if cta.config.is_wide:  # `peer_states` aliases Q, so every peer must have finished reading that.
        _arrive_on_peers(cta)
        sync.mbarrier_wait(cta.smem_base + layout.peers_ready, 0, cluster=True)
    with for_range(first_peer, num_splits, peer_step) as peer:
        target = memory.mapa(peer_states + cta.rank * 16 * num_pairs, peer)
        memory.st_async(target, [*own_states[0], *own_states[1]], memory.mapa(full, peer))
    sync.mbarrier_wait(full, 0, cluster=True)

    combined = RegisterArray([Float32(INITIAL_ROW_MAX), Float32(0)] * 2)
    with for_range(first_peer, num_splits, peer_step) as peer:
        combined.set(
            _combine_head_pairs(combined.get(), memory.load_shared(peer_states + peer * 16 * num_pairs, 4, Float32))
        )
    words = combined.get()
    for mask in (x for x in (4, 8, 16) if x >= num_pairs):
        words = _combine_head_pairs(words, [shuffle_xor(x, mask) for x in words])
    states = [SoftmaxState(*words[:2]), SoftmaxState(*words[2:])]
    scales = [
        own.compute_rescale_factor(state.row_max) * scale
        for own, state, scale in zip(own_states, states, compute_output_scales(states, sinks), strict=True)
    ]
    memory.store_shared(cta.smem_base + layout.output_scales + 8 * cta.lane, scales, predicate=is_head_owner(cta))
    sync.barrier_arrive(SwapAbBarrier.OUTPUT_SCALES, NUM_CONSUMER_THREADS + 32)
    store_statistics(cta, cta.cta_set_idx, states, predicate=cta.rank == 0)


def _combine_head_pairs(a: Sequence[Float32], b: Sequence[Float32]) -> list[Float32]:
    return [x for i in (0, 2) for x in SoftmaxState(*a[i : i + 2]).combine_with(SoftmaxState(*b[i : i + 2]))]


def combine_outputs(cta: SwapAbContext, acc_o: OutputAccumulator) -> None:
    """Rank n mod `num_splits` owns chunk n. Its slots are numbered downward from `layout.partials_end`."""
    num_splits, layout, num_chunks = cta.params.num_splits, cta.layout, cta.config.heads // 8 * CHUNKS_PER_8_HEADS
    smem_partials = cta.smem_base + (layout.partials_end - CHUNK_BYTES) + 16 * cta.lane
    full = cta.smem_base + layout.partials_full
    sync.barrier_sync(SwapAbBarrier.OUTPUT_SCALES, NUM_CONSUMER_THREADS + 32)
    if num_chunks > SECOND_STAGE_CHUNKS * NUM_CONSUMER_WARPS:
        _arrive_on_peers(cta, cta.warp == 0)  # Every consumer has finished reading the first stage.
    smem_scales = cta.smem_base + layout.output_scales + 8 * (cta.lane & 3)
    scales = [x for j in range(cta.config.heads // 8) for x in memory.load_shared(smem_scales + 32 * j, 2, Float32)]
    fragments = [values for _, _, values in acc_o.iterate_fragments(scales, fp32=True)]
    for j in range(len(fragments) // 2):
        if j == SECOND_STAGE_CHUNKS:  # A wide CTA has used phase 0 in `combine_softmax_states`.
            sync.mbarrier_wait(cta.smem_base + layout.peers_ready, int(cta.config.is_wide), cluster=True)
        sent_idx = j * NUM_CONSUMER_WARPS + cta.warp
        first_slot = ((sent_idx * cta.params.split_reciprocal) >> 16) * num_splits
        target = memory.mapa(smem_partials - (first_slot + cta.rank) * CHUNK_BYTES, sent_idx - first_slot)
        for i in range(2):
            memory.st_async(target + i * FRAGMENT_BYTES, fragments[2 * j + i], memory.mapa(full, sent_idx - first_slot))

    writer = FragmentWriter(cta, cta.cta_set_idx)
    sync.mbarrier_wait(full, 0, cluster=True)
    # With few heads there are few chunks with many splits each, so two warps reduce one fragment of a chunk each.
    warps_per_chunk, unroll = {8: (2, 5), 16: (2, 3), 32: (1, 3), 64: (1, 2)}[cta.config.heads]
    half, first_chunk = cta.warp & (warps_per_chunk - 1), cta.rank + (cta.warp >> (warps_per_chunk - 1)) * num_splits
    with for_range(first_chunk, num_chunks, NUM_CONSUMER_WARPS // warps_per_chunk * num_splits) as chunk_idx:
        address = smem_partials + FRAGMENT_BYTES * half - (chunk_idx - cta.rank) * CHUNK_BYTES
        sums = _sum_partials(address, num_splits, 2 // warps_per_chunk, unroll)
        for i in range(2 // warps_per_chunk):
            tile = get_warp_channel_tile(cta, chunk_idx & (NUM_CONSUMER_WARPS - 1), (chunk_idx >> 2 & 2) + half + i)
            writer.store_fragment((chunk_idx >> 4) * 8, tile, pack_fragment(sums[4 * i : 4 * i + 4]))


def _sum_partials(first_address: Int32, num_splits: Int32, fragment_count: int, unroll: int) -> list[Float32]:
    """Sum `fragment_count` adjacent fragments over the `num_splits` slots from `first_address` downward."""
    sums = RegisterArray([Float32(0)] * (4 * fragment_count))
    with for_range(0, num_splits, unroll) as first:
        total, address, remaining = sums.get(), first_address - first * CHUNK_BYTES, num_splits - first
        for i in range(unroll):
            offsets = (j * FRAGMENT_BYTES - i * CHUNK_BYTES for j in range(fragment_count))
            is_valid = remaining > i if i else None
            values = [
                x for offset in offsets for x in memory.load_shared_or(address + offset, [Float32(0)] * 4, is_valid)
            ]
            total = [a + b for a, b in zip(total, values, strict=True)]
        sums.set(total)
    return sums.get()
