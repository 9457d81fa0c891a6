"""The disk cache of built kernels.

    manifest.json                                   the DSL version that a host without the compiler tries first
    dsl-VERSION-cu13-CPU/libcute_dsl_runtime.so
    dsl-VERSION-cu13-CPU/ARCH-CONFIG-KEY/           kernel.so, kernel.o, kernel.ptx, kernel.cubin and their checksums

Readers take no lock and need no write access, so a prebuilt cache may be read-only. Writers hold a lock for each entry
and publish it by renaming a complete directory.
"""

import hashlib
import json
import mmap
import os
import platform
import shutil
import tempfile
import zlib
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from filelock import FileLock

from dsv4.runtime import toolchain
from dsv4.runtime.config import KernelConfig
from dsv4.runtime.sources import ROOT, find_source_file, hash_sources
from dsv4.runtime.toolchain import ToolchainError

SYMBOL = "launch"
_CHECKSUMS_FILE = "checksums.json"
_MANIFEST_FILE = "manifest.json"
_READ_ERRORS = (OSError, ValueError, RecursionError)  # json raises RecursionError on deeply nested input
_BUILD_HINT = f"Run `{toolchain.INSTALL_COMMAND}`, or {toolchain.PREBUILD_HINT}."


@dataclass(frozen=True)
class Entry:
    """The files of one built kernel."""

    directory: Path

    def file(self, suffix: str) -> Path:
        """The kernel's file with `suffix`: ".so", ".o", ".ptx" or ".cubin"."""
        return self.directory / f"kernel{suffix}"

    @property
    def runtime_library(self) -> Path:
        return self.directory.parent / toolchain.RUNTIME_LIBRARY

    def list_files(self) -> list[Path]:
        """The files that `checksums.json` covers."""
        return [*map(self.file, (".so", ".o", ".ptx", ".cubin")), self.runtime_library]

    def find_damaged_file(self) -> Path | None:
        """The first file that is missing, unreadable or different from its checksum, or the checksums file itself."""
        path = self.directory / _CHECKSUMS_FILE
        with suppress(*_READ_ERRORS):
            checksums = json.loads(path.read_bytes())
            if not isinstance(checksums, dict) or checksums.keys() != {file.name for file in self.list_files()}:
                return path
            for path in self.list_files():
                if _compute_checksum(path) != checksums[path.name]:
                    return path
            return None
        return path

    def is_intact(self) -> bool:
        return self.find_damaged_file() is None


def cache_dir() -> Path:
    return Path(os.environ.get("DSV4_CACHE_DIR") or "~/.cache/dsv4").expanduser().absolute()


def get(config: KernelConfig, arch: str, root: Path | None = None) -> Entry:
    """The built kernel for `config`, compiled first if the cache at `root` has no intact copy."""
    root = Path(root or cache_dir())
    name = f"{arch}-{type(config).__name__}-{_compute_key(config)}"
    version = toolchain.get_compiler_version()
    if version is None:
        return _find_prebuilt_entry(root, name, f"{arch} build of {config}")
    entry = Entry(root / _format_directory_name(version, platform.machine()) / name)
    if damaged_file := entry.find_damaged_file():
        try:
            entry.directory.parent.mkdir(parents=True, exist_ok=True)
            with FileLock(f"{entry.directory}.lock"):
                if not entry.is_intact():
                    _build_entry(config, arch, entry)
                    _write_manifest(root, version)
        except OSError as error:
            raise ToolchainError(
                f"{damaged_file} is missing or damaged, and building it failed: {error}. "
                "DSV4_CACHE_DIR must name a writable directory."
            ) from error
    with suppress(OSError):  # `root` may be read-only, and only a host without the compiler needs the manifest
        _ensure_valid_manifest(root, version)
    return entry


def _compute_key(config: KernelConfig) -> str:
    if find_source_file(config.module) is None:
        raise ToolchainError(f"config.module is {config.module!r}, which has no source file under {ROOT}")
    source_hash = hash_sources(config.module, type(config).__module__, "dsv4.runtime.compiler")
    return hashlib.sha256(f"{config!r} {source_hash}".encode()).hexdigest()[:20]


def _format_directory_name(version: str, cpu: str) -> str:
    return f"dsl-{version}-cu{toolchain.CUDA_MAJOR}-{cpu}"


