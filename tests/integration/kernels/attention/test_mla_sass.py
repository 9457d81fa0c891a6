"""The SASS of each MLA backend. A spill or a serialized wgmma costs tens of percent, and fails no other test."""

import re

import pytest

from dsv4.ops.mla.heuristics import list_configs
from dsv4.runtime import toolchain
from tests.integration.kernels.sass import disassemble_kernel


@pytest.mark.skipif(toolchain.get_compiler_version() is None, reason="needs the CuTe DSL")
@pytest.mark.parametrize("arch", ["sm_90a", "sm_100a", pytest.param("sm_103a", marks=pytest.mark.full)])
def test_no_spills_and_expected_mma_instructions(arch):
    sass = disassemble_kernel(list_configs(arch)[0], arch)
    assert not re.search(r"\b(STL|LDL)\b", sass)
    if arch == "sm_90a":
        assert sass.count("HGMMA") > 10 * sass.count("DEPBAR.LE gsb0") > 0
    else:
        assert "UTCHMMA" in sass
