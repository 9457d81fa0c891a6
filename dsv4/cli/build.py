"""`dsv4 build`"""

import multiprocessing
from concurrent.futures import ProcessPoolExecutor
from itertools import repeat
from pathlib import Path
from typing import Annotated

import torch
import typer
from rich.progress import track

from dsv4 import registry
from dsv4.cli.terminal import console, exit_with_error, progress_console
from dsv4.runtime import cache
from dsv4.runtime.target import get_arch, parse_arch


def build(
    arch: Annotated[str | None, typer.Option(help="Such as sm_90a. By default, this machine's GPU.")] = None,
    out: Annotated[Path | None, typer.Option(file_okay=False, help="By default, the cache in use.")] = None,
    operation: Annotated[list[str] | None, typer.Option(help="Build only this; may be repeated.")] = None,
    jobs: Annotated[int | None, typer.Option(min=1, help="Processes. By default, one for each core.")] = None,
) -> None:
    """Compile every kernel for one architecture. Needs no GPU; the result runs without the compiler."""
    if arch is None and not torch.cuda.is_available():
        exit_with_error("this machine has no GPU, so name the one to build for, as in --arch sm_90a")
    try:
        arch = get_arch(torch.cuda.get_device_capability()) if arch is None else parse_arch(arch)
        configs = registry.list_configs(arch, operation)
    except ValueError as error:
        exit_with_error(error)
    root = (out or cache.cache_dir()).absolute()
    with ProcessPoolExecutor(jobs, mp_context=multiprocessing.get_context("spawn")) as pool:
        entries = pool.map(cache.get, configs, repeat(arch), repeat(root))
        built = list(track(entries, f"Compiling for {arch}", total=len(configs), console=progress_console))
    console.print(f"{len(built)} kernels for {arch} are in {root}. To use them, set DSV4_CACHE_DIR to that directory.")
