"""Blackwell's tensor cores: tcgen05.mma, cp and commit, which run in the order that a warp issues them."""

from collections.abc import Callable
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from dsv4.emulator import floats, shared_matrix
from dsv4.emulator.cluster import Cta
from dsv4.emulator.decoder import Decoder, Step, get_bit_width, register_decoder
from dsv4.emulator.faults import ProtocolError, Unsupported
from dsv4.emulator.floats import F32, U8, U32
from dsv4.emulator.instructions.copies import make_per_lane_step
from dsv4.emulator.instructions.mbarrier import make_mbarrier_address_reader
from dsv4.emulator.instructions.tmem import TmemPort, join_cta_group, take_cta_group
from dsv4.emulator.parser import Address
from dsv4.emulator.queues import Queue
from dsv4.emulator.races import Access, Clock
from dsv4.emulator.shared import CHUNK_BYTES, OFFSET_MASK, RANK_SHIFT
from dsv4.emulator.shared_matrix import Layout
from dsv4.emulator.warp import Warp

_SWIZZLE_BYTES = {0: 16, 6: 32, 4: 64, 2: 128}
_FORMATS = {  # by kind, then by the instruction descriptor's code
    "kind::f16": {0: "f16", 1: "bf16"},
    "kind::tf32": {2: "tf32"},
    "kind::f8f6f4": {0: "e4m3", 1: "e5m2"},
    "kind::mxf8f6f4": {0: "e4m3", 1: "e5m2"},
    "kind::mxf4": {1: "e2m1"},
    "kind::mxf4nvf4": {1: "e2m1"},
}
# For tcgen05.cp: the row of the source that each of the 128 lanes receives.
_LANE = np.arange(128)
_BROADCASTS = {
    "": _LANE,
    "warpx4": _LANE % 32,
    "warpx2::02_13": _LANE % 64,
    "warpx2::01_23": _LANE % 32 + _LANE // 64 * 32,
}


def _make_mma_queue(warp: Warp) -> Queue:
    required_sync = (
        "tcgen05.commit and a wait on its mbarrier"
        + ", then tcgen05.fence::after_thread_sync" * warp.grid.options.strict
    )
    return Queue(warp, "tcgen05.mma or cp", required_sync, pipelined=True)


def _submit_job(warp: Warp, cta_group: int, job: Callable[[list[Cta], Access, Access], None]) -> None:
    """Queue a call of `job` with the participating CTAs, its shared memory access and its tensor memory access."""
    first = warp.cta.rank // cta_group * cta_group
    ctas, clock = warp.cluster.ctas[first : first + cta_group], warp.get_state(TmemPort).get_clock()

    def run_job(smem_access: Access) -> None:
        for cta in ctas:
            cta.require_running()
        clock[:, smem_access.agent.index] = smem_access.time
        job(ctas, smem_access, smem_access._replace(clock=clock))

    warp.get_state(_make_mma_queue).submit_job(run_job)


def _decode_layout(descriptor: int) -> Layout:
    """Bit 46 is the version. Bits 49 to 52 would shift the swizzle or make the leading offset absolute."""
    if descriptor >> 46 & 0x7F != 1 or descriptor >> 61 not in _SWIZZLE_BYTES:
        raise Unsupported(f"the emulator does not model the modes of shared memory descriptor {descriptor:#x}")
    return Layout.from_descriptor(descriptor, _SWIZZLE_BYTES[descriptor >> 61])


class _AccumulatorTile(NamedTuple):
    """A tile of one CTA's accumulator, and the lane of tensor memory where it starts."""

    lane: int
    rows: slice
    columns: slice


class _Mma(NamedTuple):
    """A decoded instruction descriptor."""

    rows: int  # in one CTA
    columns: int
    ptx_types: tuple[str, str]
    mn_major: tuple[bool, bool]
    negated: bool
    tiles: list[_AccumulatorTile]
    scale_type: str
    scale_bytes: tuple[int, int]  # the first of each word that A and B use


