"""The LSE merge kernel, for every architecture. Its roofline bound is one read of each part and one write.

A thread owns a 16-byte vector of one row. It issues the loads of up to four parts together, then accumulates them.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import cutlass.cute as cute
from cutlass import Float32, Int32, Int64

from dsv4.kernels.attention.merge.config import MAX_PARTS, PART_FIELDS, VECTOR_BYTES, MergeConfig
from dsv4.kernels.common.config import LOG2_E
from dsv4.kernels.common.control_flow import RegisterArray, if_else, if_then, make_registers, select
from dsv4.kernels.common.params import get_address, make_contiguous_fake
from dsv4.kernels.common.ptx import memory, sync
from dsv4.kernels.common.ptx.arith import (
    abs_f32,
    bitcast_to_f32,
    ceil_div_u32,
    div_u32,
    exp2_approx,
    log2_approx,
    max_f32,
    rcp_approx,
)
from dsv4.kernels.common.ptx.convert import pack_16x2, unpack_16x2

_PARTS_IN_FLIGHT = 4


class MergeTensorView(NamedTuple):
    """A tensor [batch, token, head, ...] with strides in bytes."""

    address: Int64
    batch_stride: Int64
    token_stride: Int64
    head_stride: Int64

    def get_row_address(self, coords: Sequence[Int64]) -> Int64:
        return self.address + sum(stride * i for stride, i in zip(self[1:], coords, strict=True))


class MergeParams(NamedTuple):
    """Address 0 denotes an omitted argument."""

    out: MergeTensorView
    sink: Int64
    sink_stride: Int64
    carry_in: Int64
    """The FP32 output of the previous launch, whose LSE is at `carry_in_lse`."""
    carry_in_lse: Int64
    carry_out: Int64
    """If given, the output is stored here in FP32 for the next launch, and not in `out`."""
    seqlen: Int32
    num_heads: Int32
    vectors_per_row: Int32
    num_parts: Int32


class MergeAccumulator:
    """An online softmax over LSEs. They stay in natural log until `row_max` is subtracted, to preserve precision."""

    def __init__(self, num_channels: int) -> None:
        self.row_max, self.row_sum = make_registers(Float32(-math.inf), Float32(0))
        self.acc_o = RegisterArray([Float32(0)] * num_channels)

    def add_parts(self, parts: list[tuple[Float32, list[Float32]]]) -> None:
        """Each part is an LSE and its output channels. One with an infinite LSE is empty, whatever its values."""
        row_max, row_sum = self.row_max.value, self.row_sum.value
        lses = [row_max, *(select(abs_f32(lse) == math.inf, -math.inf, lse) for lse, _ in parts)]
        for lse in lses[1:]:
            row_max = max_f32(row_max, lse)
        rescale_factor, *weights = (
            select(lse == -math.inf, 0.0, exp2_approx((lse - row_max) * LOG2_E)) for lse in lses
        )
        acc_o = [value * rescale_factor for value in self.acc_o.get()]
        for lse, weight, (_, values) in zip(lses[1:], weights, parts, strict=True):
            acc_o = [select(lse == -math.inf, a, a + weight * b) for a, b in zip(acc_o, values, strict=True)]
        self.row_max.value, self.row_sum.value = row_max, row_sum * rescale_factor + sum(weights)
        self.acc_o.set(acc_o)

    def compute_result(self, sink: Float32) -> tuple[Float32, list[Float32]]:
        """Return the LSE, which excludes `sink`, and the output channels, whose normalization includes it."""
        row_max, row_sum = self.row_max.value, self.row_sum.value
        scale = select(row_sum == 0, 0.0, rcp_approx(row_sum + exp2_approx((sink - row_max) * LOG2_E)))
        return row_max + log2_approx(row_sum) * math.log(2), [value * scale for value in self.acc_o.get()]


class MergeKernel:
    num_threads, use_pdl = 256, False

    def __init__(self, config: MergeConfig, out_dtype: str | None = None) -> None:
        """The parts have the dtype `config.dtype`, and so does the output unless `out_dtype` is given."""
        self.config, self.channels_per_thread = config, 4 if config.dtype == "f32" else 8
        self.out_dtype = out_dtype or config.dtype

    @property
    def supports_carry(self) -> bool:
        """Whether the kernel implements `carry_in` and `carry_out`, which chain launches for over `MAX_PARTS` parts."""
        return self.config.max_parts == MAX_PARTS

    @cute.jit
    def __call__(self, *arguments: Any) -> None:
        self._parse_and_launch(*arguments)

    def _parse_and_launch(self, lse: cute.Tensor, *arguments: Any) -> None:
        *scalars, stream = arguments
        first_part_field = len(scalars) - PART_FIELDS * self.config.max_parts
        params = MergeParams(MergeTensorView(*scalars[:4]), *scalars[4:first_part_field])
        parts = tuple(MergeTensorView(*scalars[i : i + 4]) for i in range(first_part_field, len(scalars), 4))
        self.launch_merge(get_address(lse), Int32(lse.shape[0]), params, parts, stream)

    def launch_merge(
        self, lse: Int64, num_rows: Int32, params: MergeParams, parts: tuple[Any, ...], stream: Any
    ) -> None:
        vectors_per_cta = select(params.vectors_per_row < self.num_threads, params.vectors_per_row, self.num_threads)
        rows_per_cta = div_u32(self.num_threads, vectors_per_cta)
        self.merge_attention(lse, num_rows, params, parts).launch(
            grid=(ceil_div_u32(num_rows, rows_per_cta), ceil_div_u32(params.vectors_per_row, vectors_per_cta), 1),
            block=(vectors_per_cta, rows_per_cta, 1),
            max_number_threads=(self.num_threads, 1, 1),
            use_pdl=self.use_pdl,
            stream=stream,
        )

    @cute.kernel
    def merge_attention(self, lse: Int64, num_rows: Int32, params: MergeParams, parts: tuple[Any, ...]) -> None:
        self._run_thread(lse, num_rows, params, parts)

    def _run_thread(self, lse_address: Int64, num_rows: Int32, params: MergeParams, parts: tuple[Any, ...]) -> None:
        thread_idx, block_dim, block_idx = cute.arch.thread_idx(), cute.arch.block_dim(), cute.arch.block_idx()
        row_idx, vector_idx = block_idx[0] * block_dim[1] + thread_idx[1], block_idx[1] * block_dim[0] + thread_idx[0]
        num_channels = self.channels_per_thread
        with if_then((row_idx < num_rows) & (vector_idx < params.vectors_per_row)):
            flat_token_idx = div_u32(row_idx, params.num_heads)
            batch_idx = div_u32(flat_token_idx, params.seqlen)
            token_idx, head_idx = (
                flat_token_idx - batch_idx * params.seqlen,
                row_idx - flat_token_idx * params.num_heads,
            )
            coords = [Int64(batch_idx), Int64(token_idx), Int64(head_idx)]
            byte_offset = Int64(vector_idx) * VECTOR_BYTES
            carry_offset = (Int64(row_idx) * Int64(params.vectors_per_row) + Int64(vector_idx)) * (4 * num_channels)
            sink_address, accumulator = params.sink + params.sink_stride * coords[2], MergeAccumulator(num_channels)
            if self.use_pdl:
                sync.griddepcontrol_launch_dependents()
                sync.griddepcontrol_wait()
            (sink,) = memory.load_global_or(sink_address, [Float32(-math.inf)], params.sink != 0)
            if self.supports_carry:
                with if_then(params.carry_in != 0):
                    addresses = (params.carry_in + carry_offset + 4 * i for i in range(0, num_channels, 4))
                    carry = [value for address in addresses for value in memory.load_global(address, 4, Float32)]
                    (carry_lse,) = memory.load_global(params.carry_in_lse + Int64(row_idx) * 4, 1, Float32)
                    accumulator.add_parts([(carry_lse, carry)])
            self.accumulate_parts(accumulator, params.num_parts, parts, coords, byte_offset)
            lse, values = accumulator.compute_result(sink)
            memory.store_global(lse_address + Int64(row_idx) * 4, [lse], predicate=vector_idx == 0)

            def store_carry() -> None:
                for i in range(0, num_channels, 4):
                    memory.store_global(params.carry_out + carry_offset + 4 * i, values[i : i + 4])

            def store_output() -> None:
                words = values if self.out_dtype == "f32" else pack_16x2(values, self.out_dtype)
                memory.store_global(params.out.get_row_address(coords) + Int64(vector_idx) * (4 * len(words)), words)

            if_else(self.supports_carry and params.carry_out != 0, store_carry, store_output)

    def accumulate_parts(
        self, accumulator: MergeAccumulator, num_parts: Int32, parts: Any, coords: list[Int64], byte_offset: Int64
    ) -> None:
        """`parts` holds two views for each part: its output, then its LSE."""
        for first in range(0, self.config.max_parts, _PARTS_IN_FLIGHT):
            with if_then(first < num_parts):
                indices = range(first, min(first + _PARTS_IN_FLIGHT, self.config.max_parts))
                accumulator.add_parts(
                    [self.load_part(parts[2 * i : 2 * i + 2], coords, byte_offset, i < num_parts) for i in indices]
                )

    def load_part(
        self, views: Sequence[MergeTensorView], coords: list[Int64], byte_offset: Int64, is_valid: Any
    ) -> tuple[Float32, list[Float32]]:
        """Return a part's LSE and this thread's channels, or an empty part unless `is_valid`."""
        (out, lse), dtype = views, self.config.dtype
        words = memory.load_global_or(out.get_row_address(coords) + byte_offset, [Int32(0)] * 4, is_valid)
        values = list(map(bitcast_to_f32, words)) if dtype == "f32" else unpack_16x2(words, dtype)
        return memory.load_global_or(lse.get_row_address(coords), [Float32(-math.inf)], is_valid)[0], values


def build(config: MergeConfig) -> tuple[MergeKernel, tuple[Any, ...]]:
    """The flat LSE, then the fields of `MergeParams` and of each part. Addresses save the host a view per tensor."""
    scalars = [Int64(0)] * 9 + [Int32(0)] * 4 + [Int64(0)] * (PART_FIELDS * config.max_parts)
    return MergeKernel(config), (make_contiguous_fake(Float32, None, alignment=4), *scalars)
