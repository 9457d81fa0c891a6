"""Decides which host memory a launch may touch.

A tensor argument allows the bytes from its first element to its last. So does a tensor that was wrapped for the DSL, or
whose `data_ptr()` was taken, if a parameter points into it. Any other parameter that points into a live CPU tensor
allows that tensor's whole storage.
"""

import gc
import weakref
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple
from unittest import mock

import numpy as np
import torch

from dsv4.emulator.launch import Launch
from dsv4.emulator.memory import GlobalMemory, Span

_data_ptr = torch.Tensor.data_ptr


class Buffer(NamedTuple):
    span: Span
    storage: weakref.ref

    @classmethod
    def from_tensor(cls, tensor: torch.Tensor, name: str = "a tensor") -> "Buffer":
        last = sum((extent - 1) * stride for extent, stride in zip(tensor.shape, tensor.stride(), strict=True))
        start, size = _data_ptr(tensor), (last + 1) * tensor.element_size() if tensor.numel() else 0
        name = f"{name} ({str(tensor.dtype).removeprefix('torch.')} {list(tensor.shape)})"
        return cls(Span(start, start + size, name), weakref.ref(tensor.untyped_storage()))


def _is_host_memory(tensor: torch.Tensor) -> bool:
    return type(tensor) in (torch.Tensor, torch.nn.Parameter) and tensor.is_cpu and torch._C._has_storage(tensor)


def _contains_any(span: Span, addresses: set[int]) -> bool:
    return any(span.start <= address < span.end for address in addresses)


def _find_unmapped(addresses: set[int], buffers: list[Buffer]) -> set[int]:
    return {address for address in addresses if not any(_contains_any(buffer.span, {address}) for buffer in buffers)}


class Buffers:
    def __init__(self) -> None:
        self._pointed_to: deque[Buffer] = deque(maxlen=256)
        self._wrapped: weakref.WeakKeyDictionary[object, Buffer] = weakref.WeakKeyDictionary()
        self._storages: weakref.WeakSet[torch.UntypedStorage] = weakref.WeakSet()
        self._last_written: list[Buffer] = []

    def expose_while_alive(self, wrapper: object, tensor: torch.Tensor) -> None:
        self._wrapped[wrapper] = Buffer.from_tensor(tensor)

    @contextmanager
    def track_data_pointers(self) -> Iterator[None]:
        previous = torch.Tensor.data_ptr

        def record_data_ptr(tensor: torch.Tensor) -> int:
            if _is_host_memory(tensor):
                self._pointed_to.append(Buffer.from_tensor(tensor))
            return previous(tensor)

        with mock.patch.object(torch.Tensor, "data_ptr", record_data_ptr):
            yield

    def take_exposed(self) -> list[Buffer]:
        """Return the tensors that the current call may reference by address, and clear the `data_ptr()` record."""
        exposed = [buffer for buffer in (*self._pointed_to, *self._wrapped.values()) if buffer.storage() is not None]
        self._pointed_to.clear()
        return exposed

    @contextmanager
    def open_global_memory(
        self, launch: Launch, arguments: list[Buffer], exposed: list[Buffer], check: bool
    ) -> Iterator[GlobalMemory]:
        words = {int(word) for data in launch.parameters for word in np.frombuffer(data, np.uint64, len(data) // 8)}
        unmapped = _find_unmapped({word for word in words if word >> 20}, arguments)
        buffers = arguments + [buffer for buffer in exposed if _contains_any(buffer.span, unmapped)]
        spans, unmapped = [buffer.span for buffer in buffers], _find_unmapped(unmapped, buffers)
        pending_writes = (
            [buffer.span for buffer in self._last_written if buffer.storage() is not None] if check else None
        )
        memory = GlobalMemory(
            spans + self._find_known_storages(unmapped), lambda: self._search_storages(unmapped), pending_writes
        )
        yield memory
        starts = {span.start for span in memory.written}
        self._last_written = [buffer for buffer in buffers if buffer.span.start in starts]

    def _find_known_storages(self, addresses: set[int]) -> list[Span]:
        spans = (
            Span(storage.data_ptr(), storage.data_ptr() + storage.nbytes(), "a storage") for storage in self._storages
        )
        return [span for span in spans if _contains_any(span, addresses)]

    def _search_storages(self, addresses: set[int]) -> list[Span]:
        if addresses:
            tensors = (obj for obj in gc.get_objects() if type(obj) in (torch.Tensor, torch.nn.Parameter))
            self._storages.update(tensor.untyped_storage() for tensor in tensors if _is_host_memory(tensor))
        return self._find_known_storages(addresses)
