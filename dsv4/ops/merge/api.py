"""`merge_attention`, eagerly and as the operator `dsv4::merge_attention`, and its distributed form."""

import math
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch.compiler import is_compiling

from dsv4.formats.checks import check_layout, check_tensor
from dsv4.kernels.attention.merge.config import VECTOR_BYTES
from dsv4.ops.merge.heuristics import MERGE_DTYPE_NAMES
from dsv4.ops.merge.plan import Plan, launch_merge, make_plan
from dsv4.runtime.autograd import record_outputs
from dsv4.runtime.executor import executor_for
from dsv4.runtime.operators import forbid_backward, register_torch_op
from dsv4.runtime.plan_cache import insert_bounded, raise_validation_error
from dsv4.validation.aliasing import OverlapChecker
from dsv4.validation.dense_attention import Parts, check_parts

_MAX_ROWS = 1 << 30


_plans: dict[Any, tuple[Plan, OverlapChecker]] = {}


def merge_attention(
    outs: Parts,
    lses: Parts,
    sink: torch.Tensor | None = None,
    out: torch.Tensor | None = None,
) -> tuple[torch.Tensor, torch.Tensor]:
    """Attention over the union of disjoint sets of keys, from its results over each of them without a sink.

    Args:
        outs: any number of BF16, FP16 or FP32 tensors of one shape: [H, D], [T, H, D] or [B, S, H, D].
            Both this and `lses` may also be one tensor, with the parts along its first dimension.
        lses: for each, its FP32 LSE in natural log, shaped like it without D and with any strides.
            Where one is -inf, or +inf as some libraries return, that part is empty and its values are ignored.
        sink: FP32 [H], a logit for each head that joins the merged softmax with a value of zero.
        out: where to write the result; by default a new tensor. It may be one of `outs`, but overlap no other way.

    Returns:
        `out`, and the merged LSE without the sink. A row that is empty in every part gets zeros and -inf.
    """
    if is_compiling():
        _check_arguments(outs, lses, sink, out)
        result, lse = _run_torch_op(list(outs), list(lses), sink)
        return result if out is None else out.copy_(result), lse
    results = _run_merge(outs, lses, sink, out)
    record_outputs("merge_attention", results, (outs, lses, sink, out))
    return results


def merge_attention_across(
    out: torch.Tensor,
    lse: torch.Tensor,
    sink: torch.Tensor | None = None,
    group: "dist.ProcessGroup | None" = None,
) -> tuple[torch.Tensor, torch.Tensor]:
    """Merge the parts of all ranks of `group`, by default the world. All ranks get bit-identical results.

    Each rank passes the same shapes and the same `sink`, and a part that was computed without a sink.
    """
    check_parts([out], [lse], sink, tuple(MERGE_DTYPE_NAMES))
    ranks = range(dist.get_world_size(group))
    outs, lses = ([part.new_empty(part.shape) for _ in ranks] for part in (out, lse))
    dist.all_gather(outs, out.detach().contiguous(), group)
    dist.all_gather(lses, lse.detach().contiguous(), group)
    results = merge_attention(outs, lses, sink)
    forbid_backward("merge_attention_across", results, (out, lse))
    return results


def _check_arguments(outs: Parts, lses: Parts, sink: torch.Tensor | None, out: torch.Tensor | None) -> None:
    shape = check_parts(outs, lses, sink, tuple(MERGE_DTYPE_NAMES))
    vector_length = VECTOR_BYTES // outs[0].element_size()
    if len(shape) > 4 or shape[-1] % vector_length or not 0 < shape[-1] <= 1 << 20 or lses[0].numel() > _MAX_ROWS:
        raise ValueError(
            f"outs[0] has shape {list(shape)}, but must have 2 to 4 dimensions, at most {_MAX_ROWS} rows, "
            f"and a head_dim that is a multiple of {vector_length}, up to {1 << 20}"
        )
    if out is not None:
        check_tensor("out", out, (outs[0].dtype,), shape)


