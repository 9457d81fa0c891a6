"""Formats results as Markdown: a table for each suite, and a page that holds them all."""

import re
import statistics
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from dsv4.bench.results import Results, Row

SPLITS = {"decode": ("heads", 32), "prefill": ("heads", 16), "dense": ("head_dim", 256), "linear": ("M", 64)}
"""The summary also divides the suites with these prefixes in two, at a value of one field of their cases."""


class Speedups(NamedTuple):
    baselines: str
    values: list[float]

    def format_cells(self) -> dict[str, str]:
        return {
            "baseline": self.baselines,
            "cases": str(len(self.values)),
            "geometric mean": f"{statistics.geometric_mean(self.values):.2f}x",
            "range": f"{min(self.values):.2f}x to {max(self.values):.2f}x",
        }


def list_speedups(rows: Sequence[Row]) -> list[Speedups]:
    """Over the fastest baseline, and then over each secondary baseline."""
    names = ", ".join(dict.fromkeys(name for row in rows for name in row.baseline_us))
    groups = [Speedups(names, [row.speedup for row in rows if row.speedup])]
    for name in dict.fromkeys(name for row in rows for name in row.secondary_us):
        values = [row.secondary_us[name] / row.dsv4_us for row in rows if name in row.secondary_us]
        groups.append(Speedups(name, values))
    return [group for group in groups if group.values]


def _format_text(text: str) -> str:
    return re.sub(r"[\\`*<>|\[\]]", r"\\\g<0>", " ".join(text.split()))


def _format_table(records: Sequence[dict[str, str]]) -> str:
    titles = list(dict.fromkeys(title for record in records for title in record))
    lines = [titles, *([record.get(title, "") for title in titles] for record in records)]
    lines = [list(map(_format_text, line)) for line in lines]
    widths = [max(3, *map(len, column)) for column in zip(*lines, strict=True)]
    lines.insert(1, [":".rjust(width, "-") for width in widths])
    return "\n".join(f"| {' | '.join(map(str.rjust, line, widths))} |" for line in lines)


def _format_cells(row: Row, baseline_names: Sequence[str]) -> dict[str, str]:
    return {
        **{name: str(value) for name, value in row.case.items()},
        "dsv4": f"{row.dsv4_us:.1f}",
        **dict.fromkeys(baseline_names, ""),
        **{name: f"{time_us:.1f}" for name, time_us in (row.baseline_us | row.secondary_us).items()},
        **dict.fromkeys(row.failures, "failed"),
        "roofline": f"{row.roofline_us:.1f}",
        **({"speedup": f"{row.speedup:.2f}" if row.speedup else ""} if baseline_names else {}),
        **{title: f"{value:.1f}" for title, value in row.extra.items()},
    }


def list_failures(results: Results, suite: str) -> list[str]:
    """One message for each baseline that failed in `suite`, and one if the suite is incomplete."""
    rows, messages = results.suites[suite], []
    for name in dict.fromkeys(name for row in rows for name in row.failures):
        failed = [row for row in rows if name in row.failures]
        messages.append(
            f"{suite}: {name} FAILED in {len(failed)} of {len(rows)} cases, whose speedups exclude it. "
            f"At {failed[0].case}: {failed[0].failures[name]}"
        )
    if suite in results.errors:
        messages.append(f"{suite} is INCOMPLETE after {len(rows)} cases: {results.errors[suite]}")
    return messages


def format_suite(rows: Sequence[Row], method: str) -> str:
    template = "Speedup ({method}) over {baseline}: geometric mean {geometric mean}, from {range}."
    lines = [template.format(method=method, **group.format_cells()) for group in list_speedups(rows)]
    names = [name for row in rows for name in (*row.baseline_us, *row.secondary_us, *row.failures)]
    table = _format_table([_format_cells(row, names) for row in rows]) if rows else "No case was timed."
    return "\n\n".join([table, *map(_format_text, lines or ["No baseline was timed."])])


def _iterate_summary_groups(suite: str, rows: Sequence[Row]) -> Iterator[tuple[str, Sequence[Row]]]:
    yield "all", rows
    if split := SPLITS.get(suite.partition("-")[0]):
        key, threshold = split
        low = [row for row in rows if row.case.get(key, 0) <= threshold]
        if 0 < len(low) < len(rows):
            yield f"{key} up to {threshold}", low
            yield f"{key} above {threshold}", [row for row in rows if row not in low]


def describe_environment(results: Results) -> str:
    environment, parts = results.environment, [results.gpu]
    if "torch" in environment:
        parts.append(f"torch {environment['torch']}")
    if {"bytes_per_us", "flops_per_us"} <= environment.keys():
        parts.append(f"{environment['bytes_per_us'] / 1e6:.2f} TB/s")
        parts.append(f"{environment['flops_per_us'] / 1e6:.0f} TFLOP/s in BF16")
    return f"{', '.join(parts)}. Times are {results.method}, in microseconds."


def format_page(results: Results) -> str:
    summary = [
        {"suite": suite, "subset": subset, **group.format_cells()}
        for suite, rows in results.suites.items()
        for subset, subset_rows in _iterate_summary_groups(suite, rows)
        for group in list_speedups(subset_rows)
    ]
    sections = [
        "# Benchmarks",
        _format_text(describe_environment(results)),
        "`dsv4 bench --markdown` writes this page. [Performance](performance.md) explains the method, the cases and\n"
        "the columns. A speedup is over the fastest of the named baselines, and a range covers every case.",
        *(f"**{_format_text(message)}**" for suite in results.suites for message in list_failures(results, suite)),
        *(["## Summary", _format_table(summary)] if summary else []),
    ]
    for suite, rows in results.suites.items():
        sections += [f"## {_format_text(suite)}", format_suite(rows, results.method)]
    return "\n\n".join(sections) + "\n"
