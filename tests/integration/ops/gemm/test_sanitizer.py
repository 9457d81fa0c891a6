"""compute-sanitizer changes how barriers behave, so a kernel can hang under it and nowhere else."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest

TEST_NAMES = [
    "test_sm90_with_partial_tiles[GemmSm90Config-bf16-16-128-2]",
    "test_sm90_with_partial_tiles[GemmSm90Config-bf16-16-128-3]",
    "test_sm90_with_partial_tiles[GemmSm90Config-bf16-256-128-2]",
    "test_sm90_with_partial_tiles[GemmSm90Config-bf16-256-128-3]",
    "test_sm100_with_partial_tiles_and_pipeline_wraparound[GemmSm100Config-bf16-8-128-0]",
]
NODE_IDS = [f"{Path(__file__).with_name('test_variants.py')}::{name}" for name in TEST_NAMES]


@pytest.mark.gpu
@pytest.mark.skipif(not shutil.which("compute-sanitizer"), reason="needs compute-sanitizer")
@pytest.mark.parametrize("tool", ["memcheck", "racecheck"])
def test_split_k_has_no_sanitizer_errors(pytestconfig, tool):
    sanitizer = [
        "compute-sanitizer",
        "--error-exitcode",
        "1",
        "--kernel-name",
        "kns=cutlass",
        "--report-api-errors",
        "no",
    ]
    command = [*sanitizer, "--tool", tool, sys.executable, "-m", "pytest", "-q", *NODE_IDS]
    subprocess.run(command, cwd=pytestconfig.rootpath, check=True, timeout=300)


@pytest.mark.slow
def test_the_sanitized_tests_exist(pytestconfig):
    command = [sys.executable, "-m", "pytest", "--collect-only", "-q", "-m", "", *NODE_IDS]
    subprocess.run(command, cwd=pytestconfig.rootpath, check=True)
