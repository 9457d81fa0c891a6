"""`dsv4 check`"""

from typing import Annotated

import typer

from dsv4 import registry
from dsv4.cli.terminal import console, exit_with_error, use_gpu_or_emulator
from dsv4.numerics.errors import measure
from dsv4.registry import OPERATIONS
from dsv4.runtime.executor import executor_for
from dsv4.runtime.self_test import KernelCheckError


def check(
    operations: Annotated[
        list[str] | None, typer.Argument(help=f"Any of {', '.join(OPERATIONS)}. By default, all that the GPU has.")
    ] = None,
) -> None:
    """Run known-answer tests through the kernels, on this machine's GPU or else in the emulator."""
    if unknown_operations := [name for name in operations or () if name not in OPERATIONS]:
        exit_with_error(f"there is no operation {unknown_operations[0]!r}; choose from {', '.join(OPERATIONS)}")
    outcomes = []
    with use_gpu_or_emulator() as device:
        arch = executor_for(device, "device").target.arch
        registry.list_configs(arch)  # Raises UnsupportedGpuError if no operation supports `arch`.
        for operation in operations or OPERATIONS:
            if not operations and not registry.supports(arch, operation):
                console.print(f"skip {operation}: no kernel for {arch}")
                continue
            for name, run_case in OPERATIONS[operation].self_test_cases.items():
                try:
                    errors = measure(*run_case(device))
                    passed, summary = errors.passed, str(errors)
                except KernelCheckError as error:
                    passed, summary = False, str(error)
                outcomes.append(passed)
                console.print(f"{'ok  ' if passed else 'FAIL'} {name}: {summary}")
    if not all(outcomes):
        exit_with_error(f"{outcomes.count(False)} of {len(outcomes)} checks failed")
    console.print(f"All {len(outcomes)} checks passed.")
