"""The mainloops of the consumer and the producer warps, which execute the same sequence of barriers."""

from collections.abc import Callable
from functools import partial

from cutlass import Boolean, Int32

from dsv4.kernels.attention.sparse.combine_gmem import reduce_partials, store_partial
from dsv4.kernels.attention.sparse.cta_context import CTA_BARRIER
from dsv4.kernels.attention.sparse.epilogue import (
    broadcast_to_columns,
    compute_output_scales,
    load_sinks,
    store_statistics,
)
from dsv4.kernels.attention.sparse.index_lists import SparseWorkTile
from dsv4.kernels.attention.sparse.inverse_rope import InverseRope
from dsv4.kernels.attention.sparse.sm80.config import THREADS_PER_ROLE
from dsv4.kernels.attention.sparse.sm80.consumer import Sm80OutputAccumulator, Sm80PvMma, Sm80QkMma
from dsv4.kernels.attention.sparse.sm80.cta_context import Sm80CtaContext
from dsv4.kernels.attention.sparse.sm80.producer import Sm80Producer, Sm80Softmax, load_softmax_states
from dsv4.kernels.common.control_flow import for_range, force_branch, if_else, if_then
from dsv4.kernels.common.ptx import memory, sync
from dsv4.kernels.common.ptx.arith import abs_f32, ceil_div_u32
from dsv4.kernels.common.ptx.warp import vote_any
from dsv4.kernels.kv_formats.e4m3 import FP16_PATH_MAX_SOFTMAX_SCALE
from dsv4.kernels.kv_formats.fp8_converter import Fp8Converter


def _get_stage_offset(cta: Sm80CtaContext, step_idx: Int32) -> Int32:
    return (step_idx & (cta.config.num_stages - 1)) * cta.layout.stage_bytes


def _run_paths(cta: Sm80CtaContext, run_path: Callable[[Sm80CtaContext, Fp8Converter], Boolean]) -> None:
    """Run the FP16 path, then the BF16 path if any thread needs it.

    `run_path` ends with a barrier, and returns whether this thread found a value outside the FP16 path's range.
    """
    needs_bf16_path = Boolean(True)
    if cta.config.kv_format.is_quantized:
        needs_bf16_path = run_path(cta, Fp8Converter(cta.config.is_pre_hopper, is_bf16_path=False))
        needs_bf16_path = vote_any(sync.barrier_red_or(CTA_BARRIER, 2 * THREADS_PER_ROLE, needs_bf16_path))
    with if_then(needs_bf16_path):
        run_path(cta.rematerialize_lane(), Fp8Converter(cta.config.is_pre_hopper, is_bf16_path=True))


def run_producer_warps(cta: Sm80CtaContext, work_tile: SparseWorkTile) -> None:
    _run_paths(cta, partial(_run_producer_mainloop, work_tile))


def _run_producer_mainloop(work_tile: SparseWorkTile, cta: Sm80CtaContext, converter: Fp8Converter) -> Boolean:
    producer = Sm80Producer(cta, work_tile, converter)
    softmax = Sm80Softmax(cta, converter)
    step_count = 2 * (work_tile.end - work_tile.begin)
    producer.load_first_step()
    cta.sync_threads()
    with for_range(0, step_count + cta.config.has_deep_pipeline) as step_idx:
        with force_branch(step_idx + 1 < step_count):
            producer.copy_step(step_idx + 1, _get_stage_offset(cta, step_idx + 1))
        if cta.config.has_deep_pipeline:
            with force_branch((step_idx > 0) & softmax.is_active):
                softmax.process_step(step_idx - 1)
        else:
            cta.sync_threads()
            softmax.process_step(step_idx)
            cta.sync_threads()
        producer.prepare_next_batch(step_idx, step_count)
        memory.cp_async_wait_group()
        cta.sync_threads()
    memory.cp_async_commit_group()
    memory.cp_async_wait_group()
    softmax.store_softmax_states()
    cta.sync_threads()
    return producer.needs_bf16_path.value != 0


def run_consumer_warps(cta: Sm80CtaContext, work_tile: SparseWorkTile) -> None:
    acc_o = Sm80OutputAccumulator(cta)
    cta.specialize_by_warp(partial(_run_paths, run_path=partial(_run_consumer_mainloop, work_tile, acc_o)))
    acc_o.cta = cta = cta.rematerialize_lane()
    softmax_states = load_softmax_states(cta)

    def run_epilogue() -> None:
        sinks = load_sinks(cta)
        combined_states = reduce_partials(
            acc_o, ceil_div_u32(work_tile.lists.num_tiles, work_tile.end) - 1, softmax_states
        )
        InverseRope(acc_o, cta.cta_set_idx).apply_rotation()
        acc_o.store_to_gmem(cta.cta_set_idx, broadcast_to_columns(cta, compute_output_scales(combined_states, sinks)))
        store_statistics(cta, cta.cta_set_idx, combined_states, predicate=cta.warp == 0)

    if_else(work_tile.begin > 0, partial(store_partial, acc_o, softmax_states), run_epilogue)


def _run_consumer_mainloop(
    work_tile: SparseWorkTile, acc_o: Sm80OutputAccumulator, cta: Sm80CtaContext, converter: Fp8Converter
) -> Boolean:
    cta.sync_threads()  # The producers have located the first rows.
    qk_mma = Sm80QkMma(cta, converter)
    pv_mma = Sm80PvMma(cta, converter, acc_o)
    step_count = 2 * (work_tile.end - work_tile.begin)
    needs_bf16_path = Boolean(False)
    if not converter.is_bf16_path:
        needs_bf16_path = qk_mma.convert_queries() | (abs_f32(cta.params.scale) > FP16_PATH_MAX_SOFTMAX_SCALE)
    acc_o.fill_zeros()
    cta.sync_threads()
    if cta.config.has_deep_pipeline:
        # Prologue, steady state and epilogue are separate loops, so that QK and PV interleave in one basic block.
        for first, last, has_qk, has_pv in (
            (0, 2, True, False),
            (2, step_count, True, True),
            (step_count, step_count + 2, False, True),
        ):
            with for_range(first, last) as step_idx:
                if has_pv:
                    pv_mma.accumulate_step(step_idx - 2, _get_stage_offset(cta, step_idx - 2))
                if has_qk:
                    qk_mma.store_partial_scores(step_idx, _get_stage_offset(cta, step_idx))
                cta.sync_threads()
    else:
        with for_range(0, step_count) as step_idx:
            qk_mma.store_partial_scores(step_idx, _get_stage_offset(cta, step_idx))
            cta.sync_threads()
            cta.sync_threads()  # The producers compute the softmax between these barriers.
            pv_mma.accumulate_step(step_idx, _get_stage_offset(cta, step_idx))
            cta.sync_threads()
        cta.sync_threads()
    pv_mma.finalize_accumulator()
    return needs_bf16_path
