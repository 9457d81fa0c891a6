"""Compares a kernel's result with its reference, row by row."""

from dataclasses import dataclass
from functools import cached_property

import torch

from dsv4.numerics.cases.case import CannotJudge, Case, Result
from dsv4.numerics.errors import ROW_ERROR_LIMIT, Errors, compute_lse_error_to_tolerance, compute_row_errors, measure


def _mask_underflow(out: torch.Tensor, expected: torch.Tensor) -> torch.Tensor:
    """With a large sink logit the exact output can underflow in any kernel, and zero is then correct."""
    threshold = 2.0**-24 if out.dtype is torch.float16 else 2.0**-100
    return torch.where((out.double() - expected).abs() <= threshold, expected, out.double())


def compare_results(result: Result, expected: Result) -> Errors:
    return measure(_mask_underflow(result.out, expected.out), expected.out, result.lse, expected.lse)


def compute_error_to_tolerance(result: Result, expected: Result) -> torch.Tensor:
    """For each row, return the maximum of output error / tolerance and LSE error / tolerance."""
    row_ratios = compute_row_errors(_mask_underflow(result.out, expected.out), expected.out) / ROW_ERROR_LIMIT
    if result.lse is None or expected.lse is None:
        return row_ratios
    return row_ratios.maximum(compute_lse_error_to_tolerance(result.lse, expected.lse))


def compute_gain(out: torch.Tensor, expected: torch.Tensor) -> float:
    """Return the least-squares factor from `expected` to `out`."""
    squared_norm = expected.double().square().sum()
    return ((out.double() * expected).sum() / squared_norm).item() if squared_norm else 1.0


@dataclass(frozen=True)
class Comparison:
    case: Case
    result: Result

    def __post_init__(self) -> None:
        is_non_finite = ~self.case.expected.out.isfinite().all(-1)
        if is_non_finite.any():
            location = ", head ".join(map(str, is_non_finite.nonzero()[0].tolist()))
            raise CannotJudge(
                f"the input itself holds NaN or infinity, which reaches "
                f"{int(is_non_finite.sum())} of {is_non_finite.numel()} rows, "
                f"first token {location}. "
                "The fault is upstream, in the code that produced the input or wrote the cache."
            )

    @cached_property
    def errors(self) -> Errors:
        return compare_results(self.result, self.case.expected)

    @property
    def passed(self) -> bool:
        return self.errors.passed

    @cached_property
    def error_to_tolerance(self) -> torch.Tensor:
        """[tokens, heads], or [tokens] for a linear."""
        return compute_error_to_tolerance(self.result, self.case.expected)

    def find_worst_tokens(self, count: int) -> torch.Tensor:
        """Return the indices of the `count` tokens with the largest errors, ascending."""
        by_token = self.error_to_tolerance.reshape(len(self.error_to_tolerance), -1).amax(1)
        return by_token.topk(min(count, len(by_token))).indices.sort().values
