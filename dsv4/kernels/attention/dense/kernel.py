"""What the backends share: the launch, warp specialization, and the split-KV combine.

With split-KV, each split writes FP32 partial results to the workspace, and a second launch merges them.
"""

from typing import Any

import cutlass.cute as cute
from cutlass import Int32, Int64

from dsv4.kernels.attention.dense.config import COUNTER_BYTES, DenseConfig
from dsv4.kernels.attention.dense.params import DenseParams, DenseTensorView, make_tma_descriptors, parse_arguments
from dsv4.kernels.attention.dense.producer import DenseProducer
from dsv4.kernels.attention.dense.smem_layout import DenseSmemLayout
from dsv4.kernels.attention.merge.config import MAX_PARTS, VECTOR_BYTES, MergeConfig
from dsv4.kernels.attention.merge.kernel import MergeAccumulator, MergeKernel, MergeParams, MergeTensorView
from dsv4.kernels.common.control_flow import for_range, if_else, if_then, select
from dsv4.kernels.common.ptx import memory, sync
from dsv4.kernels.common.ptx.arith import div_u32
from dsv4.kernels.common.ptx.tma import get_tma_descriptor_address
from dsv4.kernels.common.ptx.warp import get_thread_idx, make_warp_uniform

_PRODUCER_REGISTERS = {2: 40, 3: 32}
_CONSUMER_REGISTERS = {2: 232, 3: 160}
"""The `setmaxnreg` values, by the number of consumer warpgroups. A single one has enough registers at launch."""


class DenseKernel:
    """`config.num_warpgroups` consumer warpgroups, then one helper warpgroup whose first three warps are producers."""

    def __init__(self, config: DenseConfig) -> None:
        self.config, self.num_threads = config, 128 * (config.num_warpgroups + 1)

    def run_consumer_warps(self, params: DenseParams, smem_base: Int32, warp_idx: Int32) -> None:
        raise NotImplementedError

    def run_helper_warps(self, params: DenseParams, smem_base: Int32, warp_idx: Int32) -> None:
        """The backend's roles in the helper warpgroup, besides the producers. `warp_idx` is relative to it."""

    @cute.jit
    def __call__(self, *arguments: Any) -> None:
        self._launch_with_combine(*parse_arguments(arguments[:-1]), arguments[-1])

    def _launch_with_combine(self, params: DenseParams, workspace: Int64, stream: Any) -> None:
        split_params = _make_split_params(params, workspace)
        self.launch_attention(split_params, stream)
        with if_then(params.is_split_kv()):
            _launch_combine(self.config.dtype, params, split_params, stream)

    def launch_attention(self, params: DenseParams, stream: Any) -> None:
        self.dense_attention(*make_tma_descriptors(self.config, params), params).launch(
            grid=(params.scheduler.num_ctas, 1, 1),
            block=(self.num_threads, 1, 1),
            smem=DenseSmemLayout(self.config).size,
            min_blocks_per_mp=1,
            use_pdl=True,
            stream=stream,
        )

    @cute.kernel
    def dense_attention(
        self, q: cute.CopyAtom, k: cute.CopyAtom, v: cute.CopyAtom, q_pack_gqa: cute.CopyAtom, params: DenseParams
    ) -> None:
        self._run_cta(list(map(get_tma_descriptor_address, (q, k, v, q_pack_gqa))), params)

    def _run_cta(self, descriptors: list[Int64], params: DenseParams) -> None:
        config, num_warpgroups = self.config, self.config.num_warpgroups
        smem_base, warp_idx = Int32(memory.SMEM_START), make_warp_uniform(get_thread_idx() >> 5)
        memory.check_smem_start()
        with if_then(get_thread_idx() == 0):
            DenseSmemLayout(config).init_mbarriers(smem_base)
        sync.barrier_sync(0, self.num_threads)

        def run_consumers() -> None:
            if num_warpgroups in _CONSUMER_REGISTERS:
                cute.arch.setmaxregister_increase(_CONSUMER_REGISTERS[num_warpgroups])
            sync.griddepcontrol_wait()
            sync.griddepcontrol_launch_dependents()
            self.run_consumer_warps(params, smem_base, warp_idx)

        def run_helpers() -> None:
            if num_warpgroups in _PRODUCER_REGISTERS:
                cute.arch.setmaxregister_decrease(_PRODUCER_REGISTERS[num_warpgroups])
            DenseProducer(config, params, smem_base).run_warps(warp_idx - 4 * num_warpgroups, descriptors)
            self.run_helper_warps(params, smem_base, warp_idx - 4 * num_warpgroups)

        if_else(warp_idx < 4 * num_warpgroups, run_consumers, run_helpers)


