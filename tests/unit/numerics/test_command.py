import math
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest

from dsv4.numerics import replay
from dsv4.numerics.cases import generated
from dsv4.numerics.cases.files import Record, save_case
from tests.unit.numerics import faulty_kernels

FAULTY_KERNELS = faulty_kernels.__file__


@pytest.fixture(scope="module")
def case():
    return generated.make_attention_case(2, 8, 24, 50, 64)


def test_faulty_kernel_produces_a_cause_a_plot_and_a_failing_test(bisect, tmp_path):
    kernel_path = tmp_path / "my kernels" / "it's_mine.py"
    kernel_path.parent.mkdir()
    kernel_path.write_text(Path(FAULTY_KERNELS).read_text() + "\nkernel = doubled\n")
    run = bisect("--impl", f"{kernel_path}:kernel", "--plot", "map.png")
    assert run.exit_code == 1
    for expected_message in (
        "Cause: doubled output.",
        "format error",
        "noPE",
        "By head: 16 of 16",
        "tokens 1, heads 1, keys 1 ",
    ):
        assert expected_message in run.output
    _, _, worst, gain, _, _, cosine, _ = next(
        line for line in run.output.splitlines() if "kernel error" in line
    ).split()
    assert [float(worst), float(gain), float(cosine)] == pytest.approx([1, 2, 1], abs=0.01)
    assert (tmp_path / "map.png").read_bytes().startswith(b"\x89PNG")

    (test_path,) = tmp_path.glob("bisect-results/*/test_*.py")
    failed = subprocess.run([sys.executable, "-m", "pytest", test_path], capture_output=True, text=True)
    assert (failed.returncode, "AssertionError: worst row" in failed.stdout) == (1, True)
    assert replay(test_path.with_name("case.safetensors"), faulty_kernels.correct).passed


@pytest.mark.parametrize(
    ("kernel", "exit_code", "expected_message"),
    [
        ("correct", 0, "Good."),
        ("Linear", 0, "NVFP4 activations"),
        (
            "lost_channels",
            1,
            "Cause: unexplained. No known fault gives these numbers.\n  Ruled out as the whole cause: RoPE",
        ),
        ("attend_raw_with_unscaled_values", 1, "Cause: cache scale missing from values."),
        ("FrozenAtWarmUp", 1, "Cause: frozen activation scale."),
        ("raise_runtime_error", 125, "RuntimeError: no [kernel] today"),
        ("missing", 125, "cannot load the implementation"),
    ],
)
def test_exit_codes(bisect, kernel, exit_code, expected_message):
    run = bisect("--impl", f"{FAULTY_KERNELS}:{kernel}", "--shrink-seconds", 0)
    assert (run.exit_code, expected_message in run.output) == (exit_code, True), run.output


def test_a_recorded_error_can_be_diagnosed_where_it_does_not_replay(bisect, case, tmp_path):
    save_case(tmp_path / "a.safetensors", Record(case, case.run_kernel(faulty_kernels.sink_twice), "NVIDIA B200"))
    replayed = bisect("a.safetensors", "--impl", f"{FAULTY_KERNELS}:correct")
    assert replayed.exit_code == 0
    assert "As captured (NVIDIA B200) it was WRONG" in replayed.output
    recorded = bisect("a.safetensors", "--recorded")
    assert recorded.exit_code == 1
    assert "Cause: sink counted twice." in recorded.output


def test_unreadable_case_neither_passes_nor_masks_a_failing_case(bisect, case, tmp_path):
    (tmp_path / "a.safetensors").write_text("invalid")
    save_case(tmp_path / "b.safetensors", Record(case))
    assert bisect(".", "--impl", f"{FAULTY_KERNELS}:correct").exit_code == 125
    assert bisect(".", "--impl", f"{FAULTY_KERNELS}:doubled", "--quick").exit_code == 1
    assert not (tmp_path / "bisect-results").exists()


def test_nan_in_the_input_is_not_attributed_to_the_kernel(bisect, case, tmp_path):
    q = case.q.clone()
    q[1, 5, 0] = math.nan
    save_case(tmp_path / "a.safetensors", Record(replace(case, q=q)))
    run = bisect("a.safetensors", "--impl", f"{FAULTY_KERNELS}:correct")
    assert run.exit_code == 125
    assert "first token 1, head 5" in run.output


@pytest.mark.parametrize(
    ("arguments", "expected_message"),
    [
        (["nowhere"], "nowhere is not a file"),
        (["."], "holds no .safetensors"),
        (["--remote"], "need --good"),
        (["--plot", "map.txt"], "must be a .png"),
        (["--impl", "no_colon"], "module:function"),
        (["--emulate", "sm_1"], "must be a GPU architecture"),
        (["--emulate", "sm_75"], "the emulator runs only"),
        (["--checkpoint", "nowhere"], "does not exist"),
    ],
)
def test_invalid_arguments_exit_with_a_message(bisect, arguments, expected_message):
    run = bisect(*arguments)
    assert (run.exit_code, expected_message in run.output, "Traceback" in run.output) == (125, True, False)
