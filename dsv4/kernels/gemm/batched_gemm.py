"""The batched BF16 GEMM of the output projection, for few tokens, on every architecture. It is memory-bound.

A CTA computes 16 outputs of one head group for 8 tokens. It loads all 128 KB of their weights before the PDL wait: half
into registers and half into shared memory. That leaves the SM enough capacity for the next GEMM to do the same.

Each of 8 warps takes 64 channels of every head. Weights and activations are loaded directly as MMA fragments, 16 bytes
per lane, which permutes the channels of both identically. The warps' accumulators are summed in a fixed order.

    shared memory   weights [head, chunk, thread], each read only by the thread that copied it | partials [thread]
"""

from itertools import product
from typing import Any, NamedTuple

import cutlass.cute as cute
from cutlass import BFloat16, Float32, Int32, Int64

from dsv4.formats.kv_cache import HEAD_DIM
from dsv4.kernels.common.control_flow import if_then
from dsv4.kernels.common.params import get_address, make_contiguous_fake
from dsv4.kernels.common.ptx import memory, sync
from dsv4.kernels.common.ptx.arith import ceil_div_u32, min_s32
from dsv4.kernels.common.ptx.convert import pack_pair
from dsv4.kernels.common.ptx.mma import mma_sync
from dsv4.kernels.common.ptx.warp import get_lane_idx, get_thread_idx
from dsv4.kernels.common.smem_allocator import SmemAllocator
from dsv4.kernels.gemm.config import BATCHED_TILE_M, BATCHED_TILE_N, GROUP_HEADS, BatchedGemmConfig

NUM_THREADS = 256
K = GROUP_HEADS * HEAD_DIM
HEADS_IN_REGISTERS = 4
CHUNK_OFFSETS = (0, 2 * K, 64, 2 * K + 64)
"""The byte offsets of a lane's four loads of a head's weights: two rows, in two halves of the warp's channels."""

_smem = SmemAllocator()
SMEM_WEIGHTS = _smem.allocate_bytes((GROUP_HEADS - HEADS_IN_REGISTERS) * len(CHUNK_OFFSETS) * NUM_THREADS * 16)
SMEM_PARTIALS = _smem.allocate_bytes(NUM_THREADS * 16)


class BatchedGemmParams(NamedTuple):
    x: Int64
    weight: Int64
    out: Int64
    m: Int32
    num_groups: Int32
    n: Int32


