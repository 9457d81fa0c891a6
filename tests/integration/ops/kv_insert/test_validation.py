"""Invalid arguments of `rope_and_insert`."""

import pytest

import dsv4
from tests.integration.ops.kv_insert.helpers import make_arguments


@pytest.mark.parametrize(
    ("name", "change", "error", "message"),
    [
        ("q", lambda q: q.half(), TypeError, "q has dtype"),
        ("q", lambda q: q[:4], ValueError, r"q has shape \[4, 3, 512\]"),
        ("q", lambda q: q.repeat(1, 1, 2)[..., 4:516], ValueError, "multiple of 16 bytes"),
        ("kv", lambda kv: kv[:, :448], ValueError, "kv has shape"),
        ("kv", lambda kv: None, TypeError, "kv is a NoneType"),
        ("cache", lambda cache: cache.pages, TypeError, "must be a dsv4.V4Cache"),
        ("slots", lambda slots: slots.int(), TypeError, "slots has dtype"),
        ("slots", lambda slots: slots[:4], ValueError, "slots has shape"),
        ("cos_sin", lambda table: table.bfloat16(), TypeError, "cos_sin has dtype"),
        ("cos_sin", lambda table: table[::2], ValueError, "cos_sin has strides"),
        ("kv_weight", lambda q: q.new_ones(448).float(), ValueError, "kv_weight has shape"),
        ("out", lambda q: q[:, :2].contiguous(), ValueError, "out has shape"),
        ("out", lambda q: q[:1].expand(5, -1, -1), ValueError, "must not overlap"),
        ("eps", lambda q: 0, ValueError, "eps is 0"),
    ],
)
def test_invalid_arguments_leave_the_cache_unchanged(device, name, change, error, message):
    arguments = make_arguments(device)
    with pytest.raises(error, match=message):
        dsv4.rope_and_insert(**arguments | {name: change(arguments.get(name, arguments["q"]))})
    assert arguments["cache"].pages.eq(0xFF).all()


def test_cpu_tensors_need_the_emulator():
    with pytest.raises(ValueError, match=r"dsv4\.reference"):
        dsv4.rope_and_insert(**make_arguments("cpu"))
