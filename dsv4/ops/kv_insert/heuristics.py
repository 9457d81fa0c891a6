"""Selects the config of the insert kernel."""

from dsv4.kernels.common.config import REFERENCE_FALLBACK_HINT
from dsv4.kernels.elementwise.config import InsertConfig
from dsv4.runtime.target import BACKENDS_BY_ARCH, PRE_HOPPER_ARCHS, UnsupportedGpuError


def list_configs(arch: str) -> list[InsertConfig]:
    return [InsertConfig(is_hopper_or_later=arch not in PRE_HOPPER_ARCHS)] if arch in BACKENDS_BY_ARCH else []


def select_config(arch: str) -> InsertConfig:
    if not (configs := list_configs(arch)):
        raise UnsupportedGpuError(f"rope_and_insert has no kernel for {arch}. {REFERENCE_FALLBACK_HINT}")
    return configs[0]
