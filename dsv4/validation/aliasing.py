"""Detects outputs that share memory with other arguments. Disjoint views of one buffer pass, also when interleaved."""

from collections.abc import Collection, Sequence
from functools import lru_cache
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np
import torch

MAX_SOLVER_STEPS = 100_000
"""Bounds the time of `np.shares_memory`, whose problem is NP-complete. Slices of one tensor need a few steps."""

get_address = torch.Tensor.data_ptr


class OverlapError(ValueError):
    """An output shares memory with another argument. Nothing has been written."""


class MemoryLayout(NamedTuple):
    """The bytes of a non-empty tensor, relative to its address."""

    shape: tuple[int, ...]
    byte_strides: tuple[int, ...]
    element_size: int

    @classmethod
    def from_tensor(cls, tensor: torch.Tensor) -> "MemoryLayout":
        element_size = tensor.element_size()
        pairs = zip(tensor.shape, tensor.stride(), strict=True)
        byte_strides = tuple(stride * element_size if size > 1 else 0 for size, stride in pairs)
        return cls(tuple(tensor.shape), byte_strides, element_size)

    @property
    def byte_span(self) -> int:
        """The distance from the first byte to the end of the last."""
        pairs = zip(self.shape, self.byte_strides, strict=True)
        return self.element_size + sum((size - 1) * stride for size, stride in pairs)

    def make_array(self, address: int) -> np.ndarray:
        """An array for address arithmetic only. Its elements must never be read."""
        interface = {"shape": self.shape, "strides": self.byte_strides, "typestr": f"|V{self.element_size}"}
        return np.asarray(SimpleNamespace(__array_interface__={**interface, "data": (address, True), "version": 3}))


@lru_cache(maxsize=4096)
def _share_bytes(first: MemoryLayout, second: MemoryLayout, offset: int) -> bool:
    """Whether the layouts intersect when `second` starts `offset` bytes after `first`. True if that is undecidable."""
    address = second.byte_span + 1
    arrays = first.make_array(address), second.make_array(address + offset)
    try:
        return np.shares_memory(*arrays, max_work=MAX_SOLVER_STEPS)  # type: ignore[arg-type]
    except np.exceptions.TooHardError:
        return True


def check_distinct_elements(name: str, tensor: torch.Tensor) -> None:
    """Raise if elements of `tensor` may share an address, as those of an expanded tensor do."""
    extent = 1
    for stride, size in sorted(zip(tensor.stride(), tensor.shape, strict=True)):
        if size > 1 and stride < extent and tensor.numel():
            raise ValueError(f"{name} has strides {tensor.stride()}, but its rows must not overlap")
        extent += stride * (size - 1)


class OverlapChecker:
    """Checks calls whose tensors have the shapes, strides and dtypes of `tensors`, at any addresses.

    Args:
        tensors: the arguments by name.
        outputs: the names of those that the operation writes.
        in_place: the inputs of which `out` may be an exact alias, with the same address, shape and strides.
    """

    def __init__(
        self, tensors: dict[str, torch.Tensor], outputs: Collection[str], in_place: Collection[str] = ()
    ) -> None:
        self._names, self._in_place = list(tensors), in_place
        self._layouts = {i: MemoryLayout.from_tensor(x) for i, x in enumerate(tensors.values()) if x.numel()}
        output_indices = [i for i in self._layouts if self._names[i] in outputs]
        for i in output_indices:
            check_distinct_elements(self._names[i], tensors[self._names[i]])
        # The address ranges of i and j intersect if `j`'s address minus `i`'s lies strictly between the two bounds.
        self.bounds = [
            (i, j, -other.byte_span, self._layouts[i].byte_span)
            for i in output_indices
            for j, other in self._layouts.items()
            if j > i or j not in output_indices
        ]

    def check_tensors(self, tensors: Sequence[torch.Tensor]) -> None:
        self.check_addresses([*map(get_address, tensors)])

    def check_addresses(self, addresses: Sequence[int]) -> None:
        for i, j, lower, upper in self.bounds:
            if lower < addresses[j] - addresses[i] < upper:
                self._check_pair(i, j, addresses[j] - addresses[i])

    def _check_pair(self, output_idx: int, other_idx: int, offset: int) -> None:
        output_layout, other_layout = self._layouts[output_idx], self._layouts[other_idx]
        output_name, other_name = self._names[output_idx], self._names[other_idx]
        allows_alias = output_name == "out" and other_name in self._in_place
        if allows_alias and offset == 0 and output_layout == other_layout:
            return
        if _share_bytes(output_layout, other_layout, offset):
            alternative = f", or be exactly the same view as {other_name}" if allows_alias else ""
            raise OverlapError(
                f"{output_name} overlaps {other_name}, which starts {offset} bytes from it, "
                f"but must share no memory with other arguments{alternative}"
            )


def check_overlap(tensors: dict[str, Any], outputs: Collection[str]) -> None:
    """`OverlapChecker` for one call. `tensors` may hold None for arguments that were not given."""
    present = {name: tensor for name, tensor in tensors.items() if tensor is not None}
    OverlapChecker(present, outputs).check_tensors(list(present.values()))
