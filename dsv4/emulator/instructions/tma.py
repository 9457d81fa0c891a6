"""Copies of boxes that a tensor map describes."""

import numpy as np

from dsv4.emulator import races, tensor_map
from dsv4.emulator.decoder import Decoder, Reader, Step, register_decoder
from dsv4.emulator.faults import ProtocolError
from dsv4.emulator.floats import U8
from dsv4.emulator.instructions import atomics, state_spaces
from dsv4.emulator.instructions.copies import (
    COMPLETE_TX,
    list_destinations,
    make_bulk_store_queue,
    make_per_lane_step,
    read_for_store,
    submit_counted_copy,
    write_or_reduce,
)
from dsv4.emulator.memory import require_aligned
from dsv4.emulator.parser import Address
from dsv4.emulator.shared import CHUNK_BYTES, OFFSET_MASK, get_swizzle_name
from dsv4.emulator.tensor_map import Box, TensorMap
from dsv4.emulator.warp import Warp


class _TensorOperand:
    """The operand `[map, {coordinates}]`."""

    def __init__(self, decoder: Decoder, operand: Address, action: str) -> None:
        self._rank = int(decoder.take_choice("1d", "2d", "3d", "4d", "5d")[0])
        self._gathers = decoder.take_option("tile", "tile::gather4") == "tile::gather4"
        self._form = f"tma {action}{' gather4' * self._gathers}"
        coordinates = decoder.make_vector_reader(operand.coordinates)
        self.readers: list[Reader] = [
            decoder.make_address_reader(operand),
            lambda registers: coordinates(registers).view(np.int32).T,
        ]

    def locate_box(
        self, warp: Warp, address: int, coordinates: list[int], start: int
    ) -> tuple[TensorMap, Box, np.ndarray]:
        """The map, the box in global memory, and its chunks in shared memory."""
        require_aligned(address, 64, "tensor map address")
        require_aligned(start, 128, "shared address of a TMA box")
        descriptor = tensor_map.decode_descriptor(
            warp.grid.memory.read_rows(np.array([address]), tensor_map.DESCRIPTOR_BYTES).tobytes()
        )
        if len(descriptor.box) != self._rank or (self._gathers and descriptor.box[1] != 1):
            raise ProtocolError(f"this instruction does not fit a tensor map whose box is {descriptor.box}")
        warp.grid.forms.add(self._form)
        warp.grid.forms.add(
            f"tma map of {'4-bit' if descriptor.ptx_type == 'u4' else 'whole-byte'} elements, "
            f"{get_swizzle_name(descriptor.swizzle_bytes)}"
        )
        rows = [np.array(coordinates[1:])] if self._gathers else descriptor.get_row_coordinates(coordinates[1:])
        box = descriptor.clip_box(coordinates[0], rows)
        return descriptor, box, descriptor.compute_shared_offsets(start, len(box.inside))


@register_decoder("cp.async.bulk.tensor", "cp.reduce.async.bulk.tensor")
def decode_tma_copy(decoder: Decoder) -> Step:
    state_spaces.take_cache_policy(decoder)
    target_space, _ = state_spaces.take_space(decoder), state_spaces.take_space(decoder)
    return _decode_tma_store(decoder) if target_space == "global" else _decode_tma_load(decoder, target_space)


def _decode_tma_load(decoder: Decoder, space: str) -> Step:
    decoder.take_choice(COMPLETE_TX)
    use_2cta, multicast = (
        decoder.take_option("cta_group::1", "cta_group::2") == "cta_group::2",
        decoder.take_flag("multicast::cluster"),
    )
    tensor = _TensorOperand(decoder, decoder.operands[1], f"load{' multicast' * multicast}{' cta_group::2' * use_2cta}")
    readers = [
        state_spaces.make_shared_address_reader(decoder, decoder.operands[0]),
        *tensor.readers,
        state_spaces.make_shared_address_reader(decoder, decoder.operands[2]),
    ]
    if multicast:
        readers.append(decoder.make_reader(decoder.operands[3], "u16"))

    def issue_load(
        warp: Warp, target: int, address: int, coords: list[int], mbarrier: int, mask: int | None = None
    ) -> None:
        descriptor, box, offsets = tensor.locate_box(warp, address, coords, target & OFFSET_MASK)

        def fetch_rows(access: races.Access) -> np.ndarray:
            rows = np.zeros((len(box.inside), descriptor.count_bytes(descriptor.box[0])), U8)
            rows[box.inside, box.columns] = warp.grid.memory.read_rows(
                box.addresses, box.columns.stop - box.columns.start
            )
            return rows.reshape(-1, CHUNK_BYTES)

        for cta, mbarrier_address in list_destinations(warp, space, target, mbarrier, mask, use_2cta):
            submit_counted_copy(warp, cta, offsets, fetch_rows, mbarrier_address)

    return make_per_lane_step(readers, issue_load)


def _decode_tma_store(decoder: Decoder) -> Step:
    decoder.take_choice("bulk_group")
    operation = decoder.take_choice(*atomics.OPERATIONS) if "reduce" in decoder.name else ""
    tensor = _TensorOperand(decoder, decoder.operands[0], f"reduce {operation}" if operation else "store")

    def issue_store(warp: Warp, address: int, coords: list[int], source: int) -> None:
        descriptor, box, offsets = tensor.locate_box(warp, address, coords, source & OFFSET_MASK)

        def run_store(access: races.Access) -> None:
            rows = read_for_store(warp, offsets, access).reshape(len(box.inside), -1)[box.inside, box.columns]
            write_or_reduce(warp.grid.memory, box.addresses, rows, operation, descriptor.ptx_type)

        warp.get_state(make_bulk_store_queue).submit_job(run_store)

    return make_per_lane_step(
        [*tensor.readers, state_spaces.make_shared_address_reader(decoder, decoder.operands[1])], issue_store
    )


@register_decoder("cp.async.bulk.prefetch.tensor")
def decode_tma_prefetch(decoder: Decoder) -> Step:
    decoder.take_flag("L2", "global")
    state_spaces.take_cache_policy(decoder)
    tensor = _TensorOperand(decoder, decoder.operands[0], "load")

    def issue_tma_prefetch(warp: Warp, address: int, coords: list[int]) -> None:
        tensor.locate_box(warp, address, coords, 0)

    return make_per_lane_step(tensor.readers, issue_tma_prefetch)
