"""The steps of `dsv4 bisect` for one case, printed as each finishes."""

import importlib.util
import secrets
import shlex
import time
import traceback
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from rich.progress import track

from dsv4.cli.terminal import console, progress_console
from dsv4.numerics.cases.call import Implementation
from dsv4.numerics.cases.case import CannotJudge, load_implementation
from dsv4.numerics.cases.files import Record, describe_origin
from dsv4.numerics.diagnosis import report
from dsv4.numerics.diagnosis.causes import find_causes, get_hooks
from dsv4.numerics.diagnosis.comparison import Comparison
from dsv4.numerics.diagnosis.localization import isolate_worst_token, minimize_case, run_probes, save_reproducer

_PLOT_SUFFIXES = (".png", ".svg", ".pdf")


def print_lines(lines: Iterable[str]) -> None:
    for line in lines:
        console.print(line, emoji=False)


@dataclass(frozen=True)
class Diagnoser:
    impl: str | None
    emulate: str | None
    quick: bool
    plot_path: Path | None
    output_directory: Path
    shrink_seconds: float
    brief: bool
    """Print only one line for a passing case, since there may be hundreds."""

    def __post_init__(self) -> None:
        if self.plot_path is None:
            return
        if self.plot_path.suffix.lower() not in _PLOT_SUFFIXES or not self.plot_path.parent.is_dir():
            raise CannotJudge(
                f"--plot is {self.plot_path}, but must be a {', '.join(_PLOT_SUFFIXES)} in an existing directory"
            )
        if importlib.util.find_spec("matplotlib") is None:
            raise CannotJudge("--plot needs matplotlib: pip install 'dsv4[plot]'")

    def diagnose_record(self, record: Record, device: str, recorded: bool) -> bool:
        """Return whether the case passes."""
        case, result = record.case.to(device), record.result and record.result.to(device)
        if recorded:
            if result is None:
                raise CannotJudge("this case holds no recorded result")
            return self.report_comparison(
                Comparison(case, result), [f"  As captured ({record.origin})."], can_run=False
            )
        with progress_console.status("Running the case"):
            comparison = Comparison(case, case.run_kernel(load_implementation(self.impl or case.implementation)))
        return self.report_comparison(
            comparison, report.format_replay_comparison(comparison, result, record.origin) if result else []
        )

    def report_comparison(self, comparison: Comparison, extra_lines: Iterable[str] = (), can_run: bool = True) -> bool:
        """Print `comparison`, diagnose it if it failed, and return whether it passed."""
        if self.brief and comparison.passed:
            print_lines([f"  Good: {comparison.errors}"])
        else:
            print_lines([*report.format_errors(comparison), *report.format_error_locations(comparison)])
        print_lines([*report.format_warnings(comparison), *extra_lines])
        # An exception in the remaining steps must not change the exit code.
        try:
            if self.plot_path:
                importlib.import_module("dsv4.numerics.diagnosis.plot").save_heat_map(comparison, self.plot_path)
                print_lines([f"  Heat map: {self.plot_path}"])
            if not comparison.passed and not self.quick:
                self._diagnose_failure(comparison, can_run)
        except (CannotJudge, OSError) as error:
            print_lines([f"The diagnosis stopped early: {error}"])
        except Exception:
            print_lines([f"The diagnosis stopped early: {traceback.format_exc()}"])
        return comparison.passed

    def _diagnose_failure(self, comparison: Comparison, can_run: bool) -> None:
        name = self.impl or comparison.case.implementation
        implementation = load_implementation(name) if can_run else None
        with progress_console.status("Fitting known faults"):
            finding = find_causes(comparison, implementation)
        print_lines(["", *report.format_finding(finding)])
        if implementation is None:
            return
        isolated = isolate_worst_token(comparison, implementation)
        probes = list(get_hooks(isolated.case).generate_probes(isolated.case, implementation))
        probe_results = run_probes(
            track(probes, "Probing", console=progress_console, transient=True), isolated, implementation
        )
        title_suffix = "" if isolated is comparison else f" of token {int(comparison.find_worst_tokens(1))}"
        print_lines(
            [f"\nProbes{title_suffix}", *report.format_probe_results(probe_results, isolated.result.lse is not None)]
        )
        self._save_minimized_case(isolated, name, implementation)

    def _save_minimized_case(self, comparison: Comparison, name: str, implementation: Implementation) -> None:
        with progress_console.status("Shrinking") as status:
            minimized, is_minimal = minimize_case(
                comparison,
                implementation,
                self.shrink_seconds,
                lambda reduced: status.update(f"Shrinking: {reduced.case.sizes}"),
            )
        directory = self.output_directory / f"{time.strftime('%Y%m%d-%H%M%S')}-{secrets.token_hex(3)}"
        record = Record(minimized.case, minimized.result, describe_origin(minimized.result.out.device))
        test_path = save_reproducer(directory, record, name, self.emulate)
        timeout_suffix = (
            "" if is_minimal else f" (stopped after {self.shrink_seconds:g} s; --shrink-seconds allows more)"
        )
        print_lines(
            [f"\nShrunk to {minimized.case}{timeout_suffix}", f"  To reproduce: pytest {shlex.quote(str(test_path))}"]
        )
