"""Makes the DSL compile users' own functions for the emulated GPU, and run them there.

This depends on private parts of the DSL, which the tests pin for each supported version.
"""

import copy
import ctypes
import inspect
import tempfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any
from unittest import mock

import torch
from cutlass._mlir import ir
from cutlass.base_dsl import compiler
from cutlass.base_dsl.dsl import BaseDSL
from cutlass.cute import runtime
from cutlass.cutlass_dsl import CuTeDSL
from cutlass.cutlass_dsl.tvm_ffi_provider import TVMFFIJitCompiledFunctionBase
from cutlass.utils import HardwareInfo

from dsv4.emulator.capture import Module, view_as_cuda
from dsv4.emulator.launch import DEVICES
from dsv4.runtime.cache import SYMBOL

if TYPE_CHECKING:
    from dsv4.emulator.emulation import Emulation

_trace = BaseDSL._func
_wrap_tensor = runtime._Tensor.__init__
_emulations: list["Emulation"] = []


class Compiled:
    """The result of `cute.compile` inside `emulate`. Call it inside any `emulate` block for the same architecture."""

    def __init__(self, compiled: Any, module: Module, arch: str) -> None:
        self._compiled = compiled
        self._arch = arch
        self.module = module

    def __getattr__(self, name: str) -> Any:
        return getattr(self._compiled, name)

    def to(self, device: Any = None) -> "Compiled":
        return self

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if not _emulations or _emulations[-1].target.arch != self._arch:
            raise RuntimeError(
                f"this function was compiled for the emulator, so call it inside emulate({self._arch!r})"
            )
        function = self._compiled if isinstance(self._compiled, TVMFFIJitCompiledFunctionBase) else self._call_packed
        return _emulations[-1].call_host_code(self.module, function, args, kwargs)

    def _call_packed(self, *args: Any, **kwargs: Any) -> None:
        pointers, _keep_alive = self._compiled.execution_args.generate_execution_args(args, kwargs)
        if error := self._invoke_symbol(f"_mlir_ciface_{self._compiled.function_name}", pointers):
            raise RuntimeError(f"the function's host code failed on the emulated device with CUDA error {error}")

    def _invoke_symbol(self, name: str, pointers: list[Any]) -> int:
        error = ctypes.c_int32()
        packed = (ctypes.c_void_p * (len(pointers) + 1))(*pointers, ctypes.addressof(error))
        self.module.library[f"_mlir_{SYMBOL}_{name}"](packed)
        return error.value

    def load_device_code(self) -> None:
        """Without TVM-FFI, the caller loads the device code."""
        library, device = ctypes.c_void_p(), ctypes.c_int32()
        handle = ctypes.pointer(library)
        self._invoke_symbol("cuda_init", [ctypes.addressof(handle)])
        self._invoke_symbol("cuda_load_to_device", [ctypes.addressof(handle), ctypes.addressof(device)])


def _compile_function(
    dsl: Any, function: Callable[..., Any], args: tuple, kwargs: dict[str, Any], arch: str
) -> Compiled:
    modules: list[Module] = []

    def link_module(compiled: Any, object_file: Path) -> Module:
        source = f"{function.__qualname__}, whose PTX is this exception's `ptx`"
        modules.append(Module(object_file, compiled.__ptx__ if compiled.has_gpu_module else "", source, DEVICES[arch]))
        return modules[0]

    def link_tvm_ffi(compiled: Any) -> Any:
        compiled.export_to_c(str(object_file), SYMBOL)
        return link_module(compiled, object_file).functions[SYMBOL]

    with tempfile.TemporaryDirectory() as directory:
        object_file = Path(directory) / "kernel.o"
        # The options may be those that every plain `cute.compile` shares, so change a copy.
        options = dsl.compile_options = copy.deepcopy(dsl.compile_options)
        options.options[compiler.KeepPTX].value = True
        options.options[compiler.DumpDir].value = options.options[compiler.DumpDir].value or directory
        with mock.patch.object(TVMFFIJitCompiledFunctionBase, "_create_tvm_ffi_function", link_tvm_ffi):
            flags = {"compile_only": True, "no_cache": True, "no_jit_engine": True}
            compiled = _trace(dsl, function, *args, **kwargs | flags)
        if modules:
            return Compiled(compiled, modules[0], arch)
        for library in runtime.find_runtime_libraries(enable_tvm_ffi=False):
            ctypes.CDLL(library, ctypes.RTLD_GLOBAL)  # exporting resolves their symbols, though it calls none
        object_file.write_bytes(compiled.dump_to_object(SYMBOL))
        result = Compiled(compiled, link_module(compiled, object_file), arch)
    if compiled.has_gpu_module:
        result.load_device_code()
    return result


def _is_tracing() -> bool:
    return ir.Context.current is not None and ir.InsertionPoint.current is not None


@contextmanager
def redirect_dsl(emulation: "Emulation") -> Iterator[None]:
    arch, sm_count = emulation.target.arch, emulation.target.sm_count

    def compile_or_run(dsl: Any, function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if _is_tracing() or emulation.building:
            return _trace(dsl, function, *args, **kwargs)
        compiled = _compile_function(dsl, function, args, kwargs, arch)
        if kwargs.get("compile_only"):
            return compiled
        bound = inspect.signature(function).bind(*args, **kwargs)
        bound.apply_defaults()
        return compiled(*compiled.execution_args.get_rectified_args_from_original_args(bound.args, bound.kwargs))

    def wrap_tensor(wrapper: Any, tensor: Any, *args: Any, **kwargs: Any) -> None:
        if isinstance(tensor, torch.Tensor) and tensor.is_cpu:
            emulation.buffers.expose_while_alive(wrapper, tensor)
            tensor = view_as_cuda(tensor)
        _wrap_tensor(wrapper, tensor, *args, **kwargs)

    hardware: dict[str, Any] = {
        "__init__": lambda self, device_id=0: None,
        "get_device_multiprocessor_count": lambda self: sm_count,
        "get_max_active_clusters": lambda self, cluster_size, *_, **__: max(1, sm_count // cluster_size),
    }
    with ExitStack() as stack:
        stack.enter_context(mock.patch.object(BaseDSL, "_func", compile_or_run))
        stack.enter_context(mock.patch.object(runtime._Tensor, "__init__", wrap_tensor))
        stack.enter_context(mock.patch.object(CuTeDSL._get_dsl().envar, "_arch", arch))
        stack.enter_context(mock.patch.multiple(HardwareInfo, **hardware))
        _emulations.append(emulation)
        stack.callback(_emulations.pop)
        yield
