"""Helpers that decode one parsed instruction into a function of a warp.

A register is an array of 32 unsigned integers of its declared width, or of 32 bools. Instructions replace these arrays
and never mutate them. They compute all 32 lanes; the warp afterwards restores the inactive ones.
"""

import re
from collections.abc import Callable
from functools import cache
from operator import itemgetter
from typing import TYPE_CHECKING, Any

import numpy as np

from dsv4.emulator import floats
from dsv4.emulator.faults import Unsupported
from dsv4.emulator.parser import Address, Instruction, Negated, Operand, Register

if TYPE_CHECKING:
    from dsv4.emulator.warp import Warp

Registers = list[np.ndarray]
Reader = Callable[[Registers], np.ndarray]
Writer = Callable[[Registers, np.ndarray], None]
Step = Callable[["Warp"], Any]  # returns None to continue, YIELD to reschedule, or a Signal to block on and retry
DecodeFunction = Callable[["Decoder"], Step | list[Step]]

DECODERS: dict[str, DecodeFunction] = {}
YIELD = object()

_TYPE = re.compile(r"pred|[bsu](8|16|32|64|128)|(f16|bf16|f32|e4m3|e5m2|e2m1|ue8m0)(x2)?|f64|tf32")
_NARROW_BITS = {"pred": 1, "e4m3": 8, "e5m2": 8, "ue8m0": 8, "e2m1": 4}


def register_decoder(*names: str) -> Callable[[DecodeFunction], DecodeFunction]:
    """Register a decoder for the opcodes that start with one of `names`. The longest match wins."""

    def register_function(function: DecodeFunction) -> DecodeFunction:
        DECODERS.update(dict.fromkeys(names, function))
        return function

    return register_function


@cache
def get_bit_width(ptx_type: str) -> int:
    element = ptx_type.removesuffix("x2")
    return (_NARROW_BITS.get(element) or int(element.lstrip("bsuft"))) * (1 if element == ptx_type else 2)


@cache
def is_float(ptx_type: str) -> bool:
    return not re.fullmatch(r"pred|[bsu]\d+", ptx_type)


@cache
def get_storage_dtype(bits: int) -> np.dtype:
    return np.dtype({1: "bool", 128: "V16"}.get(bits) or f"u{bits // 8}")


@cache
def _get_native_dtype(ptx_type: str) -> np.dtype | None:
    """Return the NumPy dtype of the elements of `ptx_type`, or None if NumPy cannot compute in it."""
    if is_float(ptx_type):
        return {"f32": floats.F32, "f32x2": floats.F32, "f64": floats.F64}.get(ptx_type)
    return (
        np.dtype(f"i{get_bit_width(ptx_type) // 8}")
        if ptx_type[0] == "s"
        else get_storage_dtype(get_bit_width(ptx_type))
    )


class Slots(dict[Register | str, int]):
    """Assigns an index to each register, special register and variable address that a kernel references."""

    def __missing__(self, key: Register | str) -> int:
        self[key] = len(self)
        return self[key]


