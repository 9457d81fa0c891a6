"""The compile cache, and running with and without the compiler."""

import os
import platform
import re
import shutil
import subprocess
import sys
from pathlib import Path
from unittest import mock

import pytest

import dsv4
from dsv4 import registry
from dsv4.runtime import cache, toolchain

needs_compiler = pytest.mark.skipif(toolchain.get_compiler_version() is None, reason="needs the CuTe DSL")
CONFIG = registry.list_configs("sm_90a", ["merge_attention"])[0]  # the quickest to compile

GET_KERNEL_SCRIPT = """
import os, sys
from dsv4 import registry
from dsv4.runtime import cache
for _ in range({fork_count}):
    os.fork()
entry = cache.get(registry.list_configs("sm_90a", ["merge_attention"])[0], "sm_90a")
os.write(1, f"{{'compiled' if 'cutlass' in sys.modules else 'found'}} {{entry.directory.name}} ".encode())
os._exit(0)
"""


def start_python(code, root, tree=Path(dsv4.__file__).parents[1]):
    environment = os.environ | {"DSV4_CACHE_DIR": str(root)}
    return subprocess.Popen([sys.executable, "-c", code], cwd=tree, env=environment, stdout=subprocess.PIPE, text=True)


def read_tokens(process):
    output, _ = process.communicate()
    assert process.returncode == 0
    return output.split()


def test_importing_does_not_import_the_compiler(tmp_path):
    assert read_tokens(start_python("import sys, dsv4.cli; print('cutlass' in sys.modules)", tmp_path)) == ["False"]


@needs_compiler
def test_eight_processes_compile_once(tmp_path):
    tokens = read_tokens(start_python(GET_KERNEL_SCRIPT.format(fork_count=3), tmp_path))
    assert sorted(tokens[::2]) == ["compiled"] + ["found"] * 7
    assert len(set(tokens[1::2])) == 1


@pytest.fixture(scope="module")
def prebuilt_root(tmp_path_factory):
    if toolchain.get_compiler_version() is None:
        pytest.skip("needs the CuTe DSL")
    return cache.get(CONFIG, "sm_90a", tmp_path_factory.mktemp("prebuilt")).directory.parents[1]


@pytest.fixture
def root(prebuilt_root, tmp_path):
    """A copy of a cache that holds CONFIG."""
    return shutil.copytree(prebuilt_root, tmp_path / "copied cache")


def disable_compiler():
    return mock.patch.object(toolchain, "get_compiler_version", lambda: None)


def flip_middle_bit(data):
    index = len(data) // 2
    return data[:index] + bytes([data[index] ^ 1]) + data[index + 1 :]


@pytest.mark.parametrize(
    ("name", "corrupt"),
    [
        ("kernel.so", lambda data: data[:100]),
        ("checksums.json", lambda _: b"[]"),
        ("checksums.json", lambda _: b"{}"),
        (toolchain.RUNTIME_LIBRARY, lambda _: b""),
        (toolchain.RUNTIME_LIBRARY, lambda data: bytes(len(data))),
        (toolchain.RUNTIME_LIBRARY, flip_middle_bit),
        ("manifest.json", lambda _: b""),
        ("manifest.json", lambda _: b"\xff"),
        ("manifest.json", lambda _: b"[" * 100_000),
        ("manifest.json", lambda _: b'{"compiler": null}'),
    ],
)
def test_a_corrupt_file_is_rebuilt_or_named(root, name, corrupt):
    cache.get(CONFIG, "sm_90a", root)
    (path,) = root.rglob(name)
    corrupt_data = corrupt(path.read_bytes())
    path.write_bytes(corrupt_data)
    with disable_compiler(), pytest.raises(dsv4.ToolchainError, match="^" + re.escape(str(path))):
        cache.get(CONFIG, "sm_90a", root)
    entry = cache.get(CONFIG, "sm_90a", root)
    assert path.read_bytes() != corrupt_data
    with disable_compiler():
        assert cache.get(CONFIG, "sm_90a", root) == entry


