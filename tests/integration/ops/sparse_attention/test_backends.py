"""Backend selection, and the self-test that precedes a kernel's first use on an untested architecture."""

import pytest
import torch

import dsv4
from dsv4.kernels.attention.sparse.swap_ab.config import SwapAbConfig
from dsv4.kernels.kv_formats.config import V4_FP8
from dsv4.ops.sparse_attention.self_test import run_self_test
from dsv4.reference.inputs import Generator
from dsv4.runtime import self_test
from dsv4.runtime.executor import executor_for
from tests.integration.ops.sparse_attention.helpers import run_and_check
from tests.integration.ops.sparse_attention.platforms import run_on_configs

pytest.importorskip("cutlass", reason="emulating another GPU needs the compiler")

CPU = torch.device("cpu")
CONFIG = SwapAbConfig(16, False, (V4_FP8, V4_FP8), "sm100")


def make_decode_inputs():
    generator = Generator("cpu")
    return generator.make_decode_inputs(1, 16, 0, generator.make_cache(256), None)


@pytest.mark.quick_case(backend=None)
@pytest.mark.parametrize(("backend", "uses_tcgen05"), [(None, True), ("sm100", True), ("sm80", False)])
def test_blackwell_uses_tcgen05_by_default(backend, uses_tcgen05):
    with dsv4.emulator.emulate("sm_100a") as emulation:
        run_and_check(*make_decode_inputs(), backend=backend, num_splits=1)
    assert any(form.startswith("tcgen05.mma") for form in emulation.forms) == uses_tcgen05


@pytest.mark.parametrize(("arch", "backend"), [("sm_90a", "sm100"), ("sm_100a", "sm90")])
def test_backend_of_another_architecture_is_rejected(arch, backend):
    with dsv4.emulator.emulate(arch), pytest.raises(ValueError, match=f"backend is '{backend}', but on {arch}.*'sm80'"):
        dsv4.sparse_attention(*make_decode_inputs(), backend=backend)


@run_on_configs()
@pytest.mark.full
def test_each_config_passes_its_self_test(device, config):
    device, rng_state = torch.empty(0, device=device).device, torch.get_rng_state()
    assert run_self_test(config, executor_for(device, "device").kernel(config), device)
    assert torch.equal(torch.get_rng_state(), rng_state)


@pytest.fixture
def blackwell_emulation(monkeypatch):
    monkeypatch.setattr(self_test, "_passed", set())
    with dsv4.emulator.emulate("sm_100a") as emulation:
        yield emulation


def test_passed_self_test_is_cached(blackwell_emulation):
    for _ in range(2):
        self_test.ensure_self_test_passed(CONFIG, blackwell_emulation.kernel(CONFIG), "sm_100a", CPU)
    assert len(blackwell_emulation.launches) == 1


FAULTS = {
    "one row 2% too large": lambda out, lse: out[1, 5].mul_(1.02),
    "a NaN": lambda out, lse: out[0, 0, 511].fill_(torch.nan),
    "one LSE off by 0.01": lambda out, lse: lse[0, 3].add_(0.01),
}


@pytest.mark.quick_case(fault="one row 2% too large")
@pytest.mark.parametrize("fault", FAULTS)
def test_faulty_kernel_fails_the_self_test_on_every_call(blackwell_emulation, fault):
    def run_faulty_kernel(q, out, lse, *arguments):
        blackwell_emulation.kernel(CONFIG)(q, out, lse, *arguments)
        FAULTS[fault](out, lse)

    for _ in range(2):
        with pytest.raises(self_test.KernelCheckError, match=r"wrong answer.*backend='sm80'"):
            self_test.ensure_self_test_passed(CONFIG, run_faulty_kernel, "sm_100a", CPU)


def test_graph_capture_neither_runs_the_self_test_nor_accepts_an_untested_kernel(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: True)
    monkeypatch.setattr(self_test, "_passed", set())
    self_test.ensure_self_test_passed(CONFIG, pytest.fail, "sm_90a", torch.device("cuda", 0))
    with pytest.raises(self_test.KernelCheckError, match=r"dsv4\.warmup"):
        self_test.ensure_self_test_passed(CONFIG, pytest.fail, "sm_100a", torch.device("cuda", 0))
