"""Runs a few lines of PTX in the emulator, with no compiler and no host code."""

import numpy as np

from dsv4.emulator import grid
from dsv4.emulator.launch import DEVICES, Launch, Options
from dsv4.emulator.memory import GlobalMemory, Span
from dsv4.emulator.parser import parse_module
from dsv4.emulator.program import Program

# All on line 1, so that a body's first line is line 2. `mine` and `slot` are the thread's own word of `out` and of
# shared memory, and `first` and `second` mark the two warps.
PROLOGUE = (
    ".extern .shared .align 1024 .b8 dynamic[]; .visible .entry test(.param .u64 test_param_0) {"
    ".reg .b32 t, r, x, y, sm, slot, rank; .reg .b32 %v<128>; .reg .b64 out, mine, d, e; .reg .b16 h;"
    ".reg .pred p, q, first, second, leader; ld.param.u64 out, [test_param_0]; mov.b32 t, %tid.x;"
    "mov.b32 sm, dynamic;"
    "mad.wide.u32 mine, t, 4, out; mad.lo.u32 slot, t, 4, sm; mov.b32 rank, %cluster_ctarank;"
    "setp.lt.u32 first, t, 32; not.pred second, first; setp.eq.u32 leader, t, 0;\n"
)


def format_module(body):
    return f"{PROLOGUE}{body}\nret; }}"


def run_ptx(body, data=(), *, threads=64, ctas=1, cluster=1, words=1024, shared_bytes=32768, use_pdl=False, **options):
    """The words of `out`, which start as `data` followed by zeros."""
    out = np.zeros(words, np.uint32)
    out[: len(data)] = data
    start = out.ctypes.data
    launch = Launch(
        "test", (ctas, 1, 1), (threads, 1, 1), (cluster, 1, 1), shared_bytes, [start.to_bytes(8, "little")], use_pdl
    )
    defaults = {"device": DEVICES["sm_100a"], "seed": 0, "check": True, "strict": False, "budget": 10**6}
    program = Program(parse_module(format_module(body))["test"], "the test")
    memory = GlobalMemory([Span(start, start + out.nbytes, "out")], pending_writes=[])
    grid.run_launch(program, launch, memory, Options(**defaults | {"clusters": None} | options))
    return out


def emit_wait(address, parity=0):
    return f"{{ AGAIN: mbarrier.try_wait.parity.shared.b64 p, [{address}], {parity}; @!p bra AGAIN; }}"


def format_registers(count):
    return "{" + ", ".join(f"%v{i}" for i in range(count)) + "}"
