"""The SASS of each sparse config. A spill or a serialized wgmma costs tens of percent, and fails no other test."""

import re

import pytest

from dsv4.kernels.attention.sparse.swap_ab.config import SwapAbConfig
from dsv4.ops.sparse_attention.heuristics import BACKENDS_BY_ARCH, list_configs
from dsv4.runtime import toolchain
from tests.integration.kernels.sass import disassemble_kernel

CONFIGS = [
    pytest.param(
        arch, config, marks=[pytest.mark.full] * (arch not in ("sm_90a", "sm_100a") or config.backend == "sm80")
    )
    for arch in BACKENDS_BY_ARCH
    for config in list_configs(arch)
]


@pytest.mark.quick_case(config=SwapAbConfig(16, False))
@pytest.mark.quick_case(config=SwapAbConfig(16, False, backend="sm100"))
@pytest.mark.skipif(toolchain.get_compiler_version() is None, reason="needs the CuTe DSL")
@pytest.mark.parametrize(("arch", "config"), CONFIGS, ids=str)
def test_no_spills_and_expected_mma_instructions(arch, config):
    sass = disassemble_kernel(config, arch)
    assert not re.search(r"\b(STL|LDL)\b", sass)
    assert ("HGMMA" in sass) == (config.backend == "sm90")
    assert [name in sass for name in ("UTCHMMA", "STTM", "LDTM")] == [config.use_tcgen05] * 3
    if config.backend == "sm90":
        assert sass.count("HGMMA") > 10 * sass.count("DEPBAR.LE gsb0, 0x0") > 0
