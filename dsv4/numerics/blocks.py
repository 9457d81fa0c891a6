"""Attention blocks with generated weights."""

from typing import Any, NamedTuple

import torch

from dsv4.formats import nvfp4
from dsv4.formats.kv_cache import HEAD_DIM
from dsv4.formats.rope import DEFAULT_MAX_POSITIONS, Rope
from dsv4.reference.inputs import Generator

BLOCK_ERROR_LIMIT = 3e-2
"""Tolerance for a block's worst row. Each launch rounds to BF16, and one ULP in kv can change its FP8 value."""


class BlockSizes(NamedTuple):
    hidden: int
    q_rank: int
    heads: int
    groups: int
    o_rank: int

    @property
    def linears(self) -> list[tuple[int, int]]:
        """(N, K) of q_a with kv, q_b and o_b."""
        hidden, q_rank, heads, groups, o_rank = self
        return [(q_rank + HEAD_DIM, hidden), (heads * HEAD_DIM, q_rank), (hidden, groups * o_rank)]

    @property
    def weight_bytes(self) -> float:
        return sum(n * k for n, k in self.linears) * 9 / 16 + 2 * self.o_rank * self.heads * HEAD_DIM


PRO, FLASH = BlockSizes(7168, 1536, 128, 16, 1024), BlockSizes(4096, 1024, 64, 8, 1024)


class BlockWeights(NamedTuple):
    linears: list[nvfp4.Nvfp4Tensor]
    q_norm: torch.Tensor
    kv_norm: torch.Tensor
    sink: torch.Tensor
    o_a: torch.Tensor

    def build_block(self, block: Any, max_positions: int = DEFAULT_MAX_POSITIONS, batch_invariant: bool = False) -> Any:
        """`block` is `AttentionBlock` or its reference. The result accepts calls with and without compressed keys."""
        q_a_kv, q_b, o_b = (block.linear(*weights, batch_invariant=batch_invariant) for weights in self.linears)
        options = Rope.v4(compressed=True), 1e-6, max_positions, batch_invariant
        result = block(q_a_kv, self.q_norm, self.kv_norm, q_b, self.sink, self.o_a, o_b, *options)
        result.has_compressor = None
        return result


def make_block_weights(generator: Generator, sizes: BlockSizes, global_scale: float | None = None) -> BlockWeights:
    """Return weights that preserve each input's magnitude and give logits a standard deviation near 1.5."""
    group_width = sizes.heads * HEAD_DIM // sizes.groups
    return BlockWeights(
        [nvfp4.quantize(generator.sample_normal(n, k) * k**-0.5, global_scale) for n, k in sizes.linears],
        1 + generator.sample_normal(sizes.q_rank) / 4,
        1.5 + generator.sample_normal(HEAD_DIM) / 4,
        generator.sample_normal(sizes.heads) + 2,
        (generator.sample_normal(sizes.groups, sizes.o_rank, group_width) * group_width**-0.5).bfloat16(),
    )
