"""The platforms that the `device` fixture runs kernels on. See tests/conftest.py for how a test selects them."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

import pytest
import torch

import dsv4
from dsv4.runtime.target import get_arch

GPU_ARCH = get_arch(torch.cuda.get_device_capability()) if torch.cuda.is_available() else None
"""The architecture of this machine's GPU, or None if kernels run in the emulator."""
SLOW_IF_EMULATED = [] if GPU_ARCH else [pytest.mark.slow]
FULL_IF_EMULATED = [] if GPU_ARCH else [pytest.mark.full]
NUM_SCHEDULE_SEEDS = 8

_EMULATED_ARCH_OF_GPU = {"sm_90a": "sm_90a", "sm_100a": "sm_100a", "sm_103a": "sm_100a"}
"""The emulated architecture that has the same kernels as a GPU. For all other GPUs it is sm_80."""


class Platform(NamedTuple):
    """An emulated GPU. On a machine with a real GPU, `sm_count` and `strict` have no effect.

    Attributes:
        arch: "sm_80", "sm_90a" or "sm_100a". None means any real GPU, or else an emulated sm_90a.
        sm_count: the number of SMs. The default is small, so that a persistent CTA processes several work tiles.
        seed: the seed of the emulator's warp schedule.
        strict: whether the emulator requires every fence and wait that the PTX manual specifies.
        backend: the backend that the test will request, if any. Every real GPU runs a platform with "sm80".
        variant: selects among that backend's kernels. The operation's conftest.py interprets it.
    """

    arch: str | None = None
    sm_count: int = 6
    seed: int = 0
    strict: bool = False
    backend: str | None = None
    variant: str | None = None

    def __str__(self):
        parts = self.arch or "default", self.backend, self.variant, self.seed and f"seed{self.seed}"
        return "-".join(filter(None, parts))


SM80 = Platform("sm_80", strict=True)
SM90 = Platform("sm_90a", strict=True)
SM100 = Platform("sm_100a", strict=True)


def slow_if_emulated(test):
    """Give `test` the `slow` marker when kernels run in the emulator."""
    return test if GPU_ARCH else pytest.mark.slow(test)


def mark_slow(*values, id=None):
    """Return a parameter set that has the `slow` marker when kernels run in the emulator."""
    return pytest.param(*values, id=id, marks=SLOW_IF_EMULATED)


def mark_full(*values, id=None):
    """Return a parameter set that has the `full` marker when kernels run in the emulator."""
    return pytest.param(*values, id=id, marks=FULL_IF_EMULATED)


def emulate_on(*platforms):
    """Return a decorator that runs a test on each of the emulated `platforms`, or once on any real GPU."""
    return pytest.mark.parametrize("platform", [Platform()] if GPU_ARCH else platforms)


all_archs = emulate_on(SM80, SM90, mark_slow(SM100))
"""For the tests of a kernel that all architectures share."""


def list_reseeded_platforms(platform):
    """Return `platform` with each nonzero schedule seed, as parameters with the `full` marker."""
    return [pytest.param(platform._replace(seed=seed), marks=pytest.mark.full) for seed in range(1, NUM_SCHEDULE_SEEDS)]


@contextmanager
def open_device(platform: Platform) -> Iterator[str]:
    """Yield "cpu" while emulating `platform`. With a real GPU, yield "cuda", or skip if the GPU is not `platform`."""
    if GPU_ARCH is None:
        options = {"sm_count": platform.sm_count, "seed": platform.seed, "strict": platform.strict}
        with dsv4.emulator.emulate(platform.arch or "sm_90a", **options):
            yield "cpu"
        return
    if platform.seed:
        pytest.skip(f"seed={platform.seed} applies only to the emulator")
    if platform.arch not in (None, _EMULATED_ARCH_OF_GPU.get(GPU_ARCH, "sm_80")) and platform.backend != "sm80":
        pytest.skip(f"needs {platform.arch}, but the GPU is {GPU_ARCH}")
    yield "cuda"
