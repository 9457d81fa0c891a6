"""What the commands share: output, failures, and the device that they run on."""

import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NoReturn

import torch
import typer
from rich.console import Console

from dsv4.numerics.cases.call import select_device
from dsv4.runtime.self_test import KernelCheckError
from dsv4.runtime.target import UnsupportedGpuError
from dsv4.runtime.toolchain import ToolchainError

console = Console(markup=False, highlight=False, soft_wrap=True)
progress_console = Console(stderr=True)


def exit_with_error(message: object) -> NoReturn:
    typer.echo(f"dsv4: {message}", err=True)
    raise typer.Exit(1)


def report_user_errors(command: Callable[..., None]) -> Callable[..., None]:
    """Report errors that the user can fix as a message, not a traceback."""

    @functools.wraps(command)
    def run(*args: Any, **kwargs: Any) -> None:
        try:
            command(*args, **kwargs)
        except (ToolchainError, UnsupportedGpuError, KernelCheckError, OSError) as error:
            exit_with_error(error)

    return run


@contextmanager
def use_gpu_or_emulator() -> Iterator[torch.device]:
    """Yield this machine's GPU, or else the CPU with the emulator installed, and print which."""
    with select_device(None) as (device, name):
        console.print(f"Running on {name}." if device == "cuda" else f"No GPU found: running small sizes on {name}.")
        yield torch.device(device)
