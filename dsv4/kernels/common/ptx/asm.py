"""Emits inline PTX."""

from collections.abc import Sequence
from typing import Any

from cutlass import Boolean, Float32, Int16, Int32, Int64, Uint16, Uint32, Uint64
from cutlass._mlir.dialects import llvm

_CONSTRAINTS = {Boolean: "b", Int16: "h", Uint16: "h", Int32: "r", Uint32: "r", Int64: "l", Uint64: "l", Float32: "f"}


def format_vector(first: int, count: int) -> str:
    """The vector operand `{$first, ...}` of `count` registers."""
    return "{" + ", ".join(f"${first + i}" for i in range(count)) + "}"


def emit_ptx(
    text: str,
    *inputs: Any,
    returns: Sequence[Any] = (),
    updates: Sequence[Any] = (),
    predicate: Any = None,
    pure: bool = False,
) -> list[Any]:
    """Emit `text`, whose operands $0, $1, ... are the `returns`, then the `updates`, then the `inputs`.

    Returns the new values of the types in `returns`, followed by the updated values. Python ints and floats are passed
    as 32-bit registers. Only arithmetic may be `pure`, which lets the compiler move, merge or drop the instruction.
    """
    output_dtypes: list[Any] = [*returns, *map(type, updates)]
    values = [Int32(x) if isinstance(x, int) else Float32(x) if isinstance(x, float) else x for x in inputs]
    if predicate is not None:
        text = f"@${len(output_dtypes) + len(values)} {text}"
        values.append(Boolean(predicate))
    constraints = [
        *(f"={_CONSTRAINTS[dtype]}" for dtype in output_dtypes),
        *(_CONSTRAINTS[type(value)] for value in values),
        *(str(len(returns) + i) for i in range(len(updates))),
        *([] if pure else ["~{memory}"]),
    ]
    types = [dtype.mlir_type for dtype in output_dtypes]
    result = llvm.inline_asm(
        llvm.StructType.get_literal(types) if len(types) > 1 else types[0] if types else None,
        [value.ir_value() for value in (*values, *updates)],
        text,
        ",".join(constraints),
        has_side_effects=not pure,
    )
    if len(types) == 1:
        return [output_dtypes[0](result)]
    return [dtype(llvm.extractvalue(dtype.mlir_type, result, [i])) for i, dtype in enumerate(output_dtypes)]


def fence_registers(values: Sequence[Any]) -> list[Any]:
    """Return `values` through an empty `asm`, so that LLVM neither computes them later nor uses them earlier."""
    return emit_ptx("", updates=values) if values else []
