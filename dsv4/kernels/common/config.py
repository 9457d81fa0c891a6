"""The base classes of the kernels' configs, and the constants that host and device code share."""

import math
from typing import ClassVar

import torch

DTYPE_NAMES = {torch.bfloat16: "bf16", torch.float16: "f16"}
"""The names of the 16-bit dtypes in configs and in PTX."""
TORCH_DTYPES = {name: dtype for dtype, name in DTYPE_NAMES.items()}

LOG2_E = math.log2(math.e)
MAX_SMEM_BYTES = 227 * 1024
"""The most shared memory that a CTA may have on Hopper, B200 and B300."""

REFERENCE_FALLBACK_HINT = "dsv4.reference computes the same results on any device, slowly."


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


class BaseConfig:
    """The base of the frozen dataclasses that implement `dsv4.runtime.config.KernelConfig`."""

    @property
    def module_name(self) -> str:
        """The device module's name, relative to the package that defines the config."""
        return "kernel"

    @property
    def module(self) -> str:
        return f"{type(self).__module__.rpartition('.')[0]}.{self.module_name}"


class SelfTestedConfig(BaseConfig):
    """A config that also implements `dsv4.runtime.self_test.HasSelfTest`."""

    operation: ClassVar[str]
    """The package under `dsv4.ops` that has the kernel's self-test."""
    fallback_hint = REFERENCE_FALLBACK_HINT

    @property
    def self_test_module(self) -> str:
        return f"dsv4.ops.{self.operation}.self_test"
