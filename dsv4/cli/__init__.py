"""The `dsv4` command: one module for each subcommand."""

from typing import Annotated

import typer

from dsv4 import __version__
from dsv4.cli.bench import bench_app
from dsv4.cli.bisect import bisect
from dsv4.cli.build import build
from dsv4.cli.check import check
from dsv4.cli.demo import demo
from dsv4.cli.inspect import inspect
from dsv4.cli.terminal import report_user_errors

app = typer.Typer(help="CuTe DSL kernels for DeepSeek-V4 inference.", no_args_is_help=True, add_completion=False)


def _print_version(is_requested: bool) -> None:
    if is_requested:
        typer.echo(f"dsv4 {__version__}")
        raise typer.Exit


@app.callback()
def _parse_global_options(
    version: Annotated[bool, typer.Option("--version", callback=_print_version, help="Print the version.")] = False,
) -> None:
    pass


for command in (
    demo,
    check,
    build,
    inspect,
    bisect,
):
    app.command()(report_user_errors(command))
app.add_typer(bench_app)
