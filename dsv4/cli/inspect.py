"""`dsv4 inspect`: lists a checkpoint's linear layers, and reports errors and suspect values."""

import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated

import torch
import typer
from rich.progress import track

from dsv4.checkpoint import nvfp4
from dsv4.checkpoint.files import CheckpointError
from dsv4.checkpoint.reader import Checkpoint
from dsv4.checkpoint.shards import is_numbered_shard
from dsv4.cli.terminal import progress_console

MAX_LISTED_ENTRIES = 300
FUSED_PAIRS = [
    ("w1", "w3"),
    ("wq_a", "wkv"),
    ("gate_proj", "up_proj"),
    ("q_a_proj", "kv_proj"),
    ("q_a_proj", "kv_a_proj_with_mqa"),
    ("q_proj", "k_proj"),
    ("q_proj", "v_proj"),
]
"""Layers that engines fuse into one."""


def _find_suspect_values(layer: nvfp4.StoredLinear, convention: nvfp4.Convention) -> Iterator[str]:
    max_scale_byte = int(layer.weight_scale.view(torch.uint8).max())
    if max_scale_byte == 0:
        yield "every block scale is zero, so every weight is"
    elif layer.global_scale.max() > 1 and max_scale_byte > 0x70:
        yield f"weights reach the thousands; is {convention.global_scale} stored as its inverse?"
    if layer.input_scale is not None and layer.input_scale > 100:
        yield f"inputs are expected to pass 1e5; is {convention.input_scale} stored as its inverse?"
    if layer.bias is not None and not layer.bias.isfinite().all():
        yield "the bias is not finite"


@dataclass
class Findings:
    descriptions: dict[str, str] = field(default_factory=dict)
    global_scales: dict[str, list[float]] = field(default_factory=dict)
    suspect: list[tuple[str, str]] = field(default_factory=list)
    errors: list[str] = field(default_factory=list)

    def examine_files(self, checkpoint: Checkpoint) -> None:
        self.suspect += [
            (path.name, "the index omits this file, so it is ignored") for path in checkpoint.unindexed_files
        ]
        if checkpoint.external_tensors or is_numbered_shard(checkpoint.path):
            self.suspect.append(
                (checkpoint.path.name, "this is one shard of several; inspect the directory to check all")
            )
        try:
            checkpoint.config.check_no_transform()
            if checkpoint.config.is_v4:
                checkpoint.config.check_attention_settings()
        except CheckpointError as error:
            self.errors.append(str(error))

    def examine_layer(self, checkpoint: Checkpoint, prefix: str) -> None:
        convention = nvfp4.detect_format(checkpoint, prefix)
        if isinstance(convention, str):
            name = next(
                name for c in nvfp4.CONVENTIONS if checkpoint.has_tensor(name := nvfp4.join_name(prefix, c.codes))
            )
            if len(shape := checkpoint.read_header(name).shape) > 1:
                self.descriptions[prefix] = f"{convention}, stored as {' x '.join(map(str, shape))}"
            return
        self.descriptions[prefix] = f"NVFP4, {convention.name}, unreadable"
        experts = nvfp4.read_stacked_linears(checkpoint, prefix)
        weight, bias = experts[0].weight, experts[0].bias
        size = f"{len(experts)} experts of " * (len(experts) > 1) + f"{weight.shape[0]} x {2 * weight.shape[1]}"
        inputs = "weight-only" if all(expert.input_scale is None for expert in experts) else "calibrated input scale"
        self.descriptions[prefix] = f"NVFP4, {convention.name}, {size}, {inputs}{', bias' * (bias is not None)}"
        self.global_scales[prefix] = [expert.global_scale.max().item() for expert in experts]
        for index, expert in enumerate(experts):
            name = f"{prefix}.{index}" if len(experts) > 1 else prefix
            self.suspect += [(name, message) for message in _find_suspect_values(expert, convention)]

    def compare_fused_pairs(self) -> None:
        for prefix, scale in self.global_scales.items():
            parent, _, leaf = prefix.rpartition(".")
            for first, second in FUSED_PAIRS:
                if leaf == first and self.global_scales.get(nvfp4.join_name(parent, second), scale) != scale:
                    text = f"its global scale differs from {second}'s; dsv4 fuses them exactly, but vLLM 0.36 keeps one"
                    self.suspect.append((prefix, text))


def _merge_entries(entries: list[tuple[str, str]], list_all: bool) -> list[tuple[str, str]]:
    """Merge entries that differ only by the numbers in their names."""
    if list_all or len(entries) <= MAX_LISTED_ENTRIES:
        return entries
    groups = defaultdict(list)
    for name, text in entries:
        groups[re.sub(r"(?<=\.)\d+(?=\.|$)", "*", name), text].append(name)
    return [(f"{key} ({len(names)})" if names[1:] else names[0], text) for (key, text), names in groups.items()]


def _print_line(line: str, err: bool = False) -> None:
    """Names come from the file, so their control characters must not reach the terminal."""
    typer.echo("".join(c if c.isprintable() else ascii(c)[1:-1] for c in line), err=err)


def inspect(
    path: Annotated[Path, typer.Argument(help="A checkpoint directory, or one .safetensors file or index.")],
    list_all: Annotated[bool, typer.Option("--all", help="List every layer, even of a large model.")] = False,
) -> None:
    """List a checkpoint's linear layers and anything suspect. Exits with 1 if it is incomplete or cannot load."""
    findings = Findings()
    try:
        checkpoint = Checkpoint(path)
    except CheckpointError as error:
        _print_line(f"error: {error}", err=True)
        raise typer.Exit(1) from None
    findings.examine_files(checkpoint)
    prefixes = sorted(
        nvfp4.list_layer_prefixes(checkpoint), key=lambda name: re.sub(r"\d+", lambda n: n[0].zfill(9), name)
    )
    quiet = not progress_console.is_terminal
    for prefix in track(prefixes, "Reading scales", console=progress_console, transient=True, disable=quiet):
        try:
            findings.examine_layer(checkpoint, prefix)
        except CheckpointError as error:
            findings.errors.append(str(error))
    findings.compare_fused_pairs()

    listed = _merge_entries(list(findings.descriptions.items()), list_all)
    width = max((len(name) for name, _ in listed), default=0)
    for name, description in listed:
        _print_line(f"{name:{width}}  {description}")
    for name, message in _merge_entries(findings.suspect, list_all):
        _print_line(f"suspect: {name}: {message}")
    for message in findings.errors[: None if list_all else MAX_LISTED_ENTRIES]:
        _print_line(f"error: {message}", err=True)
    counts = len(findings.descriptions), len(findings.global_scales), len(findings.suspect), len(findings.errors)
    _print_line("layers: {}, readable NVFP4: {}, suspect: {}, errors: {}".format(*counts))
    if findings.errors:
        raise typer.Exit(1)
