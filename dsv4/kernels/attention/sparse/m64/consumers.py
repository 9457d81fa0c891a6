"""Sparse attention's additions to the mainloop's consumer warpgroups: index-list masks, and a token's outputs."""

from abc import abstractmethod
from typing import Any

from cutlass import Float32, Int32

from dsv4.kernels.attention.mainloop_m64.consumers import PvWarpgroup, SoftmaxWarpgroup
from dsv4.kernels.attention.mainloop_m64.pipeline import FLAG_FIRST, FLAG_LAST, FLAG_MASKED, MASKS_OFFSET
from dsv4.kernels.attention.softmax import SoftmaxState
from dsv4.kernels.attention.sparse.epilogue import load_sink, store_head_statistics
from dsv4.kernels.attention.sparse.m64.cta_context import M64CtaContext
from dsv4.kernels.common.config import LOG2_E
from dsv4.kernels.common.control_flow import Register, select
from dsv4.kernels.common.ptx import memory
from dsv4.kernels.common.ptx.warp import make_warp_uniform


class SparseSoftmaxWarpgroup(SoftmaxWarpgroup):
    def __init__(self, cta: M64CtaContext) -> None:
        super().__init__(cta.layout, cta.params.scale, cta.warp)
        self.needs_proxy_fence = not cta.config.kv_format.is_quantized
        self.force_max_update = select(cta.params.max_logits.address == 0, FLAG_FIRST, FLAG_FIRST | FLAG_LAST)

    def _wait_for_flags(self) -> Int32:
        flags, (low, high, *_) = super()._wait_for_flags(), self._load_masks()
        return flags | make_warp_uniform(select((low & high) != -1, FLAG_MASKED, 0))

    def _load_masks(self) -> list[Int32]:
        return memory.load_shared(self.stage.metadata + MASKS_OFFSET, 2) * 2


class SparsePvWarpgroup(PvWarpgroup):
    def __init__(self, cta: M64CtaContext, half_idx: Int32) -> None:
        super().__init__(cta.layout, half_idx, cta.warp)
        self.cta, self._token = cta, Register(cta.cta_set_idx)

    @abstractmethod
    def get_heads(self, cta: M64CtaContext) -> tuple[list[Int32], Any]:
        """The heads of this thread's rows, and whether it is the one thread that stores their statistics."""

    @abstractmethod
    def store_output(self, cta: M64CtaContext, token: Int32, heads: list[Int32], factors: list[Float32]) -> None: ...

    def finish_work_tile(self, softmax_states: list[SoftmaxState], flags: Int32) -> None:
        self.release_stage()
        cta, token = self.cta.rematerialize_lane(), self._token.value
        heads, is_head_owner = self.get_heads(cta)
        factors = [
            softmax_state.compute_output_scale(load_sink(cta, head) * LOG2_E)
            for softmax_state, head in zip(softmax_states, heads, strict=True)
        ]
        for head, softmax_state in zip(heads, softmax_states, strict=True):
            store_head_statistics(cta, token, head, softmax_state, predicate=is_head_owner)
        self.store_output(cta, token, heads, factors)
        self._token.value = token + cta.params.num_cta_sets
