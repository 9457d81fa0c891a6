"""Bugs injected into the PTX of dsv4's Hopper kernels. Each must be detected, and the unchanged kernels must pass."""

from unittest import mock

import pytest

from dsv4.emulator import Emulation, emulate
from tests.integration.emulator import library_cases
from tests.integration.emulator.mutations import (
    SEEDS,
    TOLERANCE,
    Mutation,
    alter_operand,
    compute_max_row_error,
    drop_instruction,
    run_mutated,
    skip_waits,
)

ATTENTION, LINEAR = "attention, 16 heads, split", "linear, 3 tokens"
COMMON = {
    "no mbarrier wait": skip_waits(),
    "no mbarrier arrival": drop_instruction(r"mbarrier\.arrive\.shared"),
    "no mbarrier initialization": drop_instruction(r"mbarrier\.init"),
    "no CTA barrier": drop_instruction(r"(?:bar\.sync|barrier\.cluster)"),
    "no wgmma wait": drop_instruction(r"wgmma\.wait_group"),
    "no wgmma commit": drop_instruction(r"wgmma\.commit_group"),
    "no wgmma fence": drop_instruction(r"wgmma\.fence"),
    "wgmma wait for one group too few": Mutation(r"(wgmma\.wait_group\S*) 0;", r"\1 1;"),
    "one arrival too many expected": alter_operand(r"mbarrier\.init\S*\s+\[[^]]*\], ", "add.u32 x, x, 1"),
    "too many bytes expected": alter_operand(r"mbarrier\.arrive\.expect_tx\S*\s+_, \[[^]]*\], ", "add.u32 x, x, 16"),
    "too few bytes expected": alter_operand(r"mbarrier\.arrive\.expect_tx\S*\s+_, \[[^]]*\], ", "sub.u32 x, x, 16"),
    "wrong phase": alter_operand(r"mbarrier\.try_wait\S*\s+\S+, \[[^]]*\], ", "xor.b32 x, x, 1"),
    "wrong swizzle": alter_operand(
        r"wgmma\.mma_async[^;]*, (?=%rd)", "xor.b64 x, x, 0xC000000000000000", r",[^;]*;", 64
    ),
    "no wait for the previous launch": drop_instruction(r"griddepcontrol\.wait"),
}
BUGS = {
    ATTENTION: COMMON
    | {
        "no proxy fence": drop_instruction(r"fence\.proxy\.async"),
        "no cluster barrier": drop_instruction(r"barrier\.cluster"),
        "no named arrival": drop_instruction(r"bar\.arrive"),
        "no arrival for cp.async": drop_instruction(r"cp\.async\.mbarrier\.arrive"),
        "wrong barrier count": alter_operand(r"bar\.sync\s+\S+, ", "add.u32 x, x, 32"),
        "no store to the peer": drop_instruction(r"st\.async"),
    },
    # A CTA's first key block is awaited by the threads that copy it, so only later ones depend on this mbarrier.
    "attention, 16 heads": {
        "arrival before cp.async completes": Mutation(
            r"cp\.async\.mbarrier\.arrive\.noinc(\S*)", r"mbarrier.arrive\1 _,"
        ),
    },
    LINEAR: COMMON | {"no tensor copy": drop_instruction(r"cp\.async\.bulk\.tensor")},
}


def compute_case_error(case, seed):
    with emulate("sm_90a", seed=seed, sm_count=2):
        return compute_max_row_error(*library_cases.CASES[case]("cpu"))


@pytest.fixture(scope="module")
def modules():
    """The loaded kernel of each case."""
    loaded = {}
    with mock.patch.object(Emulation, "call_host_code", autospec=True, side_effect=Emulation.call_host_code) as call:
        for case in BUGS:
            compute_case_error(case, 0)
            loaded[case] = call.call_args.args[1]
    return loaded


@pytest.mark.parametrize("seed", [0, *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(1, SEEDS))])
@pytest.mark.parametrize("case", BUGS)
def test_unchanged_kernel_raises_no_fault(case, seed):
    assert compute_case_error(case, seed) <= TOLERANCE


def make_parameters(case, bug):
    """The quick tier injects each common bug into the linear only."""
    return pytest.param(case, bug, marks=pytest.mark.slow if case != LINEAR and bug in COMMON else ())


@pytest.mark.parametrize(("case", "bug"), [make_parameters(case, bug) for case, bugs in BUGS.items() for bug in bugs])
def test_injected_bug_is_detected(case, bug, modules):
    outcome = run_mutated(modules[case], BUGS[case][bug], lambda seed: compute_case_error(case, seed))
    print(f"{case}: {bug}: {outcome}")
    assert outcome not in ("undetected", "Unsupported")
