"""The SASS of each dense config."""

import pytest

from dsv4.ops.dense_attention.heuristics import HEAD_SIZES, select_config
from dsv4.runtime import toolchain
from tests.integration.kernels.sass import disassemble_kernel


@pytest.mark.quick_case(head_dim=64)
@pytest.mark.skipif(toolchain.get_compiler_version() is None, reason="needs the CuTe DSL")
@pytest.mark.parametrize("dtype", ["bf16", pytest.param("f16", marks=pytest.mark.full)])
@pytest.mark.parametrize("head_dim", [head_dim for head_dim, _ in HEAD_SIZES])
@pytest.mark.parametrize("arch", ["sm_90a", "sm_100a", pytest.param("sm_103a", marks=pytest.mark.full)])
def test_no_spills_and_asynchronous_mmas(arch, head_dim, dtype):
    config = select_config(arch, dtype, head_dim)
    sass = disassemble_kernel(config, arch)
    assert "STL" not in sass
    if config.backend == "sm90":
        assert sass.count("DEPBAR.LE gsb0, 0x0") == 4  # One for each variant of the ping-pong MMA step.
    else:
        assert "UTCHMMA" in sass
