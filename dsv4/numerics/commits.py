"""Finds the first bad commit, in a temporary git worktree.

Each commit only runs the kernel, through a copy of `cases/call.py`. The inputs, the reference and the tolerances come
from this process, so a commit in which those are broken or missing is still tested correctly.
"""

import json
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, NamedTuple

from safetensors.torch import load_file, save_file

from dsv4.numerics.cases import call
from dsv4.numerics.cases.case import CannotJudge, Case, Result
from dsv4.numerics.diagnosis.comparison import Comparison
from dsv4.remote import tree
from dsv4.remote.fire import Request, Run
from dsv4.remote.host.job import LOG_FILE, Exit, Stop
from dsv4.remote.settings import Settings

_CALLS_DIRECTORY = ".dsv4-bisect"


class CommitResult(NamedTuple):
    commit: str
    """The short hash and the subject."""
    state: Literal["good", "bad", "skip"]
    message: str
    comparison: Comparison | None = None
    """The first comparison that failed."""


class BisectResult(NamedTuple):
    commits: list[str]
    """The first bad commit, or all candidates if skipped commits make it ambiguous."""
    comparison: Comparison


def _run_git(directory: Path, *arguments: str) -> str:
    """Run git with hooks disabled, since the user's hooks expect the user's working tree."""
    try:
        return tree.run_git(directory, "-c", "core.hooksPath=/dev/null", *arguments)
    except subprocess.CalledProcessError as error:
        raise CannotJudge(
            f"git {arguments[0]} failed: {(error.stderr or error.stdout).decode(errors='replace').strip()}"
        ) from None


def _resolve_commit(root: Path, revision: str) -> str:
    try:
        return _run_git(root, "rev-parse", "--verify", "--end-of-options", f"{revision}^{{commit}}")
    except CannotJudge:
        raise CannotJudge(f"{revision!r} is not a commit of {root}") from None


def _describe_commit(directory: Path, commit: str) -> str:
    return _run_git(directory, "show", "--no-patch", "--no-show-signature", "--format=%h %s", commit)


@contextmanager
def _create_worktree(root: Path, commit: str) -> Iterator[Path]:
    with tempfile.TemporaryDirectory(prefix="dsv4-bisect-") as name:
        worktree = Path(name).resolve() / "tree"
        _run_git(root, "worktree", "add", "--detach", str(worktree), commit)
        try:
            yield worktree
        finally:
            _run_git(root, "worktree", "remove", "--force", "--force", str(worktree))


@dataclass(frozen=True)
class CommitTester:
    cases: Sequence[Case]
    implementation: str | None = None
    emulate: str | None = None
    remote: Settings | None = None
    prebuilt: bool = False

    def _write_calls(self, directory: Path) -> None:
        directory.mkdir()
        shutil.copy(call.__file__, directory)
        for i, case in enumerate(self.cases):
            tensors, settings = case.build_arguments()
            header = {"implementation": self.implementation or case.implementation, "settings": json.dumps(settings)}
            save_file(tensors, directory / f"{i}.safetensors", header)

    def __call__(self, worktree: Path, directory: Path) -> CommitResult:
        """Test the checked-out commit, running in `directory` of `worktree`. A host failure raises `CannotJudge`."""
        commit, calls_directory = _describe_commit(worktree, "HEAD"), worktree / _CALLS_DIRECTORY
        _run_git(worktree, "clean", "-ffdxq")
        self._write_calls(calls_directory)
        (worktree / directory).mkdir(parents=True, exist_ok=True)
        request = Request(
            str(calls_directory / "call.py"),
            [self.emulate or ""],
            directory=worktree / directory,
            send=[calls_directory],
            local=self.remote is None,
            prebuilt=self.prebuilt,
            operations=sorted({case.operation for case in self.cases}) if self.prebuilt else (),
            results=worktree.parent / "results",
            output=subprocess.DEVNULL,
        )
        try:
            code, message, results_directory = Run(
                request, self.remote or Settings(python=sys.executable, arch="any")
            ).execute()
        except Stop as stop:
            if stop.code is Exit.NOT_READY:
                return CommitResult(commit, "skip", str(stop))
            raise CannotJudge(str(stop)) from None
        if code is Exit.INTERRUPTED:
            raise KeyboardInterrupt
        if code is Exit.NOT_READY:
            raise CannotJudge(message)
        if code is not Exit.PASSED:
            last_log_line = (results_directory / LOG_FILE).read_text(errors="replace").strip().splitlines()[-1]
            return CommitResult(commit, "skip", message if code is Exit.TIMEOUT else last_log_line)
        return self._compare_results(commit, results_directory)

    def _compare_results(self, commit: str, results_directory: Path) -> CommitResult:
        max_row_error = 0.0
        for i, case in enumerate(self.cases):
            try:
                result = case.validate_result(Result(**load_file(results_directory / f"{i}.safetensors")))
            except (CannotJudge, FileNotFoundError) as error:
                return CommitResult(commit, "skip", str(error))
            comparison = Comparison(case, result)
            if not comparison.passed:
                message = f"worst row {comparison.errors.worst_row:.1e}, LSE {comparison.errors.lse:.1e}"
                return CommitResult(commit, "bad", message, comparison)
            max_row_error = max(max_row_error, comparison.errors.worst_row)
        return CommitResult(commit, "good", f"worst row {max_row_error:.1e}")


def find_first_bad_commit(
    good: str, bad: str, tester: CommitTester, on_result: Callable[[CommitResult], None]
) -> BisectResult:
    """Bisect the repository that contains the working directory, after testing both endpoints."""
    root = tree.find_root(Path.cwd().resolve())
    if root is None:
        raise CannotJudge(f"{Path.cwd()} is not in a git repository")
    bad, good = _resolve_commit(root, bad), _resolve_commit(root, good)
    endpoints = [("the --bad commit", bad, "bad"), ("the --good commit", good, "good")]
    endpoints += [
        ("their merge base", base, "good") for base in _run_git(root, "merge-base", "--all", good, bad).split()
    ]
    results_by_commit: dict[str, CommitResult] = {}
    with _create_worktree(root, bad) as worktree:

        def test_commit(commit: str) -> str:
            if commit not in results_by_commit:
                _run_git(worktree, "checkout", "--force", "--detach", commit)
                results_by_commit[commit] = tester(worktree, Path.cwd().resolve().relative_to(root))
                on_result(results_by_commit[commit])
            return results_by_commit[commit].state

        for role, commit, expected_state in endpoints:
            if (state := test_commit(commit)) != expected_state:
                description = "cannot be judged" if state == "skip" else f"is {state}"
                raise CannotJudge(f"{role} {description}: {results_by_commit[commit].message}")
        _run_git(worktree, "bisect", "start", "--no-checkout", bad, good, "--")
        while not set(candidates := _list_candidates(worktree)) <= results_by_commit.keys():
            commit = _run_git(worktree, "rev-parse", "BISECT_HEAD")
            state = test_commit(commit)
            try:
                _run_git(worktree, "bisect", state, commit)
            except CannotJudge:
                # Git also exits with an error when only skipped commits remain, which is a valid result.
                if not set(_list_candidates(worktree)) <= results_by_commit.keys():
                    raise
        comparison = results_by_commit[_run_git(worktree, "rev-parse", "refs/bisect/bad")].comparison
        assert comparison is not None
        return BisectResult([_describe_commit(worktree, commit) for commit in candidates], comparison)


def _list_candidates(worktree: Path) -> list[str]:
    return _run_git(worktree, "rev-list", "--reverse", "refs/bisect/bad", "--not", "--glob=refs/bisect/good-*").split()
