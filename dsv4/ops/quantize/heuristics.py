"""Selects the config of the activation quantizer."""

from dsv4.kernels.common.config import DTYPE_NAMES
from dsv4.kernels.elementwise.config import QuantizeConfig
from dsv4.runtime.target import BACKENDS_BY_ARCH, PRE_HOPPER_ARCHS


def select_config(dtype: str, writes_dequantized: bool, arch: str) -> QuantizeConfig:
    return QuantizeConfig(dtype, writes_dequantized, use_pdl=arch not in PRE_HOPPER_ARCHS)


def list_configs(arch: str, writes_dequantized: bool = False) -> list[QuantizeConfig]:
    """Return every kernel that `quantize_activation_nvfp4` can use on `arch`."""
    dtypes = DTYPE_NAMES.values() if arch in BACKENDS_BY_ARCH else ()
    return [select_config(dtype, writes_dequantized, arch) for dtype in dtypes]
