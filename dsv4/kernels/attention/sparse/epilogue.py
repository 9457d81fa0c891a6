"""The output accumulator of the kernels with heads on the MMA's N dimension, and the stores of all kernels' results.

In both GEMMs, lane 4g + t holds heads 8j + 2t and 8j + 2t + 1 for every j: its accumulator columns. Per-head values,
such as the softmax state, are distributed instead: a lane holds the head pair `get_head_pair_idx`.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from typing import Any

from cutlass import Boolean, Float32, Int32, Int64

from dsv4.kernels.attention.softmax import SoftmaxState
from dsv4.kernels.attention.sparse.cta_context import CtaContext
from dsv4.kernels.common.config import LOG2_E
from dsv4.kernels.common.control_flow import RegisterArray, select
from dsv4.kernels.common.ptx import memory
from dsv4.kernels.common.ptx.asm import fence_registers
from dsv4.kernels.common.ptx.convert import pack_pair
from dsv4.kernels.common.ptx.warp import shuffle_idx


def get_head_pair_idx(cta: CtaContext) -> Int32:
    return cta.lane & (cta.config.heads // 2 - 1)


def is_head_owner(cta: CtaContext) -> Boolean:
    """True for exactly one of the lanes that hold each head pair."""
    return cta.lane < cta.config.heads // 2


def get_column_idx(register_idx: int) -> int:
    """The lane's column that an accumulator register belongs to."""
    return register_idx >> 2 << 1 | register_idx & 1


def broadcast_to_columns(cta: CtaContext, head_pair: Sequence[Float32]) -> list[Float32]:
    """Convert per-head values into one value for each of the lane's columns."""
    if cta.config.heads == 8:
        return list(head_pair)
    return [shuffle_idx(x, 4 * j + (cta.lane & 3)) for j in range(cta.config.heads // 8) for x in head_pair]


class OutputAccumulator(ABC):
    """A warp's accumulator blocks, each of one channel tile (16 channels) and all of the CTA's heads.

    A block consists of fragments of 8 heads, in which lane 4g + t holds channels 2g and 2g + 1 of heads 2t and 2t + 1.
    """

    first_rope_warp: int
    rope_blocks: range
    """The blocks that hold RoPE channels, in the warps from `first_rope_warp` on."""

    def __init__(self, cta: CtaContext) -> None:
        self.cta, num_blocks = cta, 32 // cta.config.num_consumer_warps
        self.blocks = [RegisterArray([Float32(0)] * (cta.config.heads // 2)) for _ in range(num_blocks)]

    @abstractmethod
    def get_channel_tile(self, block_idx: Any) -> Int32:
        """Which of a head's 32 channel tiles a block holds."""

    def get_channel_pair(self, block_idx: int) -> Int32:
        """Which of a head's channel pairs this lane holds in a block."""
        return 8 * self.get_channel_tile(block_idx) + (self.cta.lane >> 2)

    def fill_zeros(self) -> None:
        for block in self.blocks:
            block.set([0.0] * len(block))

    def rescale_columns(self, factors: Sequence[Float32]) -> None:
        for block in self.blocks:
            block.set([x * factors[get_column_idx(i)] for i, x in enumerate(block.get())])

    def iterate_fragments(
        self, scales: Sequence[Float32], fp32: bool = False
    ) -> Iterator[tuple[int, Int32, list[Any]]]:
        """Yield each fragment's first head, channel tile and scaled values, which are packed BF16 unless `fp32`."""
        for j in range(self.cta.config.heads // 8):
            for block_idx, block in enumerate(self.blocks):
                values = [x * scales[2 * j + i % 2] for i, x in enumerate(block.get()[4 * j : 4 * j + 4])]
                yield 8 * j, self.get_channel_tile(block_idx), values if fp32 else pack_fragment(values)

    def store_to_gmem(self, token: Int32, scales: Sequence[Float32]) -> None:
        writer = FragmentWriter(self.cta.rematerialize_lane(), token)
        for fragment in self.iterate_fragments(scales):
            writer.store_fragment(*fragment)


def pack_fragment(values: Sequence[Float32]) -> list[Int32]:
    """Round a lane's four values of a fragment to one BF16 pair for each head."""
    return [pack_pair(*values[i::2]) for i in range(2)]


class FragmentWriter:
    """Stores fragments of a token's output from registers to global memory."""

    def __init__(self, cta: CtaContext, token: Int32) -> None:
        head = cta.first_head + 2 * (cta.lane & 3)
        self._stride_bytes, self._remaining_heads = cta.params.out.head_stride_bytes, cta.params.num_heads - head
        (self._base,) = fence_registers([cta.params.out.get_row_address(token, head) + Int64(cta.lane & 28)])

    def store_fragment(self, first_head: Any, channel_tile: Int32, words: Sequence[Int32]) -> None:
        address = self._base + self._stride_bytes * Int64(first_head) + Int64(channel_tile * 32)
        for i, word in enumerate(words):
            memory.store_global(
                address + self._stride_bytes * i, [word], predicate=self._remaining_heads > first_head + i
            )


def load_sink(cta: CtaContext, head: Int32) -> Float32:
    has_sink = (cta.params.sink != 0) & (head < cta.params.num_heads)
    return memory.load_global_or(cta.params.sink + Int64(head) * 4, [Float32(-math.inf)], has_sink)[0]


def load_sinks(cta: CtaContext) -> list[Float32]:
    """The attention sinks of the lane's head pair."""
    first_head = cta.first_head + 2 * get_head_pair_idx(cta)
    return [load_sink(cta, first_head + i) for i in range(2)]


def compute_output_scales(states: Sequence[SoftmaxState], sinks: Sequence[Float32]) -> list[Float32]:
    return [state.compute_output_scale(sink * LOG2_E) for state, sink in zip(states, sinks, strict=True)]


def store_statistics(cta: CtaContext, token: Int32, states: Sequence[SoftmaxState], predicate: Any) -> None:
    """Store the LSE and the maximum logit of each head, from the one warp in which `predicate` holds."""
    first_head = cta.first_head + 2 * get_head_pair_idx(cta)
    for i, state in enumerate(states):
        store_head_statistics(cta, token, first_head + i, state, predicate & is_head_owner(cta))


def store_head_statistics(cta: CtaContext, token: Int32, head: Int32, state: SoftmaxState, predicate: Any) -> None:
    params, is_empty = cta.params, state.row_sum == 0
    lse_address = params.lse + (Int64(token) * Int64(params.num_heads) + Int64(head)) * 4
    predicate = predicate & (head < params.num_heads)
    memory.store_global(lse_address, [select(is_empty, params.empty_lse, state.compute_lse())], predicate=predicate)
    max_logit, has_max_logits = (
        select(is_empty, -math.inf, state.row_max * (1 / LOG2_E)),
        params.max_logits.address != 0,
    )
    max_logit = select(state.row_sum >= 0, max_logit, state.row_sum)  # Only `row_sum` propagates NaN scores.
    address = params.max_logits.get_row_address(token) + Int64(head) * 4
    memory.store_global(address, [max_logit], predicate=predicate & has_max_logits)