class BatchedGemm:
    def __init__(self, config: BatchedGemmConfig) -> None:
        self.config = config

    @cute.jit
    def __call__(self, x: cute.Tensor, weight: cute.Tensor, out: cute.Tensor, stream: Any) -> None:
        params = BatchedGemmParams(
            get_address(x), get_address(weight), get_address(out), x.shape[0], x.shape[1], out.shape[2]
        )
        self.grouped_projection(params).launch(
            grid=(ceil_div_u32(params.m, BATCHED_TILE_M), params.n // BATCHED_TILE_N, params.num_groups),
            block=(NUM_THREADS, 1, 1),
            smem=_smem.size,
            min_blocks_per_mp=2,
            preferred_smem_carveout=100,
            stream=stream,
            use_pdl=self.config.use_pdl,
        )

    @cute.kernel
    def grouped_projection(self, params: BatchedGemmParams) -> None:
        self._compute_tile(params)

    def _compute_tile(self, params: BatchedGemmParams) -> None:
        m_tile, n_tile, group_idx = map(Int32, cute.arch.block_idx())
        n_idx, m_start = n_tile * BATCHED_TILE_N + 2 * (get_lane_idx() >> 2), m_tile * BATCHED_TILE_M
        channel_offset = Int64((get_thread_idx() >> 5) * 128 + (get_lane_idx() & 3) * 16)
        weights = self._load_weights(params.weight + Int64(group_idx * params.n + n_idx) * (2 * K) + channel_offset)
        # Lanes past the last token repeat it, and their outputs are not stored.
        m_idx = min_s32(m_start + (get_lane_idx() >> 2), params.m - 1)
        x_address = params.x + Int64(m_idx * params.num_groups + group_idx) * (2 * K) + channel_offset
        if self.config.use_pdl:
            sync.griddepcontrol_wait()
            sync.griddepcontrol_launch_dependents()
        self._reduce_and_store(params, self._run_mainloop(weights, x_address), m_start, group_idx * params.n + n_idx)

    def _get_chunk_address(self, head_idx: int, chunk_idx: int) -> Int32:
        offset = SMEM_WEIGHTS + ((head_idx - HEADS_IN_REGISTERS) * len(CHUNK_OFFSETS) + chunk_idx) * NUM_THREADS * 16
        return memory.get_smem_base() + get_thread_idx() * 16 + offset

    def _load_weights(self, address: Int64) -> list[list[list[Int32]]]:
        """Return the first heads' weights as [head, chunk, word], and start copying the rest to shared memory."""
        head_addresses = [address + 2 * HEAD_DIM * head_idx for head_idx in range(GROUP_HEADS)]
        weights = [
            [memory.load_global_streaming(head_address + offset) for offset in CHUNK_OFFSETS]
            for head_address in head_addresses[:HEADS_IN_REGISTERS]
        ]
        for head_idx, (chunk_idx, offset) in product(range(HEADS_IN_REGISTERS, GROUP_HEADS), enumerate(CHUNK_OFFSETS)):
            target = self._get_chunk_address(head_idx, chunk_idx)
            memory.cp_async(target, head_addresses[head_idx] + offset, 16, policy=memory.EVICT_FIRST)
        memory.cp_async_commit_group()
        return weights

    def _run_mainloop(self, weights: list[list[list[Int32]]], x_address: Int64) -> list[Float32]:
        x: list[list[list[Int32]]] = []
        acc = [Float32(0)] * 4
        for head_idx in range(GROUP_HEADS):
            # Each finished head frees the registers for two more heads of activations.
            for next_head in range(len(x), min(HEADS_IN_REGISTERS + 2 * head_idx, GROUP_HEADS)):
                x.append([memory.load_global(x_address + 2 * HEAD_DIM * next_head + half, 4) for half in (0, 64)])
            if head_idx == HEADS_IN_REGISTERS:
                memory.cp_async_wait_group()
            if head_idx >= HEADS_IN_REGISTERS:
                addresses = (self._get_chunk_address(head_idx, i) for i in range(len(CHUNK_OFFSETS)))
                weights = [*weights, [memory.load_shared(address, 4) for address in addresses]]
            for half, i in product(range(2), (0, 2)):
                even, odd = weights[head_idx][2 * half : 2 * half + 2]
                acc = mma_sync(acc, [even[i], odd[i], even[i + 1], odd[i + 1]], x[head_idx][half][i : i + 2])
        return acc

    def _reduce_and_store(self, params: BatchedGemmParams, acc: list[Float32], m_start: Int32, column: Int32) -> None:
        """A lane holds two tokens of output `column`, and then of the next column."""
        address = memory.get_smem_base() + SMEM_PARTIALS + get_thread_idx() * 16
        memory.store_shared(address, acc)
        sync.barrier_sync(0, NUM_THREADS)
        with if_then(get_thread_idx() < 32):
            partials = [memory.load_shared(address + warp * 32 * 16, 4, Float32) for warp in range(NUM_THREADS // 32)]
            total = [sum(values) for values in zip(*partials, strict=True)]
            for parity in range(2):
                m_idx = m_start + 2 * (get_lane_idx() & 3) + parity
                target = params.out + 2 * (Int64(m_idx) * Int64(params.num_groups * params.n) + Int64(column))
                memory.store_global(target, [pack_pair(total[parity], total[parity + 2])], predicate=m_idx < params.m)


def build(config: BatchedGemmConfig) -> tuple[BatchedGemm, tuple[Any, ...]]:
    m, num_groups, n = cute.sym_int(), cute.sym_int(), cute.sym_int(divisibility=BATCHED_TILE_N)
    shapes = (m, num_groups, K), (num_groups, n, K), (m, num_groups, n)
    return BatchedGemm(config), tuple(make_contiguous_fake(BFloat16, *shape) for shape in shapes)
