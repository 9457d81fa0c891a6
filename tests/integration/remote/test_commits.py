"""Commit searches, in temporary repositories whose `dsv4` is a stub without a reference implementation."""

import pytest
from typer.testing import CliRunner

from dsv4.cli import app
from dsv4.numerics.cases import generated
from dsv4.numerics.cases.files import Record, save_case

LIBRARY = """
import torch
E2M1 = torch.tensor([0, .5, 1, 1.5, 2, 3, 4, 6, 0, -.5, -1, -1.5, -2, -3, -4, -6])
def Nvfp4Linear(weight, scales, global_scale):
    codes = torch.stack([weight & 15, weight >> 4][::{order:2}], -1).flatten(1).long()
    return lambda x: x.float() @ (E2M1.to(x.device)[codes] * scales.float().repeat_interleave(16, 1) * global_scale).T
"""
EMULATOR = "from contextlib import nullcontext\ndef emulate(arch, sm_count): return nullcontext()"
VERSIONS = {
    "good": LIBRARY.format(order=1),
    "bad": LIBRARY.format(order=-1),
    "broken": "raise ImportError('mid-refactor')",
}


@pytest.fixture
def search(repo, tmp_path):
    save_case(tmp_path / "case.safetensors", Record(generated.make_linear_case(2, (16,), 64)))
    repo.write_file(".gitignore", "*.safetensors\n")
    repo.write_file("dsv4/emulator.py", EMULATOR)

    def run_search(history, *flags):
        commits = []
        for i, version in enumerate(history):
            repo.write_file("dsv4/__init__.py", VERSIONS[version])
            commits.append(repo.commit_all(f"step {i} [{version}]"))
        repo.write_file("dsv4/__init__.py", "# staged")
        repo.run_git("add", ".")
        repo.write_file("dsv4/__init__.py", "# not yet staged")
        repo.write_file("untracked", "")

        def get_repository_state():
            commands = (
                "status --porcelain --branch --ignored",
                "diff",
                "diff --cached",
                "worktree list",
                "for-each-ref",
            )
            return [repo.run_git(*command.split()) for command in commands]

        before = get_repository_state()
        result = CliRunner().invoke(app, ["bisect", str(tmp_path / "case.safetensors"), "--good", commits[0], *flags])
        assert get_repository_state() == before
        return result

    return run_search


def test_the_first_bad_commit_is_found_past_one_that_cannot_run(search):
    run = search(["good", "good", "broken", "good", "bad"])
    assert run.exit_code == 1, run.output
    assert "step 2 [broken]: ImportError: mid-refactor" in run.output
    assert "Cause: swapped nibbles." in run.output
    assert run.output.endswith(" step 4 [bad]\n")


def test_skipped_commits_that_may_be_the_first_bad_one_are_listed(search, repo, monkeypatch):
    # As inside a git hook, where a checkout or clean that inherits these variables would modify the user's own tree.
    monkeypatch.setenv("GIT_DIR", str(repo.root / ".git"))
    monkeypatch.setenv("GIT_WORK_TREE", str(repo.root))
    run = search(["good", "broken", "bad"])
    assert run.exit_code == 125
    assert [line.split(maxsplit=1)[1] for line in run.stdout.splitlines()[-2:]] == ["step 1 [broken]", "step 2 [bad]"]


def test_each_commit_can_be_tested_on_a_host(search, host):
    run = search(["good", "bad", "bad"], "--remote")
    assert run.exit_code == 1, run.output
    assert run.output.endswith(" step 1 [bad]\n")
    assert list(host.glob("*/last/tree/dsv4/__init__.py"))


@pytest.mark.parametrize(
    ("flags", "expected_message"),
    [
        ([], "the --bad commit is good"),
        (["--bad", "--help"], "'--help' is not a commit"),
        (["--remote"], "no host is set"),
    ],
)
def test_a_search_that_cannot_start_reports_the_cause(search, flags, expected_message):
    run = search(["good", "good"], *flags)
    assert (run.exit_code, expected_message in run.output) == (125, True), run.output


def test_an_installed_copy_is_never_tested_instead_of_a_commit(repo, tmp_path):
    save_case(tmp_path / "case.safetensors", Record(generated.make_linear_case(2, (16,), 64)))
    first, _ = repo.commit_all("no dsv4 here"), repo.commit_all("nor here")
    arguments = [str(tmp_path / "case.safetensors"), "--good", first, "--impl", "dsv4.reference:Nvfp4Linear"]
    run = CliRunner().invoke(app, ["bisect", *arguments])
    assert (run.exit_code, "the --bad commit cannot be judged" in run.output) == (125, True), run.output
