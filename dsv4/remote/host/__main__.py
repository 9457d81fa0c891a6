"""Executes the job that arrives on standard input, and collects its results."""

from __future__ import annotations

import fcntl
import json
import os
import platform
import shutil
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

from . import gpus, interpreter
from .job import LOG_FILE, STATUS_FILE, Exit, Job, Stop
from .processes import Supervisor

AGENT_DIRECTORY = Path(__file__).absolute().parent
RUN_DIRECTORY = AGENT_DIRECTORY.parent
OUTCOMES_PATH = RUN_DIRECTORY / "outcomes.json"
_EXCLUDED_DIRECTORIES = {"__pycache__", ".pytest_cache", ".hypothesis", ".git"}
_PYTEST_NO_TESTS = 5


def _scan_files(tree: Path) -> dict[Path, tuple[int, int]]:
    """The modification time and size of each regular file in `tree`."""
    snapshot = {}
    for directory, subdirectories, names in os.walk(tree):
        subdirectories[:] = set(subdirectories) - _EXCLUDED_DIRECTORIES
        for path in (Path(directory, name) for name in names):
            if path.is_file() and not path.is_symlink():
                snapshot[path.relative_to(tree)] = path.stat().st_mtime_ns, path.stat().st_size
    return snapshot


def _build_sanitizer_command(tool: str) -> list[str]:
    cuda_bin_directory = f"{os.environ.get('CUDA_HOME', '/usr/local/cuda')}/bin"
    program = shutil.which("compute-sanitizer") or shutil.which("compute-sanitizer", path=cuda_bin_directory)
    if program is None:
        raise Stop(
            Exit.NOT_READY, f"--sanitize needs compute-sanitizer, which is neither on PATH nor in {cuda_bin_directory}"
        )
    return [program, "--tool", tool, "--error-exitcode", "1", "--target-processes", "all"]


def _build_environment(job: Job, python: str) -> dict[str, str]:
    environment = {**os.environ, **job.environment}

    def prepend_values(name: str, separator: str, *values: object) -> None:
        environment[name] = separator.join(filter(None, [*map(str, values), environment.get(name)]))

    prepend_values("PYTHONPATH", os.pathsep, RUN_DIRECTORY / job.tree, AGENT_DIRECTORY / "plugin")
    prepend_values("PYTEST_PLUGINS", ",", "fire_b200_outcomes")
    prepend_values("PATH", os.pathsep, Path(python).parent)
    environment.update(
        PYTHONUNBUFFERED="1", DSV4_RESULTS=str(RUN_DIRECTORY / job.results), DSV4_FIRE_OUTCOMES=str(OUTCOMES_PATH)
    )
    if job.kernels:
        environment["DSV4_CACHE_DIR"] = str(RUN_DIRECTORY / job.kernels)
    return environment


def _classify_outcome(status: int) -> tuple[Exit, str]:
    outcomes = json.loads(OUTCOMES_PATH.read_text()) if OUTCOMES_PATH.exists() else None
    if outcomes is not None and status in (0, _PYTEST_NO_TESTS):
        if outcomes.get("failed"):
            return Exit.FAILED, f"failed: pytest reported {outcomes['failed']} failures"
        if not outcomes.get("passed"):
            return Exit.NOTHING_RAN, f"no test ran ({outcomes.get('skipped', 0)} skipped), which is not a pass"
    if status:
        return Exit.FAILED, f"failed with exit status {status}" if status > 0 else f"killed by signal {-status}"
    return Exit.PASSED, "passed"


def _execute_job(job: Job, supervisor: Supervisor) -> tuple[Exit, str]:
    tree, results = RUN_DIRECTORY / job.tree, RUN_DIRECTORY / job.results
    visible_devices = {**os.environ, **job.environment}.get("CUDA_VISIBLE_DEVICES")
    visible_gpus = gpus.list_visible_gpus(visible_devices) if job.arch else []
    for line in list(map(str, visible_gpus)) or ["no GPU" if job.arch else "emulated on the CPU"]:
        supervisor.log_message(f"{platform.node()}: {line}")
    if job.arch and visible_devices is not None:
        supervisor.log_message(f"CUDA_VISIBLE_DEVICES is {visible_devices!r}")
    candidates = gpus.select_eligible_gpus(visible_gpus, job.arch or "any", job.gpu)
    python = interpreter.select_interpreter(
        Path(os.path.normpath(RUN_DIRECTORY / job.environments)), job.requirements, supervisor
    )
    supervisor.log_message(f"{python}: {interpreter.describe_versions(python)}")
    command = [*(_build_sanitizer_command(job.sanitizer) if job.sanitizer else []), python, *job.arguments]
    environment = _build_environment(job, python)
    if candidates:
        gpu = gpus.acquire_gpu(candidates, supervisor)
        supervisor.log_message(f"running on GPU {gpu.device_index}")
        environment["CUDA_VISIBLE_DEVICES"] = environment[gpus.LOCKED_GPU_VARIABLE] = gpu.uuid
    (tree / job.directory).mkdir(parents=True, exist_ok=True)
    initial_snapshot = _scan_files(tree) if job.base_directory else None
    try:
        return _classify_outcome(supervisor.run_command(command, tree / job.directory, environment, job.timeout))
    finally:
        if initial_snapshot is not None:
            for path, _ in _scan_files(tree).items() - initial_snapshot.items():
                (results / "files" / path).parent.mkdir(parents=True, exist_ok=True)
                (tree / path).replace(results / "files" / path)


def _update_transfer_base(job: Job, base: Path) -> None:
    """Replace the previous base. It only saves bandwidth, so a failed rename in a race with another run is harmless."""
    base.mkdir(exist_ok=True)
    for name in filter(None, (job.tree, job.kernels)):
        with suppress(OSError):
            (base / name).rename(RUN_DIRECTORY / f"old-{name}")
        with suppress(OSError):
            (RUN_DIRECTORY / name).rename(base / name)
        shutil.rmtree(RUN_DIRECTORY / f"old-{name}", ignore_errors=True)


def _lock_project_directory() -> None:
    """Hold a shared lock until this process exits, so that --clean does not delete an active run."""
    with suppress(OSError):  # some network file systems do not support flock
        fcntl.flock(os.open(RUN_DIRECTORY.parents[1], os.O_RDONLY), fcntl.LOCK_SH)


def main() -> None:
    job = Job(**json.loads(sys.stdin.buffer.readline()))
    if job.base_directory:
        _lock_project_directory()
    results = RUN_DIRECTORY / job.results
    results.mkdir(exist_ok=True)
    supervisor = Supervisor(results / LOG_FILE)
    try:
        code, message = _execute_job(job, supervisor)
    except Stop as stop:
        code, message = stop.code, str(stop)
    except (OSError, subprocess.SubprocessError) as error:
        code, message = Exit.NOT_READY, str(error)
    if job.base_directory:
        _update_transfer_base(job, RUN_DIRECTORY / job.base_directory)
    (results / STATUS_FILE).write_text(json.dumps({"exit": code, "message": message}))


if __name__ == "__main__":
    main()
