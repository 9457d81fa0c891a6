"""A token's two index lists as one sequence of tiles: those of the first list, then those of the second."""

from typing import Any, NamedTuple

from cutlass import Boolean, Int32, Int64

from dsv4.kernels.attention.sparse.config import TILE_N
from dsv4.kernels.attention.sparse.params import KvSource, SparseParams
from dsv4.kernels.common.control_flow import Register, if_then, select
from dsv4.kernels.common.ptx import memory
from dsv4.kernels.common.ptx.arith import divmod_u32, is_in_range, max_s32, min_s32
from dsv4.kernels.common.ptx.warp import make_warp_uniform


def _count_tiles(length: Int32) -> Int32:
    return (length + TILE_N - 1) >> (TILE_N.bit_length() - 1)


def _select_fields(is_second: Boolean, first: Any, second: Any) -> Any:
    if isinstance(first, tuple):
        return type(first)(*(_select_fields(is_second, x, y) for x, y in zip(first, second, strict=True)))
    return select(is_second, second, first)


class IndexRef(NamedTuple):
    """One column of one index list. `is_listed` tells whether `column` is below the list's length."""

    source: KvSource
    token: Int32
    column: Int32
    address: Int64
    is_listed: Boolean

    def load_index(self, preloaded: tuple[Int64, Int32] | None = None, load: Any = memory.load_global_or) -> Int32:
        """The index in this column, or -1. `preloaded` is an address and the index already loaded from it."""
        needs_load, index = self.is_stored, self.implied_index
        if preloaded:
            is_preloaded = needs_load & (self.address == preloaded[0])
            needs_load, index = needs_load & ~is_preloaded, select(is_preloaded, preloaded[1], index)
        return load(self.address, [index], needs_load)[0]

    def load_request(self, load: Any = memory.load_global_or) -> Int32:
        """The token's row of the block table."""
        requests = self.source.table.requests
        return load(requests + Int64(self.token) * 4, [self.token], requests != 0)[0]

    def load_page_and_row(
        self, index: Int32, load: Any = memory.load_global_or, request: Int32 | None = None
    ) -> tuple[Int32, Int32]:
        """Translate `index` through the block table, if any. An invalid index gives a page that is out of range."""
        table, (logical_page, row) = self.source.table, divmod_u32(index, self.source.cache.page_size)
        page = Register(select(index >= 0, logical_page, -1))
        with if_then(table.height > 0):
            table_row = self.load_request(load) if request is None else request
            is_valid = is_in_range(table_row, table.height) & is_in_range(page.value, table.width)
            page.value = load(table.rows.get_row_address(table_row) + Int64(logical_page) * 4, [Int32(-1)], is_valid)[0]
        return page.value, row

    @property
    def implied_index(self) -> Int32:
        """The index if none `is_stored`: the column itself, or -1 beyond the list's length."""
        return select(self.is_listed, self.column, -1)

    @property
    def is_stored(self) -> Boolean:
        return self.is_listed & (self.source.indices.address != 0)


class IndexLists(NamedTuple):
    params: SparseParams
    token: Int32
    first_length: Int32
    second_length: Int32

    @classmethod
    def from_widths(cls, params: SparseParams, token: Int32) -> "IndexLists":
        """Assume that both lists are full."""
        return cls(params, token, params.first.width, params.second.width)

    @classmethod
    def load_lengths(cls, params: SparseParams, token: Int32, load: Any = memory.load_global_or) -> "IndexLists":
        sources = params.first, params.second
        lengths = [load(s.lengths + Int64(token) * 4, [s.width], s.lengths != 0)[0] for s in sources]
        return cls(params, token, *(max_s32(min_s32(x, s.width), 0) for x, s in zip(lengths, sources, strict=True)))

    def make_uniform(self) -> "IndexLists":
        return self._replace(
            first_length=make_warp_uniform(self.first_length), second_length=make_warp_uniform(self.second_length)
        )

    @property
    def num_tiles(self) -> Int32:
        """At least one, so that the output of a token without keys is still written."""
        return max_s32(_count_tiles(self.first_length) + _count_tiles(self.second_length), 1)

    @property
    def num_blocks(self) -> Int32:
        return (self.num_tiles + 1) >> 1

    def get_index_ref(self, tile: Int32, key: Int32) -> IndexRef:
        is_second = tile >= _count_tiles(self.first_length)
        source = _select_fields(is_second, self.params.first, self.params.second)
        column = (tile - select(is_second, _count_tiles(self.first_length), 0)) * TILE_N + key
        is_listed = column < select(is_second, self.second_length, self.first_length)
        address = source.indices.get_row_address(self.token) + Int64(column) * 4
        return IndexRef(source, self.token, column, address, is_listed)


class SparseWorkTile(NamedTuple):
    """The tiles `range(begin, end, step)` of one token."""

    lists: IndexLists
    begin: Int32
    end: Int32
    step: Any
    flags: Any
