"""Injects a bug into a kernel's PTX and reports how it is detected."""

import re
from typing import NamedTuple

from dsv4.emulator import KernelFault

TOLERANCE = 8e-3
SEEDS = 4


class Mutation(NamedTuple):
    """Every match of `pattern` is replaced."""

    pattern: str
    replacement: str


def drop_instruction(opcode):
    return Mutation(rf"(@!?[%\w]+\s+)?\b{opcode}[^;]*;", "")


def skip_waits(opcode=r"mbarrier\.try_wait"):
    return Mutation(rf"{opcode}\S*\s+([%\w]+),[^;]*;", r"setp.eq.u32 \1, 0, 0;")


def alter_operand(before, change, after=r"\s*;", bits=32):
    """Apply `change`, such as "add.u32 x, x, 1", to the operand that stands between two patterns."""
    statement = rf"{{ .reg .b{bits} x; mov.b{bits} x, \g<operand>; {change}; \g<before>x\g<after> }}"
    return Mutation(rf"(?P<before>(@!?[%\w]+\s+)?{before})(?P<operand>[%\w]+)(?P<after>{after})", statement)


def compute_max_row_error(result, expected):
    return ((result.double() - expected).norm(dim=-1) / expected.norm(dim=-1)).max().item()


def run_mutated(module, mutation, compute_error):
    """The name of the first fault, "wrong result", or "undetected"."""
    original = module.ptx
    mutated, count = re.subn(*mutation, original)
    assert count, f"the PTX has nothing that matches {mutation.pattern}"
    module.replace_ptx(mutated)
    try:
        return "undetected" if all(compute_error(seed) <= TOLERANCE for seed in range(SEEDS)) else "wrong result"
    except KernelFault as fault:
        return type(fault).__name__
    finally:
        module.replace_ptx(original)
