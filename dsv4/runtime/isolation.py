"""Self-tests in a child process, so that a kernel that faults or hangs cannot destroy the caller's CUDA context."""

import pickle
import subprocess
import sys
from collections.abc import Sequence

import torch

from dsv4.runtime.config import KernelConfig
from dsv4.runtime.executor import executor_for
from dsv4.runtime.self_test import HARDWARE_TESTED, KernelCheckError

TIMEOUT_SECONDS = 300
"""Covers compiling every kernel of one operation with a cold cache."""
_COMMAND = [sys.executable, "-m", __name__]


def run_isolated_self_tests(configs: Sequence[KernelConfig], arch: str, device: torch.device) -> None:
    """Raise KernelCheckError unless a child process builds and self-tests `configs` on `device`.

    Does nothing for an architecture that the test suite has run on, or in the emulator.
    """
    if arch in HARDWARE_TESTED or device.type != "cuda":
        return
    try:
        child = subprocess.run(
            _COMMAND, input=pickle.dumps((configs, device)), capture_output=True, timeout=TIMEOUT_SECONDS
        )
    except subprocess.TimeoutExpired:
        raise KernelCheckError(f"the self-tests on {device} ({arch}) did not end in {TIMEOUT_SECONDS} s") from None
    if child.returncode:
        cause = child.stdout.decode(errors="replace").strip()[-500:] or f"exit status {child.returncode}"
        raise KernelCheckError(f"the self-tests on {device} ({arch}) failed: {cause}")


def main() -> None:
    configs, device = pickle.load(sys.stdin.buffer)
    try:
        torch.cuda.set_device(device)
        for config in configs:
            executor_for(device, "device").kernel(config)
    except Exception as error:
        print(f"{type(error).__name__}: {error}", flush=True)
        sys.exit(1)


if __name__ == "__main__":
    main()
