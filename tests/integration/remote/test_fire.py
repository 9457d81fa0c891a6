import json
import os
import signal
import subprocess
import sys
import time
import zipfile
from pathlib import Path
from textwrap import indent

import pytest

COMMAND = Path(__file__).parents[3] / "scripts" / "fire_b200_test"
SPECIAL_ARGUMENTS = [
    "two tokens",
    "it's",
    '"quoted"',
    "$(touch hacked)",
    "`touch hacked`",
    "a;b|c",
    "*",
    "",
    "line\nbreak",
    "é",
]
LONG_RUNNING_BODY = """
import subprocess, time
daemon = subprocess.Popen(["sleep", "300"], start_new_session=True)
Path("partial.txt").write_text("partial")
print("pids", os.getpid(), daemon.pid)
time.sleep(300)
"""


def make_script(body):
    return f"import json, os, sys\nfrom pathlib import Path\nif __name__ == '__main__':\n{indent(body, '    ')}\n"


def start_command(*arguments):
    return subprocess.Popen(
        [sys.executable, COMMAND, *arguments],
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        start_new_session=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    )


def read_until(process, substring):
    return next(line for line in process.stdout if substring in line)


def list_running_pids(pids_line):
    def is_alive(pid):
        try:
            return Path(f"/proc/{pid}/stat").read_text().split()[2] != "Z"
        except OSError:
            return False

    return [pid for pid in pids_line.split()[1:] if is_alive(pid)]


def test_the_tree_is_sent_with_edits_and_without_ignored_files(repo, host, fire):
    repo.write_file(".gitignore", "*.secret\n*.data\n")
    repo.write_file("dsv4/__init__.py", "WHICH = 'committed'")
    repo.write_file("deleted.txt", "")
    repo.write_file(
        "tests/x.py", make_script("import dsv4\nprint(dsv4.WHICH, sorted(map(str, Path().rglob('*.[sdt]*'))))")
    )
    repo.commit_all("first")
    (repo.root / "deleted.txt").unlink()
    for name in ("staged.txt", "untracked.txt", "key.secret", "case.data"):
        repo.write_file(name, "")
    repo.run_git("add", "staged.txt")
    host.mkdir()
    (host / "the user's own").write_text("kept")

    repo.write_file("dsv4/__init__.py", "# the same\n" * 1000 + "WHICH = 'edit 1'")
    first = fire("tests/x.py", "--send", "case.data")
    assert first.code == 0
    assert "edit 1 ['case.data', 'staged.txt']" in first.text
    assert first.text.index("NVIDIA B200 (sm_100), driver 580.65") < first.text.index("Python 3")
    assert first.text.index("torch 2") < first.text.index("edit 1")

    # The same size and time as before, which a transfer that trusts those would miss.
    before = (repo.root / "dsv4/__init__.py").stat()
    repo.write_file("dsv4/__init__.py", "# the same\n" * 1000 + "WHICH = 'edit 2'")
    os.utime(repo.root / "dsv4/__init__.py", ns=(before.st_atime_ns, before.st_mtime_ns))
    (repo.root / "staged.txt").unlink()
    assert "edit 2 []" in fire("tests/x.py").text
    assert (host / "the user's own").read_text() == "kept"
    assert not list(host.glob("*/runs/*"))
    assert "fire-results" not in repo.run_git("status", "--porcelain")


def test_arguments_bypass_the_shell_and_results_are_fetched_after_a_failure(repo, host, sshd, fire, monkeypatch):
    name = "-it's $(touch hacked) *.py"
    body = """
observed = [sys.argv[1:], os.environ["NOTE"], os.environ["CUDA_VISIBLE_DEVICES"], Path.cwd().name]
Path(os.environ["DSV4_RESULTS"], "observed.json").write_text(json.dumps(observed))
Path("a plot.png").write_text("pixels")
print("to stderr", file=sys.stderr)
sys.exit(255)
"""
    repo.write_file(f"a directory/{name}", make_script(body))
    monkeypatch.chdir("a directory")
    run = fire(f"./{name}", "--env", "NOTE=$(touch hacked)=1", "--", *SPECIAL_ARGUMENTS, "--host")
    assert run.code == 1
    assert "failed with exit status 255" in run.text
    observed = json.loads((run.results / "observed.json").read_text())
    assert observed == [[*SPECIAL_ARGUMENTS, "--host"], "$(touch hacked)=1", sshd.gpu, "a directory"]
    assert (run.results / "files/a directory/a plot.png").read_text() == "pixels"
    assert "to stderr" in (run.results / "output.log").read_text()
    assert not list(host.parent.rglob("hacked"))


