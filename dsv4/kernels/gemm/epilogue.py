"""The GEMM's epilogue: scales, bias, the split-K reduction and the output store.

An accumulator is a flat list of fragments, ordered by N block and then along M. Of each fragment, lane 4g + t holds
(n, m) = (2g, 2t), (2g, 2t + 1), (2g + 1, 2t) and (2g + 1, 2t + 1).

With split-K, every split scales its partial accumulator and the first adds the bias. Each chunk is then sent to the CTA
that owns it, which sums the partials in a fixed order. The result is deterministic and needs no workspace.
"""

from functools import partial

import cutlass
import cutlass.cute as cute
from cutlass import Float32, Int32, Int64, const_expr, range_constexpr

from dsv4.formats.weight_format import WEIGHT_BLOCK
from dsv4.kernels.common.control_flow import if_else, if_then, select
from dsv4.kernels.common.ptx import memory, sync
from dsv4.kernels.common.ptx.arith import div_u32, min_s32
from dsv4.kernels.common.ptx.convert import pack_pair
from dsv4.kernels.common.ptx.tma import bulk_wait_group_read, tma_store
from dsv4.kernels.gemm.config import ACC_FRAGMENT_BYTES, HEADER_BYTES, GemmLaunch, TileShape
from dsv4.kernels.gemm.cta_context import NUM_CONSUMER_WARPS, SPLIT_K_FULL, GemmCtaContext, get_warpgroup_coord
from dsv4.kernels.gemm.params import GemmParams
from dsv4.kernels.gemm.tile_scheduler import TileCoord

CONSUMER_BARRIER, FIRST_WARPGROUP_BARRIER = 1, 2


def load_scale_bias(n_idx: Int32, params: GemmParams) -> list[Float32]:
    """Load the scale and bias of weight rows `n_idx` and `n_idx + 1`, clamped to the padded N."""
    clamped_idx = min_s32(n_idx, params.num_n_blocks * WEIGHT_BLOCK - 2)
    return memory.load_global(params.scale_bias + Int64(clamped_idx) * 8, 4, Float32)


def _store_chunk(fragments: list[list[Float32]], address: Int32) -> None:
    for i, fragment in enumerate(fragments):
        memory.store_shared(address + i * ACC_FRAGMENT_BYTES, fragment)


def _send_chunk(fragments: list[list[Float32]], address: Int32, cta_rank: Int32, cta: GemmCtaContext) -> None:
    remote, mbarrier = memory.mapa(address, cta_rank), memory.mapa(cta.smem_base + SPLIT_K_FULL, cta_rank)
    for i, fragment in enumerate(fragments):
        memory.st_async(remote + i * ACC_FRAGMENT_BYTES, fragment, mbarrier)


