"""`sparse_attention`, eagerly and as the operator `dsv4::sparse_attention`."""

import math
from collections.abc import Sequence
from typing import Any, NoReturn

import torch
from torch.compiler import is_compiling, is_dynamo_compiling
from torch.types import Number

from dsv4.formats.checks import convert_scalar
from dsv4.formats.keys import CACHE_TYPES, Angles, Keys
from dsv4.formats.kv_cache import HEAD_DIM, V4Cache
from dsv4.ops.sparse_attention.plan import (
    Call,
    Plan,
    check_arguments,
    check_call,
    insert_workspace,
    make_plan,
    prepare_arguments,
)
from dsv4.runtime.autograd import record_outputs
from dsv4.runtime.bindings import bindings
from dsv4.runtime.executor import executor_for
from dsv4.runtime.observers import notify_observers, observers
from dsv4.runtime.operators import convert_traced_scalar, register_torch_op
from dsv4.runtime.plan_cache import ArgumentSpec, PlanCache, raise_validation_error
from dsv4.validation.aliasing import get_address

_NUM_LIST_TENSORS, _NUM_KEYS_TENSORS = 4, 7
"""A flattened `Keys` has four tensors of its index list, then up to three of its cache."""
_plans: PlanCache[Plan] = PlanCache()


def sparse_attention(
    q: torch.Tensor,
    keys: Sequence[Keys],
    sink: torch.Tensor | None = None,
    scale: float | None = None,
    out: torch.Tensor | None = None,
    num_splits: int | None = None,
    batch_invariant: bool = False,
    backend: str | None = None,
    inverse_rope: Angles | None = None,
    max_logits: torch.Tensor | None = None,
    empty_lse: float = -math.inf,
    return_lse: bool = True,
) -> tuple[torch.Tensor, Any]:
    """Attention of each query token over the cache rows that it lists, which are both its keys and its values.

    Args:
        q: BF16 [T, H, D], with H from 1 to 128. D is the width of the cache's keys: 512, or 576.
        keys: one or two `Keys`, under one softmax.
        sink: FP32 [H], a logit for each head that joins the softmax with a value of zero. It is not scaled.
        scale: multiplies the scores; D ** -0.5 by default.
        out: where to write the result, which must overlap no other argument; by default a new tensor.
        num_splits: the split-KV count, from 1 to 16; by default chosen from the shapes.
        batch_invariant: make each token's result bitwise independent of the batch, at some cost in speed.
        backend: "sm90" (Hopper), "sm100" (B200, B300) or "sm80" (any GPU, slower); by default the fastest.
        inverse_rope: positions, int64 [T], and a table, FP32 [N, 64], of 32 cosines then 32 sines for each position.
            Applies inverse RoPE to the result's last 64 channels, which are NaN for a position outside the table.
        max_logits: FP32 [T, H], where to write each row's largest scaled score, or -inf.
        empty_lse: the LSE of a token with no keys, whose result is zeros.
        return_lse: if False, None is returned for the LSE, which saves the host an allocation.

    Returns:
        `out`, BF16 [T, H, 512], and the LSE, FP32 [T, H], in natural log and without the sink.
    """
    rope = inverse_rope
    call = q, keys, sink, scale, out, num_splits, batch_invariant, backend, rope, max_logits, empty_lse, return_lse
    if is_dynamo_compiling() or (type(q) is not torch.Tensor and is_compiling()):
        return _trace_call(Call(*[convert_traced_scalar(field) for field in call]))
    return _run_attention(call, True)


def _make_call(fields: tuple[Any, ...]) -> Call:
    return Call(*[convert_scalar(field) for field in fields])


def _trace_call(call: Call) -> tuple[torch.Tensor, Any]:
    check_arguments(call._replace(scale=None, num_splits=None, empty_lse=0.0))
    q, keys, sink, scale, out, *options, rope, max_logits, empty_lse, return_lse = call
    out = q.new_empty(*q.shape[:2], HEAD_DIM) if out is None else out
    lse = _run_torch_op(
        q, *_flatten_keys(keys), sink, scale, out, *options, *(rope or (None, None)), max_logits, empty_lse
    )
    return out, lse if return_lse else None


