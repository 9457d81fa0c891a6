"""Device control flow for code that is traced as plain Python.

In a function without `@cute.jit`, `for` and `if` run at trace time: they unroll and specialize. Run-time control flow
uses the constructs here. Their bodies are traced exactly once, so a value that one of them changes must live in a
`Register` or a `RegisterArray`; `control_flow_lint` rejects a plain Python variable in that role.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import cutlass.cute as cute
from cutlass import Boolean, Int32
from cutlass._mlir import ir
from cutlass._mlir.dialects import arith, scf

from dsv4.kernels.common.control_flow_lint import check_caller
from dsv4.kernels.common.ptx.asm import fence_registers


class RegisterArray:
    """Mutable device values of one dtype, indexed at trace time."""

    def __init__(self, values: Sequence[Any]) -> None:
        self._size = len(values)
        self._dtype = type(values[0])
        self._storage = cute.make_rmem_tensor(self._size, self._dtype)
        self.set(values)

    def __len__(self) -> int:
        return self._size

    def _load_element(self, index: int) -> Any:
        return self._dtype(self._storage[index])

    def _store_element(self, index: int, value: Any) -> None:
        self._storage[index] = self._dtype(value)

    def get(self) -> list[Any]:
        return [self._load_element(i) for i in range(self._size)]

    def set(self, values: Sequence[Any]) -> None:
        for i, value in zip(range(self._size), values, strict=True):
            self._store_element(i, value)


class Register:
    """One mutable device value, with the dtype of `initial`. Read and assign `value`."""

    __slots__ = ("_array", "_index")

    def __init__(self, initial: Any) -> None:
        self._array, self._index = RegisterArray([initial]), 0

    @property
    def value(self) -> Any:
        return self._array._load_element(self._index)

    @value.setter
    def value(self, value: Any) -> None:
        self._array._store_element(self._index, value)


def make_registers(*initial_values: Any) -> list[Register]:
    """Registers of one dtype in one allocation. How they are allocated affects ptxas's choice of registers."""
    array, registers = RegisterArray(initial_values), [Register.__new__(Register) for _ in initial_values]
    for index, register in enumerate(registers):
        register._array, register._index = array, index
    return registers


def select(condition: Any, if_true: Any, if_false: Any) -> Any:
    """A branch-free conditional. Python numbers take the dtype of the other operand, or Int32."""
    dtype = next((type(x) for x in (if_true, if_false) if not isinstance(x, int | float)), Int32)
    return dtype(arith.select(Boolean(condition).ir_value(), dtype(if_true).ir_value(), dtype(if_false).ir_value()))


@contextmanager
def _enter_block(block: ir.Block) -> Iterator[None]:
    check_caller(__file__)
    with ir.InsertionPoint(block):
        yield
        scf.YieldOp([])


@contextmanager
def if_then(condition: Any) -> Iterator[None]:
    with _enter_block(scf.IfOp(Boolean(condition).ir_value()).then_block):
        yield


def if_else(condition: Any, then_body: Callable[[], None], else_body: Callable[[], None]) -> None:
    op = scf.IfOp(Boolean(condition).ir_value(), has_else=True)
    with _enter_block(op.then_block):
        then_body()
    with _enter_block(op.else_block):
        else_body()


@contextmanager
def for_range(start: Any, stop: Any, step: Any = 1) -> Iterator[Int32]:
    """A counted loop that is never unrolled."""
    op = scf.ForOp(*(Int32(bound).ir_value() for bound in (start, stop, step)))
    op.attributes["loop_annotation"] = ir.Attribute.parse("#llvm.loop_annotation<unroll = <disable = true>>")
    with _enter_block(op.body):
        yield Int32(op.induction_variable)


@contextmanager
def force_branch(condition: Any) -> Iterator[None]:
    """`if_then` as a loop of at most one iteration. ptxas may predicate a plain `if`, which then costs issue slots."""
    with for_range(0, fence_registers([Int32(Boolean(condition))])[0]):
        yield


@contextmanager
def while_loop(condition: Callable[[], Any]) -> Iterator[None]:
    op = scf.WhileOp([], [])
    with ir.InsertionPoint(op.before.blocks.append()):
        scf.ConditionOp(Boolean(condition()).ir_value(), [])
    with _enter_block(op.after.blocks.append()):
        yield
