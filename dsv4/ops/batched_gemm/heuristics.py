"""Lists the config of the batched GEMM."""

from dsv4.kernels.gemm.config import BatchedGemmConfig
from dsv4.runtime.target import BACKENDS_BY_ARCH, PRE_HOPPER_ARCHS


def list_configs(arch: str) -> list[BatchedGemmConfig]:
    return [BatchedGemmConfig(use_pdl=arch not in PRE_HOPPER_ARCHS)] if arch in BACKENDS_BY_ARCH else []
