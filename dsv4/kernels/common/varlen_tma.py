"""TMA over the rows of a batch entry, or of one of several variable-length sequences that are packed end to end.

TMA clips a box only at the tensor's bounds, and a packed sequence must not read the next sequence's rows. So the
descriptor has a very long row dimension that does the clipping, a second row dimension that slides it along the
tensor, and in place of the batch a third whose offset wraps around 2^64 to cancel the offset of the first. Moving the
base address back would be simpler, but an H100 faults on a load unless the base address itself is mapped.
"""

from collections.abc import Sequence
from typing import Any

import cutlass.cute as cute
from cutlass import AddressSpace, Boolean, Int32, Int64

from dsv4.kernels.common.control_flow import select
from dsv4.kernels.common.ptx.tma import make_tma_descriptor

BOX_COLUMNS = 64
"""The 16-bit values in one swizzled row of a box."""
_CLIP_EXTENT = 1 << 30
_WRAP_STRIDE = (1 << 63) // _CLIP_EXTENT
"""In elements: `_CLIP_EXTENT` such strides are 2^64 bytes."""


def make_varlen_descriptor(
    dtype: type, address: Int64, shape: Sequence[Any], strides: Sequence[Int64], box_rows: int, is_varlen: Boolean
) -> cute.CopyAtom:
    """For a tensor [batch, row, head, column] with `strides` in elements, and boxes of `box_rows` x `BOX_COLUMNS`."""
    (batches, length, heads, columns), (batch_stride, row_stride, head_stride) = map(Int32, shape), strides
    row_extents = select(is_varlen, _CLIP_EXTENT, length), length + 1
    extents = columns, *row_extents, heads, select(is_varlen, _CLIP_EXTENT + 1, batches)
    outer_stride = select(is_varlen, Int64(_WRAP_STRIDE) - row_stride, batch_stride)
    pointer = cute.make_ptr(dtype, address, AddressSpace.gmem, assumed_align=16)
    return make_tma_descriptor(
        cute.make_tensor(pointer, cute.make_layout(1)),
        extents,
        [cute.assume(stride, divby=8) for stride in (row_stride, row_stride, head_stride, outer_stride)],
        (BOX_COLUMNS, box_rows, 1, 1, 1),
    )


def get_varlen_coords(first_row: Int32, row_count: Int32, head: Int32, batch: Int32, is_varlen: Boolean) -> list[Int32]:
    """The coordinates after the column of a box at `first_row`. If `is_varlen`, rows past `row_count` are zeros."""
    return [
        select(is_varlen, _CLIP_EXTENT - row_count, first_row),
        select(is_varlen, first_row + row_count, 0),
        head,
        select(is_varlen, _CLIP_EXTENT, batch),
    ]
