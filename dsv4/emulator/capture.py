"""Runs a kernel's real host code against `driver.c`, and records the launches that it makes."""

import ctypes
import gc
import tempfile
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
import tvm_ffi

from dsv4.emulator.faults import InvalidLaunch, Unsupported
from dsv4.emulator.launch import Device, Launch
from dsv4.emulator.parser import parse_module
from dsv4.emulator.program import Program
from dsv4.runtime import toolchain
from dsv4.runtime.cache import SYMBOL

# cudaLaunchAttributeID, cudaFuncAttribute and DLDeviceType
_COOPERATIVE, _CLUSTER_SHAPE, _CLUSTER_POLICY, _PDL, _PRIORITY, _CARVEOUT = 2, 4, 5, 6, 8, 14
_MAX_DYNAMIC_SHARED, _NON_PORTABLE_CLUSTER = 8, 14
_DLPACK_CUDA = 2


class _Attribute(ctypes.Structure):
    _fields_ = (("id", ctypes.c_uint32), ("padding", ctypes.c_uint32), ("value", ctypes.c_uint32 * 16))


class _Config(ctypes.Structure):
    _fields_ = (
        ("grid", ctypes.c_uint32 * 3),
        ("block", ctypes.c_uint32 * 3),
        ("shared_bytes", ctypes.c_size_t),
        ("stream", ctypes.c_void_p),
        ("attributes", ctypes.POINTER(_Attribute)),
        ("attribute_count", ctypes.c_uint32),
    )


_HOOKS = {
    "on_launch": ctypes.CFUNCTYPE(None, ctypes.POINTER(_Config), ctypes.c_char_p, ctypes.POINTER(ctypes.c_void_p)),
    "on_device_attribute": ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_int),
    "on_kernel_attribute": ctypes.CFUNCTYPE(None, ctypes.c_char_p, ctypes.c_int, ctypes.c_int),
}
_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


def view_as_cuda(tensor: torch.Tensor) -> tvm_ffi.Tensor:
    """View `tensor` with the DLPack device type CUDA, which is all that the host code checks."""
    capsule = torch.utils.dlpack.to_dlpack(tensor.detach())
    ctypes.c_int32.from_address(_capsule_pointer(capsule, b"dltensor") + 8).value = _DLPACK_CUDA
    return tvm_ffi.from_dlpack(capsule)


@contextmanager
def _pause_gc() -> Iterator[None]:
    """Disable garbage collection, which triples the time of decoding because that allocates many long-lived objects."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


class Module:
    """An exported object file and its PTX."""

    def __init__(self, object_file: Path, ptx: str, source: str, device: Device) -> None:
        self._source = source
        self.replace_ptx(ptx)
        self._device = device
        self._attributes: dict[str, dict[int, int]] = defaultdict(dict)
        self._launches: list[Launch] = []
        self._failures: list[Exception] = []
        with tempfile.TemporaryDirectory() as directory:
            path = Path(directory) / "emulated.so"
            toolchain.link_shared_library(
                path, object_file, Path(__file__).with_name("driver.c"), "-Wl,-Bsymbolic,-z,now"
            )
            self.functions = tvm_ffi.load_module(str(path))
            self.library = ctypes.CDLL(str(path))
        self.takes_tvm_ffi = hasattr(self.library, f"__tvm_ffi_{SYMBOL}")
        self._hooks = {
            name: hook_type(self._defer_exceptions(getattr(self, f"_{name}"))) for name, hook_type in _HOOKS.items()
        }
        for name, hook in self._hooks.items():
            ctypes.c_void_p.in_dll(self.library, name).value = ctypes.cast(hook, ctypes.c_void_p).value

    def replace_ptx(self, ptx: str) -> None:
        """Use `ptx` for all later launches, for instance to test an edit without recompiling."""
        self.ptx = ptx
        with _pause_gc():
            self.programs = {name: Program(kernel, self._source) for name, kernel in parse_module(ptx).items()}

    @contextmanager
    def record_launches(self) -> Iterator[list[Launch]]:
        """Collects the launches that host code makes inside the block."""
        self._launches, self._failures = [], []
        try:
            yield self._launches
        finally:
            if self._failures:
                raise self._failures[0]

    def _defer_exceptions(self, hook: Callable[..., int | None]) -> Callable[..., int | None]:
        """Wrap `hook` to store exceptions, which cannot propagate through C, until the host code returns."""

        def call_hook(*arguments: Any) -> int | None:
            try:
                return hook(*arguments)
            except Exception as failure:
                self._failures.append(failure)
                return -1

        return call_hook

    def _on_device_attribute(self, attribute: int) -> int:
        (major, minor), sm_count, shared_bytes, _ = self._device
        values = {16: sm_count, 75: major, 76: minor, 81: shared_bytes + 1024, 97: shared_bytes}  # cudaDeviceAttr
        if attribute not in values:
            raise Unsupported(f"the host code queries device attribute {attribute}, which is not modeled")
        return values[attribute]

    def _on_kernel_attribute(self, kernel: bytes, attribute: int, value: int) -> None:
        self._attributes[kernel.decode()][attribute] = value

    def _on_launch(self, pointer: Any, name: bytes, values: Any) -> None:
        config, kernel = pointer.contents, self.programs[name.decode()].kernel
        attributes = {item.id: tuple(item.value[:3]) for item in config.attributes[: config.attribute_count]}
        if unknown := set(attributes) - {0, _COOPERATIVE, _CLUSTER_SHAPE, _CLUSTER_POLICY, _PDL, _PRIORITY, _CARVEOUT}:
            raise Unsupported(f"the emulator does not model launch attribute {min(unknown)}")
        x, y, z = attributes.get(_CLUSTER_SHAPE) or [*kernel.directives.get("reqnctapercluster", [1]), 1, 1][:3]
        kernel_attributes = self._attributes[kernel.name]
        if x * y * z > 8 and not kernel_attributes.get(_NON_PORTABLE_CLUSTER):
            raise InvalidLaunch(f"a cluster of {x * y * z} CTAs needs the kernel's non-portable cluster size attribute")
        if config.shared_bytes > (limit := kernel_attributes.get(_MAX_DYNAMIC_SHARED, 48 * 1024)):
            raise InvalidLaunch(f"{config.shared_bytes} bytes of dynamic shared memory must be at most {limit}")
        parameters = [ctypes.string_at(values[i], item.size) for i, item in enumerate(kernel.parameters)]
        use_pdl = bool(attributes.get(_PDL, [0])[0])
        grid, block = tuple(config.grid), tuple(config.block)
        self._launches.append(Launch(kernel.name, grid, block, (x, y, z), config.shared_bytes, parameters, use_pdl))
