"""Localizes an error, whether or not its cause is known: runs probes, minimizes the case and saves a reproducer."""

import time
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import NamedTuple

import torch

from dsv4.numerics.cases.call import Implementation
from dsv4.numerics.cases.case import CannotJudge, Result
from dsv4.numerics.cases.files import SUFFIX, Record, save_case
from dsv4.numerics.diagnosis.comparison import Comparison, compare_results
from dsv4.numerics.diagnosis.hooks import Probe
from dsv4.numerics.errors import ROW_ERROR_LIMIT, Errors

_NON_FINITE_SENTINEL = 1e30
_TEST_TEMPLATE = '''"""Written by `dsv4 bisect`. Fails while the kernel exceeds the tolerance on this case."""

from pathlib import Path

import dsv4.numerics


def test_case():
    errors = dsv4.numerics.replay(Path(__file__).with_name({case!r}), impl={name!r}, emulate={emulate!r})
    assert errors.passed, str(errors)
'''


class ProbeResult(NamedTuple):
    probe: Probe
    errors: Errors | None
    """None if the kernel raised an exception on the probe."""

    @property
    def passed(self) -> bool:
        """Two kernel results may each be one tolerance from the reference, so they may differ by two."""
        max_ratio = 2 if self.probe.expects_same_result else 1
        return bool(
            self.errors
            and max(self.errors.worst_row / ROW_ERROR_LIMIT, self.errors.lse_error_to_tolerance) <= max_ratio
        )


def _replace_non_finite(result: Result) -> Result:
    """Replace NaN and infinity with finite values, so that equal non-finite results compare equal."""
    out, lse = (
        None if x is None else x.double().nan_to_num(_NON_FINITE_SENTINEL, _NON_FINITE_SENTINEL, -_NON_FINITE_SENTINEL)
        for x in result
    )
    assert out is not None
    return Result(out, lse)


def isolate_worst_token(comparison: Comparison, implementation: Implementation) -> Comparison:
    """Reduce the case to the token with the largest error, if that still fails. This speeds up later steps."""
    if comparison.case.sizes["tokens"] > 1:
        case = comparison.case.select_indices("tokens", comparison.find_worst_tokens(1))
        try:
            single_token = Comparison(case, case.run_kernel(implementation))
        except CannotJudge:
            return comparison
        return comparison if single_token.passed else single_token
    return comparison


def run_probes(probes: Iterable[Probe], comparison: Comparison, implementation: Implementation) -> list[ProbeResult]:
    probe_results = []
    for probe in probes:
        try:
            result = probe.case.run_kernel(implementation)
            if probe.expects_same_result:
                errors = compare_results(_replace_non_finite(result), _replace_non_finite(comparison.result))
            else:
                errors = Comparison(probe.case, result).errors
            probe_results.append(ProbeResult(probe, errors))
        except CannotJudge:
            probe_results.append(ProbeResult(probe, None))
    return probe_results


class MinimizationResult(NamedTuple):
    comparison: Comparison
    is_minimal: bool
    """True if no single token, head or key can be removed. False after a timeout."""


def _compare_without_range(
    comparison: Comparison, axis: str, start: int, count: int, implementation: Implementation
) -> Comparison | None:
    """Compare the case without `count` indices of `axis`. Returns None if it is empty or the kernel rejects it."""
    indices = torch.arange(comparison.case.sizes[axis])
    kept_indices = indices[(indices < start) | (indices >= start + count)]
    if not len(kept_indices):
        return None
    case = comparison.case.select_indices(axis, kept_indices)
    try:
        return Comparison(case, case.run_kernel(implementation))
    except CannotJudge:
        return None


def minimize_case(
    comparison: Comparison,
    implementation: Implementation,
    timeout_seconds: float,
    on_reduction: Callable[[Comparison], None] | None = None,
) -> MinimizationResult:
    """Remove ranges of halving length from each axis, last first, until no removal preserves the failure."""
    deadline, previous_sizes = time.monotonic() + timeout_seconds, None
    # Keep a margin above the tolerance, so that the reproducer does not depend on a GPU's rounding.
    min_error_ratio = min(max(comparison.error_to_tolerance.max().item() / 2, 1), 2)
    while comparison.case.sizes != previous_sizes:
        previous_sizes = comparison.case.sizes
        for axis in previous_sizes:
            for power in reversed(range(max(comparison.case.sizes[axis] - 1, 0).bit_length())):
                for start in reversed(range(0, comparison.case.sizes[axis], 1 << power)):
                    if time.monotonic() > deadline:
                        return MinimizationResult(comparison, is_minimal=False)
                    reduced = _compare_without_range(comparison, axis, start, 1 << power, implementation)
                    if reduced and reduced.error_to_tolerance.max() > min_error_ratio:
                        comparison = reduced
                        if on_reduction:
                            on_reduction(comparison)
    return MinimizationResult(comparison, is_minimal=True)


def save_reproducer(directory: Path, record: Record, name: str, emulate: str | None) -> Path:
    """Write the case and a test of the implementation `name` into the new `directory`. Returns the test's path."""
    directory.mkdir(parents=True)
    # The case holds activations or weights, so committing it must require `git add -f`.
    (directory / ".gitignore").write_text("*\n")
    save_case(directory / f"case{SUFFIX}", record)
    test_path = directory / f"test_{directory.name.replace('-', '_')}.py"
    test_path.write_text(_TEST_TEMPLATE.format(case=f"case{SUFFIX}", name=name, emulate=emulate), encoding="utf-8")
    return test_path
