"""`rope_and_insert`, eagerly and as the operator `dsv4::rope_and_insert`."""

from functools import partial
from typing import Any

import torch
from torch.compiler import is_compiling
from torch.types import Number

from dsv4.formats.checks import check_layout
from dsv4.formats.kv_cache import V4Cache
from dsv4.ops.kv_insert.heuristics import select_config
from dsv4.runtime.autograd import record_outputs
from dsv4.runtime.executor import Kernel, executor_for
from dsv4.runtime.operators import convert_traced_scalar, register_torch_op
from dsv4.runtime.plan_cache import ArgumentSpec, PlanCache, get_placeholder_tensor, raise_validation_error
from dsv4.validation.kv_insert import check_epsilon, check_insert_shapes

_BF16 = (torch.bfloat16,)
_TENSOR_NAMES = "q", "kv", "cache.pages", "slots", "positions", "cos_sin", "kv_weight", "out"
_plans: PlanCache[Kernel] = PlanCache()


def rope_and_insert(
    q: torch.Tensor | None,
    kv: torch.Tensor,
    cache: V4Cache,
    slots: torch.Tensor,
    positions: torch.Tensor,
    cos_sin: torch.Tensor,
    eps: float = 1e-6,
    kv_weight: torch.Tensor | None = None,
    q_norm: bool = True,
    out: torch.Tensor | None = None,
) -> Any:
    """In one launch: normalize and rotate each head of `q`, and rotate, quantize and store each row of `kv`.

    Args:
        q: BF16 [T, H, 512], or None to only write the cache.
        kv: BF16 [T, 512].
        cache: receives the same bytes as vLLM writes.
        slots: int64 [T], all different. A negative or out-of-range slot is skipped.
        positions: int64 [T]. A position outside `cos_sin` makes that token's RoPE channels NaN.
        cos_sin: FP32 [N, 64], 32 cosines and then 32 sines, as from `dsv4.Rope.table` or vLLM.
        eps: the epsilon of the RMS norms.
        kv_weight: FP32 [512]. With it, `kv` first goes through an RMS norm with this weight.
        q_norm: whether each head goes through an RMS norm, which has no weight.
        out: where to write the queries, which may be `q` itself; by default a new tensor.

    Returns:
        The queries, BF16 [T, H, 512], or None without `q`.
    """
    if is_compiling():
        check_insert_shapes(q, kv, cache, slots, positions, cos_sin, kv_weight, out, _BF16)
        out = q.new_empty(q.shape) if out is None and q is not None else out
        options = convert_traced_scalar(eps), kv_weight, convert_traced_scalar(q_norm)
        _run_torch_op(q, kv, cache.pages, slots, positions, cos_sin, *options, out)
        return out
    return _run_insert((q, kv, cache, slots, positions, cos_sin, kv_weight, out), eps, q_norm, is_eager=True)


def _make_plan(call: tuple[Any, ...], eps: float) -> tuple[Kernel, ArgumentSpec]:
    _check_call(call, eps)
    executor = executor_for(call[1].device, "kv")
    spec = ArgumentSpec(_get_named_tensors(call), outputs=("out", "cache.pages"), in_place=["q"])
    return executor.kernel(select_config(executor.target.arch)), spec


def _run_insert(call: tuple[Any, ...], eps: float, q_norm: bool, is_eager: bool) -> torch.Tensor | None:
    """`call` has the arguments in `_TENSOR_NAMES`, with the `V4Cache` in place of `cache.pages`."""
    q, kv, cache, slots, positions, cos_sin, weight, out = call
    try:
        arguments = q, kv, cache.pages, slots, positions, cos_sin, weight, out
        executor = kv.is_cpu and executor_for(kv.device, "kv")
        key = executor, kv.numel(), type(cache), q is None, weight is None, out is None, eps
        kernel, spec, packed = _plans.prepare_call(key, arguments, _make_plan, call, eps)
        _, _, pages, slots, positions, _, weight, _ = packed
        if out is None and q is not None:
            out = torch.empty_like(q, memory_format=torch.contiguous_format)
        if kv.numel():
            head_count = 0 if q is None else q.shape[1]
            q_and_out = (q, out) if head_count else (kv[:, None],) * 2
            weight = get_placeholder_tensor(torch.float32, kv.device) if weight is None else weight
            kernel(*q_and_out, kv, pages, slots, positions, cos_sin, weight, head_count, int(q_norm), float(eps))
    except Exception as error:
        raise_validation_error(error, partial(_check_call, call, eps))
    if spec.affects_autograd and is_eager:
        record_outputs("rope_and_insert", (out, pages), arguments)
    return out


def _get_named_tensors(call: tuple[Any, ...]) -> dict[str, Any]:
    return {**dict(zip(_TENSOR_NAMES, call, strict=True)), "cache.pages": call[2].pages}


def _check_call(call: tuple[Any, ...], eps: float) -> None:
    q, kv, cache, slots, positions, cos_sin, weight, out = call
    check_insert_shapes(q, kv, cache, slots, positions, cos_sin, weight, out, _BF16)
    check_epsilon(eps)
    for name, tensor in _get_named_tensors(call).items():
        if tensor is not None:
            check_layout(name, tensor, kv.device, 16 if tensor.is_floating_point() else 8)
    if not cos_sin.is_contiguous():
        raise ValueError(f"cos_sin has strides {cos_sin.stride()}, but must be contiguous")


@register_torch_op("rope_and_insert", mutates=("pages", "out"))
def _run_torch_op(
    q: torch.Tensor | None,
    kv: torch.Tensor,
    pages: torch.Tensor,
    slots: torch.Tensor,
    positions: torch.Tensor,
    cos_sin: torch.Tensor,
    eps: Number,
    kv_weight: torch.Tensor | None,
    q_norm: bool,
    out: torch.Tensor | None,
) -> None:
    _run_insert((q, kv, V4Cache(pages), slots, positions, cos_sin, kv_weight, out), eps, q_norm, is_eager=False)
