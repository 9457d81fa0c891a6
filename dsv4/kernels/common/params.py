"""A kernel's tensor parameters: the fake tensors that it is compiled with, and the addresses that the device sees.

In a shape, None is any size. Sizes that must agree share a `cute.sym_int()`, and the entry point compares them.
Alignments are in bytes.
"""

from typing import Any, NamedTuple

import cutlass.cute as cute
from cutlass import BFloat16, Float16, Int32, Int64
from cutlass.cute.runtime import make_fake_compact_tensor, make_fake_tensor

from dsv4.kernels.common.control_flow import select

CUTLASS_DTYPES = {"bf16": BFloat16, "f16": Float16}


def _make_symbolic_shape(shape: tuple[Any, ...]) -> tuple[Any, ...]:
    return tuple(cute.sym_int() if size is None else size for size in shape)


def make_contiguous_fake(dtype: Any, *shape: Any, alignment: int = 16) -> cute.Tensor:
    order = tuple(reversed(range(len(shape))))
    return make_fake_compact_tensor(dtype, _make_symbolic_shape(shape), stride_order=order, assumed_align=alignment)


def make_strided_fake(dtype: Any, *shape: Any, alignment: int = 0) -> cute.Tensor:
    """A tensor whose rows are contiguous and start at multiples of `alignment`, by default the size of an element."""
    divisor = max(8 * alignment // dtype.width, 1)
    strides = (cute.sym_int64(divisibility=divisor) for _ in shape[1:])
    return make_fake_tensor(dtype, _make_symbolic_shape(shape), (*strides, 1), assumed_align=divisor * dtype.width // 8)


def get_address(tensor: cute.Tensor) -> Int64:
    return Int64(tensor.iterator.toint())


def get_optional_address(tensor: cute.Tensor) -> Int64:
    """0 for an omitted argument, for which the host passes an empty placeholder."""
    return select(Int32(tensor.shape[0]) > 0, get_address(tensor), 0)


class MatrixView(NamedTuple):
    """Rows in global memory. `address` is 0 for an omitted argument."""

    address: Int64
    stride_bytes: Int64

    @classmethod
    def from_tensor(cls, tensor: cute.Tensor) -> "MatrixView":
        return cls(get_optional_address(tensor), Int64(tensor.stride[0]) * (tensor.element_type.width // 8))

    def get_row_address(self, row_idx: Any) -> Int64:
        return self.address + self.stride_bytes * Int64(row_idx)


class HeadsView(NamedTuple):
    """A tensor [tokens, heads, head_dim] in global memory."""

    tokens: MatrixView
    head_stride_bytes: Int64

    @classmethod
    def from_tensor(cls, tensor: cute.Tensor) -> "HeadsView":
        return cls(MatrixView.from_tensor(tensor), Int64(tensor.stride[-2]) * (tensor.element_type.width // 8))

    def get_row_address(self, token_idx: Int32, head_idx: Any) -> Int64:
        return self.tokens.get_row_address(token_idx) + self.head_stride_bytes * Int64(head_idx)
