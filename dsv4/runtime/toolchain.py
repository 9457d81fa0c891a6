"""Detects and validates the compiler, and runs the linker. A host with prebuilt kernels needs neither."""

import os
import shutil
import subprocess
from functools import cache
from importlib import metadata
from pathlib import Path

CUDA_MAJOR = 13
"""The CUDA variant of the DSL that dsv4 compiles with."""
RUNTIME_LIBRARY = "libcute_dsl_runtime.so"
INSTALL_COMMAND = f"pip install 'nvidia-cutlass-dsl[cu{CUDA_MAJOR}]'"
PREBUILD_HINT = (
    "run `dsv4 build --arch ARCH --out DIR` on another machine with the same CPU architecture, copy DIR here and set "
    "DSV4_CACHE_DIR=DIR"
)


class ToolchainError(RuntimeError):
    """A kernel has to be built, and the compiler or linker is missing, unsupported or failed."""


@cache
def get_compiler_version() -> str | None:
    """The installed CuTe DSL's version, or None on a host that only runs prebuilt kernels."""
    try:
        return metadata.version("nvidia-cutlass-dsl")
    except metadata.PackageNotFoundError:
        return None


def check_compiler_variant() -> None:
    """Import the DSL, and raise ToolchainError if it loaded its CUDA 12 variant, which miscompiles dsv4's kernels.

    On import the DSL loads the newest installed variant that the driver supports, or the newest if there is no driver.
    """
    install_hint = (
        f"Run `{INSTALL_COMMAND}`. If this host has an NVIDIA driver, it must support CUDA {CUDA_MAJOR} "
        "(version 580 or later, or the cuda-compat package), or else the DSL ignores that variant."
    )
    try:
        from cutlass import CUDA_VERSION
    except (ImportError, RuntimeError) as error:
        raise ToolchainError(f"importing the CuTe DSL failed: {error}\n{install_hint}") from error
    if CUDA_VERSION.major < CUDA_MAJOR:
        raise ToolchainError(
            f"the CuTe DSL loaded its CUDA {CUDA_VERSION.major} variant, which miscompiles dsv4's kernels. "
            f"{install_hint}"
        )


def link_shared_library(library: Path, *inputs: str | Path) -> None:
    """Link the shared library `library` from `inputs`: objects, C files and linker flags, with $CC or gcc."""
    linker = os.environ.get("CC", "gcc")
    if shutil.which(linker) is None:
        raise ToolchainError(
            f"dsv4 links its kernels with {linker!r}, which is not on PATH. "
            f"Install gcc or name another C compiler in CC, or {PREBUILD_HINT}."
        )
    result = subprocess.run([linker, "-shared", "-fPIC", "-o", library, *inputs], capture_output=True, text=True)
    if result.returncode:
        raise ToolchainError(f"{linker} could not link {library.name}:\n{result.stderr}")
