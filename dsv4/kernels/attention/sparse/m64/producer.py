"""The producer warpgroup. A warp has 16 rows of each step, and lanes i and i + 16 both handle row i.

Each iteration locates one tile, copies the previous one and, for FP8, dequantizes the one before that. Locating a row
takes two dependent loads, an index and then a page, so each overlaps half of an iteration.
"""

from collections.abc import Iterator
from functools import partial
from typing import NamedTuple

from cutlass import Boolean, Int32, Int64

from dsv4.formats.kv_cache import HEAD_DIM
from dsv4.kernels.attention.mainloop_m64.config import TILE_ROWS
from dsv4.kernels.attention.mainloop_m64.pipeline import (
    CHUNK_BYTES,
    FLAG_FIRST,
    FLAG_LAST,
    FLAG_ODD,
    FLAG_QUERIES,
    FLAG_STOP,
    FLAGS_OFFSET,
    GROUP_HALF_BYTES,
    MASKS_OFFSET,
    STAGE_FULL,
    M64Pipeline,
    ProducerState,
    arrive_as_warp,
    has_flag,
)
from dsv4.kernels.attention.sparse.cta_context import get_query_address, get_swizzled_offset, prefetch_queries
from dsv4.kernels.attention.sparse.index_lists import IndexLists, IndexRef
from dsv4.kernels.attention.sparse.kv_rows import SKIPPED_BIT, get_stage_offset, iterate_copy_chunks, locate_row
from dsv4.kernels.attention.sparse.m64.cta_context import M64CtaContext
from dsv4.kernels.common.control_flow import Register, RegisterArray, if_then, make_registers, select, while_loop
from dsv4.kernels.common.ptx import memory, sync
from dsv4.kernels.common.ptx.warp import make_warp_uniform, shuffle_b64, vote_ballot
from dsv4.kernels.kv_formats.dequantizer import SKIPPED
from dsv4.kernels.kv_formats.v4_fp8_staged import GROUPS_PER_HALF, StagedV4Dequantizer

FLAG_KEYS = FLAG_STOP << 1
"""Marks a step that is a key tile. Until the first tile has been located, steps have no flags."""


class TileIterator:
    """Iterates over the key tiles of a CTA's tokens.

    It is not a `TileScheduler`, because the producer's loop is software-pipelined across tokens.
    """

    def __init__(self, cta: M64CtaContext) -> None:
        self.cta, self._registers = cta, make_registers(*[Int32(0)] * 5)
        self._token, *self._list_lengths, self._tile_idx, self._odd_flag = self._registers
        self._start_token(cta.cta_set_idx, Int32(0))

    def _start_token(self, token: Int32, odd_flag: Int32) -> None:
        lengths = RegisterArray([Int32(0)] * 2)
        with if_then(token < self.cta.params.num_tokens):
            lengths.set(IndexLists.load_lengths(self.cta.params, token).make_uniform()[2:])
            prefetch_queries(self.cta, token)
        for register, value in zip(self._registers, [token, *lengths.get(), 0, odd_flag], strict=True):
            register.value = value

    def _get_index_lists(self) -> IndexLists:
        """After the last token the lists are empty, but refer to a valid token."""
        params, token, lengths = self.cta.params, self._token.value, [x.value for x in self._list_lengths]
        return IndexLists(params, select(token < params.num_tokens, token, 0), *lengths)

    def get_index_ref(self) -> IndexRef:
        """This lane's index in the current tile."""
        cta, lists = self.cta, self._get_index_lists()
        return lists.get_index_ref(make_warp_uniform(self._tile_idx.value), 16 * cta.warp + (cta.lane & 15))

    def advance_tile(self) -> Int32:
        """Move to the next tile, and return the flags of the current one."""
        token, tile_idx, odd_flag = self._token.value, self._tile_idx.value, self._odd_flag.value
        is_last = tile_idx == self._get_index_lists().num_tiles - 1
        self._tile_idx.value = tile_idx + 1
        with if_then(is_last):
            self._start_token(token + self.cta.params.num_cta_sets, odd_flag ^ FLAG_ODD)
        flags = FLAG_KEYS | odd_flag | select(tile_idx == 0, FLAG_FIRST, 0) | select(is_last, FLAG_LAST, 0)
        return select(token < self.cta.params.num_tokens, flags, FLAG_STOP)