def _compute_checksum(path: Path) -> str:
    if path.name != toolchain.RUNTIME_LIBRARY:
        return hashlib.sha256(path.read_bytes()).hexdigest()
    status = path.stat()
    return _compute_crc32(path, (status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns))


@cache
def _compute_crc32(path: Path, stat_key: tuple[int, ...]) -> str:
    """For the 44 MB runtime library that all entries share: it is read again only when `stat_key` changes."""
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as contents:
        return f"{len(contents)}-{zlib.crc32(contents):08x}"


def _read_manifest(root: Path) -> str | None:
    """The DSL version in the manifest, or None if there is no manifest. Raises ToolchainError if it is corrupt."""
    path = root / _MANIFEST_FILE
    if not path.exists():
        return None
    with suppress(*_READ_ERRORS):
        match json.loads(path.read_bytes()):
            case {"compiler": str(version)}:
                return version
    raise ToolchainError(f'{path} is unreadable or corrupt; expected {{"compiler": "VERSION"}}. {_BUILD_HINT}')


def _write_manifest(root: Path, version: str) -> None:
    with tempfile.TemporaryDirectory(dir=root) as temporary_directory:
        path = Path(temporary_directory, _MANIFEST_FILE)
        path.write_text(json.dumps({"compiler": version}))
        path.replace(root / _MANIFEST_FILE)


def _ensure_valid_manifest(root: Path, version: str) -> None:
    with suppress(ToolchainError):
        if _read_manifest(root) is not None:
            return
    _write_manifest(root, version)


def _find_prebuilt_entry(root: Path, name: str, description: str) -> Entry:
    """The intact entry `name` for this host's CPU. Hosts that share `root` may differ in DSL version."""
    cpu = platform.machine()
    preferred_name = _format_directory_name(_read_manifest(root) or "", cpu)
    entries = [Entry(path) for path in sorted(root.glob(f"{_format_directory_name('*', cpu)}/{name}"))]
    entries.sort(key=lambda entry: entry.directory.parent.name != preferred_name)
    if entry := next(filter(Entry.is_intact, entries), None):
        return entry
    built_cpus = {path.name.rpartition("-")[2] for path in root.glob(_format_directory_name("*", "*"))}
    if entries:
        cause = (
            f"{entries[0].find_damaged_file()} is missing or does not match {entries[0].directory / _CHECKSUMS_FILE}"
        )
    elif built_cpus and cpu not in built_cpus:
        cause = f"the cache {root} was built for another CPU ({', '.join(sorted(built_cpus))}) than this host's ({cpu})"
    else:
        cause = f"{root} holds no {description} for {cpu} from this version of dsv4"
    raise ToolchainError(f"{cause}, and the CuTe DSL is not installed. {_BUILD_HINT}")


def _restore_runtime_library(original: Path, destination: Path, temporary_directory: Path) -> None:
    with suppress(*_READ_ERRORS):
        if _compute_checksum(destination) == _compute_checksum(original):
            return
    Path(shutil.copy(original, temporary_directory)).replace(destination)


def _build_entry(config: KernelConfig, arch: str, entry: Entry) -> None:
    toolchain.check_compiler_variant()
    from dsv4.runtime import compiler

    version_directory = entry.directory.parent
    with tempfile.TemporaryDirectory(dir=version_directory) as temporary_directory:
        _restore_runtime_library(compiler.find_runtime_library(), entry.runtime_library, Path(temporary_directory))
        if entry.is_intact():
            return
        staged = Entry(Path(temporary_directory, "entry"))
        staged.directory.mkdir()
        compiler.compile_kernel(config, arch, staged.file(""), SYMBOL)
        linker_flags = [f"-L{version_directory}", f"-l:{toolchain.RUNTIME_LIBRARY}", "-Wl,-rpath,$ORIGIN/.."]
        toolchain.link_shared_library(staged.file(".so"), staged.file(".o"), *linker_flags)
        checksums = {
            path.name: _compute_checksum(path) for path in (*staged.directory.iterdir(), entry.runtime_library)
        }
        (staged.directory / _CHECKSUMS_FILE).write_text(json.dumps(checksums))
        shutil.rmtree(entry.directory, ignore_errors=True)
        staged.directory.rename(entry.directory)
