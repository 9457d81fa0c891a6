"""The GEMM with quantized weights for Hopper.

The weights are wgmma's register operand. With 4-bit weights the roofline is memory-bound up to about 74 tokens, and
bound by the BF16 tensor cores beyond that.

    producers, two threads   fill the pipeline: packed weights by bulk copies, which start before the PDL wait, and
                             activations by TMA
    consumers, 8 warps       load their words of a stage, and dequantize each wgmma group while the previous one runs

    shared memory            mbarriers | output staging or split-K partials | stages of [activations, weights]
    FULL[stage]              each producer's arrival and bytes
    FIRST_WEIGHTS_FULL       replaces FULL for the weights of the CTA's first stage, if they are dequantized early
    PROBE_FULL[stage]        private to the weight producer, which throttles its first pass through the pipeline
    EMPTY[stage]             each consumer thread, once the wgmmas that read the stage have completed
    SPLIT_K_FULL             one arrival, and the bytes of the partials from the cluster's other CTAs

Without split-K, CTAs are persistent. With it, between warpgroups or in a cluster, a CTA computes one tile.
"""

from typing import Any

import cutlass.cute as cute
from cutlass import Int32, Int64, const_expr

from dsv4.formats.weight_format import WEIGHT_BLOCK
from dsv4.kernels.common.control_flow import for_range, if_then, select
from dsv4.kernels.common.params import get_address
from dsv4.kernels.common.ptx import memory, sync
from dsv4.kernels.common.ptx.tma import get_tma_descriptor_address, make_tma_descriptor, prefetch_tma_descriptor
from dsv4.kernels.gemm.config import GemmLaunch
from dsv4.kernels.gemm.cta_context import (
    EMPTY,
    FULL,
    MBARRIER_ARRAY_BYTES,
    NUM_CONSUMER_WARPS,
    SPLIT_K_FULL,
    WEIGHT_PRODUCER_WARP,
    X_PRODUCER_WARP,
    join_cluster_barrier,
    make_cta_context,
)
from dsv4.kernels.gemm.params import GemmParams, make_16bit_signature, make_params
from dsv4.kernels.gemm.sm90.config import GemmSm90Config
from dsv4.kernels.gemm.sm90.mainloop import GemmConsumer
from dsv4.kernels.gemm.sm90.producer import GemmProducer


def _get_register_limits(config: GemmSm90Config) -> tuple[int, ...]:
    """Return the producer's and the consumer's `setmaxnreg`, or () if a uniform 168 (96 with two CTAs) is enough."""
    if config.ctas_per_sm == 1:
        return (40, 232) if config.tile_m * config.tile_shape.warpgroup_n_blocks > 128 else ()
    return (32, 104) if (config.tile_m, config.tile_n, config.stage_k_blocks) == (16, 128, 4) else ()


class GemmSm90:
    def __init__(self, config: GemmSm90Config) -> None:
        self.config, self.producer, self.consumer = config, GemmProducer(config), GemmConsumer(config)
        # `setmaxnreg` applies to whole warpgroups, so with it the producers' warpgroup has two idle warps.
        self.register_limits = _get_register_limits(config)

    @cute.jit
    def __call__(
        self,
        x: cute.Tensor,
        weights: cute.Tensor,
        scale_bias: cute.Tensor,
        token_scales: cute.Tensor,
        out: cute.Tensor,
        has_token_scales: Int32,
        num_splits: Int32,
        num_clusters: Int32,
        num_stages: Int32,
        stages_offset: Int32,
        smem_bytes: Int32,
        early_pdl_trigger: Int32,
        evict_first: Int32,
        stream: Any,
    ) -> None:
        tile, (m, n), num_k_blocks = self.config.tile_shape, out.shape, weights.shape[1]
        x_tma = make_tma_descriptor(
            x, (WEIGHT_BLOCK, m, num_k_blocks), (x.stride[0], WEIGHT_BLOCK), (WEIGHT_BLOCK, tile.m, tile.stage_k_blocks)
        )
        out_tma = make_tma_descriptor(out, (n, m), (n,), (WEIGHT_BLOCK, tile.m), store=True)
        scales_address = get_address(token_scales) * Int64(has_token_scales)
        params = make_params(tile, weights, scale_bias, scales_address, out, num_k_blocks, num_splits, tile.num_chunks)
        launch = GemmLaunch(
            num_splits, num_clusters, num_stages, stages_offset, smem_bytes, early_pdl_trigger, evict_first
        )
        self.kernel(x_tma, out_tma, params, launch).launch(
            grid=(num_splits, num_clusters, 1),
            block=(32 * NUM_CONSUMER_WARPS + (128 if self.register_limits else 64), 1, 1),
            cluster=(num_splits, 1, 1),
            smem=smem_bytes,
            stream=stream,
            use_pdl=True,
            min_blocks_per_mp=self.config.ctas_per_sm,
            preferred_smem_carveout=100,
        )

    def init_mbarriers(self, smem_base: Int32, warp_idx: Int32, launch: GemmLaunch) -> None:
        """A warp initializes mbarriers one at a time, so four warps each take one array of them."""
        offset = warp_idx * MBARRIER_ARRAY_BYTES
        with if_then(offset <= SPLIT_K_FULL), cute.arch.elect_one():
            arrival_count = select(
                offset == EMPTY, Int32(32 * NUM_CONSUMER_WARPS), select(offset == FULL, Int32(2), Int32(1))
            )
            with for_range(0, select(offset == SPLIT_K_FULL, Int32(2), launch.num_stages)) as i:
                sync.mbarrier_init(smem_base + offset + i * 8, arrival_count)
            sync.fence_mbarrier_init()

    @cute.kernel
    def kernel(self, x_tma: cute.CopyAtom, out_tma: cute.CopyAtom, params: GemmParams, launch: GemmLaunch) -> None:
        if launch.early_pdl_trigger != 0:
            sync.griddepcontrol_launch_dependents()
        warp_idx = cute.arch.make_warp_uniform(cute.arch.warp_idx())
        smem_base = cute.arch.make_warp_uniform(memory.get_smem_base())
        self.init_mbarriers(smem_base, warp_idx, launch)
        cta = make_cta_context(smem_base, warp_idx, params, self.config.tile_shape)
        if warp_idx == X_PRODUCER_WARP:
            prefetch_tma_descriptor(get_tma_descriptor_address(x_tma))
        if (warp_idx == WEIGHT_PRODUCER_WARP) & (cta.first_tile_idx < cta.num_tiles):
            with cute.arch.elect_one():
                self.producer.prefetch_first_tile(params, cta)
        cute.arch.sync_threads()

        if warp_idx >= NUM_CONSUMER_WARPS:
            if const_expr(self.register_limits):
                cute.arch.setmaxregister_decrease(self.register_limits[0])
            with join_cluster_barrier(launch):
                if warp_idx == WEIGHT_PRODUCER_WARP:
                    with cute.arch.elect_one():
                        self.producer.load_weights(params, launch, cta)
                if warp_idx == X_PRODUCER_WARP:
                    with cute.arch.elect_one():
                        self.producer.load_activations(get_tma_descriptor_address(x_tma), params, launch, cta)
        else:
            if const_expr(self.register_limits):
                cute.arch.setmaxregister_increase(self.register_limits[1])
            self.consumer.compute_tiles(get_tma_descriptor_address(out_tma), params, launch, cta)


def build(config: GemmSm90Config) -> tuple[GemmSm90, tuple[Any, ...]]:
    return GemmSm90(config), (*make_16bit_signature(config), *[Int32(0)] * len(GemmLaunch._fields))
