"""Third-party Blackwell kernels in the emulator: accurate when unchanged, and rejected with an injected bug."""

import multiprocessing
from concurrent.futures import ProcessPoolExecutor

import pytest

from dsv4.emulator.emulation import load_validated_forms
from tests.integration.emulator import third_party_kernels
from tests.integration.emulator.mutations import SEEDS, TOLERANCE, Mutation, alter_operand, drop_instruction, skip_waits

pytestmark = pytest.mark.full

GEMM, GEMM_2CTA, FMHA = "QuACK NVFP4 GEMM", "QuACK NVFP4 GEMM, 2 CTAs", "FlashAttention-4 FMHA"
MLA = "FlashAttention-4 sparse MLA, 64 heads"
MMA = r"tcgen05\.mma[^;]*"
BUGS = {
    (GEMM, "no commit"): drop_instruction(r"tcgen05\.commit"),
    (GEMM, "arrival in place of the commit"): Mutation(r"tcgen05\.commit\S*", "mbarrier.arrive.shared.b64 _,"),
    (GEMM, "no mbarrier wait"): skip_waits(),
    (GEMM, "no proxy fence"): drop_instruction(r"fence\.proxy\.async"),
    (GEMM, "no wait for the store"): drop_instruction(r"cp\.async\.bulk\.wait_group"),
    (GEMM, "no copy of the scales"): drop_instruction(r"tcgen05\.cp"),
    (GEMM, "no deallocation"): drop_instruction(r"tcgen05\.dealloc"),
    (GEMM, "wrong scale column"): alter_operand(rf"{MMA}\], \[", "add.u32 x, x, 1", r"\], %p\d+;"),
    (GEMM, "wrong swizzle"): alter_operand(rf"{MMA}, (?=%rd)", "xor.b64 x, x, 0xC000000000000000", r",[^;]*;", 64),
    (GEMM, "always accumulates"): Mutation(rf"({MMA}), %p\d+;", r"\1, 1;"),
    (GEMM_2CTA, "no cluster barrier"): drop_instruction(r"barrier\.cluster"),
    (GEMM_2CTA, "commit misses the peer"): alter_operand(r"tcgen05\.commit[^;]*\], ", "and.b16 x, x, 1", bits=16),
    (GEMM_2CTA, "bytes of one CTA expected"): alter_operand(r"mbarrier\.arrive\.expect_tx[^;]*\], ", "shr.u32 x, x, 1"),
    (FMHA, "no wait for tensor memory stores"): drop_instruction(r"tcgen05\.wait::st"),
    (FMHA, "no named barrier"): drop_instruction(r"bar(?:rier)?(?:\.cta)?\.(?:sync|arrive)"),
    (FMHA, "wrong phase"): alter_operand(r"mbarrier\.try_wait\S*\s+\S+, \[[^]]*\], ", "xor.b32 x, x, 1", r"[^;]*;"),
    (MLA, "no proxy fence"): drop_instruction(r"fence\.proxy\.async"),
    (MLA, "no copy of the queries"): drop_instruction(r"tcgen05\.cp"),
}


@pytest.fixture(scope="module")
def run_in_subprocess():
    """Calls a function in the subprocess that imports the third-party kernels."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        yield lambda function, *args: pool.submit(function, *args).result()


@pytest.mark.parametrize("name", third_party_kernels.BLACKWELL)
def test_kernel_is_accurate_and_raises_no_fault(name, run_in_subprocess):
    for seed in range(SEEDS):
        assert run_in_subprocess(third_party_kernels.measure_kernel, name, seed)[0] <= TOLERANCE


def test_validated_forms_match_the_forms_used(run_in_subprocess):
    used = set().union(
        *(run_in_subprocess(third_party_kernels.measure_kernel, name)[1] for name in third_party_kernels.BLACKWELL)
    )
    assert used == load_validated_forms(), "run python -m scripts.list_validated_forms"


@pytest.mark.parametrize(("name", "bug"), BUGS)
def test_injected_bug_is_detected(name, bug, run_in_subprocess):
    outcome = run_in_subprocess(third_party_kernels.inject_bug, name, BUGS[name, bug])
    print(f"{name}: {bug}: {outcome}")
    assert outcome not in ("undetected", "Unsupported")
