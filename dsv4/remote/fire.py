"""One run, from the request to its results."""

import json
import os
import secrets
import shutil
import signal
import subprocess
import tempfile
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, field, replace
from functools import cached_property
from pathlib import Path
from shlex import join
from typing import NamedTuple

from dsv4.remote import host, prebuilt, tree
from dsv4.remote.connection import (
    BASE_DIRECTORY,
    ENVIRONMENTS_DIRECTORY,
    SSH_FAILURE_STATUS,
    Connection,
    build_agent_command,
    get_project_name,
)
from dsv4.remote.host.job import STATUS_FILE, Exit, Job, Stop
from dsv4.remote.scripts import is_script
from dsv4.remote.settings import Settings
from dsv4.runtime.cache import cache_dir


@dataclass(frozen=True)
class Request:
    target: str
    """A file or directory, optionally with pytest's `::name`."""
    arguments: Sequence[str] = ()
    module: bool = False
    """The target is a module, for `python -m`."""
    directory: Path = field(default_factory=Path.cwd)
    send: Sequence[Path] = ()
    """Untracked or ignored files and directories to send as well."""
    environment: dict[str, str] = field(default_factory=dict)
    local: bool = False
    emulate: str | None = None
    setup: bool = False
    prebuilt: bool = False
    operations: Sequence[str] = ()
    sanitizer: str | None = None
    results: Path | None = None
    output: int | None = None
    """A file descriptor for the run's output; by default, this process's."""


class Outcome(NamedTuple):
    code: Exit
    message: str
    results: Path


