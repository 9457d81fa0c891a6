"""Formats a diagnosis as text."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import groupby

import torch

from dsv4.numerics.cases.case import Result
from dsv4.numerics.diagnosis.causes import Finding, get_hooks
from dsv4.numerics.diagnosis.comparison import Comparison, compare_results, compute_gain
from dsv4.numerics.diagnosis.localization import ProbeResult
from dsv4.numerics.errors import LSE_ABSOLUTE_LIMIT, LSE_RELATIVE_LIMIT, ROW_ERROR_LIMIT, Errors

_MAX_RANGES = 8


def format_table(rows: Iterable[Sequence[str]]) -> Iterator[str]:
    """Align `rows` as plain text, for pasting into a bug report. The last cell of a short row may span columns."""
    rows = list(rows)
    column_count = max(map(len, rows))
    widths = [
        max(len(row[i]) for row in rows if len(row) == column_count or i < len(row) - 1) for i in range(column_count)
    ]
    for row in rows:
        yield "  " + "  ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=False)).rstrip()


def _format_ranges(flags: torch.Tensor) -> str:
    runs = [[i for i, _ in run] for flag, run in groupby(enumerate(flags.tolist()), lambda x: x[1]) if flag]
    labels = [str(run[0]) if len(run) == 1 else f"{run[0]}-{run[-1]}" for run in runs]
    return ", ".join(labels[:_MAX_RANGES]) + ", ..." * (len(labels) > _MAX_RANGES)


def _format_error_row(name: str, errors: Errors, gain_value: float | None, has_lse: bool) -> list[str]:
    lse = f"{errors.lse:.1e}" if has_lse else "-"
    worst, gain_text = f"{errors.worst_row:.1e}", "-" if gain_value is None else f"{gain_value:.4f}"
    return [name, worst, gain_text, lse, str(errors.non_finite), f"{errors.cosine:.6f}", f"{errors.wmape:.1e}"]


def format_errors(comparison: Comparison) -> Iterator[str]:
    case, (out, lse), expected = comparison.case, comparison.result, comparison.case.expected.out
    rows = [["", "worst row", "gain", "LSE", "non-finite", "cosine", "wMAPE"]]
    rows.append(_format_error_row("kernel error", comparison.errors, compute_gain(out, expected), lse is not None))
    for name, columns in case.get_output_slices().items():
        pair = out[..., columns], expected[..., columns]
        rows.append(
            _format_error_row(f"  {name}", compare_results(*map(Result, pair)), compute_gain(*pair), has_lse=False)
        )
    if format_error := get_hooks(case).measure_format_error(case):
        rows.append(_format_error_row("format error", format_error.errors, None, case.expected.lse is not None))
    yield from format_table(rows)
    lse_limit = f", LSE {LSE_ABSOLUTE_LIMIT:.0e} + {LSE_RELATIVE_LIMIT:.0e} |LSE|" if lse is not None else ""
    yield f"  Kernel error is against float64 on the same bytes. Limits: worst row {ROW_ERROR_LIMIT:.0e}{lse_limit}."
    if format_error:
        yield f"  Format error ({format_error.description}) is the same for every kernel."
    if lse is None and case.expected.lse is not None:
        yield "  The implementation gave no LSE, so only its output was judged."


def format_error_locations(comparison: Comparison) -> Iterator[str]:
    ratios = comparison.error_to_tolerance
    axes = {"token": ratios.amax(1), "head": ratios.amax(0)} if ratios.ndim == 2 else {"token": ratios}
    for name, worst in axes.items():
        is_failing = worst > 1
        index_ranges = f" ({_format_ranges(is_failing)})" if is_failing.any() else ""
        yield (
            f"  By {name}: {int(is_failing.sum())} of {len(is_failing)} wrong{index_ranges}; "
            f"the worst is {name} {int(worst.argmax())}, at {worst.max():.3g} times the limit."
        )


def format_warnings(comparison: Comparison) -> Iterator[str]:
    return (f"  Warning: {gap}." for gap in get_hooks(comparison.case).list_coverage_gaps(comparison.case))


def format_replay_comparison(comparison: Comparison, recorded: Result, origin: str) -> Iterator[str]:
    """Compare the replayed result with the captured one."""
    captured = Comparison(comparison.case, recorded)
    replayed, errors = comparison.result.out, captured.errors
    bits = "the same" if recorded.out.dtype == replayed.dtype and torch.equal(recorded.out, replayed) else "other"
    state = "right" if captured.passed else f"WRONG (worst row {errors.worst_row:.1e}, LSE {errors.lse:.1e})"
    yield f"  As captured ({origin}) it was {state}; the replay gives {bits} bits."
    if comparison.passed and not captured.passed:
        yield "  The replay does not show that error. --recorded diagnoses the captured result itself."


def _describe_outcome(probe_result: ProbeResult) -> str:
    labels = ("CHANGED", "unchanged") if probe_result.probe.expects_same_result else ("WRONG", "right")
    return "refused" if probe_result.errors is None else labels[probe_result.passed]


def format_probe_results(probe_results: Sequence[ProbeResult], has_lse: bool) -> Iterator[str]:
    rows = [["probe", "result", "worst row", *["LSE (score path alone)"] * has_lse]]
    for name, group in groupby(probe_results, lambda probe_result: probe_result.probe.name):
        sweep = list(group)
        (probe, errors), *_ = sweep
        if probe.label:
            labels = {
                state: [entry.probe.label for entry in sweep if _describe_outcome(entry) == state]
                for state in ("WRONG", "right", "refused")
            }
            summary = "; ".join(f"{state} at {', '.join(steps)}" for state, steps in labels.items() if steps)
            rows.append([name, summary])
        elif errors is None:
            rows.append([name, "refused"])
        else:
            rows.append(
                [name, _describe_outcome(sweep[0]), f"{errors.worst_row:.1e}", *[f"{errors.lse:.1e}"] * has_lse]
            )
    return format_table(rows)


def format_finding(finding: Finding) -> Iterator[str]:
    if finding.residual is None:
        yield "Cause: unexplained. No known fault gives these numbers."
        yield f"  Ruled out as the whole cause: {', '.join(finding.ruled_out)}."
        if finding.untested:
            yield f"  Not tested, since that takes a replay: {', '.join(finding.untested)}."
        return
    names = " and ".join(cause.name for cause in finding.causes)
    names += "".join(f", or {cause.name}" for cause in finding.alternatives)
    yield f"Cause: {names}." + " This case cannot tell those apart." * bool(finding.alternatives)
    for cause in (*finding.causes, *finding.alternatives):
        yield f"  {cause.name}: {cause.detail}."
    yield f"  Allowing for that leaves only rounding: worst row {finding.residual.worst_row:.1e}."
