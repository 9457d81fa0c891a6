"""Measures dsv4 and its baselines on one case. Every kernel suite goes through `measure_case`."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from torch.utils._pytree import tree_leaves

from dsv4.bench.results import Row
from dsv4.bench.timing import Call, measure_interleaved_us
from dsv4.numerics.errors import ROW_ERROR_LIMIT, compute_row_errors

AGREEMENT_LIMIT = 2 * ROW_ERROR_LIMIT
"""Between two kernels that are each within the limit of the reference."""


class Baseline(NamedTuple):
    make_calls: Callable[[], Sequence[Call]]
    error_limit: float | None = AGREEMENT_LIMIT
    """On the row error between its first call's output and dsv4's. None skips the comparison."""
    added_us: float = 0
    """For work that the baseline needs and its calls leave out."""
    is_secondary: bool = False
    """A secondary baseline has a speedup of its own, and does not count toward the case's."""


def check_agreement(result: object, baseline_result: object, error_limit: float) -> None:
    """Compare the first tensor of each result."""
    out, baseline_out = tree_leaves(result)[0], tree_leaves(baseline_result)[0]
    if not (error := compute_row_errors(out, baseline_out.reshape(out.shape)).max().item()) <= error_limit:
        raise ArithmeticError(f"its output and dsv4's have a row error of {error:.1e}; the limit is {error_limit:.1e}")


def measure_case(
    case: dict[str, Any],
    calls: Sequence[Call],
    baselines: Mapping[str, Baseline],
    roofline_us: float,
    cooldown: bool = False,
) -> Row:
    """A baseline that raises, or disagrees with dsv4, is recorded in the row's `failures` and not timed."""
    row = Row(case, measure_interleaved_us(calls, cooldown), {}, roofline_us)
    for name, baseline in baselines.items():
        try:
            baseline_calls = baseline.make_calls()
            if baseline.error_limit is not None:
                check_agreement(calls[0](), baseline_calls[0](), baseline.error_limit)
            times_us = row.secondary_us if baseline.is_secondary else row.baseline_us
            times_us[name] = measure_interleaved_us(baseline_calls, cooldown) + baseline.added_us
        except Exception as error:
            row.failures[name] = f"{type(error).__name__}: {error}"
    return row
