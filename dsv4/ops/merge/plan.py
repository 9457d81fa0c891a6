"""The launch plan of the merge: everything that depends only on the tensors' metadata, computed once."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch

from dsv4.kernels.attention.merge.config import MAX_PARTS, PART_FIELDS, VECTOR_BYTES, MergeConfig
from dsv4.ops.merge.heuristics import MERGE_DTYPE_NAMES, select_config
from dsv4.runtime.executor import Kernel
from dsv4.runtime.plan_cache import Allocator, make_allocator
from dsv4.validation.dense_attention import Parts


class Plan(NamedTuple):
    kernel: Kernel
    allocate_out: Allocator
    allocate_lse: Allocator
    sizes: tuple[int, int, int]
    """The tokens of a batch entry, the heads, and the 16-byte vectors of a row."""
    out_strides: tuple[int, ...]
    part_fields: list[int]
    """`PART_FIELDS` scalars for each part. The addresses and the unused parts of the last launch are zero."""


def _get_byte_strides(tensor: torch.Tensor, rank: int) -> tuple[int, ...]:
    """Return the strides of the `rank` leading dimensions, padded on the left with zeros to length 3."""
    return (0, 0, *(stride * tensor.element_size() for stride in tensor.stride()[:rank]))[-3:]


def make_plan(load_kernel: Callable[[MergeConfig], Kernel], outs: Parts, lses: Parts, out: torch.Tensor | None) -> Plan:
    shape, dtype, device = outs[0].shape, outs[0].dtype, outs[0].device
    config, rank = select_config(MERGE_DTYPE_NAMES[dtype], len(outs)), len(shape) - 1
    tensors = [tensor for part in zip(outs, lses, strict=True) for tensor in part]
    fields = [field for tensor in tensors for field in (0, *_get_byte_strides(tensor, rank))]
    token_count, head_count, head_dim = (1, *shape)[-3:]
    return Plan(
        load_kernel(config),
        allocate_out=make_allocator(device, dtype, *shape),
        allocate_lse=make_allocator(device, torch.float32, *shape[:-1]),
        sizes=(token_count, head_count, head_dim * dtype.itemsize // VECTOR_BYTES),
        out_strides=_get_byte_strides(torch.empty(shape, dtype=dtype, device="meta") if out is None else out, rank),
        part_fields=fields + [0] * (-len(outs) % config.max_parts * PART_FIELDS),
    )


def launch_merge(
    plan: Plan,
    out_addresses: Sequence[int],
    lse_addresses: Sequence[int],
    sink: torch.Tensor | None,
    out: torch.Tensor,
    lse: torch.Tensor,
) -> None:
    """Merge the parts at `out_addresses` and `lse_addresses` into `out` and `lse`, `MAX_PARTS` in each launch."""
    fields, part_count, carry = plan.part_fields.copy(), len(out_addresses), (0, 0)
    end = part_count * PART_FIELDS
    fields[:end:PART_FIELDS], fields[PART_FIELDS // 2 : end : PART_FIELDS] = out_addresses, lse_addresses
    if part_count > MAX_PARTS:
        # Several threads read a row's LSE, so it is double-buffered between launches.
        accumulator, lse_buffers = lse.new_empty(out.shape), lse.new_empty(2, lse.numel())
        while part_count > MAX_PARTS:
            partial_lse = lse_buffers[part_count // MAX_PARTS % 2]
            launch_fields, fields = fields[: MAX_PARTS * PART_FIELDS], fields[MAX_PARTS * PART_FIELDS :]
            plan.kernel(partial_lse, *[0] * 6, *carry, accumulator.data_ptr(), *plan.sizes, MAX_PARTS, *launch_fields)
            carry, part_count = (accumulator.data_ptr(), partial_lse.data_ptr()), part_count - MAX_PARTS
    sink_fields = (0, 0) if sink is None else (sink.data_ptr(), 4 * sink.stride(0))
    plan.kernel(
        lse.ravel(), out.data_ptr(), *plan.out_strides, *sink_fields, *carry, 0, *plan.sizes, part_count, *fields
    )
