"""Fused RMS norm, RoPE, FP8 quantization and KV cache insert, for every architecture.

A warp handles one row of 512 channels: a head of q, or the token's kv after its last head. Lane l holds channels 8l to
8l + 7 of each half of the row. So eight lanes share a scale block, and the last eight hold the RoPE channels. There is
no shared memory and no barrier. The roofline bound is one read and one write of each row.
"""

import math
from collections.abc import Callable
from functools import reduce
from typing import Any, NamedTuple

import cutlass.cute as cute
from cutlass import BFloat16, Boolean, Float32, Int32, Int64, Uint8, Uint64

from dsv4.formats.kv_cache import E4M3_MAX, ENTRY_BYTES, HEAD_DIM, NOPE_DIM, ROPE_DIM, SCALE_BYTES, VALUE_BYTES
from dsv4.kernels.common.control_flow import if_else, if_then, select
from dsv4.kernels.common.params import (
    HeadsView,
    MatrixView,
    get_address,
    get_optional_address,
    make_contiguous_fake,
    make_strided_fake,
)
from dsv4.kernels.common.ptx import memory, sync
from dsv4.kernels.common.ptx.arith import (
    abs_f32,
    bitcast_to_b32,
    bitcast_to_f32,
    ceil_div_u32,
    divmod_u32,
    max_f32,
    min_f32,
    rsqrt_approx,
)
from dsv4.kernels.common.ptx.convert import pack_16x2, pack_e4m3x4, round_magnitude, unpack_16x2
from dsv4.kernels.common.ptx.warp import get_lane_idx, get_thread_idx
from dsv4.kernels.common.reduce import reduce_warp
from dsv4.kernels.elementwise.config import InsertConfig
from dsv4.kernels.elementwise.rms_norm import CHANNELS_PER_THREAD, load_norm_weights, sum_squares_warp

NUM_WARPS = 4
HALF_DIM = HEAD_DIM // 2
FIRST_ROPE_LANE = (NOPE_DIM - HALF_DIM) // CHANNELS_PER_THREAD
MAX_SPECULATIVE_ROWS = 4096
"""Later rows start after the previous kernel has finished, so loads before the PDL wait would only delay them."""


class InsertParams(NamedTuple):
    q: HeadsView
    out: HeadsView
    kv: MatrixView
    pages: Int64
    page_stride: Int64
    slots: Int64
    positions: Int64
    cos_sin_table: Int64
    kv_weight: Int64
    """The address of the RMS norm's weight, or 0 if kv is not normalized."""
    slot_count: Int64
    position_count: Int64
    page_size: Int32
    num_rows: Int32
    num_heads: Int32
    q_norm: Int32
    eps: Float32


def _is_in_range_u64(index: Int64, count: Int64) -> Boolean:
    return Uint64(index) < Uint64(count)


def _get_cos_sin_addresses(params: InsertParams, position: Int64) -> tuple[list[Int64], Boolean]:
    """Return the addresses of this lane's four cosines and four sines, and whether it should load them."""
    base_address = params.cos_sin_table + position * (4 * ROPE_DIM) + Int64((get_lane_idx() & 7) * 16)
    addresses = [base_address, base_address + 2 * ROPE_DIM]
    return addresses, (get_lane_idx() >= FIRST_ROPE_LANE) & _is_in_range_u64(position, params.position_count)


def _load_cos_sin(
    params: InsertParams, position: Int64, defaults: list[Float32], is_needed: Any = True
) -> list[Float32]:
    addresses, is_valid = _get_cos_sin_addresses(params, position)
    parts = (
        memory.load_global_or(address, defaults[4 * i : 4 * i + 4], is_valid & is_needed)
        for i, address in enumerate(addresses)
    )
    return [value for part in parts for value in part]


def _apply_rope(values: list[Float32], cos_sin: list[Float32]) -> list[Float32]:
    rotated: list[Float32] = []
    for a, b, cos, sin in zip(values[8::2], values[9::2], cos_sin[:4], cos_sin[4:], strict=True):
        rotated += a * cos - b * sin, b * cos + a * sin
    return values[:8] + [
        select(get_lane_idx() >= FIRST_ROPE_LANE, *pair) for pair in zip(rotated, values[8:], strict=True)
    ]


def _compute_scale_byte(values: list[Float32]) -> Int32:
    """The UE8M0 scale of eight lanes' scale block: 127 + ceil(log2(amax / 448)). The amax ignores NaNs."""
    amax = reduce_warp(max_f32, reduce(max_f32, map(abs_f32, values), Float32(1e-4)), (1, 2, 4))
    # 448 is 1.75 x 2^8, and the addition carries into the exponent exactly when the significand is above 1.75.
    return (bitcast_to_b32(amax) + 0x1FFFFF >> 23) - 8


