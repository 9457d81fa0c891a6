"""Split-KV reduction through the global-memory workspace.

The CTA with a token's first tiles reduces the token, as its last work tile. Each other split is the first work tile of
its CTA, which stores a partial result. A consumer warp exchanges data only with the same warp of the other CTAs.
"""

from collections.abc import Sequence
from contextlib import nullcontext

from cutlass import Float32, Int32, Int64

from dsv4.kernels.attention.softmax import SoftmaxState
from dsv4.kernels.attention.sparse.epilogue import OutputAccumulator, broadcast_to_columns, get_column_idx
from dsv4.kernels.common.atomic_counter import acquire_and_reset_flag, release_flag
from dsv4.kernels.common.control_flow import RegisterArray, for_range, force_branch
from dsv4.kernels.common.ptx import memory

FLAG_BYTES = 128
VECTOR_BYTES = 32 * 16


def _get_workspace_slot(acc_o: OutputAccumulator, cta_idx: Int32) -> tuple[Int64, list[Int64]]:
    """The addresses of this warp's flag and of this lane's vectors: the softmax states, then the accumulator."""
    cta = acc_o.cta.rematerialize_lane()
    slot_bytes = cta.config.workspace_slot_bytes
    flag = cta.params.workspace + Int64((cta_idx * cta.config.num_consumer_warps + cta.warp) * slot_bytes)
    first = flag + Int64(16 * cta.lane)
    return flag, [first + offset for offset in range(FLAG_BYTES, slot_bytes, VECTOR_BYTES)]


def store_partial(acc_o: OutputAccumulator, states: Sequence[SoftmaxState]) -> None:
    flag, vectors = _get_workspace_slot(acc_o, acc_o.cta.cta_idx)
    words = [*states[0], *states[1], *(x for block in acc_o.blocks for x in block.get())]
    for i, vector in enumerate(vectors):
        memory.store_global(vector, words[4 * i : 4 * i + 4])
    release_flag(flag)


def reduce_partials(
    acc_o: OutputAccumulator, num_peer_splits: Int32, states: Sequence[SoftmaxState]
) -> list[SoftmaxState]:
    """Add the other splits' partial results to `acc_o` in a fixed order, and return the combined softmax states."""
    cta, state_registers = acc_o.cta, [RegisterArray(state) for state in states]
    with for_range(1, num_peer_splits + 1) as split_idx:
        flag, vectors = _get_workspace_slot(acc_o, cta.cta_idx - split_idx * cta.split_cta_stride)
        acquire_and_reset_flag(flag)
        words = iter(memory.load_global(vectors[0], 4, Float32))
        peer_values = (x for vector in vectors[1:] for x in memory.load_global(vector, 4, Float32))
        own_factors, peer_factors = [], []
        for registers in state_registers:
            own, peer = SoftmaxState(*registers.get()), SoftmaxState(next(words), next(words))
            combined = own.combine_with(peer)
            registers.set(combined)
            own_factors.append(own.compute_rescale_factor(combined.row_max))
            peer_factors.append(peer.compute_rescale_factor(combined.row_max))
        acc_o.rescale_columns(broadcast_to_columns(cta, own_factors))
        factors = broadcast_to_columns(cta, peer_factors)
        # With 64 heads in one basic block, Blackwell's ptxas hoists so many loads that it spills.
        needs_branch = cta.config.heads == 64 and cta.config.use_tcgen05
        for block in acc_o.blocks:
            with force_branch(num_peer_splits > 0) if needs_branch else nullcontext():
                block.set([x + next(peer_values) * factors[get_column_idx(i)] for i, x in enumerate(block.get())])
    return [SoftmaxState(*registers.get()) for registers in state_registers]
