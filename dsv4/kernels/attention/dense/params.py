"""The kernel's parameters: their signature on the host, the device's addresses and sizes, and the TMA descriptors."""

from typing import Any, NamedTuple

import cutlass.cute as cute
from cutlass import AddressSpace, Boolean, Float32, Int32, Int64

from dsv4.kernels.attention.dense.config import PACK_GQA_ROWS, DenseConfig
from dsv4.kernels.common.control_flow import select
from dsv4.kernels.common.params import CUTLASS_DTYPES, get_address, get_optional_address, make_strided_fake
from dsv4.kernels.common.ptx.arith import div_u32
from dsv4.kernels.common.ptx.tma import make_tma_descriptor
from dsv4.kernels.common.varlen_tma import BOX_COLUMNS, make_varlen_descriptor


class DenseTensorView(NamedTuple):
    """A tensor [batch, row, head, ...] with strides in elements."""

    address: Int64
    batch_stride: Int64
    row_stride: Int64
    head_stride: Int64

    @classmethod
    def from_tensor(cls, tensor: cute.Tensor) -> "DenseTensorView":
        return cls(get_address(tensor), *map(Int64, tensor.stride[:3]))

    def compute_offset(self, batch_idx: Any, row_idx: Int32, head_idx: Int32) -> Int64:
        return (
            self.batch_stride * Int64(batch_idx) + self.row_stride * Int64(row_idx) + self.head_stride * Int64(head_idx)
        )


class DenseProblemShape(NamedTuple):
    """A varlen call has `batch_size` 1, and its total token counts as `seqlen_q` and `seqlen_k`."""

    batch_size: Int32
    seqlen_q: Int32
    seqlen_k: Int32
    num_heads: Int32
    num_kv_heads: Int32
    head_dim_v: Int32


class DenseSchedulerParams(NamedTuple):
    """The tile scheduler's grid of `num_batch_heads` x `num_m_blocks` work tiles."""

    num_ctas: Int32
    num_work_tiles: Int32
    num_batch_heads: Int32
    """The number of combinations of KV split, batch entry, set of packed heads and tile of `head_dim_v`."""
    num_m_blocks: Int32
    """The query blocks of each such combination."""
    l2_swizzle_size: Int32
    """The batch-heads that are scheduled together, last query block first: enough to balance the CTAs' load, and few
    enough for their K and V to stay in L2."""
    num_splits: Int32
    """For split-KV. Each split writes its own partial results, as further batch entries."""
    pack_gqa_log2: Int32
    """Each token has 2^`pack_gqa_log2` rows of a work tile, for query heads that share a KV head."""


class DenseVarlenParams(NamedTuple):
    """The addresses of the cumulative sequence lengths, each with `num_sequences` + 1 entries."""

    query_start: Int64
    key_start: Int64
    num_sequences: Int32


class DenseParams(NamedTuple):
    """Address 0 denotes an omitted argument."""

    q: DenseTensorView
    k: DenseTensorView
    v: DenseTensorView
    out: DenseTensorView
    lse: DenseTensorView
    shape: DenseProblemShape
    scheduler: DenseSchedulerParams
    scale_log2: Float32
    """The softmax scale times log2(e): scores are kept in base 2."""
    window_left: Int32
    """The number of keys before its own position that a query attends to."""
    window_right: Int32
    sink: Int64
    tile_counter: Int64
    """The address of the dynamic scheduler's atomic counter, or 0 for a static round-robin schedule."""
    varlen: DenseVarlenParams

    def compute_gqa_ratio(self) -> Int32:
        """The number of query heads for each KV head."""
        return div_u32(self.shape.num_heads, self.shape.num_kv_heads)

    def is_split_kv(self) -> Boolean:
        """Whether the attention kernel's `out` holds FP32 partial results. Its strides still count 2-byte units."""
        return self.scheduler.num_splits > 1

    def is_varlen(self) -> Boolean:
        return self.varlen.query_start != 0

    def count_head_dim_v_tiles(self, config: DenseConfig) -> Int32:
        return div_u32(self.shape.head_dim_v, config.tile_head_dim_v)


def _make_pack_gqa_descriptor(config: DenseConfig, params: DenseParams) -> cute.CopyAtom:
    """The TMA descriptor of Q as [batch, token, KV head, query head in its GQA group, channel]."""
    q, shape, gqa_ratio = params.q, params.shape, params.compute_gqa_ratio()
    pointer = cute.make_ptr(CUTLASS_DTYPES[config.dtype], q.address, AddressSpace.gmem, assumed_align=16)
    strides = q.head_stride, q.head_stride * Int64(gqa_ratio), q.row_stride, q.batch_stride
    return make_tma_descriptor(
        cute.make_tensor(pointer, cute.make_layout(1)),
        (Int32(config.head_dim), gqa_ratio, shape.num_kv_heads, shape.seqlen_q, shape.batch_size),
        [cute.assume(stride, divby=8) for stride in strides],
        (BOX_COLUMNS, PACK_GQA_ROWS, 1, 1, 1),
    )


def make_tma_descriptors(config: DenseConfig, params: DenseParams) -> list[cute.CopyAtom]:
    """The descriptors of Q, K, V, and Q with packed GQA."""
    shape, dtype = params.shape, CUTLASS_DTYPES[config.dtype]
    tensors = (
        (params.q, shape.seqlen_q, shape.num_heads, config.head_dim, config.warpgroup_m),
        (params.k, shape.seqlen_k, shape.num_kv_heads, config.head_dim, config.tile_n),
        (params.v, shape.seqlen_k, shape.num_kv_heads, shape.head_dim_v, config.tile_n),
    )
    descriptors = [
        make_varlen_descriptor(dtype, view.address, (shape.batch_size, *sizes), view[1:], box_rows, params.is_varlen())
        for view, *sizes, box_rows in tensors
    ]
    return [*descriptors, _make_pack_gqa_descriptor(config, params)]


def make_signature(config: DenseConfig) -> tuple[Any, ...]:
    """Fake arguments for `parse_arguments`, which the compiled entry point enforces. Omitted tensors are empty."""
    tensors = [make_strided_fake(CUTLASS_DTYPES[config.dtype], *[None] * 4, alignment=16) for _ in range(4)]
    vectors = [make_strided_fake(dtype, None) for dtype in (Float32, Int32, Int32)]
    scalars = Int64(0), Int32(0), Float32(1), *[Int32(1)] * (2 + len(DenseSchedulerParams._fields))
    return *tensors, make_strided_fake(Float32, None, None, None), *vectors, *scalars


def parse_arguments(arguments: tuple[Any, ...]) -> tuple[DenseParams, Int64]:
    """Return the kernel's parameters and the address of the workspace."""
    q, k, v, out, lse, *vectors = arguments[:8]
    workspace, is_dynamic, scale_log2, window_left, window_right, *scheduler_fields = arguments[8:]
    shape = DenseProblemShape(*map(Int32, (*q.shape[:2], k.shape[1], q.shape[2], *v.shape[2:])))
    sink, query_start, key_start = map(get_optional_address, vectors)
    varlen = DenseVarlenParams(query_start, key_start, Int32(vectors[1].shape[0]) - 1)
    tile_counter, scheduler = select(is_dynamic != 0, workspace, 0), DenseSchedulerParams(*scheduler_fields)
    q, k, v, out, lse = map(DenseTensorView.from_tensor, (q, k, v, out, lse))
    params = DenseParams(
        q, k, v, out, lse, shape, scheduler, scale_log2, window_left, window_right, sink, tile_counter, varlen
    )
    return params, workspace