class RowAddresses(NamedTuple):
    values: Int64
    """Has SKIPPED_BIT set for a skipped key."""
    extra: Int64
    """The scales of a quantized row, otherwise its RoPE."""


class M64Producer:
    def __init__(self, cta: M64CtaContext) -> None:
        self.cta, self.stage, self.producer_state = cta, M64Pipeline(cta.layout), ProducerState(cta.layout)
        self.is_quantized, self._token = cta.config.kv_format.is_quantized, Register(cta.cta_set_idx)
        self._values_address, self._extra_address = make_registers(Int64(SKIPPED_BIT), Int64(0))
        self._request = Register(Int32(0))
        self._pending_steps = RegisterArray([Int32(0)] * (1 + self.is_quantized))
        """The steps that are located but not yet committed: their flags, and from bit 16 a bit for each valid key."""

    def run_loop(self) -> None:
        tile_iterator, dequantizer = TileIterator(self.cta), StagedV4Dequantizer(self.cta.config.kv_format, CHUNK_BYTES)
        with while_loop(partial(self._run_iteration, tile_iterator, dequantizer)):
            pass
        memory.cp_async_commit_group()
        memory.cp_async_wait_group()

    def _run_iteration(self, tile_iterator: TileIterator, dequantizer: StagedV4Dequantizer) -> Boolean:
        step, *later_steps = self._pending_steps.get()
        with if_then(has_flag(step, FLAG_FIRST | FLAG_STOP)):
            self._load_queries(step)
        index_ref = tile_iterator.get_index_ref()
        with if_then(make_warp_uniform(index_ref.column) < TILE_ROWS):
            self._request.value = index_ref.load_request()
        index = index_ref.load_index()
        self._process_half(0, step, dequantizer)
        page_and_row = tile_iterator.get_index_ref().load_page_and_row(index, request=self._request.value)
        self._process_half(1, step, dequantizer)
        row = locate_row(self.cta, tile_iterator.get_index_ref().source, *page_and_row)
        self._values_address.value = row.values + Int64(row.kind == SKIPPED)
        self._extra_address.value = row.scales if self.is_quantized else row.rope
        self._pending_steps.set([*later_steps, tile_iterator.advance_tile() | vote_ballot(row.kind != SKIPPED) << 16])
        return ~has_flag(step, FLAG_STOP)

    def _load_queries(self, step: Int32) -> None:
        cta, token = self.cta.rematerialize_lane(), self._token.value
        start = get_query_address(cta, token, 16 * cta.warp + (cta.lane & 15))
        for half_idx in range(2):
            self.producer_state.producer_acquire(half_idx)
            with if_then(has_flag(step, FLAG_FIRST)):
                self._copy_bf16_rows(half_idx, RowAddresses(start, start + 2 * HEAD_DIM))
            self._commit_half(half_idx, select(has_flag(step, FLAG_STOP), FLAG_STOP, FLAG_QUERIES))
        self._token.value = token + cta.params.num_cta_sets
        self.stage.advance_stage()

    def _process_half(self, half_idx: int, step: Int32, dequantizer: StagedV4Dequantizer) -> None:
        addresses = RowAddresses(self._values_address.value, self._extra_address.value)
        if self.is_quantized:
            memory.cp_async_wait_group(pending=1)
            sync.sync_warp()
        with if_then(has_flag(step, FLAG_KEYS)):
            if self.is_quantized:
                self._dequantize_half(half_idx, dequantizer)
                sync.fence_async_shared()
            else:
                self.producer_state.producer_acquire(half_idx)
                self._copy_bf16_rows(half_idx, addresses)
            self._commit_half(half_idx, step)
            if half_idx:
                self.stage.advance_stage()
        if self.is_quantized:
            self._copy_quantized_rows(half_idx, addresses)

    def _dequantize_half(self, half_idx: int, dequantizer: StagedV4Dequantizer) -> None:
        cta, row = self.cta, 16 * self.cta.warp + (self.cta.lane & 15)
        if half_idx == 0:  # The next tile's scales arrive with its first half.
            dequantizer.load_scales(cta.layout.quantized_row_scales + cta.config.kv_format.scale_bytes * row)
        lane_in_row = cta.lane >> 4

        def get_source(vector_count: int) -> Int32:
            return cta.layout.quantized_rows + get_stage_offset(row, vector_count * lane_in_row)

        def get_destination() -> Int32:
            group_address = (
                self.stage.get_half_address(half_idx) + (2 * cta.warp + (cta.lane >> 3 & 1)) * GROUP_HALF_BYTES
            )
            return group_address + get_swizzled_offset(cta.lane & 7, 4 * (cta.lane >> 4))

        acquire_stage = partial(self.producer_state.producer_acquire, half_idx)
        dequantizer.dequantize_half(half_idx, get_source, acquire_stage, get_destination)

    def _commit_half(self, half_idx: int, step: Int32) -> None:
        cta, metadata = self.cta, self.stage.metadata
        if half_idx == 0:
            memory.store_shared(metadata + FLAGS_OFFSET, [step & (FLAG_KEYS - 1)], predicate=(cta.warp | cta.lane) == 0)
            with if_then(cta.lane == 0):
                memory.store_shared_u16(metadata + MASKS_OFFSET + 2 * cta.warp, step >> 16)
        arrive_as_warp(metadata + STAGE_FULL + 8 * half_idx)

    def _iterate_rows(self, addresses: RowAddresses) -> Iterator[tuple[Int32, Int64, Boolean]]:
        """Eight lanes copy a row together. For each of four rows: its index in the warp, address and validity."""
        for first in range(0, 16, 4):
            row = first + (self.cta.lane >> 3)
            start = shuffle_b64(addresses.values, row)
            yield row, start & ~SKIPPED_BIT, (Int32(start) & SKIPPED_BIT) == 0

    def _copy_bf16_rows(self, half_idx: int, addresses: RowAddresses) -> None:
        """Copy BF16 rows directly into the stage, whose mbarrier then tracks the copies."""
        cta, vector_idx, policy = self.cta, self.cta.lane & 7, self.cta.params.kv_cache_policy
        for row, start, is_valid in self._iterate_rows(addresses):
            parts = [(self.stage.get_part_address(half_idx), start + half_idx * HEAD_DIM, 4)]
            if half_idx and cta.layout.num_chunks == 9:
                parts.append((self.stage.get_part_address(2), shuffle_b64(addresses.extra, row), 1))
            for (address, stride_bytes), source, chunk_count in parts:
                destination = (
                    address + (2 * cta.warp + (row >> 3)) * stride_bytes + get_swizzled_offset(row & 7, vector_idx)
                )
                for i in range(chunk_count):
                    memory.cp_async(
                        destination + i * CHUNK_BYTES,
                        source + Int64(16 * vector_idx) + 128 * i,
                        16,
                        is_valid,
                        policy=policy,
                    )
        memory.cp_async_mbarrier_arrive(self.stage.metadata + STAGE_FULL + 8 * half_idx)

    def _copy_quantized_rows(self, half_idx: int, addresses: RowAddresses) -> None:
        """Overwrite the half that was just dequantized with the next tile's, as one cp.async group."""
        cta, kv_format = self.cta, self.cta.config.kv_format
        first_half_bytes = GROUPS_PER_HALF * kv_format.scale_block
        first = half_idx * first_half_bytes
        length = kv_format.value_bytes - first if half_idx else first_half_bytes
        for row, start, is_valid in self._iterate_rows(addresses):
            destination = cta.layout.quantized_rows + get_stage_offset(16 * cta.warp + row, cta.lane & 7) + first
            for chunk_destination, source, is_in_bounds in iterate_copy_chunks(cta, destination, start + first, length):
                memory.cp_async(chunk_destination, source, 16, is_valid, is_in_bounds, cta.params.kv_cache_policy)
        if half_idx == 0:
            destination = cta.layout.quantized_row_scales + kv_format.scale_bytes * (16 * cta.warp + cta.lane)
            memory.cp_async(
                destination,
                addresses.extra,
                kv_format.scale_bytes,
                (Int32(addresses.values) & SKIPPED_BIT) == 0,
                cta.lane < 16,
            )
        memory.cp_async_commit_group()
