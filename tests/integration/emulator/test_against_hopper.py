"""The emulator against a real Hopper: directly where there is one, and through digests of its results elsewhere."""

import hashlib
import json
from pathlib import Path

import numpy as np
import pytest
import torch

import dsv4
from dsv4.emulator import emulate
from tests.integration.emulator import library_cases, memory_probes, register_probes
from tests.integration.emulator.mutations import compute_max_row_error

EXACT = register_probes.EXACT | memory_probes.EXACT
HOPPER_DIGESTS = json.loads(Path(__file__).with_name("hopper_digests.json").read_text())


@pytest.fixture
def hopper():
    if torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("needs a Hopper GPU")
    return "cuda"


def run_emulated(probe):
    with emulate("sm_90a"):
        return probe.run("cpu")


def compute_digest(results):
    return hashlib.sha256(b"".join(part.tobytes() for part in results)).hexdigest()[:16]


def format_differences(probe, hardware, emulated, matches):
    return "\n".join(
        f"case {i} `{case[:70]}`: {(~same).sum()} threads, such as "
        + ", ".join(f"{t}: {hardware[i, t]:#x} emulated as {emulated[i, t]:#x}" for t in np.flatnonzero(~same)[:3])
        for i, (case, same) in enumerate(zip(probe.cases, matches, strict=True))
        if not same.all()
    )


@pytest.mark.parametrize("name", EXACT)
def test_probe_matches_hopper_digest(name):
    assert compute_digest(run_emulated(EXACT[name])) == HOPPER_DIGESTS[name]


@pytest.mark.gpu
@pytest.mark.parametrize("name", EXACT)
def test_probe_matches_hopper_bitwise(name, hopper):
    probe = EXACT[name]
    hardware, emulated = probe.run(hopper), run_emulated(probe)
    if report := format_differences(probe, hardware[1], emulated[1], hardware[1] == emulated[1]):
        pytest.fail(f"the GPU's digest is {compute_digest(hardware)}\n{report}", pytrace=False)
    np.testing.assert_array_equal(hardware[0], emulated[0])
    assert compute_digest(hardware) == HOPPER_DIGESTS.get(name), (
        f"put {compute_digest(hardware)} in hopper_digests.json"
    )


@pytest.mark.gpu
def test_approximate_instructions_agree_with_a_hopper(hopper):
    probe = register_probes.APPROXIMATE
    hardware, emulated = probe.run(hopper)[1], run_emulated(probe)[1]
    # The manual bounds the error of lg2 absolutely, and that of the others to a few ulps.
    atol = np.array([[2.0**-22 if case.startswith("lg2") else 2.0**-147] for case in probe.cases])
    with np.errstate(all="ignore"):
        matches = np.isclose(emulated.view(np.float32), hardware.view(np.float32), 2.0**-21, atol, equal_nan=True)
    if report := format_differences(probe, hardware, emulated, matches):
        pytest.fail(report, pytrace=False)


@pytest.mark.gpu
@pytest.mark.parametrize("name", library_cases.CASES)
def test_library_kernel_agrees_with_a_hopper(name, hopper):
    hardware = library_cases.CASES[name](hopper)[0].cpu()
    with dsv4.emulator.emulate("sm_90a", sm_count=torch.cuda.get_device_properties().multi_processor_count):
        emulated = library_cases.CASES[name]("cpu")[0]
    print(f"{name}: {(hardware == emulated).float().mean():.2%} of the outputs have the same bits")
    assert compute_max_row_error(emulated, hardware.double()) < 2.0**-9
