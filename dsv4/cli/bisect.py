"""`dsv4 bisect`"""

import traceback
from collections.abc import Iterator
from dataclasses import dataclass, replace
from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from dsv4.checkpoint.attention_layer import AttentionLayer
from dsv4.checkpoint.files import CheckpointError
from dsv4.checkpoint.reader import Checkpoint
from dsv4.cli.diagnosis import Diagnoser, print_lines
from dsv4.cli.terminal import progress_console
from dsv4.numerics import commits
from dsv4.numerics.cases import generated
from dsv4.numerics.cases.attention import AttentionCase
from dsv4.numerics.cases.call import select_device
from dsv4.numerics.cases.case import CannotJudge, load_implementation
from dsv4.numerics.cases.files import Record, list_case_files, load_case
from dsv4.numerics.diagnosis import report
from dsv4.numerics.diagnosis.causes import find_causes
from dsv4.numerics.diagnosis.comparison import Comparison
from dsv4.numerics.stages import report as stage_report
from dsv4.numerics.stages.layer_comparison import LayerComparison
from dsv4.remote import settings
from dsv4.remote.host.job import Stop

GOOD, BAD, UNTESTABLE = 0, 1, 125
_MAX_EMULATED_OUTPUTS = 256
Activations = StrEnum("Activations", ["bf16", "nvfp4"])


@dataclass(frozen=True)
class _CaseSource:
    """A case file, a directory of case files, or generated cases if `path` is None."""

    path: Path | None
    impl: str | None
    seed: int
    activations: str | None
    original_layout: bool

    def iterate_records(self, small: bool) -> Iterator[tuple[str, Record | CannotJudge]]:
        if self.path is None:
            implementation = load_implementation(self.impl) if self.impl else None
            for case in generated.generate_cases(implementation, small, self.seed, self.activations):
                yield "Generated", Record(case)
            return
        for file in list_case_files(self.path):
            try:
                record = load_case(file)
            except CannotJudge as error:
                yield str(file), error
                continue
            if self.original_layout and isinstance(record.case, AttentionCase):
                record = record._replace(case=replace(record.case, original_layout=True))
            yield str(file), record


def _report_untestable(message: object) -> int:
    typer.echo(f"dsv4: cannot judge: {message}", err=True)
    return UNTESTABLE


def _test_cases(source: _CaseSource, diagnoser: Diagnoser, device: str, recorded: bool) -> int:
    """Stop at the first failing case. Continue after a case that raises `CannotJudge`."""
    exit_code = GOOD
    for title, record in source.iterate_records(small=device == "cpu"):
        try:
            if isinstance(record, CannotJudge):
                raise record
            print_lines([f"\n{title}, {record.case}"])
            if not diagnoser.diagnose_record(record, device, recorded):
                return BAD
        except CannotJudge as error:
            exit_code = _report_untestable(error)
    return exit_code


def _test_stages(layer_comparison: LayerComparison, tokens: list[int] | None, diagnoser: Diagnoser) -> int:
    print_lines(stage_report.format_scope(layer_comparison.layer))
    stages = []
    with progress_console.status("Reading the layer") as status:
        for stage in layer_comparison.run_stages(tokens):
            stages.append(stage)
            status.update(f"Finished {len(stages)} stages")
    print_lines(["", *stage_report.format_errors(stages), ""])
    print_lines([*stage_report.format_scales(stages), *stage_report.format_logits(stages[-1]), ""])
    failed_stage = next((stage for stage in stages if stage.failure), None)
    if failed_stage and failed_stage.failure:
        print_lines([f"{failed_stage.name}, {failed_stage.failure.case}"])
        kernel = (
            layer_comparison.attention
            if isinstance(failed_stage.failure.case, AttentionCase)
            else layer_comparison.linear
        )
        is_user_kernel = diagnoser.impl and kernel is load_implementation(diagnoser.impl)
        replace(diagnoser, impl=diagnoser.impl if is_user_kernel else None).report_comparison(failed_stage.failure)
        print_lines([""])
    elif diagnoser.plot_path:
        print_lines(["No heat map was drawn, since no stage's kernel is wrong."])
    print_lines(stage_report.format_conclusion(stages))
    return BAD if failed_stage else GOOD


def _build_layer_comparison(checkpoint: Path, layer: int, device: str, source: _CaseSource) -> LayerComparison:
    kernels = {True: load_implementation("dsv4:Nvfp4Linear"), False: load_implementation("dsv4:sparse_attention")}
    if source.impl:
        implementation = load_implementation(source.impl)
        kernels[generated.is_linear(implementation)] = implementation
    max_outputs = _MAX_EMULATED_OUTPUTS if device == "cpu" else None
    return LayerComparison(
        AttentionLayer(Checkpoint(checkpoint), layer),
        device,
        kernels[True],
        kernels[False],
        source.activations,
        max_outputs,
    )


