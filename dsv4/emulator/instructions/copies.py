"""Asynchronous copies without a tensor map: cp.async, cp.async.bulk and st.async."""

from collections.abc import Callable

import numpy as np

from dsv4.emulator import races
from dsv4.emulator.cluster import Cta
from dsv4.emulator.decoder import YIELD, Decoder, Step, get_bit_width, list_elements, register_decoder
from dsv4.emulator.faults import BadAccess, ProtocolError
from dsv4.emulator.floats import U8
from dsv4.emulator.instructions import atomics, state_spaces
from dsv4.emulator.instructions.mbarrier import make_mbarrier_address_reader
from dsv4.emulator.memory import GlobalMemory, require_aligned
from dsv4.emulator.parser import Register
from dsv4.emulator.queues import Queue
from dsv4.emulator.scheduler import Engine
from dsv4.emulator.shared import CHUNK_BYTES, OFFSET_MASK, RANK_SHIFT
from dsv4.emulator.warp import Warp

COMPLETE_TX = "mbarrier::complete_tx::bytes"


def _make_cp_async_queue(warp: Warp) -> Queue:
    return Queue(warp, "cp.async", "cp.async.wait_group or an mbarrier, then a barrier")


def make_bulk_store_queue(warp: Warp) -> Queue:
    queue = Queue(warp, "bulk store", "cp.async.bulk.commit_group and wait_group")
    if not warp.grid.options.strict:  # FlashAttention exits with stores in flight
        warp.cta.unawaited_store_agents.append(queue.agent)
    return queue


def read_for_store(warp: Warp, offsets: np.ndarray, access: races.Access) -> np.ndarray:
    if warp.grid.options.strict:
        warp.cta.require_running()
    return warp.cta.shared.read_rows(offsets, CHUNK_BYTES, access)


def _make_copy_engine(warp: Warp) -> Engine:
    return Engine(warp.grid.scheduler, in_order=False)


def submit_counted_copy(
    warp: Warp, cta: Cta, offsets: np.ndarray, fetch_rows: Callable[[races.Access], np.ndarray], mbarrier_address: int
) -> None:
    """Asynchronously write the rows from `fetch_rows` to `cta`, and count their bytes on an mbarrier."""
    clock, line = warp.clock.copy(), warp.line

    def run_copy() -> None:
        cta.require_running()
        mbarrier = warp.cluster.get_mbarrier(mbarrier_address, clock)
        access = races.record_access(mbarrier.agent, line, clock, races.FENCED)
        data = fetch_rows(access)
        cta.shared.write_rows(offsets, data, access)
        mbarrier.complete_tx(data.size, clock)

    warp.get_state(_make_copy_engine).submit_job(run_copy, warp.capture_location())


def list_destinations(
    warp: Warp, space: str, address: int, mbarrier: int, mask: int | None, use_2cta: bool = False
) -> list:
    """The (CTA, mbarrier address) pairs of a copy. With `use_2cta`, the mbarrier may be in the peer CTA."""
    cluster = warp.cluster
    if mask is not None:
        ctas = [cluster.get_cta(rank << RANK_SHIFT) for rank in range(16) if mask >> rank & 1]
        ranks = [cta.rank & ~1 | mbarrier >> RANK_SHIFT & 1 if use_2cta else cta.rank for cta in ctas]
        return [(cta, rank << RANK_SHIFT | mbarrier & OFFSET_MASK) for cta, rank in zip(ctas, ranks, strict=True)]
    if space != "shared::cluster":
        address, mbarrier = (
            x if x > OFFSET_MASK or use_2cta else x | warp.cta.rank << RANK_SHIFT for x in (address, mbarrier)
        )
    cta = cluster.get_cta(address) if space == "shared::cluster" else warp.cta
    if (mbarrier >> RANK_SHIFT ^ cta.rank) > use_2cta:
        raise ProtocolError(
            f"the copy goes to {cta.name}, but its mbarrier is in the CTA of rank {mbarrier >> RANK_SHIFT}"
        )
    return [(cta, mbarrier)]


def write_or_reduce(
    memory: GlobalMemory, addresses: np.ndarray, rows: np.ndarray, operation: str, ptx_type: str
) -> None:
    """Store `rows` of bytes, or reduce them into the `ptx_type` values in memory if `operation` is given."""
    if operation:
        rows = atomics.make_byte_operation(operation, ptx_type)(
            memory.read_rows(addresses, rows.shape[1]), np.ascontiguousarray(rows)
        )
    memory.write_rows(addresses, rows)


