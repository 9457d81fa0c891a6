"""Lists the config of the RMS norm."""

from dsv4.kernels.elementwise.config import NormConfig
from dsv4.runtime.target import BACKENDS_BY_ARCH, PRE_HOPPER_ARCHS


def list_configs(arch: str) -> list[NormConfig]:
    return [NormConfig(use_pdl=arch not in PRE_HOPPER_ARCHS)] if arch in BACKENDS_BY_ARCH else []
