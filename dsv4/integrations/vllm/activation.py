"""What every feature does as vLLM builds a layer: check that dsv4 can serve it, load its kernels and log the result."""

from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from vllm.config import VllmConfig
from vllm.distributed import get_world_group
from vllm.logger import init_logger
from vllm.platforms import current_platform
from vllm.utils.torch_utils import set_default_torch_dtype

from dsv4 import registry
from dsv4.integrations.vllm.features import DISABLE_VARIABLE, ENABLE_VARIABLE, FEATURES, read_features
from dsv4.runtime.config import KernelConfig
from dsv4.runtime.executor import executor_for
from dsv4.runtime.isolation import run_isolated_self_tests
from dsv4.runtime.target import get_arch

logger = init_logger("vllm.dsv4")

ConfigLister = Callable[[str], list[KernelConfig]]
"""Lists every kernel that a feature can launch on an architecture."""


def get_capability() -> tuple[int, int]:
    """Return the compute capability of the worker's GPU, or (0, 0) if it is not NVIDIA's."""
    capability = current_platform.get_device_capability() if current_platform.is_cuda() else None
    return (capability.major, capability.minor) if capability else (0, 0)


def check_feature(feature: str, unsupported: dict[str, bool]) -> bool:
    """Return whether dsv4 may serve `feature`, or log why not. `unsupported` maps reasons to whether they apply."""
    capability = get_capability()
    gpu_name = get_arch(capability) if current_platform.is_cuda() else current_platform.device_name
    reasons = {
        f"{DISABLE_VARIABLE} turns it off": feature in read_features(DISABLE_VARIABLE),
        f"dsv4 has no kernels for this GPU ({gpu_name})": not registry.supports(
            capability, FEATURES[feature].operation
        ),
        **unsupported,
    }
    reason = next((reason for reason, applies in reasons.items() if applies), None)
    if reason is not None:
        _log_fallback(feature, reason)
    return reason is None


def log_opt_in(feature: str, scope: str) -> None:
    """Say that `feature` is not a default within `scope`, such as "with 64 heads per rank"."""
    logger.info_once(
        "dsv4 leaves %s to vLLM: it is not known to be faster on %s %s. %s=%s turns it on.",
        *(FEATURES[feature].title, get_arch(get_capability()), scope, ENABLE_VARIABLE, feature),
    )


def activate_feature(feature: str, config: VllmConfig, list_configs: ConfigLister, description: str) -> bool:
    """Load the feature's kernels and return True, or log why they cannot be used."""
    device = torch.empty(0, device=config.device_config.device).device
    executor: Any = executor_for(device, "the model")
    if failure := _load_kernels(executor, device, tuple(list_configs(executor.target.arch))):
        _log_fallback(feature, failure)
        return False
    logger.info_once("dsv4 serves %s: %s.", FEATURES[feature].title, description)
    return True


def _log_fallback(feature: str, reason: str) -> None:
    logger.warning_once("dsv4 leaves %s to vLLM: %s.", FEATURES[feature].title, reason, scope="process")


@cache
def _load_kernels(executor: Any, device: torch.device, configs: tuple[KernelConfig, ...]) -> str | None:
    """Compile, load and self-test `configs`. Return the cause of any failure, on one line.

    vLLM's own warm-up hooks come too late: it first captures graphs to measure their memory.
    """
    # Each rank starts at another offset, so that the ranks compile in parallel.
    world = get_world_group()
    offset = len(configs) * world.rank // world.world_size
    configs = configs[offset:] + configs[:offset]
    try:
        run_isolated_self_tests(configs, executor.target.arch, device)
        with torch.device("cpu"), set_default_torch_dtype(torch.float32):
            for config in configs:
                executor.kernel(config)
    except Exception as error:
        return f"{type(error).__name__}: {' '.join(str(error).split())}".removesuffix(".")
    return None