@register_decoder("cp.async")
def decode_cp_async(decoder: Decoder) -> Step:
    decoder.take_flag("global", "shared", "shared::cta", *state_spaces.CACHE_HINTS)
    state_spaces.take_cache_policy(decoder)
    target, source, size = (
        decoder.make_address_reader(decoder.operands[0]),
        decoder.make_address_reader(decoder.operands[1]),
        decoder.operands[2],
    )
    decoder.min_shared_access_bytes = size
    limit = decoder.operands[3] if len(decoder.operands) > 3 else size
    has_ignore_src = isinstance(limit, Register) and limit.bits == 1
    read_limit = decoder.make_reader(limit, "pred" if has_ignore_src else "u32")

    def execute_cp_async(warp: Warp) -> None:
        registers, index = warp.registers, warp.lanes.selector
        offsets, sources = state_spaces.to_cta_offsets(warp, target(registers)[index]), source(registers)[index]
        lengths = size * ~read_limit(registers)[index] if has_ignore_src else read_limit(registers)[index]
        require_aligned(offsets, size, "shared address")
        require_aligned(sources[lengths != 0], size, "global address")

        def run_copy(access: races.Access) -> None:
            data = np.zeros((len(offsets), size), U8)
            for length in set(lengths.tolist()) - {0}:
                if length > size:
                    raise BadAccess(f"cp.async of {size} bytes is given a source size of {length}")
                data[lengths == length, :length] = warp.grid.memory.read_rows(sources[lengths == length], length)
            warp.cta.shared.write_rows(offsets, data, access)

        warp.get_state(_make_cp_async_queue).submit_job(run_copy)

    return execute_cp_async


@register_decoder("cp.async.mbarrier.arrive")
def decode_cp_async_mbarrier_arrive(decoder: Decoder) -> Step:
    no_increment, addresses = decoder.take_flag("noinc"), make_mbarrier_address_reader(decoder, decoder.operands[0])

    def execute_cp_async_mbarrier_arrive(warp: Warp) -> None:
        address_list = addresses(warp)
        for address in set(address_list):
            mbarrier, lanes = warp.cluster.get_mbarrier(address, warp.clock), address_list.count(address)
            mbarrier.pending += 0 if no_increment else lanes
            warp.get_state(_make_cp_async_queue).submit_callback(lambda clock, m=mbarrier, n=lanes: m.arrive(n, clock))  # type: ignore[misc]

    return execute_cp_async_mbarrier_arrive


@register_decoder("cp.async.commit_group", "cp.async.bulk.commit_group")
def decode_commit_group(decoder: Decoder) -> Step:
    queue = make_bulk_store_queue if "bulk" in decoder.name else _make_cp_async_queue
    return lambda warp: warp.get_state(queue).commit_group()


@register_decoder("cp.async.wait_group", "cp.async.bulk.wait_group")
def decode_wait_group(decoder: Decoder) -> Step:
    decoder.take_flag("read")
    queue, pending = make_bulk_store_queue if "bulk" in decoder.name else _make_cp_async_queue, decoder.operands[0]
    return lambda warp: warp.get_state(queue).wait_group(pending)


@register_decoder("cp.async.wait_all")
def decode_wait_all(decoder: Decoder) -> list[Step]:
    return [
        lambda warp: warp.get_state(_make_cp_async_queue).commit_group(),
        lambda warp: warp.get_state(_make_cp_async_queue).wait_group(0),
    ]


def _list_chunk_addresses(address: int, size: int, description: str) -> np.ndarray:
    require_aligned(address, CHUNK_BYTES, description)
    require_aligned(size, CHUNK_BYTES, "bulk copy size")
    if size >= 1 << RANK_SHIFT:
        raise BadAccess(f"a bulk copy of {size} bytes is out of bounds")
    return np.arange(address, address + size, CHUNK_BYTES)


def make_per_lane_step(readers: list, issue: Callable[..., None]) -> Step:
    """Call `issue(warp, *operands)` for each active lane."""

    def execute_per_lane(warp: Warp) -> object:
        columns = [read(warp.registers)[warp.lanes.selector].tolist() for read in readers]
        for operands in zip(*columns, strict=True):
            issue(warp, *operands)
        return YIELD

    return execute_per_lane


