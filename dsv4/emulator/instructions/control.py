"""Branches, and hints and control instructions that compute no result."""

from dsv4.emulator.decoder import Decoder, Step, register_decoder
from dsv4.emulator.faults import KernelFault, ProtocolError
from dsv4.emulator.warp import Warp


@register_decoder("bra", "ret", "exit")
def decode_branch(decoder: Decoder) -> list[Step]:
    """No steps: the warp itself follows branches."""
    decoder.take_flag("uni")
    return []


@register_decoder("trap")
def decode_trap(decoder: Decoder) -> Step:
    def execute_trap(warp: Warp) -> None:
        raise KernelFault("the kernel trapped")

    return execute_trap


@register_decoder("nanosleep")
def decode_nanosleep(decoder: Decoder) -> Step:
    decoder.take_choice("u32")
    decoder.is_pure = True  # so that a wait with a sleep in it still counts as spinning
    return lambda warp: None


@register_decoder("prefetch", "prefetchu")
def decode_prefetch(decoder: Decoder) -> Step:
    """A prefetch of an invalid address is dropped, so there is nothing to check."""
    decoder.take_flag("global", "const", "param", "tensormap", "L1", "L2", "L2::evict_last", "L2::evict_normal")
    return lambda warp: None


@register_decoder("createpolicy")
def decode_createpolicy(decoder: Decoder) -> Step:
    decoder.take_flag("fractional", "L2::evict_last", "L2::evict_normal", "L2::evict_first", "L2::evict_unchanged")
    decoder.operands = [decoder.operands[0], 0]
    return decoder.make_elementwise_step(lambda policy: policy, decoder.take_choice("b64"), "b64")


@register_decoder("setmaxnreg")
def decode_setmaxnreg(decoder: Decoder) -> Step:
    decoder.mark_warp_aligned()
    decoder.take_flag("u32")
    decoder.take_choice("inc", "dec")
    count = decoder.operands[0]

    def execute_setmaxnreg(warp: Warp) -> object:
        if count % 8 or not 24 <= count <= 256:
            raise ProtocolError(f"a register count must be a multiple of 8 from 24 to 256, not {count}")
        return warp.cta.register_file.resize_allocation(warp.index, count)

    return execute_setmaxnreg


@register_decoder("griddepcontrol")
def decode_griddepcontrol(decoder: Decoder) -> Step:
    """The previous launch completes as late as possible: when the cluster cannot progress without it."""
    if decoder.take_choice("wait", "launch_dependents") == "wait":
        return lambda warp: warp.grid.previous_launch if warp.grid.memory.overlaps_previous else None
    return lambda warp: None
