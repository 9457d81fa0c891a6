"""Compiles a tree's kernels locally, so that the host does not need the compiler."""

import os
import platform
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path

from dsv4.remote.connection import Connection
from dsv4.remote.host.job import Exit, Stop


def check_host_cpu(connection: Connection) -> None:
    """Built kernels include host code, which loads only on the CPU architecture that compiled it."""
    local_cpu, host_cpu = platform.machine(), connection.detect_cpu()
    if host_cpu != local_cpu:
        raise Stop(
            Exit.NOT_READY,
            f"--prebuilt compiles for this machine's CPU ({local_cpu}), but {connection.host} has another CPU "
            f"({host_cpu}); omit --prebuilt, and pass --setup to install the compiler on the host",
        )


def build_kernels(root: Path, arch: str, operations: Sequence[str], output: int | None) -> list[Path]:
    """Build into this machine's cache, and return the paths of this tree's kernels, relative to the cache."""
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, [str(root), os.getenv("PYTHONPATH")]))}
    command = [sys.executable, "-P", "-m", "dsv4", "build", "--arch", arch]
    command += [f"--operation={name}" for name in operations]
    list_command = [sys.executable, "-P", str(Path(__file__).with_name("list_kernels.py")), arch, *operations]
    try:
        subprocess.run(command, env=environment, stdout=output, stderr=output, check=True)
        listing = subprocess.run(
            list_command, env=environment, stdout=subprocess.PIPE, stderr=output, text=True, check=True
        )
    except subprocess.CalledProcessError:
        raise Stop(Exit.NOT_READY, f"--prebuilt could not compile this tree's kernels for {arch}") from None
    return [Path(line) for line in listing.stdout.splitlines()]
