"""A `Keys` with only the cache rows that it selects."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self

import torch

from dsv4.formats.checks import check_tensor
from dsv4.formats.keys import Keys, MixedCache
from dsv4.formats.kv_cache import (
    ENTRY_BYTES,
    HEAD_DIM,
    NOPE_DIM,
    ROPE_DIM,
    SCALE_BYTES,
    VALUE_BYTES,
    SplitFp8Cache,
    V4Cache,
)
from dsv4.numerics.cases.call import Settings, Tensors
from dsv4.numerics.cases.case import UNQUANTIZED_KEY, UnsupportedCallError, drop_none, get_setting, select_optional

_PAGED_FIELDS = {"values": (torch.uint8, (VALUE_BYTES,)), "scales": (torch.uint8, (SCALE_BYTES,))}
_SPLIT_FIELDS = {
    "nope": (torch.uint8, (NOPE_DIM,)),
    "scale": (torch.float32, ()),
    "rope": (torch.bfloat16, (ROPE_DIM,)),
}
_INT32_MAX = 2**31 - 1
_MAX_PAGE_SIZE = 1 << 20


def _get_views(cache: MixedCache, slots: torch.Tensor) -> tuple[Tensors, Any]:
    """Return the tensors of `cache` by name, and the index that selects `slots` in each."""
    if isinstance(cache, SplitFp8Cache):
        return {"nope": cache.nope, "scale": cache.scale, "rope": cache.rope}, slots
    return dict(zip(_PAGED_FIELDS, cache.split_regions(), strict=True)), cache.split_slot_index(slots)


def _gather_rows(cache: MixedCache, slots: torch.Tensor) -> Tensors:
    views, row_index = _get_views(cache, slots)
    return {name: view[row_index] for name, view in views.items()}


@dataclass(frozen=True, eq=False)
class KeyList:
    indices: torch.Tensor
    lengths: torch.Tensor | None
    slots: torch.Tensor
    """The original cache slot of each of `rows`, ascending."""
    rows: Tensors
    capacity: int
    page_size: int | None
    """None for a split cache."""
    page_stride: int | None
    unquantized: torch.Tensor | None = None
    """The rows before quantization, if known."""

    @classmethod
    def from_keys(cls, keys: Keys, token_count: int, unquantized: torch.Tensor | None = None) -> Self:
        """Resolve `keys` to physical slots and gather their rows. `unquantized` has one row for each cache slot."""
        cache = keys.cache
        if not isinstance(cache, MixedCache):
            raise UnsupportedCallError(f"calls over a {type(cache).__name__} cannot be saved")
        has_physical_indices = keys.indices is not None and keys.block_table is None
        indices = keys.indices.clone() if has_physical_indices else keys.resolve_slots(range(token_count)).int()
        page_size = page_stride = None
        if isinstance(cache, V4Cache):
            page_size = cache.page_size
            page_stride = max(cache.pages.stride(0), page_size * ENTRY_BYTES)
        lengths = None if keys.lengths is None else keys.lengths.clone()
        without_rows = cls(indices, lengths, indices[:0], {}, len(cache), page_size, page_stride)
        slots = indices[without_rows.valid].unique().long()
        return replace(
            without_rows, slots=slots, rows=_gather_rows(cache, slots), unquantized=select_optional(unquantized, slots)
        )

    def serialize(self) -> tuple[Tensors, Settings]:
        tensors = {"indices": self.indices, "lengths": self.lengths, "slots": self.slots}
        settings = {"capacity": self.capacity, "page_size": self.page_size, "page_stride": self.page_stride}
        return drop_none({**tensors, **self.rows, UNQUANTIZED_KEY: self.unquantized}), settings

    @classmethod
    def deserialize(cls, tensors: Tensors, settings: Settings, token_count: int) -> Self:
        capacity: Any = get_setting(settings, "capacity", int)
        page_size: Any = get_setting(settings, "page_size", int, type(None))
        stride: Any = None if page_size is None else get_setting(settings, "page_stride", int)
        is_valid_paging = page_size is None or (
            1 <= page_size <= _MAX_PAGE_SIZE and stride >= page_size * ENTRY_BYTES and capacity % page_size == 0
        )
        if not 0 <= capacity <= _INT32_MAX + 1 or not is_valid_paging:
            raise ValueError(
                f"invalid cache geometry: capacity={capacity}, page_size={page_size}, page_stride={stride}"
            )
        check_tensor("indices", tensors["indices"], (torch.int32,), (token_count, "W"))
        (row_count,) = check_tensor("slots", tensors["slots"], (torch.int64,), ("R",))
        fields = _SPLIT_FIELDS if page_size is None else _PAGED_FIELDS
        for name, (dtype, shape) in fields.items():
            check_tensor(name, tensors[name], (dtype,), (row_count, *shape))
        for name, dtype, shape in (
            ("lengths", torch.int32, (token_count,)),
            (UNQUANTIZED_KEY, torch.bfloat16, (row_count, HEAD_DIM)),
        ):
            if name in tensors:
                check_tensor(name, tensors[name], (dtype,), shape)
        rows, unquantized = {name: tensors[name] for name in fields}, tensors.get(UNQUANTIZED_KEY)
        key_list = cls(
            tensors["indices"], tensors.get("lengths"), tensors["slots"], rows, capacity, page_size, stride, unquantized
        )
        if not torch.equal(key_list.slots, key_list.indices[key_list.valid].unique().long()):
            raise ValueError("slots must be exactly those that the indices select, ascending")
        return key_list

    @property
    def width(self) -> int:
        return self.indices.shape[1]

    @property
    def in_range(self) -> torch.Tensor:
        return (self.indices >= 0) & (self.indices.long() < self.capacity)

    @property
    def in_length(self) -> torch.Tensor:
        if self.lengths is None:
            return torch.ones_like(self.indices, dtype=torch.bool)
        return torch.arange(self.width, device=self.indices.device) < self.lengths[:, None]

    @cached_property
    def valid(self) -> torch.Tensor:
        return self.in_range & self.in_length

    @cached_property
    def row_indices(self) -> torch.Tensor:
        """For each entry of `indices`, its index into `rows`, or `len(slots)` if its slot is not stored."""
        indices = self.indices.long().contiguous()
        row_indices = torch.searchsorted(self.slots, indices)
        is_found = torch.cat([self.slots, self.slots.new_full((1,), -1)])[row_indices] == indices
        return row_indices.where(is_found & (indices >= 0), len(self.slots))

    def _get_padding_row(self) -> Tensors:
        """Return the row for unpoisoned unused slots: a real row, so that reading it still changes the result."""
        return {
            name: tensor[:1] if len(tensor) else tensor.new_zeros(1, *tensor.shape[1:])
            for name, tensor in self.rows.items()
        }

    @cached_property
    def dequantized_rows(self) -> torch.Tensor:
        """The exact float64 rows that `row_indices` refers to, including the padding row at the end."""
        row_count = len(self.slots)
        slots = torch.arange(row_count + 1, device=self.slots.device)
        packed = replace(self, slots=slots[:-1], capacity=row_count + 1)
        if self.page_size is not None:
            packed = replace(packed, page_size=1, page_stride=ENTRY_BYTES)
        return packed.build_cache(poison=False)[0].read(slots)

    def build_cache(self, poison: bool) -> tuple[MixedCache, Tensors]:
        """Return a new cache and its buffers. `poison` fills every unused byte with 0xFF, which dequantizes to NaN."""
        cache: MixedCache
        device = self.indices.device
        if self.page_size is None:
            buffers = {name: tensor.new_empty(self.capacity, *tensor.shape[1:]) for name, tensor in self.rows.items()}
            cache = SplitFp8Cache(**buffers)
        else:
            shape = (self.capacity // self.page_size, self.page_stride or 0)
            buffers = {"pages": torch.empty(shape, dtype=torch.uint8, device=device)}
            cache = V4Cache(buffers["pages"][:, : self.page_size * ENTRY_BYTES].unflatten(1, (-1, ENTRY_BYTES)))
        for tensor in buffers.values():
            tensor.view(torch.uint8).fill_(0xFF)
        views, row_index = _get_views(cache, self.slots)
        for name, view in views.items():
            if not poison:
                view[:] = self._get_padding_row()[name]
            view[row_index] = self.rows[name]
        return cache, buffers

    def replace_indices(self, indices: torch.Tensor, lengths: torch.Tensor | None) -> Self:
        """Return a list with new `indices` into the stored slots, without the rows that it does not select."""
        changed = replace(self, indices=indices, lengths=lengths)
        used_rows = changed.row_indices[changed.valid].unique()
        rows = {name: tensor[used_rows] for name, tensor in self.rows.items()}
        return replace(
            changed, slots=self.slots[used_rows], rows=rows, unquantized=select_optional(self.unquantized, used_rows)
        )

    def replace_rows(self, rows: torch.Tensor) -> Self:
        """Return a list with the same slots, which hold the quantized `rows`."""
        cache = SplitFp8Cache.from_rows(rows) if self.page_size is None else V4Cache.from_rows(rows)
        return replace(self, rows=_gather_rows(cache, torch.arange(len(rows), device=rows.device)), unquantized=rows)

    @cached_property
    def with_unit_scales(self) -> Self:
        """This list with every scale set to 1."""
        name, unit_scale = ("scale", 1) if self.page_size is None else ("scales", 127)
        return replace(self, rows=self.rows | {name: torch.full_like(self.rows[name], unit_scale)})

    @cached_property
    def compacted(self) -> Self:
        """This list in the smallest cache, with the rows in their original order from slot 1.

        Slot 0 is unused, since kernels often read it for an invalid index. Indices past a length map to slot 0,
        and out-of-range indices remain out of range.
        """
        row_count, page_size, stride = len(self.slots), self.page_size, None
        capacity = row_count + 2
        if page_size is not None:
            capacity += -capacity % page_size
            stride = page_size * ENTRY_BYTES
            stride += -stride % VALUE_BYTES + (self.page_stride or 0) % 16
        original_indices = self.indices.long()
        out_of_range_indices = (original_indices - self.capacity + capacity).clamp(max=_INT32_MAX)
        indices = (
            ((self.row_indices + 1) % (row_count + 1))
            .where(self.in_range, original_indices.where(original_indices < 0, out_of_range_indices))
            .int()
        )
        slots = torch.arange(1, row_count + 1, device=original_indices.device)
        return replace(self, indices=indices, slots=slots, capacity=capacity, page_stride=stride)