@register_decoder("cp.async.bulk", "cp.reduce.async.bulk")
def decode_bulk_copy(decoder: Decoder) -> Step:
    state_spaces.take_cache_policy(decoder)
    target_space, source_space = state_spaces.take_space(decoder), state_spaces.take_space(decoder)
    readers = [
        decoder.make_address_reader(decoder.operands[0]),
        decoder.make_address_reader(decoder.operands[1]),
        decoder.make_reader(decoder.operands[2], "u32"),
    ]
    if target_space == "global":
        decoder.take_choice("bulk_group")
        decoder.take_flag("noftz")
        reduction = (
            (decoder.take_choice(*atomics.OPERATIONS), decoder.take_type()) if "reduce" in decoder.name else ("", "")
        )

        def issue_store(warp: Warp, target: int, source: int, size: int) -> None:
            offsets = state_spaces.to_cta_offsets(warp, _list_chunk_addresses(source, size, "shared address"))
            addresses = _list_chunk_addresses(target, size, "global address")

            def run_copy(access: races.Access) -> None:
                write_or_reduce(warp.grid.memory, addresses, read_for_store(warp, offsets, access), *reduction)

            warp.get_state(make_bulk_store_queue).submit_job(run_copy)

        return make_per_lane_step(readers, issue_store)

    decoder.take_choice(COMPLETE_TX)
    readers.append(state_spaces.make_shared_address_reader(decoder, decoder.operands[3]))
    if decoder.take_flag("multicast::cluster"):
        readers.append(decoder.make_reader(decoder.operands[4], "u16"))

    def issue_load(warp: Warp, target: int, source: int, size: int, mbarrier: int, mask: int | None = None) -> None:
        offsets = _list_chunk_addresses(target & OFFSET_MASK, size, "shared address")
        sources = _list_chunk_addresses(source, size, f"{source_space} address")

        def fetch_rows(access: races.Access) -> np.ndarray:
            if source_space == "global":
                return warp.grid.memory.read_rows(sources, CHUNK_BYTES)
            warp.cta.require_running()
            return warp.cta.shared.read_rows(state_spaces.to_cta_offsets(warp, sources), CHUNK_BYTES, access)

        for cta, mbarrier_address in list_destinations(warp, target_space, target, mbarrier, mask):
            submit_counted_copy(warp, cta, offsets, fetch_rows, mbarrier_address)

    return make_per_lane_step(readers, issue_load)


@register_decoder("cp.async.bulk.prefetch")
def decode_bulk_prefetch(decoder: Decoder) -> Step:
    decoder.take_flag("L2", "global")
    state_spaces.take_cache_policy(decoder)
    address, size = decoder.make_address_reader(decoder.operands[0]), decoder.make_reader(decoder.operands[1], "u32")

    def execute_bulk_prefetch(warp: Warp) -> None:
        require_aligned(address(warp.registers)[warp.lanes.selector], CHUNK_BYTES, "global address")
        require_aligned(size(warp.registers)[warp.lanes.selector], CHUNK_BYTES, "bulk copy size")

    return execute_bulk_prefetch


@register_decoder("st.async")
def decode_st_async(decoder: Decoder) -> Step:
    decoder.take_flag("weak", "shared::cluster", "v2", "v4")
    decoder.take_choice(COMPLETE_TX)
    bits = get_bit_width(decoder.take_type())
    size = decoder.min_shared_access_bytes = bits // 8 * len(list_elements(decoder.operands[1]))
    target, mbarrier_address = (state_spaces.make_shared_address_reader(decoder, decoder.operands[i]) for i in (0, 2))
    gather = decoder.make_vector_reader(decoder.operands[1], bits)

    def execute_st_async(warp: Warp) -> None:
        registers, index = warp.registers, warp.lanes.selector
        addresses, mbarriers = target(registers)[index], mbarrier_address(registers)[index]
        data = gather(registers).T[index].copy().view(U8)
        require_aligned(addresses, size, "shared address")
        if np.count_nonzero((addresses ^ mbarriers) >> RANK_SHIFT):
            raise ProtocolError("st.async must count its bytes on an mbarrier of the CTA that it writes to")
        for mbarrier in sorted(set(mbarriers.tolist())):
            rows = mbarriers == mbarrier
            cta, offsets = warp.cluster.get_cta(mbarrier), addresses[rows] & OFFSET_MASK
            submit_counted_copy(warp, cta, offsets, lambda access, part=data[rows]: part, mbarrier)  # type: ignore[misc]

    return execute_st_async
