"""`dsv4 bench`"""

import dataclasses
import traceback
from functools import reduce
from pathlib import Path
from typing import Annotated, Any

import torch
import typer
from rich.progress import track
from typer.core import TyperGroup

from dsv4.bench import report
from dsv4.bench.results import INTERLEAVED, Results
from dsv4.bench.suites import SUITES
from dsv4.bench.timing import Roofline
from dsv4.cli.bench_files import check_output_paths
from dsv4.cli.serve import serve
from dsv4.cli.terminal import console, exit_with_error, progress_console, report_user_errors
from dsv4.runtime.target import UnsupportedGpuError


def _print_suite(results: Results, suite: str) -> None:
    console.print(f"\n{suite}\n\n{report.format_suite(results.suites[suite], results.method)}")
    for message in report.list_failures(results, suite):
        typer.secho(message, fg="red", err=True)


def _measure_suites(suites: list[str], json_path: Path | None) -> Results:
    """A suite that fails or is interrupted keeps the cases that it finished."""
    if not torch.cuda.is_available():
        exit_with_error(
            "benchmarks need a GPU, and this machine has none. `dsv4 demo` and `dsv4 check` run without one."
        )
    roofline = Roofline.measure_gpu()
    environment = {"torch": torch.__version__, **dataclasses.asdict(roofline)}
    results = Results(torch.cuda.get_device_name(), INTERLEAVED, environment)
    console.print(report.describe_environment(results))
    for suite in suites or SUITES:
        results.suites[suite], results.errors[suite] = [], "interrupted"
        try:
            for row in track(SUITES[suite](roofline), suite, console=progress_console, transient=True):
                results.suites[suite].append(row)
            del results.errors[suite]
        except Exception as error:
            if isinstance(error, UnsupportedGpuError) and not suites:
                del results.suites[suite], results.errors[suite]
                console.print(f"\n{suite} is skipped: {error}")
                continue
            results.errors[suite] = "".join(traceback.format_exception_only(error)).strip()
        finally:
            if json_path:
                results.save_json(json_path)
        _print_suite(results, suite)
    return results


def _load_suites(suites: list[str], paths: list[Path]) -> Results:
    try:
        results = reduce(Results.merge_with, map(Results.load_json, paths))
    except ValueError as error:
        exit_with_error(error)
    if missing := [suite for suite in suites if suite not in results.suites]:
        exit_with_error(f"the saved results have no suite {missing[0]!r}; choose from {', '.join(results.suites)}")
    results = dataclasses.replace(results, suites={suite: results.suites[suite] for suite in suites or results.suites})
    console.print(report.describe_environment(results))
    for suite in results.suites:
        _print_suite(results, suite)
    return results


def _plot_speedups(results: Results, path: Path) -> None:
    from dsv4.bench.plot import save_chart

    bars = {
        f"{suite}\nvs {speedups.baselines}": speedups
        for suite, rows in results.suites.items()
        for speedups in report.list_speedups(rows)
    }
    if not bars:
        exit_with_error("no case was timed beside a baseline, so there is no speedup to plot")
    save_chart(f"Speedup over the fastest baseline ({results.method}), on {results.gpu}", bars, path)
    console.print(f"\nWrote the chart to {path}.")


def benchmark_kernels(
    suites: Annotated[list[str] | None, typer.Argument(help=f"Any of {', '.join(SUITES)}. By default, all.")] = None,
    json_path: Annotated[
        Path | None, typer.Option("--json", dir_okay=False, help="Save the results here after each suite.")
    ] = None,
    plot_path: Annotated[
        Path | None, typer.Option("--plot", dir_okay=False, help="Plot the speedups in this .svg file.")
    ] = None,
    markdown_path: Annotated[
        Path | None,
        typer.Option("--markdown", dir_okay=False, help="Write a summary and every table to this .md file."),
    ] = None,
    source_paths: Annotated[
        list[Path] | None,
        typer.Option(
            "--from", exists=True, dir_okay=False, help="Time nothing, but read what --json wrote. Repeatable."
        ),
    ] = None,
) -> None:
    """Time the kernels beside each installed baseline and the roofline bound. Exits with 1 if a measurement fails."""
    if not source_paths and (unknown := [suite for suite in suites or () if suite not in SUITES]):
        exit_with_error(f"there is no suite {unknown[0]!r}; choose from {', '.join(SUITES)}")
    check_output_paths(bool(source_paths), json_path, plot_path, markdown_path)
    results = _load_suites(suites or [], source_paths) if source_paths else _measure_suites(suites or [], json_path)
    if markdown_path:
        markdown_path.write_text(report.format_page(results), encoding="utf-8")
        console.print(f"\nWrote the tables to {markdown_path}.")
    if plot_path:
        _plot_speedups(results, plot_path)
    failures = [message for suite in results.suites for message in report.list_failures(results, suite)]
    if failures and not source_paths:
        exit_with_error("\n".join(["some measurements failed; the other results are valid.", *failures]))


class DefaultCommandGroup(TyperGroup):
    """Dispatches to `kernels` unless the first argument names another command."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        return super().parse_args(ctx, args if args and args[0] in self.commands else ["kernels", *args])


bench_app = typer.Typer(name="bench", cls=DefaultCommandGroup, help="Benchmark dsv4 beside the installed baselines.")
bench_app.command("kernels")(report_user_errors(benchmark_kernels))
bench_app.command("serve")(report_user_errors(serve))
