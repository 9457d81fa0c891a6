"""The platforms of sparse attention: each backend on each architecture that has it. conftest.py applies them."""

import pytest

from dsv4.kernels.attention.sparse.m64.config import SparseM64Config
from dsv4.ops.sparse_attention import heuristics
from dsv4.runtime import target
from tests.platforms import GPU_ARCH, NUM_SCHEDULE_SEEDS, Platform

SM90 = Platform("sm_90a", backend="sm90")
SM90_M64 = SM90._replace(variant="m64")
"""The m64 kernel takes every call that it supports, and not only the large ones."""
SM100 = Platform("sm_100a", strict=True, backend="sm100")
SM80 = Platform("sm_80", backend="sm80")
SM86 = SM80._replace(variant="sm_86")
"""The configs of sm_86, which has less shared memory. The emulated sm_80 and every real GPU can run them."""
SM80_ON_BLACKWELL = Platform("sm_100a", backend="sm80")


def get_config_arch(platform):
    """Return the architecture whose configs `platform` runs."""
    return "sm_86" if platform == SM86 else platform.arch or GPU_ARCH


def _list_marked_platforms(quick, slow, reseeded):
    """Return pairs of a platform and its markers. On a real GPU, all of that GPU's backends are quick."""
    if GPU_ARCH:
        quick, slow = [Platform(backend=backend) for backend in heuristics.BACKENDS_BY_ARCH[GPU_ARCH]], ()
        quick += [SM90_M64] * (SM90.arch == GPU_ARCH)
        platforms = quick if GPU_ARCH in target.PRE_HOPPER_ARCHS else [*quick, SM80, SM86]
    else:
        platforms = [SM90, SM90_M64, SM80, SM86, SM80_ON_BLACKWELL, SM100]
        platforms += [platform._replace(seed=seed) for platform in reseeded for seed in range(1, NUM_SCHEDULE_SEEDS)]
    return [(x, [] if x in quick else [pytest.mark.slow if x in slow else pytest.mark.full]) for x in platforms]


def list_platforms(quick=(SM90,), slow=()):
    """Return all platforms as parameters. Those that are in neither `quick` nor `slow` have the `full` marker."""
    return [pytest.param(platform, marks=marks) for platform, marks in _list_marked_platforms(quick, slow, [SM100])]


def run_on_platforms(quick=(SM90,), slow=()):
    """Return a decorator that runs a test on `list_platforms(quick, slow)`."""
    return pytest.mark.parametrize("platform", list_platforms(quick, slow))


def run_on_configs(platforms=(), reseeded=(SM100,)):
    """Return a decorator that runs a test with each `config` of each platform, marked `full` outside `platforms`."""
    cases = []
    for platform, marks in _list_marked_platforms(platforms, (), reseeded):
        for config in heuristics.list_configs(get_config_arch(platform)):
            is_other_kernel = config.backend == "sm90" and isinstance(config, SparseM64Config) != (
                platform.variant == "m64"
            )
            if config.backend != platform.backend or is_other_kernel:
                continue
            name = (
                f"{platform}-{config.heads}-{config.kv_format.name}-{'cluster' if config.clustered else 'persistent'}"
            )
            cases.append(pytest.param(platform, config, id=name, marks=marks))
    return pytest.mark.parametrize(("platform", "config"), cases)
