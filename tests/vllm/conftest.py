from tests.vllm import machine

# isort: split
import logging

import pytest
from vllm.logger import _print_info_once, _print_warning_once

from tests.vllm import engine


@pytest.fixture(scope="session", autouse=True)
def _single_rank(tmp_path_factory):
    engine.init_distributed(tmp_path_factory.mktemp("ranks"))


@pytest.fixture(autouse=True)
def gpu(request, monkeypatch):
    """A small emulated GPU, by default a Hopper. Its `loaded` holds the configs that the plugin loaded."""
    arch = getattr(request, "param", "sm_90a")
    monkeypatch.setattr(machine.Platform, "capability", {"sm_80": (8, 0), "sm_90a": (9, 0), "sm_100a": (10, 0)}[arch])
    with engine.emulate_gpu(arch) as emulation:
        yield emulation


@pytest.fixture
def log(caplog, monkeypatch):
    monkeypatch.setattr(logging.getLogger("vllm"), "propagate", True)
    _print_info_once.cache_clear()
    _print_warning_once.cache_clear()
    return caplog
