"""The GEMM on `mma.sync` and `cp.async`, with the sm90 kernel's weight layout, dequantization and epilogue arithmetic.

A CTA computes one tile over all of K, so there is no workspace. Small batches fill the GPU with tiles as narrow as
N = 16, whose eight warps split K. The roofline is the weights' memory traffic, then the rate of `mma.sync`.

    shared memory   stages of [K block, token, 128 swizzled bytes] | [K block, slice] values | [K block, slice] scales
    each stage      one barrier, before its last k-step: the next stage has arrived, and this one may be refilled
    epilogue        the warps' partial accumulators pass through the stages' memory, and are summed in warp order
"""

from collections.abc import Iterator
from itertools import chain
from typing import Any, NamedTuple

import cutlass.cute as cute
from cutlass import Float32, Int32, Int64

from dsv4.formats.weight_format import WEIGHT_BLOCK
from dsv4.kernels.common.control_flow import Register, RegisterArray, for_range, if_then, select
from dsv4.kernels.common.params import get_address
from dsv4.kernels.common.ptx import memory
from dsv4.kernels.common.ptx.arith import divmod_u32
from dsv4.kernels.common.ptx.convert import mul_16x2_by_fma
from dsv4.kernels.common.ptx.mma import mma_sync
from dsv4.kernels.gemm.config import ACC_FRAGMENT_BYTES, TileShape
from dsv4.kernels.gemm.epilogue import GemmEpilogue, load_scale_bias
from dsv4.kernels.gemm.operands import WEIGHT_OPERANDS
from dsv4.kernels.gemm.params import GemmParams, make_16bit_signature, make_params
from dsv4.kernels.gemm.sm80.config import NUM_WARPS, SLICE_N, GemmSm80Config
from dsv4.kernels.gemm.tile_scheduler import get_tile_coord

NUM_THREADS = 32 * NUM_WARPS
CHUNK_BYTES = 16
MAX_REDUCED_FRAGMENTS = 16
"""For each warp in one pass of the reduction, which then takes 64 KB."""
UNIT_TILE = TileShape(m=8, n=WEIGHT_BLOCK, stage_k_blocks=1)
"""With this shape, tile coordinates count M fragments and N tiles, and the epilogue handles one fragment a call."""


class ChunkCopy(NamedTuple):
    """A 16-byte `cp.async` that this thread issues for every stage."""

    stage_offset: Int32
    source: Int64
    k_block_stride: int
    end_k_block: Int32
    """Stages that start at this K block or later are filled with zeros."""
    predicate: Any