def _test_commits(good: str, bad: str, source: _CaseSource, tester: commits.CommitTester, small: bool) -> int:
    cases = []
    for _, record in source.iterate_records(small):
        if isinstance(record, CannotJudge):
            raise record
        cases.append(Comparison(record.case, record.case.expected).case)
    print_lines([f"Judging each commit on {tester.remote.host if tester.remote else 'this machine'}, by:"])
    print_lines(f"  {case}" for case in cases)
    tester = replace(tester, cases=cases)
    candidates, comparison = commits.find_first_bad_commit(
        good, bad, tester, lambda result: print_lines([f"{result.state:4}  {result.commit}: {result.message}"])
    )
    print_lines([f"\n{comparison.case}", *report.format_errors(comparison)])
    print_lines(report.format_finding(find_causes(comparison, None)))
    if len(candidates) > 1:
        print_lines(["\nThe first bad commit is one of these:", *(f"  {commit}" for commit in candidates)])
        return _report_untestable("skipped commits make the first bad commit ambiguous")
    print_lines([f"\nFirst bad commit: {candidates[0]}"])
    return BAD


def _parse_token_ids(text: str | None) -> list[int] | None:
    try:
        return None if text is None else [int(word) for word in text.strip("[] ").replace(",", " ").split()]
    except ValueError:
        raise CannotJudge(f"--tokens is {text!r}, but must be token ids such as 1,450,8403") from None


def _reject_conflicts(conflicts: dict[str, object]) -> None:
    for message, applies in conflicts.items():
        if applies:
            raise CannotJudge(message)


def bisect(
    case: Annotated[
        Path | None, Argument(help="A case file or a directory of them. By default, generated inputs.")
    ] = None,
    impl: Annotated[str | None, Option(metavar="MODULE:FUNCTION", help="A kernel with a dsv4 signature.")] = None,
    emulate: Annotated[str | None, Option(metavar="ARCH", help="Use the emulator even if there is a GPU.")] = None,
    recorded: Annotated[bool, Option("--recorded", help="Check the captured result; run no kernel.")] = False,
    original_layout: Annotated[
        bool, Option("--original-layout", help="Keep slots and cache size as captured.")
    ] = False,
    quick: Annotated[bool, Option("--quick", help="Skip the diagnosis, as for `git bisect run`.")] = False,
    plot: Annotated[Path | None, Option(help="Save a heat map of the error, as .png, .svg or .pdf.")] = None,
    out: Annotated[Path, Option(help="Output directory for minimized cases.")] = Path("bisect-results"),
    shrink_seconds: Annotated[float, Option(min=0, help="Timeout for minimizing a case.")] = 30,
    seed: Annotated[int, Option(min=0, help="Random seed for generated inputs.")] = 0,
    activations: Annotated[Activations | None, Option(help="Test linears with this format only.")] = None,
    checkpoint: Annotated[
        Path | None, Option(help="LayerComparison one layer of this checkpoint, stage by stage.")
    ] = None,
    layer: Annotated[int | None, Option(min=0, help="For --checkpoint.", show_default="0")] = None,
    tokens: Annotated[str | None, Option(metavar="IDS", help="For --checkpoint, such as 1,450,8403.")] = None,
    good: Annotated[str | None, Option(metavar="REV", help="Search the commits after this one.")] = None,
    bad: Annotated[str | None, Option(metavar="REV", help="The end of that search.", show_default="HEAD")] = None,
    remote: Annotated[bool, Option("--remote", help="Run each commit through fire_b200_test.")] = False,
    host: Annotated[str | None, Option(help="For --remote, overriding the configured host.")] = None,
    prebuilt: Annotated[bool, Option("--prebuilt", help="For --remote: compile each commit here.")] = False,
) -> None:
    """Diagnose a numerical error: compare a call with float64, identify the fault, and minimize it to a test.

    Exit codes: 0 good, 1 bad, 125 cannot judge.
    """
    try:
        _reject_conflicts(
            {
                "--checkpoint cannot be combined with a case or --good": checkpoint and (case or good),
                "--layer and --tokens need --checkpoint": not checkpoint and (layer is not None or tokens),
                "--bad and --remote need --good REV": not good and (bad or remote),
                "--host and --prebuilt need --remote": not remote and (host or prebuilt),
                "--recorded and --original-layout need a case": not case and (recorded or original_layout),
                "--recorded runs no kernel, so it cannot be combined with --impl or --good": recorded
                and (impl or good),
                "--plot cannot be combined with --good": plot and good,
                "--activations is for generated inputs and --checkpoint: a case has its own": case and activations,
            }
        )
        source = _CaseSource(case, impl, seed, activations, original_layout)
        diagnoser = Diagnoser(impl, emulate, quick, plot, out, shrink_seconds, brief=bool(case and case.is_dir()))
        if good:
            remote_settings = settings.load(host=host) if remote else None
            tester = commits.CommitTester([], impl, emulate, remote_settings, prebuilt)
            with select_device(emulate) as (device, _):
                small = device == "cpu" and (emulate is not None or not remote)
            exit_code = _test_commits(good, bad or "HEAD", source, tester, small)
        else:
            with select_device(emulate) as (device, name):
                print_lines([] if recorded else [f"Judging {impl or 'dsv4'} on {name}."])
                if checkpoint:
                    exit_code = _test_stages(
                        _build_layer_comparison(checkpoint, layer or 0, device, source),
                        _parse_token_ids(tokens),
                        diagnoser,
                    )
                else:
                    exit_code = _test_cases(source, diagnoser, device, recorded)
                    print_lines({GOOD: ["\nGood."], BAD: ["\nBad."]}.get(exit_code, []))
    except (CannotJudge, CheckpointError, Stop, OSError, ValueError) as error:
        exit_code = _report_untestable(error)
    except Exception:  # An uncaught exception exits with 1, which means "bad".
        exit_code = _report_untestable(traceback.format_exc())
    raise typer.Exit(exit_code)
