"""Reports a fault only if its model reproduces the kernel's incorrect result within the tolerance."""

import math
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from itertools import chain
from typing import NamedTuple

from dsv4.numerics.cases.attention import AttentionCase
from dsv4.numerics.cases.call import Implementation
from dsv4.numerics.cases.case import CannotJudge, Case, Result
from dsv4.numerics.diagnosis import attention, linear
from dsv4.numerics.diagnosis.comparison import Comparison, compare_results, compute_error_to_tolerance
from dsv4.numerics.diagnosis.hooks import DiagnosisHooks
from dsv4.numerics.errors import Errors

STALE_NAN = "stale NaN"
LSE_BASE_2 = "LSE in base 2"

# A fit must remove most of the error. Otherwise a model with a free parameter could match a marginal failure by
# moving it just under the tolerance.
_MAX_RESIDUAL_FRACTION = 0.5


class Cause(NamedTuple):
    name: str
    detail: str


class Finding(NamedTuple):
    causes: list[Cause]
    """The faults that jointly explain the error. Empty if it is unexplained."""
    alternatives: list[Cause]
    """Faults that fit as well as the last of `causes`."""
    residual: Errors | None
    """The kernel's errors relative to the fault model."""
    ruled_out: list[str]
    untested: list[str]


def get_hooks(case: Case) -> DiagnosisHooks:
    return attention.HOOKS if isinstance(case, AttentionCase) else linear.HOOKS


def _is_explained_by(comparison: Comparison, prediction: Result) -> bool:
    residual, failing = compute_error_to_tolerance(comparison.result, prediction), comparison.error_to_tolerance > 1
    return bool(
        residual.max() <= 1
        and residual[failing].norm() <= _MAX_RESIDUAL_FRACTION * comparison.error_to_tolerance[failing].norm()
    )


def _convert_lse_to_natural_log(result: Result) -> Result:
    return Result(result.out, None if result.lse is None else result.lse.double() * math.log(2))


def _fit_faults(
    comparison: Comparison, implementation: Implementation | None, convert_result: Callable[[Result], Result]
) -> list[tuple[Cause, Errors]]:
    """Return the matching faults. Each must also predict the kernel on resampled values, which rejects overfitting."""
    case, resampled_case, resampled_result = comparison.case, comparison.case.resample_values(), None
    if implementation is not None:
        with suppress(CannotJudge):
            resampled_result = Comparison(
                resampled_case, convert_result(resampled_case.run_kernel(implementation))
            ).result
    faults = get_hooks(case).generate_candidates(case, comparison.result, implementation)
    if resampled_result is not None and not Comparison(resampled_case, resampled_result).passed:
        # An insensitive case may constrain a fault's parameters too loosely to predict the resampled case.
        faults = chain(faults, get_hooks(case).generate_candidates(resampled_case, resampled_result, None))
    matches: dict[str, tuple[Cause, Errors]] = {}
    for name, detail, predict in faults:
        if name in matches or not _is_explained_by(comparison, prediction := predict(case)):
            continue
        if resampled_result is None or compare_results(resampled_result, predict(resampled_case)).passed:
            matches[name] = Cause(name, detail), compare_results(comparison.result, prediction)
    return list(matches.values())


def _has_non_finite(result: Result) -> bool:
    return not result.out.isfinite().all() or (result.lse is not None and bool(result.lse.isnan().any()))


def find_causes(comparison: Comparison, implementation: Implementation | None) -> Finding:
    """Find the cause of a failed comparison. If `implementation` is None, only the stored result is fitted."""
    case, names, untested = comparison.case, list(get_hooks(comparison.case).fault_names), []
    causes: list[Cause] = []
    if isinstance(case, AttentionCase):
        names += [LSE_BASE_2] * (comparison.result.lse is not None) + [STALE_NAN]
        if _has_non_finite(comparison.result) and implementation is None:
            untested.append(names.pop())
        elif _has_non_finite(comparison.result) and implementation is not None:
            unpoisoned = replace(case, poison=False)
            if not _has_non_finite(result := unpoisoned.run_kernel(implementation)):
                comparison = Comparison(unpoisoned, result)
                causes.append(Cause(STALE_NAN, "NaN in cache slots that no valid index selects reaches the result"))
    conversions: list[tuple[list[Cause], Callable[[Result], Result]]] = [([], lambda result: result)]
    if comparison.result.lse is not None:
        conversions.append(
            ([Cause(LSE_BASE_2, "the LSE is log2, where it must be the natural log")], _convert_lse_to_natural_log)
        )
    for convention, convert_result in conversions:
        converted = Comparison(comparison.case, convert_result(comparison.result))
        if converted.passed:
            return Finding(causes + convention, [], converted.errors, [], [])
        if not _has_non_finite(converted.result) and (
            matches := _fit_faults(converted, implementation, convert_result)
        ):
            (cause, residual), *alternatives = matches
            return Finding(
                [*causes, *convention, cause], [alternative for alternative, _ in alternatives], residual, [], []
            )
    if causes:
        names.remove(STALE_NAN)
    return Finding([], [], None, names, untested)