def test_a_changed_source_file_is_rebuilt(root, tmp_path):
    tree, name = tmp_path / "tree", cache.get(CONFIG, "sm_90a", root).directory.name
    shutil.copytree(Path(dsv4.__file__).parent, tree / "dsv4")
    (tree / "dsv4/layers/__init__.py").write_text("# not imported by the kernel\n")
    assert read_tokens(start_python(GET_KERNEL_SCRIPT.format(fork_count=0), root, tree)) == ["found", name]
    (tree / "dsv4/kernels/common/__init__.py").write_text("# imported by the kernel\n")
    action, new_name = read_tokens(start_python(GET_KERNEL_SCRIPT.format(fork_count=0), root, tree))
    assert action == "compiled" and new_name != name


def test_each_cpu_has_its_own_entries(root):
    native_entry = cache.get(CONFIG, "sm_90a", root)
    with mock.patch.object(platform, "machine", lambda: "riscv64"):
        with disable_compiler(), pytest.raises(dsv4.ToolchainError, match=r"built for another CPU .*riscv64"):
            cache.get(CONFIG, "sm_90a", root)
        with mock.patch.object(toolchain, "get_compiler_version", lambda: "4.99.0"):
            other_entry = cache.get(CONFIG, "sm_90a", root)
        with disable_compiler():
            assert cache.get(CONFIG, "sm_90a", root) == other_entry
    assert other_entry.runtime_library != native_entry.runtime_library
    with disable_compiler():
        assert cache.get(CONFIG, "sm_90a", root) == native_entry


WARMUP_SCRIPT = """
import dsv4
try:
    with dsv4.emulator.emulate("sm_90a"):
        dsv4.warmup("merge_attention", device="cpu")
except dsv4.ToolchainError as error:
    print(error)
"""


@needs_compiler
def test_the_cuda_12_variant_is_rejected(tmp_path, monkeypatch):
    """The DSL selects its variant by the version that libcuda.so.1, here a mock, reports."""
    (tmp_path / "driver.c").write_text("int cuDriverGetVersion(int *version) { *version = 12080; return 0; }")
    toolchain.link_shared_library(tmp_path / "libcuda.so.1", tmp_path / "driver.c")
    monkeypatch.setenv("LD_LIBRARY_PATH", str(tmp_path))
    message = " ".join(read_tokens(start_python(WARMUP_SCRIPT, tmp_path / "cache")))
    assert "loaded its CUDA 12 variant" in message and "pip install 'nvidia-cutlass-dsl[cu13]'" in message
    assert not list((tmp_path / "cache").rglob("*.so"))


def test_entries_of_an_unknown_cuda_variant_are_ignored(root):
    (directory,) = root.glob("dsl-*")
    directory.rename(root / f"dsl-{toolchain.get_compiler_version()}")
    with disable_compiler(), pytest.raises(dsv4.ToolchainError, match="holds no sm_90a build"):
        cache.get(CONFIG, "sm_90a", root)


def test_a_missing_compiler_raises(tmp_path, monkeypatch):
    monkeypatch.setattr(toolchain, "get_compiler_version", lambda: None)
    with pytest.raises(dsv4.ToolchainError, match=r"pip install.*dsv4 build"):
        cache.get(CONFIG, "sm_90a", tmp_path)
    assert not list(tmp_path.iterdir())


@needs_compiler
def test_a_missing_linker_raises(tmp_path, monkeypatch):
    monkeypatch.setenv("CC", "no-such-cc")
    with pytest.raises(dsv4.ToolchainError, match=r"'no-such-cc', which is not on PATH\. Install gcc"):
        cache.get(CONFIG, "sm_90a", tmp_path)


def test_fmha_kernel_rejects_the_cuda_12_variant(monkeypatch):
    cutlass = pytest.importorskip("cutlass")
    from dsv4.kernels.attention.fmha import FmhaKernel

    monkeypatch.setattr(cutlass, "CUDA_VERSION", mock.Mock(major=12))
    with pytest.raises(dsv4.ToolchainError, match="loaded its CUDA 12 variant"):
        FmhaKernel(head_dim=64, s_k=128)
