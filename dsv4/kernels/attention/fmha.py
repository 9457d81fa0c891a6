"""`FmhaKernel`: dense attention for callers who run `cute.compile` themselves. Importing this imports the DSL."""

from dataclasses import replace
from itertools import product
from typing import Any

import cutlass.cute as cute
from cutlass import Boolean, Float32, Int32, Int64
from cutlass.cute.runtime import make_fake_tensor
from cutlass.cutlass_dsl import CuTeDSL

from dsv4.formats.checks import convert_scalar
from dsv4.kernels.attention.dense import sm90, sm100
from dsv4.kernels.attention.dense.config import MAX_LENGTH, UNBOUNDED, FmhaConfig
from dsv4.kernels.attention.dense.params import (
    DenseParams,
    DenseProblemShape,
    DenseSchedulerParams,
    DenseTensorView,
    DenseVarlenParams,
)
from dsv4.kernels.common.config import LOG2_E
from dsv4.kernels.common.control_flow import if_then, select
from dsv4.kernels.common.params import CUTLASS_DTYPES, get_address
from dsv4.kernels.common.ptx.arith import ceil_div_u32
from dsv4.ops.dense_attention.heuristics import HEAD_SIZES, select_config
from dsv4.runtime.toolchain import check_compiler_variant

_HEAD_DIMS = [head_dim for head_dim, head_dim_v in HEAD_SIZES if head_dim == head_dim_v]
_KERNELS = {"sm90": sm90.DenseSm90Kernel, "sm100": sm100.DenseSm100Kernel}


def _make_view(tensor: cute.Tensor, default_stride: int = 0) -> DenseTensorView:
    """View a tensor [row, column, batch]. A dimension of size 1, whose stride is arbitrary, gets `default_stride`."""
    row_stride, batch_stride = (
        select(Int32(tensor.shape[i]) > 1, Int64(tensor.stride[i]), default_stride) for i in (0, 2)
    )
    return DenseTensorView(get_address(tensor), batch_stride, row_stride, Int64(default_stride))


def _compute_span_bytes(tensor: cute.Tensor, period: Any = None) -> Int64:
    """The bytes from the first element to the end of the last, with each stride taken modulo `period` if given."""
    element_size = tensor.element_type.width // 8
    span = Int64(element_size)
    for size, stride in zip(tensor.shape, tensor.stride, strict=True):
        byte_stride = Int64(stride) * element_size
        span += (Int64(size) - 1) * (byte_stride if period is None else byte_stride % period)
    return span