class Decoder:
    """Decoding state of one instruction. Modifiers that its decode function does not take make it unsupported."""

    def __init__(self, instruction: Instruction, name: str, slots: Slots) -> None:
        self.name = name
        self.opcode = instruction.opcode
        self.line = instruction.line
        self.operands = instruction.operands
        self.modifiers = instruction.opcode[len(name) :].split(".")[1:]
        self.inputs: list[int] = []
        self.outputs: list[int] = []
        self.is_pure = False  # each lane's results depend on that lane's registers alone
        self.member_mask: Reader | None = None  # the lanes that must execute it together
        self.is_aligned = False  # all lanes must agree on its guard
        self.is_async = False  # its output registers are written asynchronously
        self.min_shared_access_bytes = 16  # its smallest access to shared memory
        self._slots = slots

    def take_flag(self, *names: str) -> bool:
        """Remove the modifiers in `names`, and return whether any was present."""
        before = len(self.modifiers)
        self.modifiers = [modifier for modifier in self.modifiers if modifier not in names]
        return len(self.modifiers) < before

    def take_option(self, *names: str) -> str:
        """Remove and return the first modifier that is in `names`, or "" if there is none."""
        return self.take_matching(names.__contains__)

    def take_choice(self, *names: str) -> str:
        if found := self.take_option(*names):
            return found
        raise Unsupported(f"the emulator models {self.name} only with one of .{', .'.join(names)}")

    def take_matching(self, accepts: Callable[[str], Any]) -> str:
        for modifier in self.modifiers:
            if accepts(modifier):
                self.modifiers.remove(modifier)
                return modifier
        return ""

    def take_type(self) -> str:
        if ptx_type := self.take_matching(_TYPE.fullmatch):
            return ptx_type
        raise Unsupported(f"the emulator does not model this type of {self.name}")

    def mark_collective(self, member_mask: Operand = 0xFFFFFFFF) -> None:
        self.member_mask = self.make_reader(member_mask, "b32")

    def mark_warp_aligned(self) -> None:
        self.take_flag("sync", "aligned")
        self.mark_collective()
        self.is_aligned = True

    def get_slot(self, operand: Operand, written: bool = False) -> int:
        if not isinstance(operand, Register | str):
            raise Unsupported(f"the emulator expects a register, but the operand is {operand}")
        (self.outputs if written else self.inputs).append(self._slots[operand])
        return self._slots[operand]

    def make_reader(self, operand: Operand, ptx_type: str) -> Reader:
        """Read `operand` as `ptx_type`. Narrow floats become float32, and the halves of packed pairs are adjacent."""
        raw = self._make_raw_reader(operand, ptx_type)
        native = _get_native_dtype(ptx_type)
        if native is None:
            element = ptx_type.removesuffix("x2")
            return lambda registers: floats.decode_floats(raw(registers), element)
        if native.kind in "ubV":
            return raw
        return lambda registers: raw(registers).view(native)

    def _make_raw_reader(self, operand: Operand, ptx_type: str) -> Reader:
        bits = get_bit_width(ptx_type)
        dtype = get_storage_dtype(bits)
        if isinstance(operand, int | float):
            if isinstance(operand, float):
                operand = int(np.array(operand, f"f{bits // 8}").view(dtype))
            constant = np.full(32, operand % 2**bits, dtype)
            return lambda _: constant
        if isinstance(operand, Negated):
            slot = self.get_slot(operand.predicate)
            return lambda registers: ~registers[slot]
        if isinstance(operand, list):
            parts = [self._make_raw_reader(part, f"b{bits // len(operand)}") for part in operand]
            return lambda registers: np.array([part(registers) for part in parts]).T.ravel().view(dtype)
        slot = self.get_slot(operand)
        if isinstance(operand, Register) and operand.bits == bits:
            return itemgetter(slot)
        return lambda registers: registers[slot].astype(dtype)

    def make_writer(self, operand: Operand, ptx_type: str) -> Writer:
        """The inverse of `make_reader`. It rounds to nearest, wraps integers, and extends them to a wider register."""
        if operand == "_":
            return lambda registers, values: None
        slot = self.get_slot(operand, written=True)
        dtype, native, element = (
            get_storage_dtype(operand.bits),
            _get_native_dtype(ptx_type),
            ptx_type.removesuffix("x2"),
        )

        def write_encoded(registers: Registers, values: np.ndarray) -> None:
            registers[slot] = floats.encode_floats(values, element).view(dtype)

        def write_plain(registers: Registers, values: np.ndarray) -> None:
            registers[slot] = values.astype(dtype, copy=False)

        def write_float(registers: Registers, values: np.ndarray) -> None:
            registers[slot] = values.astype(native, copy=False).view(dtype)

        def write_extended(registers: Registers, values: np.ndarray) -> None:
            registers[slot] = values.astype(native).astype(dtype)

        if is_float(ptx_type):
            return write_encoded if native is None else write_float
        return write_plain if operand.bits == get_bit_width(ptx_type) else write_extended

    def make_address_reader(self, operand: Operand) -> Reader:
        """Each lane's address, as int64."""
        base, offset = operand[:2] if isinstance(operand, Address) else (operand, 0)
        ptx_type = "u32" if isinstance(base, Register) and base.bits == 32 else "u64"
        read = self.make_reader(base, ptx_type)
        if not offset:
            return lambda registers: read(registers).astype(np.int64)
        offsets = self.make_reader(offset, ptx_type)([])
        return lambda registers: (read(registers) + offsets).astype(np.int64)

    def make_elementwise_step(self, function: Callable[..., np.ndarray], result: str, *sources: str) -> Step:
        """The instruction `d = function(a, b, ...)`, given the type of each operand."""
        if len(self.operands) != 1 + len(sources):
            raise Unsupported(f"the emulator models {self.opcode} only with {len(sources)} source operands")
        self.is_pure = True
        readers = [
            self.make_reader(operand, ptx_type) for operand, ptx_type in zip(self.operands[1:], sources, strict=True)
        ]
        write = self.make_writer(self.operands[0], result)
        if len(readers) == 2:
            a, b = readers
            return lambda warp: write(r := warp.registers, function(a(r), b(r)))
        return lambda warp: write(r := warp.registers, function(*[read(r) for read in readers]))

    def make_vector_reader(self, operand: Operand, bits: int = 32) -> Reader:
        """A vector operand as one array, with a row for each element."""
        readers = [self._make_raw_reader(part, f"b{bits}") for part in list_elements(operand)]
        return lambda registers: np.array([read(registers) for read in readers])

    def make_vector_writer(self, operand: Operand, ptx_type: str = "b32") -> Writer:
        """The inverse of `make_vector_reader`."""
        parts = list_elements(operand)
        if all(isinstance(part, Register) and part.bits == get_bit_width(ptx_type) for part in parts):
            slots, dtype = (
                [self.get_slot(part, written=True) for part in parts],
                get_storage_dtype(get_bit_width(ptx_type)),
            )

            def write_rows(registers: Registers, rows: np.ndarray) -> None:
                for slot, row in zip(slots, np.ascontiguousarray(rows).view(dtype), strict=True):
                    registers[slot] = row

            return write_rows
        writers = [self.make_writer(part, ptx_type) for part in parts]

        def convert_rows(registers: Registers, rows: np.ndarray) -> None:
            for write, row in zip(writers, np.ascontiguousarray(rows), strict=True):
                write(registers, row)

        return convert_rows


def list_elements(operand: Operand) -> list[Operand]:
    return operand if isinstance(operand, list) else [operand]
