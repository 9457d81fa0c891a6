"""Under register pressure, ptxas spills or serializes the wgmmas. Results stay correct: only the SASS shows it."""

import re

import pytest

from dsv4.kernels.gemm.sm80.config import GemmSm80Config
from dsv4.kernels.gemm.sm100.config import GemmSm100Config, TileQuantizeConfig
from dsv4.ops.gemm import heuristics
from dsv4.runtime.target import BACKENDS_BY_ARCH
from tests.integration.kernels.sass import disassemble_kernel
from tests.integration.ops.gemm.helpers import format_config_id


def list_sm90_marks(config):
    if config.dtype == "f16":
        return [pytest.mark.full]
    return [] if (config.tile_m, config.tile_n) in ((8, 64), (112, 256)) else [pytest.mark.slow]


@pytest.mark.parametrize(
    "config",
    [pytest.param(config, marks=list_sm90_marks(config)) for config in heuristics.list_sm90_configs()],
    ids=lambda config: f"{config.dtype}-{config.tile_m}x{config.tile_n}",
)
def test_no_spills_and_wgmmas_overlap(config):
    sass = disassemble_kernel(config, "sm_90a")
    assert " STL" not in sass
    assert sass.count("WARPGROUP.DEPBAR.LE gsb0, 0x0") == 1


EXPECTED_INSTRUCTIONS = {
    GemmSm80Config: ["HMMA", "LDGSTS"],
    GemmSm100Config: ["UTCOMMA", "UTCCP", "LDTM", "UBLKCP"],
    TileQuantizeConfig: ["F2FP.SATFINITE.E2M1"],
}
QUICK_TILES = {("sm_80", GemmSm80Config): (64, 64), ("sm_100a", GemmSm100Config): (256, 128)}


def list_marks(arch, config):
    if isinstance(config, TileQuantizeConfig):
        is_quick = arch == "sm_100a"
    else:
        is_quick = QUICK_TILES.get((arch, type(config))) == (config.tile_m, config.tile_n)
    if is_quick and config.dtype == "bf16":
        return []
    return [pytest.mark.slow if (arch, config.dtype) == ("sm_80", "bf16") else pytest.mark.full]


@pytest.mark.parametrize(
    ("arch", "config"),
    [
        pytest.param(
            arch,
            config,
            id=f"{arch}-{format_config_id(config)}",
            marks=list_marks(arch, config),
        )
        for arch in BACKENDS_BY_ARCH
        for config in heuristics.list_configs(arch)
        if type(config) in EXPECTED_INSTRUCTIONS
    ],
)
def test_no_spills_and_backend_specific_instructions(arch, config):
    sass = disassemble_kernel(config, arch)
    assert not re.search(r"\b(STL|LDL)\b", sass)
    assert all(instruction in sass for instruction in EXPECTED_INSTRUCTIONS[type(config)])