class Run:
    """The constructor validates `request` and has no side effects."""

    def __init__(self, request: Request, settings: Settings) -> None:
        self.request, self.settings = request, settings
        self.is_local = request.local or request.emulate is not None
        self._check_options()
        directory = request.directory.resolve()
        root = tree.find_root(directory)
        if root is None and not self.is_local:
            raise Stop(
                Exit.USAGE,
                f"{directory} is not in a git repository, and git selects the files to send; "
                "run `git init`, and `git add` the files that the run needs",
            )
        self.root = root or directory
        self.name = f"{time.strftime('%Y%m%d-%H%M%S')}-{secrets.token_hex(3)}"
        self.results = ((request.results or self.root / "fire-results") / self.name).absolute()

        self._explicit_paths = [directory / path for path in request.send]
        for path in self._explicit_paths:
            tree.check_path_in_tree(self.root, path)
        arguments = ["-m", request.target] if request.module else self._build_target_arguments(directory)
        self.job = Job(
            arguments=[*arguments, *request.arguments],
            tree="tree",
            directory=str(directory.relative_to(self.root)),
            results="results",
            environment=request.environment | ({"DSV4_EMULATE": request.emulate} if request.emulate else {}),
            timeout=settings.timeout,
            arch=None if request.emulate else settings.arch,
            gpu=None if request.emulate else settings.gpu,
            sanitizer=request.sanitizer,
            environments=ENVIRONMENTS_DIRECTORY,
            requirements=tree.read_requirements(self.root, with_compiler=not request.prebuilt)
            if request.setup
            else None,
            kernels="kernels" if request.prebuilt else None,
            base_directory=BASE_DIRECTORY,
        )

    def _check_options(self) -> None:
        request = self.request
        if self.is_local and (request.setup or request.prebuilt):
            raise Stop(
                Exit.USAGE,
                "--setup and --prebuilt prepare a host, so they cannot be combined with --local or --emulate",
            )
        if request.emulate and request.sanitizer:
            raise Stop(Exit.USAGE, "--sanitize needs a GPU; the emulator checks races and addresses by itself")
        if request.prebuilt and self.settings.arch == "any":
            raise Stop(Exit.USAGE, "--prebuilt compiles for one architecture, so --arch must name it")
        if request.operations and not request.prebuilt:
            raise Stop(Exit.USAGE, "--operation limits what --prebuilt compiles, so it needs --prebuilt")

    def _build_target_arguments(self, directory: Path) -> list[str]:
        """The interpreter's arguments for a script or for pytest."""
        file, separator, test = self.request.target.partition("::")
        path = (directory / file).resolve()
        tree.check_path_in_tree(path.parent if self.is_local else self.root, path)
        if path.is_file():
            self._explicit_paths.append(path)
        target = (str(path) if self.is_local else f"./{os.path.relpath(path, directory)}") + separator + test
        return [target] if is_script(path) and not test else ["-m", "pytest", target]

    @cached_property
    def files(self) -> tree.FileSelection:
        return tree.FileSelection([], []) if self.is_local else tree.select_files(self.root, self._explicit_paths)

    def describe_steps(self) -> list[str]:
        """One line for each step that `execute` would perform."""
        job = self.job
        machine = "this machine" if self.is_local else self.settings.host or "the host, which is not set yet"
        lines = [f"send {name}" for name in self.files.included] + [f"leave out {name}" for name in self.files.omitted]
        if job.kernels:
            lines.append(f"compile the kernels for {job.arch} and send them")
        if job.requirements:
            lines.append(f"set up an environment with {join(job.requirements)}")
        lines.append(f"wait for a free GPU of architecture {job.arch}" if job.arch else "use the emulator")
        wrapper = f"compute-sanitizer --tool {job.sanitizer} " if job.sanitizer else ""
        lines.append(f"run on {machine}, for up to {job.timeout:g} s: {wrapper}{join(['python', *job.arguments])}")
        return [*lines, f"keep the results in {self.results.parent}"]

    def execute(self) -> Outcome:
        """Raises `Stop` if the job did not start or its results could not be fetched."""
        with tempfile.TemporaryDirectory(prefix="fire-") as name:
            staging = Path(name)
            shutil.copytree(Path(host.__file__).parent, staging / "host", ignore=shutil.ignore_patterns("__pycache__"))
            status = self._execute_locally(staging) if self.is_local else self._execute_remotely(staging)
        message = f"{self.settings.python} ended with status {status} before the run did; is --python right?"
        return self._read_outcome() or Outcome(Exit.NOT_READY, message, self.results)

    def _read_outcome(self) -> Outcome | None:
        try:
            report = json.loads((self.results / STATUS_FILE).read_bytes())
        except (OSError, ValueError):
            return None
        return Outcome(Exit(report["exit"]), report["message"], self.results)

    def _create_results_directory(self) -> None:
        try:
            self.results.mkdir(parents=True, exist_ok=True)
            (self.results / ".gitignore").write_text("*\n")
        except OSError as error:
            raise Stop(Exit.USAGE, f"--results {self.results.parent} is not a writable directory: {error}") from None

    def _execute_locally(self, staging: Path) -> int:
        self._create_results_directory()
        job = replace(
            self.job, tree=str(self.root), results=str(self.results), base_directory=None, environments="none"
        )
        return self._supervise_agent(build_agent_command(self.settings.python, str(staging)), job)

    def _send_inputs(self, connection: Connection, staging: Path, run_directory: str) -> None:
        files = [path.relative_to(staging) for path in staging.rglob("*.py")]
        (staging / "tree").symlink_to(self.root)
        files += ["tree" / name for name in self.files.included]
        if self.request.prebuilt:
            prebuilt.check_host_cpu(connection)
            (staging / "kernels").symlink_to(cache_dir())
            kernels = prebuilt.build_kernels(
                self.root, self.settings.arch, self.request.operations, self.request.output
            )
            files += ["kernels" / name for name in kernels]
        try:
            connection.send_files(staging, files, run_directory)
        except KeyboardInterrupt:
            connection.remove_run(run_directory)
            raise

    def _execute_remotely(self, staging: Path) -> int:
        connection = Connection(self.settings)
        run_directory = connection.get_run_directory(get_project_name(self.root), self.name)
        self._create_results_directory()
        try:
            self._send_inputs(connection, staging, run_directory)
        except BaseException:
            shutil.rmtree(self.results)  # it has no results yet
            raise
        location = f"the results stay in {connection.host}:{run_directory}/results"
        try:
            status = self._supervise_agent(connection.build_agent_command(run_directory), self.job)
            self._create_results_directory()  # it may have been deleted during the run
            connection.fetch_results(run_directory, self.results)
        except Stop as stop:
            raise Stop(Exit.CONNECTION, f"{stop}; {location}") from None
        except KeyboardInterrupt:
            raise Stop(Exit.INTERRUPTED, f"interrupted; {location}") from None
        # The agent cannot distinguish a lost connection from Ctrl-C.
        outcome = self._read_outcome()
        if (status == SSH_FAILURE_STATUS or status < 0) and (outcome is None or outcome.code is Exit.INTERRUPTED):
            raise Stop(Exit.CONNECTION, f"the connection was lost. The partial log is in {self.results}; {location}")
        connection.remove_run(run_directory)
        return status

    def _supervise_agent(self, command: list[str], job: Job) -> int:
        """Ctrl-C must not kill ssh: it closes the agent's input instead, and waits for the agent to exit."""
        process = subprocess.Popen(
            command,
            stdin=subprocess.PIPE,
            stdout=self.request.output,
            preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_IGN),
        )
        assert process.stdin
        try:
            with suppress(KeyboardInterrupt, BrokenPipeError), process.stdin:
                process.stdin.write(json.dumps(asdict(job)).encode() + b"\n")
                process.stdin.flush()
                process.wait()
            return process.wait()
        finally:
            process.terminate()