class _DenseCombineKernel(MergeKernel):
    """It is latency-bound, so small CTAs spread over the SMs, and each thread has many splits' loads in flight.

    `parts` holds the first split's output and LSE views, then the byte strides from one split's to the next.
    """

    num_threads, use_pdl, supports_carry = 64, True, False

    def accumulate_parts(
        self, accumulator: MergeAccumulator, num_parts: Int32, parts: Any, coords: list[Int64], byte_offset: Int64
    ) -> None:
        def get_split_views(split_idx: Int32) -> list[MergeTensorView]:
            pairs = zip(parts[:2], parts[2:], strict=True)
            return [view._replace(address=view.address + Int64(split_idx) * stride) for view, stride in pairs]

        with for_range(0, num_parts, MAX_PARTS) as first:
            accumulator.add_parts(
                [
                    self.load_part(get_split_views(first + i), coords, byte_offset, first + i < num_parts)
                    for i in range(MAX_PARTS)
                ]
            )


def _make_split_params(params: DenseParams, workspace: Int64) -> DenseParams:
    """The attention kernel's parameters. With split-KV, its results go to `workspace` and the combine adds the sink."""
    shape, is_split_kv = params.shape, params.is_split_kv()
    strides = Int64(shape.seqlen_q * shape.num_heads), Int64(shape.num_heads), Int64(1)
    out = DenseTensorView(workspace + COUNTER_BYTES, *(stride * Int64(2 * shape.head_dim_v) for stride in strides))
    out_bytes = 2 * out.compute_offset(params.scheduler.num_splits * shape.batch_size, Int32(0), Int32(0))
    lse = DenseTensorView(out.address + out_bytes, *strides)
    pairs = (out, params.out), (lse, params.lse)
    out, lse = (DenseTensorView(*map(select, [is_split_kv] * 4, *pair)) for pair in pairs)
    return params._replace(out=out, lse=lse, sink=select(is_split_kv, 0, params.sink))


def _launch_combine(out_dtype: str, params: DenseParams, split_params: DenseParams, stream: Any) -> None:
    """Merge the partial results of `split_params` into the outputs of `params`, whose LSE is contiguous."""
    shape, null_address = params.shape, Int64(0)
    out, partial_out, partial_lse = (
        MergeTensorView(view.address, *(stride * unit_bytes for stride in view[1:]))
        for view, unit_bytes in ((params.out, 2), (split_params.out, 2), (split_params.lse, 4))
    )
    counts = shape.seqlen_q, shape.num_heads, div_u32(4 * shape.head_dim_v, VECTOR_BYTES), params.scheduler.num_splits
    _DenseCombineKernel(MergeConfig("f32", MAX_PARTS), out_dtype).launch_merge(
        params.lse.address,
        shape.batch_size * shape.seqlen_q * shape.num_heads,
        MergeParams(out, params.sink, Int64(4), null_address, null_address, null_address, *counts),
        (
            partial_out,
            partial_lse,
            *(view.batch_stride * Int64(shape.batch_size) for view in (partial_out, partial_lse)),
        ),
        stream,
    )