def _accumulate_chunk(acc: list[Float32], address: Int32) -> list[Float32]:
    fragments = (memory.load_shared(address + i * ACC_FRAGMENT_BYTES, 4, Float32) for i in range(len(acc) // 4))
    return [a + b for a, b in zip(acc, (value for fragment in fragments for value in fragment), strict=True)]


class GemmEpilogue:
    def __init__(self, tile: TileShape, dtype: str, acc_scale: float, use_tma_store: bool = False) -> None:
        """`acc_scale` multiplies the accumulator, together with each weight row's scale."""
        self.tile, self.dtype, self.acc_scale, self.use_tma_store = tile, dtype, acc_scale, use_tma_store
        self.chunks_per_n_block = tile.m_fragments // tile.chunk_fragments

    def get_warp_n_start(self, coord: TileCoord, cta: GemmCtaContext) -> Int32:
        """Return this warp's first output column. Those of its further N blocks follow at a stride of 64."""
        return (coord.n_block + get_warpgroup_coord(cta, self.tile).n_block) * WEIGHT_BLOCK + (cta.warp_idx & 3) * 16

    def load_thread_scale_bias(self, coord: TileCoord, params: GemmParams, cta: GemmCtaContext) -> list[Float32]:
        """Load the scale and bias of each of this thread's output columns."""
        n_idx = self.get_warp_n_start(coord, cta) + (cta.lane_idx >> 2) * 2
        n_blocks = range(self.tile.warpgroup_n_blocks)
        return [value for n_block in n_blocks for value in load_scale_bias(n_idx + n_block * WEIGHT_BLOCK, params)]

    @cute.jit
    def store_tile(
        self,
        acc: list[Float32],
        scale_bias: list[Float32],
        coord: TileCoord,
        out_descriptor: Int64,
        params: GemmParams,
        launch: GemmLaunch,
        cta: GemmCtaContext,
    ) -> None:
        tile = self.tile
        partials_alias_stages = launch.stages_offset == HEADER_BYTES
        if (launch.num_splits > 1) & partials_alias_stages:
            sync.cluster_arrive(relaxed=True)
        if params.token_scales != 0:
            acc = self.apply_token_scales(acc, coord.m_start, params, cta.lane_idx)
        partial_idx = cta.split_idx * tile.k_warpgroups + get_warpgroup_coord(cta, tile).k_idx
        acc = self.apply_scale_bias(acc, scale_bias, partial_idx == 0)
        if const_expr(tile.k_warpgroups > 1) or launch.num_splits > 1:
            if (launch.num_splits > 1) & partials_alias_stages:
                sync.cluster_wait()
            elif partials_alias_stages:
                sync.barrier_sync(CONSUMER_BARRIER, 32 * NUM_CONSUMER_WARPS)
            self.scatter_partials(acc, partial_idx, params, cta)
            self.reduce_partials(coord, params, launch, cta)
        elif const_expr(self.use_tma_store):
            self.store_with_tma(acc, coord, out_descriptor, cta)
        else:
            assert tile.warpgroup_n_blocks == 1
            self.store_fragments(acc, coord.m_start, self.get_warp_n_start(coord, cta), params, cta.lane_idx)

    def apply_token_scales(
        self, acc: list[Float32], m_start: Int32, params: GemmParams, lane_idx: Int32
    ) -> list[Float32]:
        acc, m_fragments = list(acc), self.tile.m_fragments
        for fragment_idx in range(m_fragments):
            for parity in range(2):
                m_idx = min_s32(m_start + (lane_idx & 3) * 2 + (8 * fragment_idx + parity), params.m - 1)
                (scale,) = memory.load_global(params.token_scales + Int64(m_idx) * 4, 1, Float32)
                for i in range(4 * fragment_idx + parity, len(acc), 4 * m_fragments):
                    acc[i], acc[i + 2] = acc[i] * scale, acc[i + 2] * scale
        return acc

    def apply_scale_bias(
        self, acc: list[Float32], scale_bias: list[Float32], add_bias: cutlass.Boolean
    ) -> list[Float32]:
        scales = [scale * self.acc_scale for scale in scale_bias[::2]]
        biases = [select(add_bias, bias, Float32(0)) for bias in scale_bias[1::2]]
        columns = [i // (4 * self.tile.m_fragments) * 2 + i // 2 % 2 for i in range(len(acc))]
        return [value * scales[column] + biases[column] for value, column in zip(acc, columns, strict=True)]

    def store_fragments(
        self, values: list[Float32], m_start: Int32, n_start: Int32, params: GemmParams, lane_idx: Int32
    ) -> None:
        """Store directly to global memory. The warp writes a whole 32-byte sector for each token."""
        m_idx, n_idx = m_start + (lane_idx & 3) * 2, n_start + (lane_idx >> 2) * 2
        stride_bytes = Int64(params.n) * 2
        address = params.out + Int64(m_idx) * stride_bytes + Int64(n_idx) * 2
        remaining_m = select(n_idx < params.n, params.m - m_idx, Int32(0))
        for i in range(len(values) // 4):
            for parity in range(2):
                pair = pack_pair(values[4 * i + parity], values[4 * i + parity + 2], self.dtype)
                m_offset = 8 * i + parity
                memory.store_global(address + stride_bytes * m_offset, [pair], predicate=remaining_m > m_offset)

    def store_with_tma(self, acc: list[Float32], coord: TileCoord, out_descriptor: Int64, cta: GemmCtaContext) -> None:
        tile, warp_idx, lane_idx = self.tile, cta.warp_idx, cta.lane_idx
        first_n_block = get_warpgroup_coord(cta, tile).n_block
        staging = cta.smem_base + HEADER_BYTES + first_n_block * tile.x_block_bytes
        bulk_wait_group_read()
        sync.barrier_sync(FIRST_WARPGROUP_BARRIER + (warp_idx >> 2), 128)
        for parity in range(2):
            row = (lane_idx & 3) * 2 + parity
            address = staging + row * 128 + (((warp_idx & 3) * 2 + (lane_idx >> 4)) ^ row) * 16 + (lane_idx & 12)
            for i in range(len(acc) // 4):
                pair = pack_pair(acc[4 * i + parity], acc[4 * i + parity + 2], self.dtype)
                memory.store_shared(address + i * 1024, [pair])
        sync.fence_async_shared()
        sync.barrier_sync(FIRST_WARPGROUP_BARRIER + (warp_idx >> 2), 128)
        with if_then(((warp_idx & 3) == 0) & (lane_idx == 0)):
            for n_block in range(tile.warpgroup_n_blocks):
                n_start = (coord.n_block + first_n_block + n_block) * WEIGHT_BLOCK
                tma_store(out_descriptor, (n_start, coord.m_start), staging + n_block * tile.x_block_bytes)

    def scatter_partials(self, acc: list[Float32], partial_idx: Int32, params: GemmParams, cta: GemmCtaContext) -> None:
        """Send each chunk to its owner's shared memory, whose layout is [partial, chunk, fragment, lane]."""
        tile, chunks_per_split = self.tile, params.chunks_per_split
        first_n_block = get_warpgroup_coord(cta, tile).n_block
        partials = cta.smem_base + HEADER_BYTES + partial_idx * chunks_per_split * tile.chunk_bytes + cta.lane_idx * 16
        for i in range(tile.warpgroup_n_blocks * self.chunks_per_n_block):
            n_block, m_chunk = divmod(i, self.chunks_per_n_block)
            chunk_idx = ((first_n_block + n_block) * 4 + (cta.warp_idx & 3)) * self.chunks_per_n_block + m_chunk
            owner = chunk_idx * params.chunks_per_split_reciprocal >> 16
            address = partials + (chunk_idx - owner * chunks_per_split) * tile.chunk_bytes
            fragments = [
                acc[4 * j : 4 * j + 4] for j in range(tile.chunk_fragments * i, tile.chunk_fragments * (i + 1))
            ]
            store_local = partial(_store_chunk, fragments, address)
            if_else(owner == cta.split_idx, store_local, partial(_send_chunk, fragments, address, owner, cta))

    @cute.jit
    def reduce_partials(self, coord: TileCoord, params: GemmParams, launch: GemmLaunch, cta: GemmCtaContext) -> None:
        """Sum and store the chunks that this CTA owns. With `for_range`, ptxas allocates registers differently."""
        tile = self.tile
        first_chunk = min_s32(cta.split_idx * params.chunks_per_split, tile.num_chunks)
        num_chunks = min_s32(tile.num_chunks - first_chunk, params.chunks_per_split)
        remote_bytes = num_chunks * (launch.num_splits - 1) * (tile.k_warpgroups * tile.chunk_bytes)
        sync.mbarrier_arrive_expect_tx(
            cta.smem_base + SPLIT_K_FULL, remote_bytes, predicate=(cta.warp_idx == 0) & (cta.lane_idx == 0)
        )
        sync.barrier_sync(CONSUMER_BARRIER, 32 * NUM_CONSUMER_WARPS)
        sync.mbarrier_wait(cta.smem_base + SPLIT_K_FULL, 0)
        for i in cutlass.range(cta.warp_idx, num_chunks, NUM_CONSUMER_WARPS, unroll=1):
            total = [Float32(0)] * (4 * tile.chunk_fragments)
            address = cta.smem_base + HEADER_BYTES + i * tile.chunk_bytes + cta.lane_idx * 16
            for _split_idx in cutlass.range(launch.num_splits, unroll=1):
                for _k_idx in range_constexpr(tile.k_warpgroups):
                    total = _accumulate_chunk(total, address)
                    address += params.chunks_per_split * tile.chunk_bytes
            n_slice = div_u32(first_chunk + i, self.chunks_per_n_block)
            m_start = coord.m_start + (first_chunk + i - n_slice * self.chunks_per_n_block) * (8 * tile.chunk_fragments)
            self.store_fragments(total, m_start, coord.n_block * WEIGHT_BLOCK + n_slice * 16, params, cta.lane_idx)