def _convert_to_e4m3x4(values: list[Float32], has_hardware_cvt: bool) -> Int32:
    """Round four values to E4M3, and pack them into one word."""
    if has_hardware_cvt:
        return pack_e4m3x4(values)
    word = Int32(0)
    for i, value in enumerate(values):
        _, bits = round_magnitude(min_f32(abs_f32(value), E4M3_MAX), 3, 7)
        word |= select(abs_f32(value) >= 0.0, bits | bitcast_to_b32(value) >> 24 & 0x80, 0x7F) << 8 * i
    return word


class InsertKernel:
    def __init__(self, config: InsertConfig) -> None:
        self.config = config

    @cute.jit
    def __call__(self, *arguments: Any) -> None:
        self._parse_and_launch(*arguments)

    def _parse_and_launch(self, *arguments: Any) -> None:
        q, out, kv, pages, slots, positions, cos_sin_table, kv_weight, num_heads, q_norm, eps, stream = arguments
        params = InsertParams(
            HeadsView.from_tensor(q),
            HeadsView.from_tensor(out),
            MatrixView.from_tensor(kv),
            get_address(pages),
            Int64(pages.stride[0]),
            get_address(slots),
            get_address(positions),
            get_address(cos_sin_table),
            get_optional_address(kv_weight),
            Int64(pages.shape[0]) * Int64(pages.shape[1]),
            Int64(cos_sin_table.shape[0]),
            Int32(pages.shape[1]),
            Int32(kv.shape[0]) * (num_heads + 1),
            num_heads,
            q_norm,
            eps,
        )
        self.rope_and_insert(params).launch(
            grid=(ceil_div_u32(params.num_rows, NUM_WARPS), 1, 1),
            block=(32 * NUM_WARPS, 1, 1),
            min_blocks_per_mp=1,
            preferred_smem_carveout=100,  # Matches the adjacent kernels, so that it can share their SMs.
            stream=stream,
            use_pdl=self.config.is_hopper_or_later,
        )

    @cute.kernel
    def rope_and_insert(self, params: InsertParams) -> None:
        self._run_warp(params)

    def _run_warp(self, params: InsertParams) -> None:
        if self.config.is_hopper_or_later:
            sync.griddepcontrol_launch_dependents()
        row_idx = Int32(cute.arch.block_idx()[0]) * NUM_WARPS + (get_thread_idx() >> 5)
        with if_then(row_idx < params.num_rows):
            token_idx, head_idx = divmod_u32(row_idx, params.num_heads + 1)
            is_kv, token_offset = head_idx == params.num_heads, Int64(token_idx) * 8
            speculated_position = self._prefetch_and_wait(params, token_offset, is_kv, row_idx < MAX_SPECULATIVE_ROWS)
            source = select(is_kv, params.kv.get_row_address(token_idx), params.q.get_row_address(token_idx, head_idx))
            source += Int64(get_lane_idx() * 16)
            position = memory.load_global_b64_or(params.positions + token_offset, Int64(-1), True)
            slot = memory.load_global_b64_or(params.slots + token_offset, Int64(-1), is_kv)
            words = [word for half in (0, 2 * HALF_DIM) for word in memory.load_global(source + half, 4)]
            # The speculated position is nearly always correct, and then these loads overlap the row's.
            speculated_cos_sin = _load_cos_sin(params, speculated_position, [Float32(0)] * 8)

            # Called inside the branches. Any earlier, ptxas would wait for `position` before it loads the row.
            def resolve_cos_sin() -> list[Float32]:
                cos_sin = _load_cos_sin(params, position, speculated_cos_sin, position != speculated_position)
                return [
                    select(_is_in_range_u64(position, params.position_count), x, math.nan) for x in cos_sin[:4]
                ] + cos_sin[4:]

            if_else(
                is_kv,
                lambda: self._insert_kv(params, slot, words, resolve_cos_sin),
                lambda: self._store_q_head(
                    params, params.out.get_row_address(token_idx, head_idx), words, resolve_cos_sin()
                ),
            )

    def _prefetch_and_wait(
        self, params: InsertParams, token_offset: Int64, is_kv: Boolean, is_speculative: Boolean
    ) -> Int64:
        """Prefetch the small operands into L2, then do the PDL wait. Return the position read before the wait."""
        if not self.config.is_hopper_or_later:
            return Int64(-1)
        speculated_position = memory.load_global_b64_or(
            params.positions + token_offset, Int64(-1), is_speculative, relaxed=True
        )
        memory.prefetch_l2(params.slots + token_offset, predicate=is_kv & is_speculative)
        memory.prefetch_l2(
            params.kv_weight + Int64(get_lane_idx() * 64), predicate=is_kv & is_speculative & (params.kv_weight != 0)
        )
        addresses, is_valid = _get_cos_sin_addresses(params, speculated_position)
        for address in addresses:
            memory.prefetch_l2(address, predicate=is_valid)
        sync.griddepcontrol_wait()
        return speculated_position

    def _compute_inverse_rms(self, params: InsertParams, values: list[Float32], applies_norm: Boolean) -> Float32:
        return select(applies_norm, rsqrt_approx(sum_squares_warp(values) * (1 / HEAD_DIM) + params.eps), 1.0)

    def _store_q_head(
        self, params: InsertParams, destination: Int64, words: list[Int32], cos_sin: list[Float32]
    ) -> None:
        values = unpack_16x2(words)
        inverse_rms = self._compute_inverse_rms(params, values, params.q_norm != 0)
        words = pack_16x2([value * inverse_rms for value in _apply_rope(values, cos_sin)])
        for half in range(2):
            memory.store_global(
                destination + Int64(get_lane_idx() * 16) + 2 * HALF_DIM * half, words[4 * half : 4 * half + 4]
            )

    def _insert_kv(
        self, params: InsertParams, slot: Int64, words: list[Int32], resolve_cos_sin: Callable[[], list[Float32]]
    ) -> None:
        applies_norm, base_address = params.kv_weight != 0, params.kv_weight + Int64(get_lane_idx() * 32)
        weights = [
            value for half in (0, 4 * HALF_DIM) for value in load_norm_weights(base_address + half, applies_norm)
        ]
        values = unpack_16x2(words)
        inverse_rms = self._compute_inverse_rms(params, values, applies_norm)
        values = unpack_16x2(pack_16x2([x * inverse_rms * w for x, w in zip(values, weights, strict=True)]))
        rope = pack_16x2(_apply_rope(values, resolve_cos_sin())[8:])

        page_idx, row_idx = divmod_u32(Int32(slot), params.page_size)
        page_address, is_valid_slot = (
            params.pages + Int64(page_idx) * params.page_stride,
            _is_in_range_u64(slot, params.slot_count),
        )
        row_address = page_address + Int64(row_idx) * VALUE_BYTES
        scale_address = (
            page_address
            + Int64(params.page_size) * VALUE_BYTES
            + Int64(row_idx) * SCALE_BYTES
            + Int64(get_lane_idx() >> 3)
        )
        is_rope = get_lane_idx() >= FIRST_ROPE_LANE
        for half, is_nope in enumerate((Boolean(True), ~is_rope)):
            scale_byte = _compute_scale_byte(part := values[8 * half : 8 * half + 8])
            scaled = [value * bitcast_to_f32(254 - scale_byte << 23) for value in part]
            fp8_words = [_convert_to_e4m3x4(scaled[i : i + 4], self.config.is_hopper_or_later) for i in (0, 4)]
            memory.store_global(
                row_address + Int64(get_lane_idx() * 8) + HALF_DIM * half, fp8_words, predicate=is_valid_slot & is_nope
            )
            with if_then(is_valid_slot & (get_lane_idx() & 7 == 0)):
                memory.store_global_u8(scale_address + 4 * half, select(is_nope, scale_byte, 0))
            # Pages may be aligned to only 8 bytes.
            destination = row_address + Int64((get_lane_idx() & 7) * 16) + (NOPE_DIM + 8 * half)
            memory.store_global(destination, rope[2 * half : 2 * half + 2], predicate=is_valid_slot & is_rope)


def build(config: InsertConfig) -> tuple[InsertKernel, tuple[Any, ...]]:
    """An empty `kv_weight` disables the norm of kv."""
    tokens, num_heads = cute.sym_int(), cute.sym_int()
    q, out = (make_strided_fake(BFloat16, tokens, num_heads, HEAD_DIM, alignment=16) for _ in range(2))
    kv = make_strided_fake(BFloat16, tokens, HEAD_DIM, alignment=16)
    pages = make_strided_fake(Uint8, None, None, ENTRY_BYTES, alignment=8)
    slots, positions = (make_contiguous_fake(Int64, tokens, alignment=8) for _ in range(2))
    cos_sin_table, kv_weight = make_contiguous_fake(Float32, None, ROPE_DIM), make_contiguous_fake(Float32, None)
    return InsertKernel(config), (
        q,
        out,
        kv,
        pages,
        slots,
        positions,
        cos_sin_table,
        kv_weight,
        Int32(0),
        Int32(0),
        Float32(0),
    )
