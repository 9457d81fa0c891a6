"""Selects the executor for a tensor's device: a GPU, or the CPU executor that the emulator has installed."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from typing import Protocol

import torch

from dsv4.runtime import cache as disk
from dsv4.runtime.config import KernelConfig
from dsv4.runtime.self_test import ensure_self_test_passed
from dsv4.runtime.target import Target, get_arch

Kernel = Callable[..., None]


class Executor(Protocol):
    """Hashable, so that operations may memoize on it."""

    target: Target

    def kernel(self, config: KernelConfig) -> Kernel:
        """A function of torch tensors and numbers that launches the kernel on the current stream."""


class GpuExecutor:
    def __init__(self, device: torch.device) -> None:
        self._device = device
        properties = torch.cuda.get_device_properties(device)
        self.target = Target(get_arch((properties.major, properties.minor)), properties.multi_processor_count)

    def kernel(self, config: KernelConfig) -> Kernel:
        kernel = _load_kernel(config, self.target.arch)
        ensure_self_test_passed(config, kernel, self.target.arch, self._device)
        return kernel


@cache
def _load_kernel(config: KernelConfig, arch: str) -> Kernel:
    import tvm_ffi

    return tvm_ffi.load_module(str(disk.get(config, arch).file(".so")))[disk.SYMBOL]


_gpus: dict[torch.device, Executor] = {}
_cpu_executors: list[Executor] = []


@contextmanager
def install_cpu_executor(executor: Executor) -> Iterator[None]:
    """Dispatch calls on CPU tensors to `executor`, in the whole process."""
    _cpu_executors.append(executor)
    try:
        yield
    finally:
        _cpu_executors.remove(executor)


def executor_for(device: torch.device, argument: str) -> Executor:
    """Return the executor for `device`, which holds the tensor named `argument`."""
    if gpu := _gpus.get(device):
        return gpu
    if device.type == "cuda":
        return _gpus.setdefault(device, GpuExecutor(device))
    if device.type == "cpu" and _cpu_executors:
        return _cpu_executors[-1]
    raise ValueError(
        f"{argument} is on {device}, but dsv4's kernels need a CUDA device. To run them on CPU tensors, use "
        "`with dsv4.emulator.emulate(arch):`; for the same result from plain PyTorch, use dsv4.reference."
    )