@lru_cache(maxsize=256)
def _decode_instruction_descriptor(descriptor: int, kind: str, cta_group: int, weight_stationary: bool) -> _Mma:
    def extract_bits(first: int, bits: int = 1) -> int:
        return descriptor >> first & (1 << bits) - 1

    scaled, formats = "mx" in kind, _FORMATS[kind]
    m, n = extract_bits(24, 5) << 4, extract_bits(17, 6) << 3
    unsupported_bits = descriptor & 0x8000004F if scaled else descriptor & 0x2080007F ^ 0x10
    if unsupported_bits or not {extract_bits(7, 3), extract_bits(10, 3)} <= formats.keys():
        raise Unsupported(f"the emulator does not model instruction descriptor {descriptor:#x} for {kind}")
    rows = m // cta_group
    if weight_stationary:
        valid = m in (32, 64, 128) and n in (64, 128, 256)
    else:
        valid = rows in (64, 128) and 0 < n <= 256 and n % (8 * cta_group) == 0
    if not valid:
        raise ProtocolError(f"tcgen05.mma with cta_group::{cta_group} has no shape {m} x {n}")
    if (scaled and rows != 128) or (extract_bits(15, 2) and get_bit_width(formats[extract_bits(7, 3)]) not in (8, 16)):
        raise Unsupported(f"the emulator does not model this shape or transposition for {kind}: {descriptor:#x}")
    if rows == 64 and cta_group == 1 and not weight_stationary:
        tiles = [_AccumulatorTile(32 * i, slice(16 * i, 16 * i + 16), slice(n)) for i in range(4)]
    else:
        width = n * rows // 128
        tiles = [
            _AccumulatorTile(rows * i, slice(rows), slice(width * i, width * i + width)) for i in range(128 // rows)
        ]
    return _Mma(
        rows=rows,
        columns=n,
        ptx_types=(formats[extract_bits(7, 3)], formats[extract_bits(10, 3)]),
        mn_major=(bool(extract_bits(15)), bool(extract_bits(16))),
        negated=extract_bits(13) != extract_bits(14),
        tiles=tiles,
        scale_type="ue8m0" if extract_bits(23) else "e4m3",
        scale_bytes=(extract_bits(29, 2), extract_bits(4, 2)),
    )


def _read_scales(
    cta: Cta, address: int, rows: int, first: int, count: int, ptx_type: str, access: Access
) -> np.ndarray:
    """[4, rows, count]: each quarter of the lanes has its own copy, with row r in lane r % 32 of column r // 32."""
    if first % count:
        raise ProtocolError(f"{count} scale factors for each row cannot start at byte {first} of a word")
    words = cta.tensor_memory.read_block(address >> 16 & 0x7F, 128, address & 0xFFFF, -(-rows // 32), access)
    codes = (
        words.view(U8).reshape(4, 32, -1, 4).transpose(0, 2, 1, 3).reshape(4, -1, 4)[:, :rows, first : first + count]
    )
    return floats.get_value_table(ptx_type).take(codes & 0x7F if ptx_type == "e4m3" else codes)


def _multiply_scaled(a: np.ndarray, b: np.ndarray, a_scales: np.ndarray, b_scales: np.ndarray) -> np.ndarray:
    count, quarters = a_scales.shape[-1], np.arange(4)
    own = a_scales.reshape(4, 4, 32, count)[quarters, quarters]
    left = (a.reshape(4, 32, count, -1) * own[..., None]).reshape(4, 32, -1)
    right = (b.reshape(len(b), count, -1) * b_scales[..., None]).reshape(4, len(b), -1)
    return (left @ right.transpose(0, 2, 1)).reshape(128, -1)


def _take_scale_count(decoder: Decoder, kind: str) -> int:
    """Scale factors for each row of one instruction."""
    if "mx" not in kind:
        return 0
    decoder.take_choice("block_scale")
    default_count = 1 if kind == "kind::mxf8f6f4" else 2
    counts = {"scale_vec::1X": 1, "scale_vec::2X": 2, "scale_vec::4X": 4, "block16": 4, "block32": default_count}
    return counts.get(decoder.take_option(*counts), default_count)


@register_decoder("tcgen05.mma")
def decode_tcgen05_mma(decoder: Decoder) -> Step:
    decoder.take_flag("collector::a::discard", "collector::b0::discard")
    cta_group, kind, weight_stationary = (
        take_cta_group(decoder),
        decoder.take_choice(*_FORMATS),
        decoder.take_flag("ws"),
    )
    count = _take_scale_count(decoder, kind)
    accumulator, a, b, descriptor, *rest = decoder.operands
    scale_addresses, rest = (rest[:2], rest[2:]) if count else ([0, 0], rest)
    masks = rest.pop(0) if isinstance(rest[0], list) else []
    accumulate, *extras = rest
    a_in_tmem = isinstance(a, Address)
    readers = [
        decoder.make_address_reader(accumulator),
        decoder.make_address_reader(a) if a_in_tmem else decoder.make_reader(a, "b64"),
        decoder.make_reader(b, "b64"),
    ]
    readers += [
        decoder.make_reader(descriptor, "b32"),
        decoder.make_reader(accumulate, "pred"),
        *map(decoder.make_address_reader, [*scale_addresses, *masks, *extras]),
    ]
    name = f"tcgen05.mma{'.ws' * weight_stationary} {kind}{f' {count} scales' * bool(count)}"

    def issue_tcgen05_mma(
        warp: Warp, target: int, a: int, b: int, descriptor: int, accumulate: bool, sfa: int, sfb: int, *others: int
    ) -> None:
        if any(others):
            raise Unsupported("the emulator does not model lane masks, column masks or scaling of the accumulator")
        mma = _decode_instruction_descriptor(descriptor, kind, cta_group, weight_stationary)
        layouts = None if a_in_tmem else _decode_layout(a), _decode_layout(b)
        join_cta_group(
            warp, cta_group, f"{name} M{mma.rows * cta_group} A in {'tensor' if a_in_tmem else 'shared'} memory"
        )
        _record_operands(warp, mma, layouts, count)

        def run_mma(ctas: list[Cta], smem_access: Access, tmem_access: Access) -> None:
            def read_operand(cta: Cta, operand_idx: int, rows: int) -> np.ndarray:
                layout = layouts[operand_idx]
                assert layout
                return shared_matrix.read_matrix(
                    cta.shared, layout, range(rows), mma.ptx_types[operand_idx], mma.mn_major[operand_idx], smem_access
                )

            right = np.concatenate([read_operand(cta, 1, mma.columns // cta_group) for cta in ctas])
            for cta in ctas:
                memory, a_matrix = cta.tensor_memory, None if a_in_tmem else read_operand(cta, 0, mma.rows)
                for lane, rows, columns in mma.tiles:
                    height = rows.stop - (rows.start or 0)
                    if a_matrix is None:
                        left = floats.decode_floats(
                            memory.read_block((a >> 16) + lane, height, a & 0xFFFF, 8, tmem_access), mma.ptx_types[0]
                        )
                    else:
                        left = a_matrix[rows]
                    if count:
                        a_scales = _read_scales(cta, sfa, 128, mma.scale_bytes[0], count, mma.scale_type, tmem_access)
                        b_scales = _read_scales(
                            cta, sfb, mma.columns, mma.scale_bytes[1], count, mma.scale_type, tmem_access
                        )
                        product = _multiply_scaled(left, right, a_scales, b_scales)
                    else:
                        product = left @ right[columns].T
                    lane, column = (target >> 16) + lane, target & 0xFFFF
                    product = -product if mma.negated else product
                    if accumulate:
                        product += memory.read_block(lane, height, column, product.shape[1], tmem_access).view(F32)
                    memory.write_block(lane, column, product.view(U32), tmem_access)

        _submit_job(warp, cta_group, run_mma)

    return make_per_lane_step(readers, issue_tcgen05_mma)


def _record_operands(warp: Warp, mma: _Mma, layouts: tuple[Layout | None, ...], scale_count: int) -> None:
    forms = warp.grid.forms
    for name, layout, ptx_type, mn_major in zip("AB", layouts, mma.ptx_types, mma.mn_major, strict=True):
        if mn_major:
            forms.add(f"tcgen05.mma MN-major {name}")
        forms.add(f"tcgen05.mma type {ptx_type}")
        if layout:
            major = f"MN-major {get_bit_width(ptx_type)}-bit" if mn_major else "K-major"
            forms.add(f"tcgen05.mma operand {major}, {layout.mode}")
    if mma.negated:
        forms.add("tcgen05.mma negated")
    if mma.columns % 16:
        forms.add(f"tcgen05.mma M{mma.rows} with N an odd multiple of 8")
    if scale_count:
        forms.add(f"tcgen05.mma scale type {mma.scale_type}")
    if scale_count and mma.columns < 64:
        forms.add("tcgen05.mma with scales and N below 64")


@register_decoder("tcgen05.cp")
def decode_tcgen05_cp(decoder: Decoder) -> Step:
    cta_group, shape = take_cta_group(decoder), decoder.take_choice("128x256b", "128x128b", "64x128b", "32x128b")
    broadcast = decoder.take_option(*_BROADCASTS)
    rows, bits = map(int, shape[:-1].split("x"))

    def issue_tcgen05_cp(warp: Warp, target: int, descriptor: int) -> None:
        layout = _decode_layout(descriptor)
        join_cta_group(warp, cta_group, f"tcgen05.cp {shape}{f' {broadcast}' * bool(broadcast)}, {layout.mode},")

        def run_copy(ctas: list[Cta], smem_access: Access, tmem_access: Access) -> None:
            for cta in ctas:
                data = cta.shared.read_rows(
                    shared_matrix.compute_k_major_offsets(layout, range(rows), bits // 8), CHUNK_BYTES, smem_access
                )
                words = data.view(U32).reshape(rows, -1)[_BROADCASTS[broadcast]]
                cta.tensor_memory.write_block(target >> 16, target & 0xFFFF, words, tmem_access)

        _submit_job(warp, cta_group, run_copy)

    return make_per_lane_step(
        [decoder.make_address_reader(decoder.operands[0]), decoder.make_reader(decoder.operands[1], "b64")],
        issue_tcgen05_cp,
    )


@register_decoder("tcgen05.commit")
def decode_tcgen05_commit(decoder: Decoder) -> Step:
    decoder.take_choice("mbarrier::arrive::one")
    cta_group, multicast = take_cta_group(decoder), decoder.take_flag("multicast::cluster")
    addresses, masks = (
        make_mbarrier_address_reader(decoder, decoder.operands[0]),
        decoder.make_reader(decoder.operands[1] if multicast else 0, "u16"),
    )

    def execute_tcgen05_commit(warp: Warp) -> None:
        join_cta_group(warp, cta_group, f"tcgen05.commit{' multicast' * multicast}")
        targets = addresses(warp)
        if multicast:
            pairs = zip(targets, masks(warp.registers)[warp.lanes.selector].tolist(), strict=True)
            targets = [
                r << RANK_SHIFT | address & OFFSET_MASK for address, mask in pairs for r in range(16) if mask >> r & 1
            ]

        def arrive_on_mbarriers(clock: Clock) -> None:
            for target in targets:
                warp.cluster.get_mbarrier(target, clock).arrive(1, clock)

        warp.get_state(_make_mma_queue).submit_callback(arrive_on_mbarriers)

    return execute_tcgen05_commit