class GemmSm80Cta:
    """One thread's part in the computation of a tile."""

    def __init__(self, config: GemmSm80Config, params: GemmParams) -> None:
        self.config, self.params, self.smem_base = config, params, memory.get_smem_base()
        self.operand = WEIGHT_OPERANDS[config.weight_format]
        self.epilogue = GemmEpilogue(UNIT_TILE, config.dtype, config.weight_format.dequant_scale)
        self.tile_slices, self.warp_slices = config.tile_n // SLICE_N, config.warp_n // SLICE_N
        self.m_fragments = config.tile_shape.m_fragments
        self.thread_idx = Int32(cute.arch.thread_idx()[0])
        warp_idx, self.lane_idx = cute.arch.make_warp_uniform(self.thread_idx >> 5), self.thread_idx & 31
        self.n_warp_idx, self.k_warp_idx = divmod_u32(warp_idx, config.k_warps)
        coord = get_tile_coord(Int32(cute.arch.block_idx()[0]), params, UNIT_TILE)
        self.m_start, self.first_slice = coord.m_start * self.m_fragments, coord.n_block * self.tile_slices

    def iterate_chunks(self, num_chunks: int) -> Iterator[tuple[Int32, Any]]:
        """Yield this thread's chunk indices, each with its bounds predicate or None."""
        for first in range(0, num_chunks, NUM_THREADS):
            is_full_round = first + NUM_THREADS <= num_chunks
            yield self.thread_idx + first, None if is_full_round else self.thread_idx < num_chunks - first

    def iterate_x_copies(self, x: Int64, stride_bytes: Int64) -> Iterator[ChunkCopy]:
        config, params = self.config, self.params
        for index, predicate in self.iterate_chunks(config.values_offset // CHUNK_BYTES):
            row, chunk_idx = divmod_u32(index, 8 * config.stage_k_blocks)
            k_block, m_idx = chunk_idx >> 3, self.m_start + row
            offset = (k_block * config.tile_m + row) * 128 + ((chunk_idx ^ row) & 7) * CHUNK_BYTES
            end_k_block = select(m_idx < params.m, params.num_k_blocks - k_block, 0)
            source = x + Int64(m_idx) * stride_bytes + Int64(chunk_idx * CHUNK_BYTES)
            yield ChunkCopy(offset, source, 2 * WEIGHT_BLOCK, end_k_block, predicate)

    def iterate_weight_copies(self, stage_offset: int, block_offset: int, slice_bytes: int) -> Iterator[ChunkCopy]:
        """Yield the copies of either the values or the scales."""
        params, block_bytes = self.params, self.config.weight_format.block_bytes
        for index, predicate in self.iterate_chunks(self.config.stage_slices * slice_bytes // CHUNK_BYTES):
            stage_slice, chunk_idx = divmod_u32(index, slice_bytes // CHUNK_BYTES)
            k_block, tile_slice = divmod_u32(stage_slice, self.tile_slices)
            n_block, block_slice = divmod_u32(self.first_slice + tile_slice, WEIGHT_BLOCK // SLICE_N)
            source = params.weights + Int64(n_block * params.num_k_blocks + k_block) * block_bytes
            source += Int64(block_offset + block_slice * slice_bytes + chunk_idx * CHUNK_BYTES)
            end_k_block = select(n_block < params.num_n_blocks, params.num_k_blocks - k_block, 0)
            yield ChunkCopy(stage_offset + index * CHUNK_BYTES, source, block_bytes, end_k_block, predicate)

    def load_stage(self, copies: list[ChunkCopy], stage: Int32, k_block: Int32) -> None:
        for copy in copies:
            source = copy.source + Int64(k_block) * copy.k_block_stride
            memory.cp_async(
                stage + copy.stage_offset, source, 16, k_block < copy.end_k_block, copy.predicate, prefetch_bytes=128
            )
        memory.cp_async_commit_group()

    def load_operands(self, stage: Int32, step_idx: int, words: list[Int32]) -> tuple[list[Int32], list[Int32]]:
        """Return this warp's packed weights and B fragments for a k-step. Odd k-steps reuse the weights in `words`."""
        config, operand, lane_idx = self.config, self.operand, self.lane_idx
        half_idx, first_k_block = self.k_warp_idx & 1, self.k_warp_idx >> 1
        k_block, k_step = step_idx // 2 * (config.k_warps // 2), step_idx % 2
        if k_step == 0:
            value_bytes, scale_bytes, words = config.slice_value_bytes, config.slice_scale_bytes, []
            first = first_k_block * self.tile_slices + self.n_warp_idx * self.warp_slices
            addresses = (
                stage + operand.get_half_value_offset(config.values_offset + first * value_bytes, lane_idx, half_idx),
                stage + operand.get_half_scale_offset(config.scales_offset + first * scale_bytes, lane_idx, half_idx),
            )
            for i in range(k_block * self.tile_slices, k_block * self.tile_slices + self.warp_slices):
                words += operand.load_half_block(addresses, i * value_bytes, i * scale_bytes)
        row = first_k_block * config.tile_m + (lane_idx & 7) + (lane_idx >> 4) * (8 if self.m_fragments > 1 else 0)
        x = stage + (row * 128 + ((half_idx * 4 + k_step * 2 + (lane_idx >> 3 & 1)) ^ (lane_idx & 7)) * CHUNK_BYTES)
        x_addresses = (x + (k_block * config.tile_m + 8 * i) * 128 for i in range(0, self.m_fragments, 2))
        return words, list(chain(*(memory.ldmatrix(address, min(4, 2 * self.m_fragments)) for address in x_addresses)))

    def issue_mmas(self, acc: list[Float32], k_step: int, words: list[Int32], x_fragments: list[Int32]) -> None:
        dtype, words_per_slice = self.config.dtype, len(words) // self.warp_slices
        for slice_idx in range(self.warp_slices):
            slice_words = words[slice_idx * words_per_slice : (slice_idx + 1) * words_per_slice]
            fragment = self.operand.dequantize_fragment(slice_words, k_step, dtype, mul_16x2_by_fma)
            for i in range(self.m_fragments):
                start = 4 * (slice_idx * self.m_fragments + i)
                acc[start : start + 4] = mma_sync(
                    acc[start : start + 4], fragment, x_fragments[2 * i : 2 * i + 2], dtype
                )

    def run_mainloop(self, x: Int64, stride_bytes: Int64) -> list[Float32]:
        """Each k-step's operands are loaded during the previous k-step, also across stages."""
        config, num_steps = self.config, 4 * self.config.stage_k_blocks // self.config.k_warps
        copies = [
            *self.iterate_weight_copies(config.values_offset, 0, config.slice_value_bytes),
            *self.iterate_weight_copies(
                config.scales_offset, config.weight_format.block_value_bytes, config.slice_scale_bytes
            ),
            *self.iterate_x_copies(x, stride_bytes),
        ]
        with for_range(0, config.num_stages) as stage_idx:
            self.load_stage(copies, self.smem_base + stage_idx * config.stage_bytes, stage_idx * config.stage_k_blocks)
        memory.cp_async_wait_group(config.num_stages - 1)
        cute.arch.sync_threads()
        last_stage = self.smem_base + (config.num_stages - 1) * config.stage_bytes
        accumulator = RegisterArray([Float32(0)] * (4 * self.warp_slices * self.m_fragments))
        next_stage = Register(self.smem_base)
        next_words, next_x_fragments = map(RegisterArray, self.load_operands(self.smem_base, 0, []))
        with for_range(0, self.params.num_k_blocks, config.stage_k_blocks) as k_block:
            acc, stage, operands = accumulator.get(), next_stage.value, (next_words.get(), next_x_fragments.get())
            for step_idx in range(1, num_steps):
                current, operands = operands, self.load_operands(stage, step_idx, operands[0])
                self.issue_mmas(acc, (step_idx - 1) % 2, *current)
            memory.cp_async_wait_group(config.num_stages - 2)
            cute.arch.sync_threads()
            next_stage.value = select(stage == last_stage, self.smem_base, stage + config.stage_bytes)
            words, x_fragments = self.load_operands(next_stage.value, 0, [])
            self.issue_mmas(acc, 1, *operands)
            self.load_stage(copies, stage, k_block + config.num_stages * config.stage_k_blocks)
            for registers, values in (accumulator, acc), (next_words, words), (next_x_fragments, x_fragments):
                registers.set(values)
        memory.cp_async_wait_group()
        return accumulator.get()

    def reduce_and_store(self, acc: list[Float32], first_fragment: int) -> None:
        """Sum `acc`, each warp's fragments from `first_fragment` on, over the warps that split K, and store it."""
        params, k_warps, count = self.params, self.config.k_warps, len(acc) // 4
        owned_fragments = []
        for index in (self.k_warp_idx + i for i in range(0, count, k_warps)):
            slice_idx, m_fragment = divmod_u32(first_fragment + index, self.m_fragments)
            n_start = (self.first_slice + self.n_warp_idx * self.warp_slices + slice_idx) * SLICE_N
            scale_bias = load_scale_bias(n_start + (self.lane_idx >> 2) * 2, params)
            owned_fragments.append((index, self.m_start + 8 * m_fragment, n_start, scale_bias))
        smem_partials = self.smem_base + self.n_warp_idx * (k_warps * count * ACC_FRAGMENT_BYTES) + self.lane_idx * 16
        cute.arch.sync_threads()
        for i in range(count):
            memory.store_shared(
                smem_partials + (self.k_warp_idx * count + i) * ACC_FRAGMENT_BYTES, acc[4 * i : 4 * i + 4]
            )
        cute.arch.sync_threads()
        for index, m_start, n_start, scale_bias in owned_fragments:
            with if_then(count % k_warps == 0 or index < count):
                addresses = (smem_partials + (warp * count + index) * ACC_FRAGMENT_BYTES for warp in range(k_warps))
                partials = [memory.load_shared(address, 4, Float32) for address in addresses]
                total = RegisterArray([sum(rest, first) for first, *rest in zip(*partials, strict=True)])
                with if_then(params.token_scales != 0):
                    total.set(self.epilogue.apply_token_scales(total.get(), m_start, params, self.lane_idx))
                values = self.epilogue.apply_scale_bias(total.get(), scale_bias, True)
                self.epilogue.store_fragments(values, m_start, n_start, params, self.lane_idx)

    def compute_tile(self, x: Int64, stride_bytes: Int64) -> None:
        acc = self.run_mainloop(x, stride_bytes)
        for first in range(0, len(acc) // 4, MAX_REDUCED_FRAGMENTS):
            self.reduce_and_store(acc[4 * first : 4 * (first + MAX_REDUCED_FRAGMENTS)], first)


class GemmSm80:
    def __init__(self, config: GemmSm80Config) -> None:
        self.config, self.smem_bytes = config, config.num_stages * config.stage_bytes
        assert config.num_stages >= 3
        assert 2 * config.stage_k_blocks % config.k_warps == 0 == config.k_warps % 2
        num_fragments = min(config.warp_n // SLICE_N * config.tile_shape.m_fragments, MAX_REDUCED_FRAGMENTS)
        assert NUM_WARPS * num_fragments * ACC_FRAGMENT_BYTES <= self.smem_bytes

    @cute.jit
    def __call__(
        self,
        x: cute.Tensor,
        weights: cute.Tensor,
        scale_bias: cute.Tensor,
        token_scales: cute.Tensor,
        out: cute.Tensor,
        has_token_scales: Int32,
        stream: Any,
    ) -> None:
        scales_address = get_address(token_scales) * Int64(has_token_scales)
        params = make_params(self.config.tile_shape, weights, scale_bias, scales_address, out, weights.shape[1])
        self.kernel(get_address(x), Int64(x.stride[0]) * 2, params).launch(
            grid=(params.num_m_tiles * params.num_n_tiles, 1, 1),
            block=(NUM_THREADS, 1, 1),
            smem=self.smem_bytes,
            stream=stream,
            min_blocks_per_mp=self.config.ctas_per_sm,
            preferred_smem_carveout=100,
        )

    @cute.kernel
    def kernel(self, x: Int64, stride_bytes: Int64, params: GemmParams) -> None:
        GemmSm80Cta(self.config, params).compute_tile(x, stride_bytes)


def build(config: GemmSm80Config) -> tuple[GemmSm80, tuple[Any, ...]]:
    return GemmSm80(config), make_16bit_signature(config)
