"""Decodes a kernel into the operations that a warp steps through."""

from dataclasses import dataclass, field

import networkx
import numpy as np

from dsv4.emulator import instructions  # noqa: F401 (importing it fills DECODERS)
from dsv4.emulator.decoder import DECODERS, Decoder, Reader, Slots, Step, get_storage_dtype
from dsv4.emulator.faults import ProtocolError, Unsupported
from dsv4.emulator.parser import Instruction, Kernel, Label, Register
from dsv4.emulator.warp import Operation, Warp


@dataclass
class _Decoded:
    instruction: Instruction
    decoder: Decoder
    steps: list[Step] = field(default_factory=list)
    guard: Reader | None = None

    @property
    def is_copy(self) -> bool:
        return self.decoder.name == "mov" and self.decoder.is_pure


class Program:
    def __init__(self, kernel: Kernel, source: str) -> None:
        self.kernel = kernel
        self.source = source  # location of the PTX, for error messages
        self.slots = Slots()
        decoded = [self._decode_instruction(instruction) for instruction in kernel.instructions]
        _track_async_results(decoded)
        self.operations = _link_operations(decoded)
        _assign_depths(self.operations)
        self.granularity = min([4, *(entry.decoder.min_shared_access_bytes for entry in decoded)])
        # LLVM leaves reads of undefined registers in its output, so they do not fault.
        undefined = {
            bits: np.full(4 * bits, 0xFF, np.uint8).view(get_storage_dtype(bits)) for bits in (8, 16, 32, 64, 128)
        }
        undefined[1] = np.ones(32, bool)
        self.registers = [undefined.get(key.bits if isinstance(key, Register) else 64) for key in self.slots]
        self.symbols = {key: slot for key, slot in self.slots.items() if isinstance(key, str)}

    def _decode_instruction(self, instruction: Instruction) -> _Decoded:
        name = instruction.opcode
        while name not in DECODERS and "." in name:
            name = name.rpartition(".")[0]
        decoder = Decoder(instruction, name, self.slots)
        decoded = _Decoded(instruction, decoder)
        if instruction.guard is not None:
            decoded.guard = decoder.make_reader(instruction.guard, "pred")
        try:
            if name not in DECODERS:
                raise Unsupported(f"the emulator does not model {instruction.opcode}")
            steps = DECODERS[name](decoder)
            if decoder.modifiers:
                raise Unsupported(f"the emulator does not model .{decoder.modifiers[0]} on {name}")
            decoded.steps = steps if isinstance(steps, list) else [steps]
        except Unsupported as error:
            decoder.is_pure, decoded.steps = False, [_make_unsupported_step(str(error))]
        except (AttributeError, LookupError, TypeError, ValueError):
            decoder.is_pure, decoded.steps = (
                False,
                [_make_unsupported_step(f"the emulator does not model these operands of {name}")],
            )
        if decoder.is_aligned and decoded.guard:
            decoded.steps.insert(0, _require_all_lanes)
        return decoded


def _make_unsupported_step(reason: str) -> Step:
    def raise_unsupported(warp: Warp) -> None:
        raise Unsupported(reason)

    return raise_unsupported


def _require_all_lanes(warp: Warp) -> None:
    if warp.lanes.bits != warp.live:
        raise ProtocolError("only some lanes of the warp execute this, but it requires all or none")


def _track_async_results(decoded: list[_Decoded]) -> None:
    """Make every read of a register that wgmma or tcgen05.ld may still be writing call that instruction's check first.

    Moves only propagate the in-flight state: PTX uses them to alias one physical register.
    """
    async_slots = {slot for entry in decoded if entry.decoder.is_async for slot in entry.decoder.outputs}
    copies = [entry.decoder for entry in decoded if entry.is_copy]
    while (
        new_slots := {slot for copy in copies if not async_slots.isdisjoint(copy.inputs) for slot in copy.outputs}
        - async_slots
    ):
        async_slots |= new_slots
    for entry in decoded:
        inputs, outputs = (
            list(async_slots.intersection(slots)) for slots in (entry.decoder.inputs, entry.decoder.outputs)
        )
        if entry.steps and (inputs or outputs) and not entry.decoder.is_async:
            entry.steps[0] = _wrap_async_check(entry.steps[0], inputs, outputs, entry.is_copy)


def _wrap_async_check(step: Step, inputs: list[int], outputs: list[int], is_copy: bool) -> Step:
    def execute_checked(warp: Warp) -> object:
        if in_flight := warp.in_flight:
            callbacks = [in_flight[slot] for slot in inputs if slot in in_flight]
            for slot in outputs:
                in_flight.pop(slot, None)
            for on_use in callbacks:
                if is_copy:
                    in_flight.update(dict.fromkeys(outputs, on_use))
                else:
                    on_use()
        return step(warp)

    return execute_checked


def _link_operations(decoded: list[_Decoded]) -> list[Operation]:
    """Fuse each sequence of pure instructions into one operation, and resolve branch targets."""
    labels = {op.index for entry in decoded for op in entry.instruction.operands if isinstance(op, Label)}
    operations: list[Operation] = []
    starts = []
    for index, entry in enumerate(decoded):
        decoder = entry.decoder
        starts.append(len(operations))
        last = operations[-1] if operations and index not in labels else None
        if last and last.is_pure and decoder.is_pure and last.guard is None and entry.guard is None:
            last.steps += entry.steps
            last.outputs += decoder.outputs
        elif not entry.steps:
            target = decoder.operands[0].index if decoder.name == "bra" else len(decoded)
            operations.append(Operation(entry.instruction, [], entry.guard, target=target))
        else:
            for step in entry.steps:
                outputs = list(decoder.outputs)
                operations.append(
                    Operation(entry.instruction, [step], entry.guard, outputs, decoder.is_pure, decoder.member_mask)
                )
    starts.append(len(operations))
    for operation in operations:
        operation.outputs = list(set(operation.outputs))
        if operation.target is not None:
            operation.target = starts[operation.target]
    return operations


def _assign_depths(operations: list[Operation]) -> None:
    """Assign each operation its depth in the post-dominator tree.

    A diverged warp runs its deepest path first, so its lanes reconverge at the immediate post-dominator.
    """
    end = len(operations)
    reverse_cfg: networkx.DiGraph = networkx.DiGraph()
    reverse_cfg.add_node(end)
    for index, operation in enumerate(operations):
        if operation.target is not None:
            reverse_cfg.add_edge(operation.target, index)
        if operation.target is None or operation.guard is not None:
            reverse_cfg.add_edge(index + 1, index)
    tree = networkx.DiGraph(
        (parent, child) for child, parent in networkx.immediate_dominators(reverse_cfg, end).items()
    )
    tree.add_node(end)
    depths = networkx.single_source_shortest_path_length(tree, end)
    for index, operation in enumerate(operations):
        operation.depth = depths.get(index, 0)