TESTS = """
import pytest
def test_passes(): pass
def test_fails(): assert 1 == 2
def test_skips(): pytest.skip("no GPU")
"""


@pytest.mark.parametrize(
    ("arguments", "code"),
    [(["test_x.py"], 1), (["test_x.py", "--", "-k", "not fails"], 0), (["test_x.py::test_skips"], 5), (["own.py"], 1)],
)
def test_pytest_outcomes(repo, host, fire, arguments, code):
    repo.write_file("test_x.py", TESTS + '"""\nif __name__ == "__main__":\n"""')
    repo.write_file("own.py", TESTS + make_script("pytest.main([__file__])"))
    assert fire("--env", "PYTEST_DISABLE_PLUGIN_AUTOLOAD=1", *arguments).code == code


def test_a_mismatched_host_is_rejected(repo, host, fire):
    repo.write_file("x.py", make_script("print('it' + ' ran')"))
    for flags, expected_message in [
        (["--arch", "sm_90a"], "expected sm_90a, but found NVIDIA B200; to run there, pass --arch sm_100"),
        (["--gpu", "3"], "no GPU 3"),
        (["--python", "no such python"], "is --python right"),
    ]:
        run = fire("x.py", *flags)
        assert (run.code, expected_message in run.text, "it ran" in run.text) == (3, True, False)
    run = fire("x.py", "--arch", "any", "--sanitize")
    assert run.code == 0
    assert "sanitizer: --tool memcheck --error-exitcode 1\nit ran" in run.text


@pytest.mark.parametrize(
    ("failure", "expected_message"), [("unknown_key", "Host key verification"), ("unreachable", "rsync")]
)
def test_connection_failure_has_its_own_exit_code(repo, host, sshd, fire, tmp_path, failure, expected_message):
    repo.write_file("x.py", make_script("pass"))
    (tmp_path / "ssh").write_text(getattr(sshd, failure))
    run = fire("x.py", "--ssh-config", tmp_path / "ssh")
    assert run.code == 255
    assert expected_message in run.text
    assert not host.exists()


def test_a_timeout_terminates_this_runs_processes_only(repo, host, fire):
    repo.write_file("x.py", make_script(LONG_RUNNING_BODY))
    with subprocess.Popen(["sleep", "300"]) as unrelated_process:
        run = fire("x.py", "--timeout", "2")
        survived = unrelated_process.poll() is None
        unrelated_process.kill()
    assert (run.code, survived) == (124, True)
    assert not list_running_pids(next(line for line in run.text.splitlines() if line.startswith("pids")))
    assert (run.results / "files/partial.txt").read_text() == "partial"


def test_runs_queue_for_a_gpu_and_ctrl_c_frees_it(repo, host):
    repo.write_file("x.py", make_script(LONG_RUNNING_BODY))
    with start_command("x.py", "--timeout", "60") as first:
        pids = read_until(first, "pids")
        repo.write_file("x.py", make_script("print('second run')"))
        with start_command("x.py") as second:
            read_until(second, "waiting for GPU 0")
            assert len(list_running_pids(pids)) == 2
            os.killpg(first.pid, signal.SIGINT)
            assert "second run" in second.stdout.read()
        assert "interrupted; results are in" in first.stdout.read()
    assert (first.returncode, second.returncode, list_running_pids(pids)) == (130, 0, [])
    assert list(repo.root.glob("fire-results/*/files/partial.txt"))


def test_a_lost_connection_is_reported_and_ends_the_run(repo, host):
    repo.write_file("x.py", make_script(LONG_RUNNING_BODY))
    with start_command("x.py", "--timeout", "60") as client:
        pids = read_until(client, "pids")
        (ssh,) = Path(f"/proc/{client.pid}/task/{client.pid}/children").read_text().split()
        os.kill(int(ssh), signal.SIGKILL)
        assert "the connection was lost" in client.stdout.read()
    assert client.returncode == 255
    deadline = time.monotonic() + 30
    while list_running_pids(pids):
        assert time.monotonic() < deadline
        time.sleep(0.05)


def test_clean_does_not_delete_an_active_run(repo, host, fire):
    repo.write_file("x.py", make_script(LONG_RUNNING_BODY))
    with start_command("x.py", "--timeout", "60") as client:
        read_until(client, "pids")
        result = fire("--clean")
        os.killpg(client.pid, signal.SIGINT)
        client.stdout.read()
    assert (result.code, "has an active run" in result.text) == (3, True)
    assert list(repo.root.glob("fire-results/*/files/partial.txt"))


