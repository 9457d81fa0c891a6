"""Captures calls as case files, and replays them."""

import logging
import math
import os
import secrets
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch

from dsv4.numerics.cases.attention import AttentionCase
from dsv4.numerics.cases.call import Implementation, select_device
from dsv4.numerics.cases.case import Result, UnsupportedCallError, load_implementation
from dsv4.numerics.cases.files import (
    CASE_TYPES,
    SUFFIX,
    Record,
    describe_origin,
    get_record_tensors,
    load_case,
    save_case,
)
from dsv4.numerics.cases.linear import LinearCase
from dsv4.numerics.diagnosis.comparison import Comparison, compare_results
from dsv4.numerics.errors import Errors
from dsv4.runtime.observers import observers

_log = logging.getLogger("dsv4")


def _build_record(operation: str, arguments: dict[str, Any], result: Any) -> Record:
    if operation == LinearCase.operation:
        linear = LinearCase.from_call(arguments["layer"], arguments["x"])
        return Record(linear, Result(result.reshape(linear.out_shape)), describe_origin(result.device))
    out, lse = result
    case = AttentionCase.from_call(**arguments)
    # A case stores LSE -inf for a token without keys. A value other than `empty_lse` is kept, and fails comparison.
    has_keys = torch.cat([keys.valid for keys in case.lists], 1).any(1, keepdim=True)
    is_empty_lse = lse.isclose(lse.new_tensor(arguments["empty_lse"]), rtol=0, atol=0, equal_nan=True)
    return Record(case, Result(out, lse.masked_fill(is_empty_lse & ~has_keys, -math.inf)), describe_origin(out.device))


@dataclass
class Recorder:
    """The observer that implements `capture`, whose docstring describes the fields."""

    directory: Path
    limit: int = 100
    skip: int = 0
    only_bad: bool = False
    operation: str | None = None
    megabytes: int = 2048
    files: list[Path] = field(default_factory=list)

    def __post_init__(self) -> None:
        for name in ("limit", "skip", "megabytes"):
            if not isinstance(getattr(self, name), int) or getattr(self, name) < 0:
                raise ValueError(f"{name} is {getattr(self, name)!r}, but must be a non-negative integer")
        if self.operation not in (None, *CASE_TYPES):
            raise ValueError(f"operation is {self.operation!r}, but must be one of {', '.join(CASE_TYPES)}")
        self.directory.mkdir(parents=True, exist_ok=True)
        self._lock = threading.Lock()
        self._call_count = self._byte_count = 0
        self._stopped = self.limit == 0
        self._logged_messages: set[str] = set()

    def _warn_once(self, message: str) -> None:
        if message not in self._logged_messages:
            self._logged_messages.add(message)
            _log.warning("dsv4 capture: %s", message)

    def __call__(self, operation: str, arguments: dict[str, Any], result: Any) -> None:
        if self._stopped or operation not in CASE_TYPES or self.operation not in (None, operation):
            return
        out = result if isinstance(result, torch.Tensor) else result[0]
        if out.is_cuda and torch.cuda.is_current_stream_capturing():
            self._warn_once("calls inside CUDA graphs cannot be saved; with vLLM, pass --enforce-eager")
        elif out.numel():
            with self._lock, torch.no_grad():
                self._call_count += 1
                try:
                    if self._call_count > self.skip and not self._stopped:
                        self._save_record(_build_record(operation, arguments, result))
                except UnsupportedCallError as reason:
                    self._warn_once(str(reason))
                except Exception as error:  # A full disk or GPU OOM must not fail the observed call.
                    self._stop_recording(f"{type(error).__name__}: {error}")

    def _save_record(self, record: Record) -> None:
        case, result, _ = record
        assert result is not None
        if self.only_bad and compare_results(result, case.expected).passed:
            return
        self._byte_count += sum(tensor.nbytes for tensor in get_record_tensors(record).values())
        if self._byte_count > self.megabytes << 20:
            return self._stop_recording(f"the next case would exceed megabytes={self.megabytes}")
        name = f"{time.strftime('%Y%m%d-%H%M%S')}-{self._call_count:06}-{case.operation}-{secrets.token_hex(3)}{SUFFIX}"
        save_case(self.directory / name, record)
        self.files.append(self.directory / name)
        if len(self.files) >= self.limit:
            self._stop_recording(f"reached limit={self.limit}")

    def _stop_recording(self, reason: str) -> None:
        self._stopped = True
        self._warn_once(f"stopped after {len(self.files)} cases in {self.directory}: {reason}")


@contextmanager
def capture(
    folder: str | os.PathLike[str],
    *,
    limit: int = Recorder.limit,
    skip: int = 0,
    only_bad: bool = False,
    operation: str | None = None,
    megabytes: int = Recorder.megabytes,
) -> Iterator[list[Path]]:
    """Save each sparse attention or linear call in this context, for `dsv4 bisect`. Yields the list of saved files.

    Args:
        folder: the output directory, created if missing. No file in it is overwritten.
        limit: the maximum number of cases to save.
        skip: the number of initial calls to skip.
        only_bad: compare every call with float64, and save only those that exceed the tolerance or are not finite.
        operation: "sparse_attention" or "Nvfp4Linear", to capture only that operation.
        megabytes: the maximum total size of the saved tensors.
    """
    recorder = Recorder(Path(folder).expanduser().absolute(), limit, skip, only_bad, operation, megabytes)
    observers.append(recorder)
    try:
        yield recorder.files
    finally:
        observers[:] = [observer for observer in observers if observer is not recorder]


def capture_from_environment() -> None:
    """Capture into $DSV4_CAPTURE until the process exits. DSV4_CAPTURE_<NAME> sets the argument <name> of `capture`."""
    options: dict[str, Any] = {"operation": os.environ.get("DSV4_CAPTURE_OPERATION") or None}
    for name in ("limit", "skip", "only_bad", "megabytes"):
        variable = f"DSV4_CAPTURE_{name.upper()}"
        if text := os.environ.get(variable, "").strip():
            if not text.isdecimal():
                raise ValueError(
                    f"{variable} is {text!r}, but must be {'0 or 1' if name == 'only_bad' else 'an integer'}"
                )
            options[name] = int(text)
    observers.append(Recorder(Path(os.environ["DSV4_CAPTURE"]).expanduser().absolute(), **options))


def replay(
    path: str | os.PathLike[str], impl: str | Implementation | None = None, emulate: str | None = None
) -> Errors:
    """Run a saved case on the GPU, or in the emulator if there is none, and return its errors against float64.

    Args:
        path: the case file.
        impl: a function, or its name as "module:function"; by default dsv4's own.
        emulate: an architecture to emulate even if there is a GPU.
    """
    case = load_case(path).case
    with select_device(emulate) as (device, _):
        case = case.to(device)
        implementation = impl if callable(impl) else load_implementation(impl or case.implementation)
        return Comparison(case, case.run_kernel(implementation)).errors
