"""Runs each test that takes `device` on all of `list_platforms()`, unless the test parametrizes `platform` itself."""

import pytest

import dsv4
from dsv4.ops.sparse_attention import api, heuristics, plan
from dsv4.runtime.plan_cache import PlanCache
from dsv4.runtime.self_test import HARDWARE_TESTED
from tests.integration.ops.sparse_attention.platforms import get_config_arch, list_platforms
from tests.platforms import GPU_ARCH


def pytest_generate_tests(metafunc):
    has_platforms = any("platform" in mark.args[0] for mark in metafunc.definition.iter_markers("parametrize"))
    if "device" in metafunc.fixturenames and not has_platforms:
        metafunc.parametrize("platform", list_platforms())


def select_m64_if_supported(target, shape):
    is_supported = shape.kv_format in heuristics.M64_KV_FORMATS["sm90"]
    return (heuristics.select_m64_launch if is_supported else heuristics.select_config)(target, shape)


@pytest.fixture(autouse=True)
def default_backend(platform, monkeypatch):
    """Make the backend and variant of `platform` the default."""
    if platform.backend is None:
        return
    arch = GPU_ARCH or platform.arch
    backends = sorted(heuristics.BACKENDS_BY_ARCH[arch], key=lambda backend: backend != platform.backend)
    monkeypatch.setitem(heuristics.BACKENDS_BY_ARCH, arch, tuple(backends))
    if platform.arch == "sm_80":
        configs = heuristics.list_sm80_configs(get_config_arch(platform))
        monkeypatch.setattr(heuristics, "list_sm80_configs", lambda _: configs)
    if platform.variant == "m64":
        monkeypatch.setattr(plan, "select_config", select_m64_if_supported)
    monkeypatch.setattr(api, "_plans", PlanCache())


@pytest.fixture(scope="session", autouse=True)
def completed_self_tests():
    """The self-tests synchronize and cannot be captured, so they must run before any test."""
    if GPU_ARCH and GPU_ARCH not in HARDWARE_TESTED:
        dsv4.warmup("sparse_attention")
