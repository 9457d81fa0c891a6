"""`DSV4_EMULATE`: runs a whole script that was written for a GPU, with CPU tensors standing in for its CUDA ones."""

import atexit
import sys
import time
import weakref
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from functools import cache
from types import SimpleNamespace
from typing import Any
from unittest import mock

import torch
from torch.overrides import TorchFunctionMode

from dsv4.emulator.emulation import Emulation, emulate

_Generator = torch.Generator


def _is_cuda(device: Any) -> bool:
    return isinstance(device, str | torch.device) and str(device).partition(":")[0] == "cuda"


class _CudaOnCpu(TorchFunctionMode):
    """Moves between devices still copy, so that a script's "before" and "after" stay apart."""

    def __init__(self) -> None:
        super().__init__()
        self._on_gpu: weakref.WeakSet[torch.UntypedStorage] = weakref.WeakSet()

    def __torch_function__(self, func: Callable, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        kwargs = kwargs or {}
        # A `torch.device` cannot tell: the "GPU" tensors' own is the CPU too.
        names_cpu = func is torch.Tensor.to and any(type(x) is str and x == "cpu" for x in (*args, *kwargs.values()))
        if func is torch.Tensor.cpu or names_cpu:
            return func(*args, **kwargs).clone()
        if func is torch.Tensor.pin_memory:
            return args[0]
        if func is torch.Tensor.to and len(args) > 1 and type(args[1]) is int:
            args = (args[0], "cuda", *args[2:])
        if func is torch.Tensor.cuda:
            func, args, kwargs = torch.Tensor.to, (args[0], "cuda"), {}
        kwargs.pop("pin_memory", None)
        if type(kwargs.get("device")) is int or _is_cuda(kwargs.get("device")):
            kwargs["device"] = "cpu"
        elif func in (torch.Tensor.to, torch._C._nn._parse_to) and any(map(_is_cuda, args)):
            args = tuple(torch.device("cpu") if _is_cuda(value) else value for value in args)
        else:
            return func(*args, **kwargs)
        result = func(*args, **kwargs)
        if isinstance(result, torch.Tensor):
            if func is torch.Tensor.to and result is args[0] and result.untyped_storage() not in self._on_gpu:
                result = result.clone()
            self._on_gpu.add(result.untyped_storage())
        return result


class _Stream(nullcontext):
    """Every launch has finished when its call returns, so there is nothing to order."""

    cuda_stream = 0

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(self)

    def synchronize(self, *args: Any) -> None:
        pass

    wait_stream = wait_event = wait = synchronize

    def query(self) -> bool:
        return True


class _Event(_Stream):
    def record(self, stream: Any = None) -> None:
        self._recorded = time.perf_counter()

    def elapsed_time(self, end: "_Event") -> float:
        """Milliseconds of emulation, which say nothing of a GPU."""
        return 1000 * (end._recorded - self._recorded)


class _CpuGenerator(_Generator):
    def __new__(cls, device: Any = "cpu") -> Any:
        return _Generator("cpu" if _is_cuda(device) else device)


def _make_cuda_attributes(emulation: Emulation) -> dict[str, Any]:
    device = emulation.options.device
    properties = SimpleNamespace(
        name=f"emulated {emulation.target.arch}",
        major=device.capability[0],
        minor=device.capability[1],
        multi_processor_count=device.sm_count,
        shared_memory_per_block_optin=device.shared_bytes,
    )
    return_values = {
        **dict.fromkeys(["synchronize", "empty_cache", "set_device", "set_stream", "init"]),
        **dict.fromkeys(["current_stream", "default_stream", "stream"], _Stream()),
        **dict.fromkeys(["is_available", "is_bf16_supported"], True),
        "is_current_stream_capturing": False,
        "device_count": 1,
        "current_device": 0,
        "get_device_name": properties.name,
        "get_device_capability": device.capability,
        "get_device_properties": properties,
    }
    functions = {name: lambda *_, value=value, **__: value for name, value in return_values.items()}
    return functions | {"Stream": _Stream, "Event": _Event, "device": _Stream}


@contextmanager
def cuda_on_cpu(emulation: Emulation) -> Iterator[None]:
    """Make torch's CUDA devices, streams and events those of `emulation`. Every CPU tensor then claims `is_cuda`."""
    with (
        mock.patch.multiple(torch.cuda, **_make_cuda_attributes(emulation)),
        mock.patch.object(torch, "Generator", _CpuGenerator),
        mock.patch.object(torch.Tensor, "is_cuda", property(lambda tensor: tensor.is_cpu)),
        _CudaOnCpu(),
    ):
        yield


@cache
def install(arch: str) -> None:
    """Emulate `arch` until the process ends."""
    stack = ExitStack()
    try:
        emulation = stack.enter_context(emulate(arch))
    except ValueError as error:
        raise ValueError(f"DSV4_EMULATE: {error}") from None
    stack.enter_context(cuda_on_cpu(emulation))
    atexit.register(stack.close)
    print(
        f"dsv4: DSV4_EMULATE is set, so kernels run on the CPU in an emulated {emulation.target.arch}", file=sys.stderr
    )