def _are_disjoint(output: cute.Tensor, other: cute.Tensor) -> Any:
    """Whether their address ranges are disjoint, or are so modulo a stride, as those of slices of one tensor are."""
    offset = get_address(other) - get_address(output)
    disjoint = (offset >= _compute_span_bytes(output)) | (Int64(0) - offset >= _compute_span_bytes(other))
    for dimension in (0, 2):
        byte_stride = Int64(output.stride[dimension]) * (output.element_type.width // 8)
        period = select(byte_stride > 0, byte_stride, 1)
        phase = (offset % period + period) % period
        disjoint |= (phase >= _compute_span_bytes(output, period)) & (
            phase + _compute_span_bytes(other, period) <= period
        )
    return disjoint


class FmhaKernel:
    """Attention of every query over all `s_k` keys, with scale head_dim ** -0.5 and an LSE for each row.

        kernel = FmhaKernel(head_dim=128, s_k=1024)
        compiled = cute.compile(kernel, q, k, v, out, stream, lse)
        compiled(q, k, v, out, stream, lse)

    q is [M, head_dim, L], k is [s_k, head_dim, L], v is [s_k, pv_n_tile, L] and out is [M, pv_n_tile, L], all BF16 or
    all FP16, with contiguous rows that start at multiples of 16 bytes. lse is FP32 [M, 1, L], in natural log.
    out and lse must overlap no other argument. Values of head_dim channels take `n_pv_tiles` calls.

    Args:
        use_smem_p: has no effect. Probabilities stay in registers on Hopper and in TMEM on Blackwell.
        normalize: if False, `out` is the sum of the values weighted by exp(score - row_max).
    """

    def __init__(self, head_dim: int, s_k: int, use_smem_p: bool = False, normalize: bool = True) -> None:
        check_compiler_variant()
        head_dim, s_k = convert_scalar(head_dim), convert_scalar(s_k)
        if head_dim not in _HEAD_DIMS:
            raise ValueError(f"head_dim is {head_dim!r}, but must be one of {', '.join(map(str, _HEAD_DIMS))}")
        if not (isinstance(s_k, int) and 1 <= s_k <= MAX_LENGTH):
            raise ValueError(f"s_k is {s_k!r}, but must be an integer from 1 to {MAX_LENGTH}")
        self.head_dim, self.s_k, self.use_smem_p, self.normalize = head_dim, s_k, use_smem_p, normalize
        self.pv_n_tile = min(head_dim, 256)
        self.n_pv_tiles = head_dim // self.pv_n_tile

    @cute.jit
    def __call__(
        self, q: cute.Tensor, k: cute.Tensor, v: cute.Tensor, out: cute.Tensor, stream: Any, lse: cute.Tensor
    ) -> None:
        self._check_and_launch({"q": q, "k": k, "v": v, "out": out, "lse": lse}, stream)

    def _check_and_launch(self, tensors: dict[str, cute.Tensor], stream: Any) -> None:
        dtype_name, is_valid = self._check_types(tensors), self._check_layouts(tensors) & self._check_overlap(tensors)
        arch = CuTeDSL._get_dsl().get_arch_enum().name
        config = replace(select_config(arch, dtype_name, self.head_dim), normalize=bool(self.normalize))
        seqlen_q, _, batch_size = map(Int32, tensors["q"].shape)
        num_m_blocks = ceil_div_u32(seqlen_q, config.tile_m)
        # Compiled code cannot raise, but CUDA rejects an empty grid, and the DSL raises that launch error.
        scheduler = DenseSchedulerParams(
            select(is_valid, num_m_blocks * batch_size, 0),
            num_m_blocks * batch_size,
            batch_size,
            num_m_blocks,
            *map(Int32, (1, 1, 0)),
        )
        shape = DenseProblemShape(batch_size, seqlen_q, *map(Int32, (self.s_k, 1, 1, self.pv_n_tile)))
        q, k, v, out, lse = (_make_view(tensor, 8) for tensor in tensors.values())
        scale_log2, window, null_address = Float32(self.head_dim**-0.5 * LOG2_E), Int32(UNBOUNDED), Int64(0)
        params = DenseParams(
            q,
            k,
            v,
            out,
            lse,
            shape,
            scheduler,
            scale_log2,
            window,
            window,
            null_address,
            null_address,
            DenseVarlenParams(null_address, null_address, Int32(0)),
        )
        _KERNELS[config.backend](config).launch_attention(params, stream)

    @staticmethod
    def _check_types(tensors: dict[str, cute.Tensor]) -> str:
        dtype_names, element_type = (
            {element_type: dtype_name for dtype_name, element_type in CUTLASS_DTYPES.items()},
            tensors["q"].element_type,
        )
        if element_type not in dtype_names:
            raise TypeError(f"q has dtype {element_type}, but must be BFloat16 or Float16")
        for name, tensor in tensors.items():
            if tensor.element_type is not (expected := Float32 if name == "lse" else element_type):
                raise TypeError(f"{name} has dtype {tensor.element_type}, but must be {expected}")
            if len(tensor.shape) != 3:
                raise ValueError(f"{name} has {len(tensor.shape)} dimensions, but must have 3: row, column and batch")
        return dtype_names[element_type]

    def _check_layouts(self, tensors: dict[str, cute.Tensor]) -> Any:
        """Sizes are known only when the compiled function is called, so it prints each validation error."""
        seqlen_q, _, batch_size = map(Int32, tensors["q"].shape)
        channel_counts = self.head_dim, self.head_dim, self.pv_n_tile, self.pv_n_tile, 1
        all_valid = seqlen_q <= MAX_LENGTH
        for (name, tensor), num_rows, num_channels in zip(
            tensors.items(), (seqlen_q, self.s_k, self.s_k, seqlen_q, seqlen_q), channel_counts, strict=True
        ):
            shape, expected = [Int32(size) for size in tensor.shape], [Int32(num_rows), Int32(num_channels), batch_size]
            is_valid = (shape[0] == expected[0]) & (shape[1] == expected[1]) & (shape[2] == expected[2])
            message = f"FmhaKernel: {name} has shape [%d, %d, %d], but must be [%d, %d, %d]"
            if name != "lse":
                view = _make_view(tensor)
                aligned = (view.address | 2 * view.row_stride | 2 * view.batch_stride) & 15 == 0
                is_valid &= aligned & (Int64(tensor.stride[1]) == 1)
                message += ", with contiguous rows that start at multiples of 16 bytes"
            with if_then(~is_valid):
                cute.printf(message, *shape, *expected)
            all_valid &= is_valid
        return all_valid

    @staticmethod
    def _check_overlap(tensors: dict[str, cute.Tensor]) -> Any:
        """Addresses are also known only when the compiled function is called."""
        all_valid = Boolean(True)
        for output, other in [*product(("out", "lse"), "qkv"), ("out", "lse")]:
            disjoint = _are_disjoint(tensors[output], tensors[other])
            with if_then(~disjoint):
                cute.printf(f"FmhaKernel: {output} overlaps {other}, but must share no memory with other arguments")
            all_valid &= disjoint
        return all_valid


class _StreamLastAdapter:
    def __init__(self, kernel: FmhaKernel) -> None:
        self.kernel = kernel

    @cute.jit
    def __call__(
        self, q: cute.Tensor, k: cute.Tensor, v: cute.Tensor, out: cute.Tensor, lse: cute.Tensor, stream: Any
    ) -> None:
        self.kernel(q, k, v, out, stream, lse)


def build(config: FmhaConfig) -> tuple[_StreamLastAdapter, tuple[Any, ...]]:
    def make_fake(element_type: type) -> cute.Tensor:
        return make_fake_tensor(
            element_type, tuple(cute.sym_int() for _ in range(3)), tuple(cute.sym_int64() for _ in range(3))
        )

    kernel = FmhaKernel(config.head_dim, config.s_k, normalize=config.normalize)
    return _StreamLastAdapter(kernel), tuple(map(make_fake, [CUTLASS_DTYPES[config.dtype]] * 4 + [Float32]))
