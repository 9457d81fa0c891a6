"""Each suite on a tiny case, untimed. dsv4's FlashMLA functions and linear act as the baselines."""

import sys
from contextlib import ExitStack
from functools import partial
from importlib.machinery import ModuleSpec
from types import SimpleNamespace

import pytest
import torch

import dsv4
from dsv4.bench import block, comparison, decode, decode_peers, dense, interfaces, linear, mla, prefill
from dsv4.bench.timing import Roofline
from dsv4.bench.workloads import Size
from dsv4.emulator.script import cuda_on_cpu
from dsv4.numerics.blocks import BlockSizes

SUITES = {
    "decode": (partial(decode.run_suite, cases=[decode.Case(8, 64, 1)]), ["FlashMLA"]),
    "prefill": (partial(prefill.run_suite, cases=[prefill.Case(8, 16, 40, 1)]), ["FlashMLA", "FlashMLA unpadded"]),
    "mla": (partial(mla.run_suite, cases=[mla.Case(16, 1, 64)]), ["FlashMLA"]),
    "dense": (partial(dense.run_suite, cases=[dense.Case(64, 1, 16, 16, 1, 1, True)]), ["PyTorch flash"]),
    "merge": (partial(dense.run_merge_suite, cases=[(2, 1, 2, 128)]), []),
    "linear": (partial(linear.run_suite, cases={(128, 128): [1]}), ["Humming", "cuBLAS BF16"]),
    "insert": (partial(block.run_insert_suite, head_counts=[8], token_counts=[1]), []),
    "block": (partial(block.run_suite, cases=[block.Case("Pro", 1, 64, 1)]), ["FlashMLA + Humming"]),
    "interfaces": (
        lambda roofline: [interfaces.measure_feature(roofline, "flash_mla, dense", Size(1, 128, 16), False)],
        ["FlashMLA"],
    ),
}


def run_last_call(calls, cooldown=False):
    calls[-1]()
    return 1.0


@pytest.fixture
def mocked_baselines(monkeypatch):
    make_layer = partial(dsv4.Nvfp4Linear, global_scale=linear.GLOBAL_SCALE)
    monkeypatch.setattr(decode_peers, "FLASH_MLA_MODULES", ["dsv4.integrations.flash_mla"])
    monkeypatch.setitem(sys.modules, "humming", SimpleNamespace(__spec__=ModuleSpec("humming", None)))
    for module in (linear, block):
        monkeypatch.setattr(module, "make_humming_layer", make_layer)
    for module in (decode, prefill, mla, dense, linear, block):
        monkeypatch.setattr(module, "count_input_copies", lambda *_, **__: 2)
    for module in (decode, block):
        monkeypatch.setattr(module, "SLOTS", 1024)
    monkeypatch.setattr(block, "PRO", BlockSizes(64, 64, 8, 1, 16))
    monkeypatch.setattr(interfaces, "CALLS_PER_GRAPH", 1)
    for module in (comparison, dense):
        monkeypatch.setattr(module, "measure_interleaved_us", run_last_call)
    monkeypatch.setattr(decode, "measure_graph_us", run_last_call)
    monkeypatch.setattr(interfaces, "_measure_max_megabytes", lambda call: 0.0)
    with ExitStack() as stack:
        if not torch.cuda.is_available():
            stack.enter_context(cuda_on_cpu(stack.enter_context(dsv4.emulator.emulate("sm_90a", sm_count=2))))
        yield


@pytest.mark.parametrize(
    "suite", [pytest.param(name, marks=[] if name in ("merge", "linear") else pytest.mark.full) for name in SUITES]
)
def test_every_baseline_agrees(mocked_baselines, suite):
    run_suite, expected_baselines = SUITES[suite]
    (row,) = run_suite(Roofline(3e6, 8e8))
    assert not row.failures and set(expected_baselines) <= {*row.baseline_us, *row.secondary_us}
    assert row.roofline_us > 0
