"""Opens the JSON and safetensors files of a checkpoint, and names the cause when one is unreadable."""

import json
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open

_LFS_PREFIX = b"version https://git-lfs"


class CheckpointError(ValueError):
    """A checkpoint is unreadable, incomplete or inconsistent, or lacks a requested tensor."""


def read_bytes(path: Path, byte_count: int = -1) -> bytes:
    """Read a regular file, or its first `byte_count` bytes. A Git LFS pointer raises."""
    try:
        if not path.exists():
            cause = f"a dangling symlink to {path.readlink()}" if path.is_symlink() else "missing"
            raise CheckpointError(f"{path} is {cause}")
        if not path.is_file():
            raise CheckpointError(f"{path} is {'a directory' if path.is_dir() else 'a special file'}; expected a file")
        with path.open("rb") as file:
            content = file.read(byte_count)
    except OSError as error:
        raise CheckpointError(f"{path} is unreadable: {error.strerror}") from error
    if content.startswith(_LFS_PREFIX):
        raise CheckpointError(f"{path} is a Git LFS pointer; fetch the real file with `git lfs pull`")
    return content


def _build_object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    result = dict(pairs)
    if len(result) < len(pairs):
        for key, value in pairs:
            if value != result[key]:
                raise ValueError(f"duplicate key {key!r} has the values {value!r} and {result[key]!r}")
    return result


def parse_json_object(path: Path, content: bytes) -> dict[str, Any]:
    """Parse `content`, which was read from `path`, in any Unicode encoding."""
    if not content.strip():
        raise CheckpointError(f"{path} is empty; expected a JSON object")
    try:
        result = json.loads(content, object_pairs_hook=_build_object)
    except (ValueError, RecursionError) as error:
        raise CheckpointError(f"{path} is not valid JSON: {error}") from error
    if not isinstance(result, dict):
        raise CheckpointError(f"{path} holds {result!r:.40}; expected a JSON object")
    return result


def _describe_truncation(path: Path) -> str | None:
    """Return where a safetensors file is truncated, which safetensors does not report, or None if it is not."""
    file_size = path.stat().st_size
    with path.open("rb") as file:
        prefix = file.read(9)
        if prefix[8:] not in (b"{", b""):
            return None
        data_offset = 8 + int.from_bytes(prefix[:8], "little")
        if data_offset > file_size:
            return f"is truncated: it ends at byte {file_size}, inside its header"
        try:
            entries = json.loads(b"{" + file.read(max(data_offset - 9, 0)))
            entries.pop("__metadata__", None)
            ends = [(data_offset + entry["data_offsets"][1], name) for name, entry in entries.items()]
        except (ValueError, LookupError, TypeError):
            return None
    if truncated := sorted(end for end in ends if end[0] > file_size):
        return f"is truncated: it ends at byte {file_size} of {truncated[-1][0]}, inside tensor {truncated[0][1]}"
    return None


def open_safetensors(path: Path, framework: str = "pt") -> Any:
    """Open `path`. safetensors checks that its header accounts for exactly the size of the file."""
    read_bytes(path, len(_LFS_PREFIX))
    try:
        return safe_open(path, framework)
    except SafetensorError as error:
        raise CheckpointError(
            f"{path} {_describe_truncation(path) or f'is not a safetensors file: {error}'}"
        ) from error
    except OSError as error:
        raise CheckpointError(f"{path} is unreadable: {error}") from error


def list_tensor_names(path: Path) -> list[str]:
    # The "pt" framework would also create a writable private mapping of the whole file.
    return open_safetensors(path, "numpy").keys()
