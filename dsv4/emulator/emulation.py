"""`emulate`, and the executor that it installs."""

import importlib
import json
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import cache, partial
from itertools import starmap
from pathlib import Path
from typing import Any, cast

import torch
from torch.utils._pytree import tree_map_only

from dsv4.emulator import grid
from dsv4.emulator.buffers import Buffer, Buffers
from dsv4.emulator.capture import Module, view_as_cuda
from dsv4.emulator.faults import KernelFault, Unsupported
from dsv4.emulator.launch import DEVICES, Launch, Options
from dsv4.emulator.memory import GlobalMemory
from dsv4.runtime import cache as disk
from dsv4.runtime import toolchain
from dsv4.runtime.config import KernelConfig
from dsv4.runtime.executor import Kernel, install_cpu_executor
from dsv4.runtime.target import Target, parse_arch


@cache
def _load_module(config: Any, arch: str) -> Module:
    entry = disk.get(config, arch)
    return Module(entry.file(".o"), entry.file(".ptx").read_text(), str(entry.file(".ptx")), DEVICES[arch])


@cache
def load_validated_forms() -> frozenset[str]:
    """Return the tcgen05 and TMA forms that third-party kernels, known to work on Blackwell, have validated."""
    return frozenset(json.loads(Path(__file__).with_name("validated_forms.json").read_text()))


class Emulation:
    """An emulated GPU, and a record of what has run on it."""

    def __init__(self, arch: str, options: Options) -> None:
        self.target = Target(arch, options.device.sm_count)
        self.options = options
        self.buffers = Buffers()
        self.building = False  # one of dsv4's own kernels, for the disk cache
        self.launches: list[Launch] = []
        self.instructions = 0  # each counted once for a warp
        self.forms: set[str] = set()  # of tcgen05 and TMA instructions
        self.read_early: set[str] = set()  # the buffers that launches read before their griddepcontrol.wait

    def kernel(self, config: KernelConfig) -> Kernel:
        module = self.load_module(config)
        return lambda *args: self.call_host_code(module, module.functions[disk.SYMBOL], args, {}, validated_only=True)

    def load_module(self, config: KernelConfig) -> Module:
        self.building = True
        try:
            return _load_module(cast(Hashable, config), self.target.arch)
        finally:
            self.building = False

    def call_host_code(
        self, module: Module, function: Callable, args: Sequence, kwargs: dict[str, Any], validated_only: bool = False
    ) -> Any:
        """Call host code of `module`, then run the launches that it made."""
        arguments: list[Buffer] = []

        def register_tensor(tensor: torch.Tensor, name: str) -> Any:
            arguments.append(Buffer.from_tensor(tensor, f"argument {name}"))
            return view_as_cuda(tensor) if module.takes_tvm_ffi else tensor

        def convert_argument(name: object, value: Any) -> Any:
            return tree_map_only(torch.Tensor, partial(register_tensor, name=str(name)), value)

        with module.record_launches() as launches:
            result = function(
                *starmap(convert_argument, enumerate(args)), **{k: convert_argument(k, v) for k, v in kwargs.items()}
            )
        exposed = self.buffers.take_exposed()
        for launch in launches:
            with self.buffers.open_global_memory(launch, arguments, exposed, self.options.check) as memory:
                forms = self._run_launch(module, launch, memory)
            if validated_only and self.target.arch == "sm_100a" and (unknown := forms - load_validated_forms()):
                raise Unsupported(f"no third-party kernel has validated these forms: {'; '.join(sorted(unknown))}")
        return result

    def _run_launch(self, module: Module, launch: Launch, memory: GlobalMemory) -> set[str]:
        self.launches.append(launch)
        try:
            finished = grid.run_launch(module.programs[launch.kernel], launch, memory, self.options)
        except KernelFault as fault:
            fault.ptx = module.ptx
            raise
        self.instructions += finished.instructions
        self.forms |= finished.forms
        self.read_early |= {span.name for span in memory.read_early}
        return finished.forms


@contextmanager
def _redirect_dsl_on_import(emulation: Emulation) -> Iterator[None]:
    """Redirect the DSL as soon as anything imports it. That takes seconds, and cached kernels never need it."""
    is_open = True

    def enter_redirection(_: object) -> None:
        if is_open:
            stack.enter_context(importlib.import_module("dsv4.emulator.dsl").redirect_dsl(emulation))

    with ExitStack() as stack:
        if toolchain.get_compiler_version() is not None:
            importlib.import_module("wrapt").register_post_import_hook(enter_redirection, "cutlass")
        try:
            yield
        finally:
            is_open = False


@contextmanager
def emulate(
    arch: str,
    *,
    seed: int = 0,
    sm_count: int | None = None,
    clusters: Sequence[int] | Callable[[int], Iterable[int]] | None = None,
    check: bool = True,
    strict: bool = False,
    budget: int = 20_000_000,
) -> Iterator[Emulation]:
    """Inside this block, dsv4's functions take CPU tensors and run the kernels compiled for `arch` on them.

    Args:
        arch: "sm_80", "sm_90a" or "sm_100a", in any spelling such as "sm_90", "SM_90A", "90" or "9.0".
        seed: seeds the order in which warps, copies and MMAs are scheduled.
        sm_count: the SMs that the device reports; by default those of an A100, H100 or B200.
        clusters: run only these clusters of each launch, counted with x fastest and from the end if negative.
            A function is given the launch's number of clusters. Without clusters, each CTA counts as one.
        check: look for races and for uninitialized memory that reaches a result.
        strict: also require the fences and waits that the PTX manual specifies, but working kernels omit.
        budget: the most warp instructions that one cluster may run.

    A faulty kernel raises a `KernelFault`.
    """
    arch = parse_arch(arch)
    if arch not in DEVICES:
        raise ValueError(f"arch is {arch!r}, but the emulator runs only {', '.join(DEVICES)}")
    if sm_count is not None and sm_count < 1:
        raise ValueError(f"sm_count is {sm_count}, but must be at least 1")
    device = DEVICES[arch]._replace(sm_count=sm_count or DEVICES[arch].sm_count)
    emulation = Emulation(arch, Options(device, seed, check, strict, budget, clusters))
    with install_cpu_executor(emulation), emulation.buffers.track_data_pointers(), _redirect_dsl_on_import(emulation):
        yield emulation
