"""Each compiled variant of the three GEMMs, launched directly."""

from importlib import import_module

import pytest
import torch

from dsv4.kernels.common.config import TORCH_DTYPES
from dsv4.kernels.elementwise.config import QuantizeConfig
from dsv4.kernels.gemm.config import HEADER_BYTES
from dsv4.kernels.gemm.sm100.config import GemmSm100Config, TileQuantizeConfig
from dsv4.ops.gemm import heuristics
from dsv4.ops.quantize import heuristics as quantize
from dsv4.ops.quantize.api import launch_quantizer
from dsv4.runtime import self_test
from dsv4.runtime.executor import executor_for
from tests.assertions import assert_matches_reference
from tests.integration.ops.gemm.helpers import format_config_id, make_activations, make_layer_pair, make_normal
from tests.platforms import FULL_IF_EMULATED, GPU_ARCH, SLOW_IF_EMULATED, SM100, Platform, open_device


def make_case(config, *parameters, quick, slow=False):
    """Return a parameter set in the quick tier if `quick`, else in the slow tier if `slow`, else in the full tier."""
    marks = [] if quick else SLOW_IF_EMULATED if slow else FULL_IF_EMULATED
    return pytest.param(
        config, *parameters, id="-".join([format_config_id(config), *map(str, parameters)]), marks=marks
    )


def load_kernel(config, device):
    return executor_for(torch.empty(0, device=device).device, "device").kernel(config)


def run_self_test(config, kernel, device):
    return import_module(config.self_test_module).run_self_test(config, kernel, device)


def assert_writes_only_output(launch, expected, dtype):
    buffer = expected.new_full((len(expected) + 2, expected.shape[1]), torch.nan, dtype=dtype)
    launch(buffer[1:-1])
    assert_matches_reference(buffer[1:-1], expected)
    assert buffer[[0, -1]].isnan().all()


def iterate_launches(config, m, n, k):
    """Yield two launches with several tiles per CTA and a pipeline that wraps, then two with uneven split-K.

    The first split-K launch stores its partial results in the pipeline's shared memory, and the second outside it.
    """
    for splits, stages in (1, 2), (1, 16), (2, 2), (3, 3):
        launch = heuristics.plan_launch(config, m, n, k, splits, sm_count=1)
        launch = launch._replace(num_stages=min(stages, launch.num_stages))
        yield launch._replace(stages_offset=HEADER_BYTES) if splits == 2 else launch


def make_problem(device, config, k):
    layer, reference = make_layer_pair(device, config.tile_n + 8, k)
    x, token_scales = (
        make_activations(device, config.tile_m + 3, k, dtype=TORCH_DTYPES[config.dtype]),
        make_normal(device, config.tile_m + 3).exp2(),
    )
    return (x, layer._weights, layer._scale_bias, token_scales), reference(x.double() * token_scales[:, None])


