"""Case files: safetensors with JSON metadata, so loading one executes no code. docs/bisecting.md has the format."""

import hashlib
import json
import os
import tempfile
from importlib import metadata
from pathlib import Path
from typing import NamedTuple

import torch
from safetensors import safe_open
from safetensors.torch import save_file

from dsv4.checkpoint.files import CheckpointError
from dsv4.checkpoint.reader import Checkpoint
from dsv4.numerics.cases.attention import AttentionCase
from dsv4.numerics.cases.call import Settings, Tensors
from dsv4.numerics.cases.case import CannotJudge, Case, Result, drop_none
from dsv4.numerics.cases.linear import LinearCase

FORMAT = "dsv4-case"
VERSION = 2
SUFFIX = ".safetensors"
CASE_TYPES: dict[str, type[Case]] = {AttentionCase.operation: AttentionCase, LinearCase.operation: LinearCase}


class Record(NamedTuple):
    case: Case
    result: Result | None = None
    """The result that the call returned when it was captured."""
    origin: str = ""
    """The device and library versions of the capture, as free text."""


def describe_origin(device: torch.device) -> str:
    try:
        version = metadata.version("dsv4")
    except metadata.PackageNotFoundError:
        version = "(not installed)"
    device_name = torch.cuda.get_device_name(device) if device.type == "cuda" else "a CPU, emulated"
    return f"{device_name}, dsv4 {version}, torch {torch.__version__}"


def _compute_checksum(tensors: Tensors, description: str) -> str:
    digest = hashlib.sha256(description.encode())
    for name, tensor in sorted(tensors.items()):
        digest.update(f"{name}:{','.join(map(str, tensor.shape))};".encode())
        digest.update(tensor.reshape(-1).view(torch.uint8).numpy().data)
    return digest.hexdigest()


def get_record_tensors(record: Record) -> Tensors:
    out, lse = record.result or (None, None)
    return record.case.serialize()[0] | drop_none({"result.out": out, "result.lse": lse})


def save_case(path: Path, record: Record) -> None:
    """Write the file atomically and with mode 0600, since it holds activations or weights."""
    tensors = {
        name: tensor.detach().cpu().clone(memory_format=torch.contiguous_format)
        for name, tensor in get_record_tensors(record).items()
    }
    call = json.dumps({"operation": record.case.operation, "origin": record.origin, **record.case.serialize()[1]})
    header = {
        "format": FORMAT,
        "version": str(record.case.version),
        "call": call,
        "sha256": _compute_checksum(tensors, call),
    }
    with tempfile.TemporaryDirectory(prefix=".", dir=path.parent) as directory:
        temporary_path = Path(directory, "case.tmp")
        save_file(tensors, temporary_path, header)
        temporary_path.chmod(0o600)
        temporary_path.replace(path)


def _check_header(path: Path, header: dict[str, str]) -> None:
    if header.get("format") != FORMAT:
        raise CannotJudge(f"{path} is a safetensors file, but not a dsv4 case; for model weights, use --checkpoint")
    version = header.get("version", "")
    if not version.isdecimal() or int(version) < 1:
        raise CannotJudge(f"{path} is corrupt: its version is {version!r:.20}")
    if int(version) > VERSION:
        raise CannotJudge(f"{path} is a version {version} case, and this dsv4 reads up to {VERSION}; upgrade dsv4")


def _migrate_settings(settings: Settings) -> Settings:
    """Releases up to 0.2.0 could store backend="mma", the former name of "sm80"."""
    return settings | {"backend": "sm80"} if settings.get("backend") == "mma" else settings


def load_case(path: str | os.PathLike[str]) -> Record:
    """Load a case file onto the CPU and validate it. Raises `CannotJudge` if it is invalid."""
    path = Path(path).expanduser()
    if not path.is_file():
        raise CannotJudge(f"{path} is not a file")
    try:
        if path.suffix == ".json":
            raise CheckpointError(f"{path} is not a safetensors file")
        file = Checkpoint(path)
        header = safe_open(path, "pt").metadata() or {}
        _check_header(path, header)
        tensors = {name: file.read_tensor(name).clone() for name in file.files}
    except CheckpointError as error:
        raise CannotJudge(str(error)) from None
    if _compute_checksum(tensors, header.get("call", "")) != header.get("sha256"):
        raise CannotJudge(f"{path} is corrupt: its contents do not match its checksum")
    try:
        settings = _migrate_settings(dict(json.loads(header["call"])))
        if settings["operation"] not in CASE_TYPES:
            raise CannotJudge(f"{path} is a case of {settings['operation']!r:.40}, which needs a newer dsv4")
        case = CASE_TYPES[settings["operation"]].deserialize(tensors, settings)
    except KeyError as error:
        raise CannotJudge(f"{path} is not a valid case: it lacks {error}") from None
    except (TypeError, ValueError) as error:
        raise CannotJudge(f"{path} is not a valid case: {error}") from None
    result = (
        case.validate_result(Result(tensors["result.out"], tensors.get("result.lse")))
        if "result.out" in tensors
        else None
    )
    return Record(case, result, "".join(filter(str.isprintable, str(settings.get("origin", ""))))[:200])


def list_case_files(path: Path) -> list[Path]:
    """Return the case files in the directory `path`, oldest first, or `[path]` if it is not a directory."""
    if not path.is_dir():
        return [path]
    if paths := sorted(path.glob(f"[!.]*{SUFFIX}")):
        return paths
    raise CannotJudge(f"{path} holds no {SUFFIX} file")