def _check_layouts(outs: Parts, lses: Parts, sink: torch.Tensor | None, out: torch.Tensor | None) -> None:
    device = outs[0].device
    for i, (part, lse) in enumerate(zip(outs, lses, strict=True)):
        check_layout(f"outs[{i}]", part, device, VECTOR_BYTES)
        check_layout(f"lses[{i}]", lse[..., None], device)
    if sink is not None:
        check_layout("sink", sink[:, None], device)
    if out is not None:
        check_layout("out", out, device, VECTOR_BYTES)


def _get_metadata(tensor: torch.Tensor) -> tuple[Any, ...]:
    return tensor.device, tensor.dtype, tensor.shape, tensor.stride()


def _inspect_parts(parts: Parts) -> tuple[tuple[Any, ...], Sequence[int]]:
    """Return the metadata and the addresses of `parts`. A stacked tensor is read once, not once for each part."""
    if isinstance(parts, torch.Tensor):
        metadata, base = _get_metadata(parts), parts.data_ptr()
        part_count, stride_bytes = metadata[2][0], metadata[3][0] * metadata[1].itemsize
        addresses = range(base, base + part_count * stride_bytes, stride_bytes) if stride_bytes else [base] * part_count
        return (metadata, "stacked"), addresses
    return tuple(map(_get_metadata, parts)), [part.data_ptr() for part in parts]


def _make_overlap_checker(
    outs: Parts, lses: Parts, sink: torch.Tensor | None, out: torch.Tensor | None
) -> OverlapChecker:
    """The checker expects the addresses of `outs`, `lses`, `out` and `sink`, in that order."""
    parts = {f"outs[{i}]": part for i, part in enumerate(outs)}
    tensors = {**parts, **{f"lses[{i}]": lse for i, lse in enumerate(lses)}, "out": out, "sink": sink}
    return OverlapChecker({name: x for name, x in tensors.items() if x is not None}, ["out"], in_place=list(parts))


def _run_merge(
    outs: Parts, lses: Parts, sink: torch.Tensor | None, out: torch.Tensor | None
) -> tuple[torch.Tensor, torch.Tensor]:
    try:
        (out_metadata, addresses), (lse_metadata, lse_addresses) = _inspect_parts(outs), _inspect_parts(lses)
        executor: Any = executor_for(out_metadata[0][0], "outs[0]")
        cache_key = (
            executor,
            out_metadata,
            lse_metadata,
            sink is None or _get_metadata(sink),
            out is None or _get_metadata(out),
        )
    except (AttributeError, IndexError) as error:
        raise_validation_error(error, lambda: _check_arguments(outs, lses, sink, out))
    entry = _plans.get(cache_key)
    if entry is None:
        _check_arguments(outs, lses, sink, out)
        _check_layouts(outs, lses, sink, out)
        if lses[0].numel() == 0:
            return outs[0].new_empty(outs[0].shape) if out is None else out, lses[0].new_empty(lses[0].shape)
        checker = _make_overlap_checker(outs, lses, sink, out)
        entry = insert_bounded(_plans, cache_key, (make_plan(executor.kernel, outs, lses, out), checker))
    plan, checker = entry
    if out is not None:
        checker.check_addresses([*addresses, *lse_addresses, out.data_ptr(), 0 if sink is None else sink.data_ptr()])
    result, lse = plan.allocate_out() if out is None else out, plan.allocate_lse()
    if math.gcd(VECTOR_BYTES, result.data_ptr(), *addresses) < VECTOR_BYTES:
        _check_layouts(outs, lses, sink, out)
    launch_merge(plan, addresses, lse_addresses, sink, result, lse)
    return result, lse


@register_torch_op("merge_attention", lambda outs, lses, _: tuple(x[0].new_empty(x[0].shape) for x in (outs, lses)))
def _run_torch_op(
    outs: Sequence[torch.Tensor], lses: Sequence[torch.Tensor], sink: torch.Tensor | None
) -> tuple[torch.Tensor, torch.Tensor]:
    return _run_merge(outs, lses, sink, None)