def make_sm90_case(config, launch_idx):
    """CI runs every BF16 tile with and without split-K, and three tiles in all launches and in FP16."""
    tile, is_bf16 = (config.tile_m, config.tile_n), config.dtype == "bf16"
    if tile in ((8, 64), (8, 128), (128, 256)):
        is_in_ci = is_bf16 or launch_idx in (0, 3)
    else:
        is_in_ci = is_bf16 and launch_idx in (0, 2 + config.tile_m // 16 % 2)
    is_quick = tile == (8, 64) or (is_bf16 and tile in ((24, 128), (112, 256)))
    return make_case(config, launch_idx, quick=is_in_ci and is_quick, slow=is_in_ci)


@pytest.mark.parametrize(
    ("config", "launch_idx"),
    [make_sm90_case(c, launch_idx) for c in heuristics.list_sm90_configs() for launch_idx in range(4)],
)
def test_sm90_with_partial_tiles(config, launch_idx):
    with open_device(Platform("sm_90a")) as device:
        arguments, expected = make_problem(device, config, k := 64 * (4 * config.stage_k_blocks + 1))
        kernel, launch = (
            load_kernel(config, device),
            [*iterate_launches(config, *expected.shape, k)][launch_idx],
        )
        assert_writes_only_output(lambda out: kernel(*arguments, out, 1, *launch), expected, TORCH_DTYPES[config.dtype])


@pytest.mark.parametrize(
    ("config", "arch"),
    [
        make_case(
            c, arch, quick=(c.dtype, c.tile_n, arch) == ("bf16", 16, "sm_80"), slow=(c.dtype, arch) == ("bf16", "sm_80")
        )
        for c in heuristics.list_sm80_configs()
        for arch in ["sm_80", "sm_100a"][: 1 if GPU_ARCH else 2]
    ],
)
def test_sm80_with_partial_tiles_and_pipeline_wraparound(config, arch):
    with open_device(Platform(arch, strict=True, backend="sm80")) as device:
        arguments, expected = make_problem(device, config, 64 * (2 * config.num_stages * config.stage_k_blocks + 1))
        kernel = load_kernel(config, device)
        assert_writes_only_output(lambda out: kernel(*arguments, out, 1), expected, TORCH_DTYPES[config.dtype])
        assert run_self_test(config, kernel, torch.device(device))


@pytest.mark.parametrize(
    ("config", "seed"),
    [
        make_case(
            c, seed, quick=(c.dtype, seed) == ("bf16", 0) and c.tile_m in (8, 256), slow=(c.dtype, seed) == ("bf16", 0)
        )
        for c in heuristics.list_sm100_configs()
        for seed in range(8 if c.dtype == "bf16" and not GPU_ARCH else 1)
    ],
)
def test_sm100_with_partial_tiles_and_pipeline_wraparound(config, seed):
    m, n, k, dtype = config.tile_m + 3, 2 * config.tile_n + 8, 4 * 256 + 16, TORCH_DTYPES[config.dtype]
    with open_device(SM100._replace(seed=seed)) as device:
        layer, reference = make_layer_pair(device, n, k, activations="nvfp4")
        x, token_scales = make_activations(device, m, k, dtype=dtype), torch.empty(m, device=device)
        tiles = [layer._weights.new_full((10, size), 0xFF) for size in (config.x_value_bytes, config.x_scale_bytes)]
        launch_quantizer(load_kernel(TileQuantizeConfig(config.dtype), device), x, None, *tiles, token_scales, None)
        kernel, arguments = load_kernel(config, device), (*tiles, layer._weights, layer._scale_bias, token_scales)
        for launch in [*iterate_launches(config, m, n, k)][: 2 if config.cta_group == 2 else None]:
            assert_writes_only_output(lambda out, launch=launch: kernel(*arguments, out, launch), reference(x), dtype)


SELF_TESTED_CONFIGS = [
    *heuristics.list_sm100_configs(),
    *map(TileQuantizeConfig, TORCH_DTYPES),
    *quantize.list_configs("sm_100a"),
    *quantize.list_configs("sm_100a", writes_dequantized=True),
    heuristics.list_sm80_configs()[0],
]


@pytest.mark.parametrize(
    "config",
    [make_case(c, quick=c in (SELF_TESTED_CONFIGS[0], TileQuantizeConfig("bf16"))) for c in SELF_TESTED_CONFIGS],
)
def test_self_test_detects_a_faulty_kernel(config):
    is_sm100 = isinstance(config, GemmSm100Config | TileQuantizeConfig)
    with open_device(SM100._replace(backend=None if is_sm100 else "sm80")) as device:
        kernel = load_kernel(config, device)

        def launch_with_flipped_bit(*arguments):
            kernel(*arguments)
            arguments[2 if isinstance(config, QuantizeConfig) else -2].view(torch.uint8)[-1, 0] ^= 1

        assert run_self_test(config, kernel, torch.device(device))
        with pytest.raises(self_test.KernelCheckError, match='backend="sm80"' if is_sm100 else "reference"):
            self_test.ensure_self_test_passed(config, launch_with_flipped_bit, "sm_103a", torch.device(device))
