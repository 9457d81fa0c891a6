"""Reads tensors by name from a safetensors checkpoint."""

import os
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors import SafetensorError

from dsv4.checkpoint import shards
from dsv4.checkpoint.config import ModelConfig
from dsv4.checkpoint.files import CheckpointError, open_safetensors


class TensorHeader(NamedTuple):
    dtype: str
    """As safetensors spells it: "U8", "F8_E4M3", "BF16"."""
    shape: list[int]


class Checkpoint:
    """A directory of .safetensors files, with or without an index, or one such file or index.

    The constructor reads the header of every shard, and raises CheckpointError unless they are complete and agree.
    """

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = Path(path).expanduser()
        if not os.path.lexists(self.path):
            raise CheckpointError(f"{self.path} does not exist; expected a local directory or .safetensors file")
        self.directory = self.path if self.path.is_dir() else self.path.parent
        self.files: shards.WeightMap
        """The shard of each tensor."""
        self.unindexed_files: list[Path] = []
        """The .safetensors files that the directory's index omits, and that are unrelated to its tensors."""
        self.external_tensors: shards.WeightMap = {}
        """If `path` is one shard of several, the tensors that it lacks."""
        self._handles: dict[Path, Any] = {}
        if self.path.is_dir():
            self.files, self.unindexed_files = shards.read_directory(self.path)
        elif self.path.suffix == ".json":
            self.files = shards.read_index(self.path)
        else:
            self.files = shards.read_shard(self.path)
            siblings = shards.find_sibling_tensors(self.path)
            self.external_tensors = {name: shard for name, shard in siblings.items() if name not in self.files}

    @cached_property
    def config(self) -> ModelConfig:
        return ModelConfig(self.directory / "config.json")

    def has_tensor(self, name: str) -> bool:
        """Raises for a tensor of another shard, so that an optional one such as a bias is never omitted silently."""
        if name in self.external_tensors:
            raise CheckpointError(
                f"{self.path} lacks {name}, which belongs to {self.external_tensors[name]}; load the whole directory"
            )
        return name in self.files

    def has_prefix(self, prefix: str) -> bool:
        """Whether any tensor name of the model starts with `prefix`, also in other shards."""
        return any(name.startswith(prefix) for names in (self.files, self.external_tensors) for name in names)

    def _call_handle(self, method: str, name: str) -> Any:
        if not self.has_tensor(name):
            raise CheckpointError(f"{self.path} has no tensor {name}")
        if (shard := self.files[name]) not in self._handles:
            self._handles[shard] = open_safetensors(shard)
        try:
            return getattr(self._handles[shard], method)(name)
        except SafetensorError as error:
            raise CheckpointError(f"cannot read {name} from {shard}: {error}") from error

    def read_header(self, name: str) -> TensorHeader:
        tensor_slice = self._call_handle("get_slice", name)
        return TensorHeader(tensor_slice.get_dtype(), tensor_slice.get_shape())

    def read_tensor(self, name: str) -> torch.Tensor:
        """Return a CPU tensor. It may be a memory map of the shard, so copy what has to outlive the file."""
        return self._call_handle("get_tensor", name)

    def describe_tensor(self, name: str) -> str:
        """Return the tensor's name and shard, for error messages."""
        return f"{name} in {self.files[name]}"


def open_checkpoint(source: str | os.PathLike[str] | Checkpoint) -> Checkpoint:
    return source if isinstance(source, Checkpoint) else Checkpoint(source)
