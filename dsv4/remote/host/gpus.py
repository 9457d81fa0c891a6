"""Lists the host's GPUs, and locks one."""

from __future__ import annotations

import csv
import fcntl
import os
import re
import subprocess
from contextlib import suppress
from typing import NamedTuple

from .job import Exit, Stop
from .processes import Supervisor

# Not TMPDIR, which may differ between the users who share a GPU.
LOCK_FILE = "/tmp/fire_b200_test-{}.lock"
LOCKED_GPU_VARIABLE = "DSV4_FIRE_GPU"
"""Names the GPU of an enclosing run, whose lock a nested run must not wait for."""


class Gpu(NamedTuple):
    device_index: str
    uuid: str
    name: str
    driver: str
    capability: str

    @property
    def arch(self) -> str:
        return "sm_" + self.capability.replace(".", "")

    def __str__(self) -> str:
        return f"GPU {self.device_index}: {self.name} ({self.arch}), driver {self.driver}"


def _run_nvidia_smi(*arguments: str) -> list[str]:
    """Its output lines, or none if it is not installed."""
    command = ["nvidia-smi", *arguments]
    try:
        result = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, text=True, timeout=60)
    except FileNotFoundError:
        return []
    if result.returncode:
        raise Stop(Exit.NOT_READY, f"nvidia-smi failed: {(result.stdout + result.stderr).strip()}")
    return result.stdout.splitlines()


def _list_mig_instances(gpus: list[Gpu]) -> list[Gpu]:
    """Each instance is its parent GPU with the instance's UUID. `nvidia-smi -L` lists it below that parent."""
    instances: list[Gpu] = []
    parents: list[Gpu] = []
    for uuid in re.findall(r"\(UUID: (\S+)\)", "\n".join(_run_nvidia_smi("-L"))):
        if uuid.startswith("MIG-"):
            instances += [parent._replace(uuid=uuid) for parent in parents]
        else:
            parents = [gpu for gpu in gpus if gpu.uuid == uuid]
    return instances


def _match_devices(identifier: str, gpus: list[Gpu]) -> list[Gpu]:
    """The devices that one entry of CUDA_VISIBLE_DEVICES matches: an index, or a prefix of a GPU or MIG UUID."""
    if identifier.isdecimal():
        return [gpu for gpu in gpus if int(gpu.device_index) == int(identifier)]
    if match := re.fullmatch(r"MIG-(GPU-[^/]+)(/\d+/\d+)", identifier):  # parent, GPU instance, compute instance
        return [gpu._replace(uuid=f"MIG-{gpu.uuid}{match[2]}") for gpu in _match_devices(match[1], gpus)]
    if not identifier.startswith(("GPU-", "MIG-")):
        return []
    devices = _list_mig_instances(gpus) if identifier.startswith("MIG-") else gpus
    return [device for device in devices if device.uuid.lower().startswith(identifier.lower())]


def list_visible_gpus(visible_devices: str | None) -> list[Gpu]:
    """The GPUs that nvidia-smi lists and that `visible_devices`, the value of CUDA_VISIBLE_DEVICES, selects."""
    lines = _run_nvidia_smi("--query-gpu=index,uuid,name,driver_version,compute_cap", "--format=csv,noheader")
    gpus = [Gpu(*row) for row in csv.reader(lines, skipinitialspace=True) if len(row) == len(Gpu._fields)]
    if visible_devices is None:
        return gpus
    visible_gpus = []
    for identifier in visible_devices.split(","):
        matches = _match_devices(identifier.strip(), gpus)
        if len(matches) != 1:  # as in CUDA, an invalid or ambiguous entry ends the list
            break
        visible_gpus += matches
    return visible_gpus


def select_eligible_gpus(gpus: list[Gpu], arch: str, index: int | None) -> list[Gpu]:
    """The `gpus` that match `arch` and `index`. The result may be empty only if `arch` is "any"."""
    if index is not None:
        gpus = [gpu for gpu in gpus if gpu.device_index == str(index)]
        if not gpus:
            raise Stop(Exit.NOT_READY, f"this host has no GPU {index}")
    if arch == "any":
        return gpus
    if not gpus:
        raise Stop(Exit.NOT_READY, f"expected an {arch} GPU, but none is visible; --arch any runs without one")
    matching = [gpu for gpu in gpus if gpu.arch == arch.rstrip("af")]
    if not matching:
        gpu = gpus[0]
        raise Stop(Exit.NOT_READY, f"expected {arch}, but found {gpu.name}; to run there, pass --arch {gpu.arch}")
    return matching


def _open_lock(path: str) -> int:
    # Linux refuses O_CREAT on another user's file in /tmp, even though it exists.
    with suppress(FileExistsError):
        descriptor = os.open(path, os.O_RDONLY | os.O_CREAT | os.O_EXCL)
        os.fchmod(descriptor, 0o444)
        return descriptor
    return os.open(path, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK)


def acquire_any_lock(paths: list[str], resource: str, supervisor: Supervisor) -> tuple[int, int]:
    """Lock one of `paths`. Returns its index and a file descriptor that holds the lock until it is closed."""
    locks = [_open_lock(path) for path in paths]
    is_waiting = False
    while True:
        for index, lock in enumerate(locks):
            with suppress(BlockingIOError):
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                return index, lock
        if not is_waiting:
            supervisor.log_message(f"waiting for {resource}, which another run holds")
        is_waiting = True
        supervisor.wait_poll_interval()


def acquire_gpu(gpus: list[Gpu], supervisor: Supervisor) -> Gpu:
    """Lock the first of `gpus` that is free, until this process exits."""
    if locked_gpus := [gpu for gpu in gpus if gpu.uuid == os.environ.get(LOCKED_GPU_VARIABLE)]:
        return locked_gpus[0]
    names = "GPU " + " or ".join(gpu.device_index for gpu in gpus)
    index, _ = acquire_any_lock([LOCK_FILE.format(gpu.uuid.replace("/", "-")) for gpu in gpus], names, supervisor)
    return gpus[index]
