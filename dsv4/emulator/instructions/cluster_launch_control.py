"""clusterlaunchcontrol: a running cluster cancels a pending one and runs its work."""

import numpy as np

from dsv4.emulator.cluster import unravel_index
from dsv4.emulator.decoder import Decoder, Step, list_elements, register_decoder
from dsv4.emulator.floats import U8, U32
from dsv4.emulator.instructions import state_spaces
from dsv4.emulator.instructions.copies import COMPLETE_TX, list_destinations, make_per_lane_step, submit_counted_copy
from dsv4.emulator.shared import OFFSET_MASK
from dsv4.emulator.warp import Warp

SUCCESS_RATE = 0.75


@register_decoder("clusterlaunchcontrol.try_cancel")
def decode_try_cancel(decoder: Decoder) -> Step:
    """The response is opaque on a GPU. Here it holds the first CTA's x, y and z, and whether there is one."""
    decoder.take_flag("async", "shared::cta", COMPLETE_TX, "b128")
    multicast = decoder.take_flag("multicast::cluster::all")

    def issue_try_cancel(warp: Warp, target: int, mbarrier: int) -> None:
        grid, response = warp.grid, np.zeros((1, 4), U32)
        if grid.scheduler.random.random() < SUCCESS_RATE and (index := next(grid.pending_clusters, None)) is not None:
            response[0] = *np.multiply(unravel_index(index, grid.launch.cluster_counts), grid.launch.cluster), 1
        mask = 2 ** len(warp.cluster.ctas) - 1 if multicast else None
        for cta, mbarrier_address in list_destinations(warp, "shared::cta", target, mbarrier, mask):
            submit_counted_copy(
                warp, cta, np.array([target & OFFSET_MASK]), lambda access: response.view(U8), mbarrier_address
            )

    return make_per_lane_step(
        [state_spaces.make_shared_address_reader(decoder, operand) for operand in decoder.operands], issue_try_cancel
    )


@register_decoder("clusterlaunchcontrol.query_cancel")
def decode_query_cancel(decoder: Decoder) -> Step:
    decoder.take_flag("pred", "b32", "b128", "v4")
    fields = {"is_canceled": [3], "get_first_ctaid": [0, 1, 2, 3]} | {
        f"get_first_ctaid::{x}": [i] for i, x in enumerate("xyz")
    }
    words = fields[decoder.take_choice(*fields)]
    read = decoder.make_reader(decoder.operands[1], "b128")
    writers = [
        decoder.make_writer(part, "pred" if words == [3] else "b32") for part in list_elements(decoder.operands[0])
    ]

    def execute_query_cancel(warp: Warp) -> None:
        response = read(warp.registers).view(U32).reshape(32, 4)
        for write, word in zip(writers, words, strict=True):
            write(warp.registers, response[:, word].copy())

    return execute_query_cancel