def _run_attention(call: tuple[Any, ...], is_eager: bool) -> tuple[torch.Tensor, Any]:
    """`call` is a plain tuple of the fields of a `Call`. Using it, and `Keys`' private fields, saves host time."""
    q, keys, sink, scale, out, num_splits, batch_invariant, backend, rope, max_logits, empty_lse, return_lse = call
    if observers and not return_lse:
        return _run_attention((*call[:-1], True), is_eager)[0], None
    try:
        positions, cos_sin = (None, None) if rope is None else rope
        arguments: tuple[Any, ...] = q, out, max_logits, sink, positions, cos_sin
        key: tuple[Any, ...] = (
            q.is_cpu and executor_for(q.device, "q"),
            q.numel(),
            out is None,
            max_logits is None,
            sink is None,
            rope is None,
            scale,
            num_splits,
            batch_invariant,
            backend,
            empty_lse,
            return_lse,
        )
        for source in keys:
            cache = source._cache
            if type(cache) is V4Cache:  # A fast path for the format that serving engines use.
                arguments += *source._tensors, cache.pages
                key += source._is_none, get_address(cache.pages) % 16
            else:
                arguments += source._tensors + cache.tensors
                key += source._is_none, type(cache), len(arguments), get_address(cache.tensors[0]) % 16
        plan, spec, tensors = _plans.find_plan(key, arguments) or _plans.add_plan(key, arguments, _make_plan, call)
        binding_key = *map(get_address, tensors), plan.identifier
        ordered = bindings.get(binding_key) or prepare_arguments(plan, spec, arguments, binding_key)
        if plan.workspace_bytes:
            ordered = insert_workspace(plan, ordered, q, is_eager)
        out, lse = plan.allocate_out() if out is None else out, plan.allocate_lse()
        plan.kernel(q, out, lse, *ordered)
    except Exception as error:
        _raise_validation_error(error, call)
    if observers:
        notify_observers("sparse_attention", _make_call(call)._asdict(), (out, lse))
    if spec.affects_autograd and is_eager:
        record_outputs("sparse_attention", (out, lse if return_lse else None, max_logits), arguments)
    return out, lse if return_lse else None


def _make_plan(call: tuple[Any, ...]) -> tuple[Plan, ArgumentSpec]:
    return make_plan(_make_call(call))


def _raise_validation_error(error: Exception, call: tuple[Any, ...]) -> NoReturn:
    raise_validation_error(error, lambda: check_call(_make_call(call)))


def _flatten_keys(keys: Sequence[Keys]) -> tuple[list[torch.Tensor | None], list[int]]:
    """Convert `keys` to what a torch operator accepts: tensors, and each cache's index in `CACHE_TYPES`."""
    tensors: list[torch.Tensor | None] = []
    for source in keys:
        tensors += [*source.parts.values(), *source.cache.parts.values(), None, None][:_NUM_KEYS_TENSORS]
    return tensors, [CACHE_TYPES.index(type(source.cache)) for source in keys]


def _unflatten_keys(tensors: Sequence[Any], cache_types: Sequence[int]) -> list[Keys]:
    groups = (tensors[start : start + _NUM_KEYS_TENSORS] for start in range(0, len(tensors), _NUM_KEYS_TENSORS))
    return [
        Keys(
            CACHE_TYPES[type_idx](*(x for x in group[_NUM_LIST_TENSORS:] if x is not None)), *group[:_NUM_LIST_TENSORS]
        )
        for type_idx, group in zip(cache_types, groups, strict=True)
    ]


def _make_fake_lse(q: torch.Tensor, *_: Any) -> torch.Tensor:
    return q.new_empty(q.shape[:2], dtype=torch.float32)


@register_torch_op("sparse_attention", _make_fake_lse, mutates=("out", "max_logits"))
def _run_torch_op(
    q: torch.Tensor,
    keys: Sequence[torch.Tensor | None],
    cache_types: Sequence[int],
    sink: torch.Tensor | None,
    scale: Number | None,
    out: torch.Tensor,
    num_splits: int | None,
    batch_invariant: bool,
    backend: str | None,
    positions: torch.Tensor | None,
    cos_sin: torch.Tensor | None,
    max_logits: torch.Tensor | None,
    empty_lse: Number,
) -> torch.Tensor:
    """Write `out` and return the LSE. torch.compile forbids a workspace that outlives the call."""
    rope, options = None if positions is None else (positions, cos_sin), (num_splits, batch_invariant, backend)
    call = q, _unflatten_keys(keys, cache_types), sink, scale, out, *options, rope, max_logits, empty_lse, True
    return _run_attention(call, is_eager=False)[1]
