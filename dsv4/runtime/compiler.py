"""Compiles a config to an object file, PTX and a cubin.

Importing this module imports the DSL, so only a cache miss does. Its source is part of every cache key.
"""

import importlib
import tempfile
from pathlib import Path

import cutlass.cute as cute
from cutlass.cute.runtime import find_runtime_libraries, make_fake_stream

from dsv4.runtime.config import KernelConfig
from dsv4.runtime.toolchain import RUNTIME_LIBRARY


def find_runtime_library() -> Path:
    """The DSL's library that every built kernel links against."""
    return next(path for path in map(Path, find_runtime_libraries()) if path.name == RUNTIME_LIBRARY)


def compile_kernel(config: KernelConfig, arch: str, stem: Path, symbol: str) -> None:
    """Write `stem` with the suffixes .o (host and device code, exporting `symbol`), .ptx and .cubin."""
    kernel, arguments = importlib.import_module(config.module).build(config)
    stream = make_fake_stream(use_tvm_ffi_env_stream=True)
    with tempfile.TemporaryDirectory() as dump_directory:
        options = f"--enable-tvm-ffi --gpu-arch {arch} --keep-ptx --keep-cubin --dump-dir {dump_directory}"
        cute.compile(kernel, *arguments, stream, options=options).export_to_c(
            str(stem.with_suffix(".o")), function_name=symbol
        )
        for suffix in (".ptx", ".cubin"):
            (dump,) = Path(dump_directory).glob(f"*{suffix}")
            stem.with_suffix(suffix).write_bytes(dump.read_bytes())
