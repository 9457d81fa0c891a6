import subprocess
from importlib import metadata

import pytest

from dsv4.runtime import cache


def disassemble_kernel(config, arch):
    """Return the SASS of `config` compiled for `arch`."""
    try:
        nvdisasm = next(file for file in metadata.files("nvidia-cuda-nvdisasm") if file.name == "nvdisasm").locate()
    except metadata.PackageNotFoundError:
        pytest.skip("needs nvidia-cuda-nvdisasm")
    return subprocess.check_output([nvdisasm, "-c", cache.get(config, arch).file(".cubin")], text=True)