def write_wheel(directory, name):
    with zipfile.ZipFile(directory / f"{name}-1-py3-none-any.whl", "w") as wheel:
        wheel.writestr(f"{name}.py", "")
        wheel.writestr(f"{name}-1.dist-info/METADATA", f"Metadata-Version: 2.1\nName: {name}\nVersion: 1\n")
        wheel.writestr(f"{name}-1.dist-info/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n")
        wheel.writestr(f"{name}-1.dist-info/RECORD", "")


def test_setup_builds_an_environment_that_later_runs_use(repo, host, sshd, fire):
    for name in ("pytest", "needed"):
        write_wheel(sshd.directory / "wheels", name)
    repo.write_file("pyproject.toml", "[project]\ndependencies = ['needed']")
    repo.write_file("x.py", make_script("import needed"))
    created, unchanged, reused = fire("x.py", "--setup"), fire("x.py", "--setup"), fire("x.py")
    assert [(run.code, "setting up" in run.text) for run in (created, unchanged, reused)] == [
        (0, True),
        (0, False),
        (0, False),
    ]


@pytest.mark.full
def test_prebuilt_kernels_serve_a_host_without_the_compiler(repo, host, fire):
    body = """
from dsv4 import registry
from dsv4.runtime import cache, toolchain
toolchain.get_compiler_version = lambda: None
entries = [cache.get(config, "sm_90a") for config in registry.list_configs("sm_90a", ["quantize_activation_nvfp4"])]
assert {entry.directory for entry in entries} == set(Path("../kernels").resolve().glob("dsl-*/sm_*"))
"""
    repo.write_file("x.py", make_script(body))
    hopper = host.parent / "hopper"
    hopper.write_text(f'#!/bin/sh\nPATH="{host.parent}:$PATH" exec "{sys.executable}" "$@"\n')
    (host.parent / "nvidia-smi").write_text("#!/bin/sh\nPATH=${PATH#*:} nvidia-smi | sed s/10.0$/9.0/")
    for program in (hopper, host.parent / "nvidia-smi"):
        program.chmod(0o755)
    run = fire("x.py", "--prebuilt", "--operation", "quantize_activation_nvfp4", "--arch", "sm_90", "--python", hopper)
    assert run.code == 0, run.text


def test_emulating_needs_no_host(repo, fire):
    repo.write_file("x.py", make_script("import dsv4, torch\nprint(torch.cuda.get_device_name())"))
    run = fire("x.py", "--emulate", "SM_100")
    assert run.code == 0
    assert "emulated sm_100a" in (run.results / "output.log").read_text()


def test_local_runs_are_in_place(repo, fire):
    repo.write_file("x.py", make_script("Path('made').touch()"))
    assert fire("-m", "x", "--local", "--arch", "any").code == 0
    assert (repo.root / "made").exists()


def test_a_dry_run_lists_the_files_and_has_no_side_effects(repo, fire):
    repo.write_file(".gitignore", "*.py\n")
    repo.write_file("ignored.py", "")
    repo.write_file("test_x.py", TESTS)
    run = fire("test_x.py", "--dry-run", "--", "-k", "a b")
    assert (run.code, run.results) == (0, None)
    assert "would send test_x.py\nwould leave out .gitignore\nwould wait" in run.text
    assert "python -m pytest ./test_x.py -k 'a b'" in run.text


@pytest.mark.parametrize(
    ("arguments", "config", "expected_message"),
    [
        (["x.py"], "", "no host is set"),
        (["x.py", "--host=-oProxyCommand=true"], "", "must be NAME or USER@NAME"),
        (["missing.py"], "", "does not exist"),
        (["../outside.py"], "", "only that tree is sent"),
        (["broken.py"], "", "not valid Python"),
        (["x.py"], "password = 'x'", "sets 'password', but the settings are host"),
        (["x.py"], "gpu = 'one'", "must be a number"),
        (["x.py"], "host = box", "cannot be read as UTF-8 TOML"),
        (["x.py", "--emulate", "sm_90a", "--sanitize"], "", "needs a GPU"),
        (["x.py", "--emulate", "b200"], "", "--emulate: arch is 'b200'"),
        (["x.py", "--arch", "b200"], "", "arch is 'b200'"),
        (["x.py", "--local", "--clean"], "", "use no host"),
        (["--setup"], "", "TARGET is required"),
        (["x.py", "--prebuilt", "--arch", "any"], "", "--arch must name it"),
    ],
)
def test_usage_errors_name_the_cause(repo, fire, arguments, config, expected_message):
    for name, text in {
        "x.py": "",
        "../outside.py": "",
        "broken.py": "def",
        "../config/dsv4/remote.toml": config,
    }.items():
        repo.write_file(name, text)
    run = fire(*arguments)
    assert (run.code, run.results) == (2, None)
    assert expected_message in run.text
