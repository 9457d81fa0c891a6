"""A plain Python variable must not carry a value out of a device control-flow block."""

from pathlib import Path
from textwrap import indent

import pytest
from cutlass._mlir import ir

from dsv4 import kernels
from dsv4.kernels.common.control_flow import if_then
from dsv4.kernels.common.control_flow_lint import find_violations

SOURCES = sorted(Path(kernels.__file__).parent.rglob("*.py"))


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        ("x = 1\nwith if_then(c):\n    x = 2\nstore(x)", ["x"]),
        ("with for_range(0, n):\n    total += 1", ["total"]),
        ("with for_range(0, n):\n    store(x)\n    x = 2", ["x"]),
        ("with for_range(0, n) as i:\n    pass\nstore(i)", ["i"]),
        ("with if_then(a):\n    with if_then(b):\n        x = 2\n    store(x)", ["x"]),
        ("for _ in range(2):\n    store(x)\n    with if_then(c):\n        x = 2", ["x"]),
        ("with if_then(c):\n    x = 2\nif_else(c, lambda: store(x), skip)", ["x"]),
        ("with if_then(c):\n    self.x = 2", ["self.x"]),
        ("with if_then(c):\n    values[0] = 2", ["values[0]"]),
        ("x = 1\ndef then_body():\n    nonlocal x\n    x = 2", ["x"]),
        ("with if_then(c):\n    x.value = 2\nstore(x.value)", []),
        ("with if_then(c):\n    x = 2\n    store(x)\nx = 3\nstore(x)", []),
        ("with if_then(c):\n    x = 2\nstore([x for x in values])", []),
        ("with if_then(c):\n    values = load()\n    values[0] = 2", []),
    ],
)
def test_finds_assignments_that_escape_a_block(body, expected):
    assert [violation.target for violation in find_violations(f"def kernel():\n{indent(body, '    ')}")] == expected


def test_kernels_have_no_violations():
    assert {str(path): found for path in SOURCES if (found := find_violations(path.read_text()))} == {}


def test_tracing_rejects_a_violation():
    def trace_kernel():
        scale = 1.0
        with if_then(True):
            scale = 2.0
        return scale

    with (
        ir.Context(),
        ir.Location.unknown(),
        ir.InsertionPoint(ir.Module.create().body),
        pytest.raises(SyntaxError, match=r"`scale` is assigned .* trace_kernel\(\)"),
    ):
        trace_kernel()
