"""The interface of an operation's self-test, and the check of a kernel before its first use.

Each package under `dsv4.ops` has one `self_test` module with two entry points. `run_self_test` launches one given
kernel, before its first use on an architecture outside `HARDWARE_TESTED`. `CASES` call the public function, for
`dsv4 check`, so on such an architecture they also run `run_self_test` for each kernel that they select.
"""

import importlib
from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol, runtime_checkable

import torch

from dsv4.runtime.config import KernelConfig

HARDWARE_TESTED = ("sm_90a",)
"""The architectures on which the test suite has run. Builds for any other have at best been emulated."""


class KernelCheckError(RuntimeError):
    """A kernel gave a wrong answer on this GPU, or could not be checked."""


class CaseResult(NamedTuple):
    """The actual and the expected outputs of a self-test case, in the order of `dsv4.numerics.errors.measure`."""

    out: torch.Tensor
    expected: torch.Tensor
    lse: torch.Tensor | None = None
    expected_lse: torch.Tensor | None = None

    @classmethod
    def from_pairs(cls, actual: Sequence[torch.Tensor], expected: Sequence[torch.Tensor]) -> "CaseResult":
        """`actual` and `expected` are each an output and its LSE."""
        return cls(actual[0], expected[0], actual[1], expected[1])


SelfTestCase = Callable[[torch.device], CaseResult]


@runtime_checkable
class HasSelfTest(Protocol):
    """A config whose kernel is checked before its first use on an untested architecture."""

    @property
    def self_test_module(self) -> str:
        """The name of the operation's `self_test` module.

        It defines `run_self_test(config, kernel, device)`, which launches `kernel` on small inputs of its own and
        returns whether the result is correct. It must not change torch's global random state.
        """

    @property
    def fallback_hint(self) -> str:
        """A sentence that tells the user what to use instead."""


_passed: set[tuple[KernelConfig, torch.device]] = set()


def ensure_self_test_passed(config: KernelConfig, kernel: Callable[..., None], arch: str, device: torch.device) -> None:
    """Raise KernelCheckError if `kernel` needs a self-test on `arch` and fails it. Only a pass is cached."""
    if arch in HARDWARE_TESTED or not isinstance(config, HasSelfTest) or (config, device) in _passed:
        return
    if device.type == "cuda" and torch.cuda.is_current_stream_capturing():
        raise KernelCheckError(
            f"{config} has to pass a known-answer check before its first use on {arch}, which cannot be done while "
            "a CUDA graph is captured. Call dsv4.warmup(), or make the same call once, before capturing."
        )
    if not importlib.import_module(config.self_test_module).run_self_test(config, kernel, device):
        raise KernelCheckError(
            f"{config} gave a wrong answer in its first-use check on {device} ({arch}), so it will not be used. "
            f"{config.fallback_hint}"
        )
    _passed.add((config, device))
