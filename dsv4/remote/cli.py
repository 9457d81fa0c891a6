"""The `fire_b200_test` command."""

import os
import subprocess
import sys
from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from dsv4.remote import settings, tree
from dsv4.remote.connection import Connection, get_project_name
from dsv4.remote.fire import Request, Run
from dsv4.remote.host.job import Exit, Stop
from dsv4.runtime.target import parse_arch

app = typer.Typer(add_completion=False)
_MAX_LISTED_FILES = 50
SanitizerTool = StrEnum("SanitizerTool", ["memcheck", "racecheck", "synccheck", "initcheck"])


def _parse_variables(assignments: list[str]) -> dict[str, str]:
    parts = [assignment.partition("=") for assignment in assignments]
    if not all(name and equals for name, equals, _ in parts):
        raise Stop(Exit.USAGE, "--env takes NAME=VALUE")
    return {name: value for name, _, value in parts}


def _parse_emulated_arch(arch: str | None) -> str | None:
    try:
        return None if arch is None else parse_arch(arch)
    except ValueError as error:
        raise Stop(Exit.USAGE, f"--emulate: {error}") from None


def _print_message(message: str) -> None:
    typer.echo(f"[fire] {message}", err=True)


def _print_omitted_files(paths: list[Path]) -> None:
    names = ", ".join(repr(str(path)) for path in paths[:_MAX_LISTED_FILES])
    if len(paths) > _MAX_LISTED_FILES:
        names += f" and {len(paths) - _MAX_LISTED_FILES} more, which --dry-run lists"
    if paths:
        _print_message(f"left out untracked files (`git add` or --send includes one): {names}")


def _remove_host_files(run_settings: settings.Settings, all_projects: bool, dry_run: bool) -> None:
    root = tree.find_root(Path.cwd().resolve())
    if root is None and not all_projects:
        raise Stop(Exit.USAGE, f"--clean needs a git repository, but {Path.cwd()} is not in one; see --clean-all")
    project_name = get_project_name(root) if root and not all_projects else None
    if dry_run:
        typer.echo(f"would remove {project_name or 'every project directory'} from {run_settings.folder} on the host")
        return
    connection = Connection(run_settings)
    paths = connection.remove_projects(project_name)
    _print_message(f"removed {', '.join(paths) or 'nothing'} from {connection.host}")


@app.command(no_args_is_help=True)
def fire_b200_test(
    target: Annotated[str | None, Argument(help="A script, or a file, directory or FILE::TEST for pytest.")] = None,
    arguments: Annotated[list[str] | None, Argument(help="For the target; put -- before them.")] = None,
    module: Annotated[bool, Option("--module", "-m", help="The target is a module, as for python -m.")] = False,
    host: Annotated[str | None, Option(help="As you would give it to ssh.")] = None,
    python: Annotated[str | None, Option(help="The host's interpreter.", show_default="python3")] = None,
    arch: Annotated[str | None, Option(help="The architecture to expect, or any.", show_default="sm_100a")] = None,
    gpu: Annotated[int | None, Option(min=0, help="The GPU index.", show_default="the first free one")] = None,
    timeout: Annotated[float | None, Option(help="Seconds, not counting the queue.", show_default="1800")] = None,
    setup: Annotated[bool, Option("--setup", help="Build an environment there, which later runs reuse.")] = False,
    prebuilt: Annotated[bool, Option("--prebuilt", help="Compile the kernels here and send them.")] = False,
    operation: Annotated[list[str] | None, Option(help="Prebuild only this; may be repeated.")] = None,
    sanitize: Annotated[bool, Option("--sanitize", help="Run under compute-sanitizer.")] = False,
    sanitizer_tool: Annotated[SanitizerTool | None, Option(help="Implies --sanitize.", show_default="memcheck")] = None,
    send: Annotated[list[Path] | None, Option(help="An untracked path to send too; may be repeated.")] = None,
    env: Annotated[list[str] | None, Option(metavar="NAME=VALUE", help="For the run; may be repeated.")] = None,
    results: Annotated[Path | None, Option(help="Gets a directory for each run.", show_default="fire-results")] = None,
    remote_directory: Annotated[
        str | None, Option("--folder", help="The storage directory on the host.", show_default="~/.cache/dsv4-fire")
    ] = None,
    ssh_config: Annotated[str | None, Option(help="Passed to ssh as -F.")] = None,
    local: Annotated[bool, Option("--local", help="Run in place, on this machine's GPU.")] = False,
    emulate: Annotated[str | None, Option(metavar="ARCH", help="Run in place, in the CPU emulator.")] = None,
    clean: Annotated[
        bool, Option("--clean", help="Delete this repository's files from the host, after any run.")
    ] = False,
    clean_all: Annotated[bool, Option("--clean-all", help="Like --clean, for every repository.")] = False,
    dry_run: Annotated[bool, Option("--dry-run", help="Only print what would be sent and run.")] = False,
) -> None:
    """Run a script or a pytest target on a GPU host, with this working tree, through your own ssh and rsync.

    Exit codes: 0 passed, 1 failed, 2 usage, 3 host not ready, 5 no test ran, 124 timeout, 130 Ctrl-C, 255 connection.
    """
    code = Exit.PASSED
    try:
        emulate, clean = _parse_emulated_arch(emulate), clean or clean_all
        if (host or clean) and (local or emulate):
            raise Stop(
                Exit.USAGE, "--local and --emulate use no host, so they cannot be combined with --host or --clean"
            )
        if local or emulate:
            python = python or sys.executable
        flags = {"host": host, "python": python, "arch": arch, "gpu": gpu, "timeout": timeout}
        run_settings = settings.load(**flags, folder=remote_directory, ssh_config=ssh_config)
        if target is None:
            if not clean:
                raise Stop(Exit.USAGE, "TARGET is required, except with --clean or --clean-all")
            _remove_host_files(run_settings, clean_all, dry_run)
            return
        request = Request(
            target,
            arguments or (),
            module=module,
            send=send or (),
            environment=_parse_variables(env or []),
            local=local,
            emulate=emulate,
            setup=setup,
            prebuilt=prebuilt,
            operations=operation or (),
            sanitizer=sanitizer_tool or ("memcheck" if sanitize else None),
            results=results,
        )
        run = Run(request, run_settings)
        if dry_run:
            typer.echo(os.fsencode("\n".join(f"would {line}" for line in run.describe_steps())))
        else:
            _print_omitted_files(run.files.omitted)
            code, message, results_directory = run.execute()
            _print_message(f"{message}; results are in {results_directory}")
        if clean:
            _remove_host_files(run_settings, clean_all, dry_run)
    except Stop as stop:
        _print_message(str(stop))
        code = code or stop.code  # a failed run's exit code takes precedence over a failed --clean
    except subprocess.CalledProcessError as error:
        _print_message(f"git failed: {os.fsdecode(error.stderr).strip()}")
        code = Exit.USAGE
    except OSError as error:
        _print_message(str(error))
        code = Exit.USAGE
    except KeyboardInterrupt:
        _print_message("interrupted")
        code = Exit.INTERRUPTED
    raise typer.Exit(code)
