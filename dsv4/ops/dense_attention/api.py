"""`attention` and `attention_varlen`, eagerly and as the operator `dsv4::attention`."""

import math
from functools import partial

import torch
from torch.compiler import is_compiling
from torch.types import Number

from dsv4.formats.checks import check_layout, check_num_splits, check_tensor, convert_scalar
from dsv4.kernels.attention.dense.config import MAX_LENGTH, MAX_SPLITS
from dsv4.kernels.common.config import DTYPE_NAMES
from dsv4.ops.dense_attention.heuristics import HEAD_SIZES
from dsv4.ops.dense_attention.plan import Call, Plan, make_plan
from dsv4.runtime.autograd import fill_zeros, record_outputs
from dsv4.runtime.executor import executor_for
from dsv4.runtime.operators import convert_traced_scalar, register_torch_op
from dsv4.runtime.plan_cache import ArgumentSpec, PlanCache, raise_validation_error
from dsv4.validation.dense_attention import check_dense_options, check_dense_shapes

_plans: PlanCache[Plan | None] = PlanCache()


def attention(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    causal: bool = False,
    scale: float | None = None,
    sink: torch.Tensor | None = None,
    window: int | None = None,
    out: torch.Tensor | None = None,
    num_splits: int | None = None,
) -> tuple[torch.Tensor, torch.Tensor]:
    """Flash attention. Queries are aligned to the end of the keys: query i has position i + keys - queries.

    Args:
        q: BF16 or FP16 [B, S, H, D], with D 64, 128, 192, 256 or 512.
        k: [B, N, G, D], where G divides H.
        v: [B, N, G, D], or [B, N, G, 128] if D is 192.
        causal: a query sees no key after its position.
        scale: multiplies the scores; D ** -0.5 by default.
        sink: FP32 [H], a logit for each head that joins the softmax with a value of zero. It is not scaled.
        window: a query sees only keys less than this far from its position: with `causal`, the last `window`.
        out: where to write the result, which must overlap no other argument; by default a new tensor.
        num_splits: the split-KV count, from 1 to 64; by default chosen from the shapes. If it is
            given, the result is batch-invariant.

    Returns:
        `out`, [B, S, H, head_dim of v], and the LSE, FP32 [B, S, H], in natural log and without the sink.
        A query with no keys gets zeros and -inf.
    """
    return _dispatch_call(Call(q, k, v, None, causal, scale, sink, window, out, num_splits))


def attention_varlen(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    query_start: torch.Tensor,
    key_start: torch.Tensor,
    causal: bool = False,
    scale: float | None = None,
    sink: torch.Tensor | None = None,
    window: int | None = None,
    out: torch.Tensor | None = None,
    num_splits: int | None = None,
) -> tuple[torch.Tensor, torch.Tensor]:
    """`attention` over sequences packed end to end: q is [T, H, D], and k and v are [N, G, D].

    Sequence i has the queries from `query_start[i]` to `query_start[i + 1]`, and likewise its keys. Both lists are
    int32, on the device and ascending; entries are clamped to the tensors. Tokens in no sequence get zeros and -inf.
    """
    return _dispatch_call(Call(q, k, v, (query_start, key_start), causal, scale, sink, window, out, num_splits))


def _dispatch_call(call: Call) -> tuple[torch.Tensor, torch.Tensor]:
    if not is_compiling():
        return _run_attention(call, is_eager=True)
    call = Call(*[convert_traced_scalar(field) for field in call])
    shape = _check_arguments(call._replace(scale=None, window=None, num_splits=None))
    out = call.q.new_empty(shape) if call.out is None else call.out
    starts = call.starts or (None, None)
    return out, _run_torch_op(
        call.q, call.k, call.v, *starts, call.causal, call.scale, call.sink, call.window, out, call.num_splits
    )


def _check_arguments(call: Call) -> tuple[int, ...]:
    """Validate what torch.compile can trace (types, shapes and options), and return the output's shape."""
    q, k, v = call[:3]
    shape = check_dense_shapes(q, k, v, call.starts, call.sink, tuple(DTYPE_NAMES))
    check_dense_options(call.scale, call.window)
    if not any(q.shape[-1] == head_dim and shape[-1] == head_dim_v for head_dim, head_dim_v in HEAD_SIZES):
        supported = ", ".join(f"{head_dim}/{head_dim_v}" for head_dim, head_dim_v in HEAD_SIZES)
        raise ValueError(f"head_dim of q and of v is {q.shape[-1]}/{shape[-1]}, but must be one of {supported}")
    for name, row_count in (("q", q.numel() // q.shape[-1]), ("k", k.shape[-3])):
        if row_count > MAX_LENGTH:
            raise ValueError(f"{name} has {row_count} rows, but may have at most {MAX_LENGTH}")
    check_num_splits(call.num_splits, MAX_SPLITS)
    if call.out is not None:
        check_tensor("out", call.out, (q.dtype,), shape)
    return shape


def _check_call(call: Call) -> tuple[int, ...]:
    shape = _check_arguments(call)
    for name, tensor in _get_named_tensors(call).items():
        if tensor is not None:
            check_layout(name, tensor, call.q.device, 16 if tensor.ndim > 1 else 0)
    return shape


def _get_named_tensors(call: Call) -> dict[str, torch.Tensor | None]:
    query_start, key_start = call.starts or (None, None)
    tensors = {"q": call.q, "k": call.k, "v": call.v, "out": call.out}
    return {**tensors, "sink": call.sink, "query_start": query_start, "key_start": key_start}


def _convert_scalars(call: Call) -> Call:
    return Call(*[convert_scalar(field) for field in call])


def _make_plan(call: Call) -> tuple[Plan | None, ArgumentSpec]:
    """The plan is None if `q` or `k` is empty."""
    shape, executor = _check_call(call), executor_for(call.q.device, "q")
    spec = ArgumentSpec(_get_named_tensors(call), outputs=["out"])
    return make_plan(executor, _convert_scalars(call), shape) if call.q.numel() and call.k.numel() else None, spec


def _run_attention(call: Call, is_eager: bool) -> tuple[torch.Tensor, torch.Tensor]:
    q, k, v, starts, causal, scale, sink, window, out, num_splits = call
    arguments = q, k, v, out, sink, *(starts or (None, None))
    try:
        options = out is None, sink is None, starts is None, causal, scale, window, num_splits
        key = q.is_cpu and executor_for(q.device, "q"), q.numel(), k.numel(), options
        plan, spec, packed = _plans.prepare_call(key, arguments, _make_plan, call)
        if spec.strided_vectors:
            call = call._replace(sink=packed[4], starts=starts and (packed[5], packed[6]))
        if plan is None:
            out = q.new_zeros(*q.shape[:-1], v.shape[-1]) if out is None else fill_zeros(out)
            result = out, q.new_full(q.shape[:-1], -math.inf, dtype=torch.float32)
        else:
            result = plan.launch_kernel(call, is_eager)
    except Exception as error:
        raise_validation_error(error, partial(_check_call, call))
    if spec.affects_autograd and is_eager:
        record_outputs("attention", result, arguments)
    return result


@register_torch_op("attention", lambda q, *_: q.new_empty(q.shape[:-1], dtype=torch.float32), mutates=["out"])
def _run_torch_op(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    query_start: torch.Tensor | None,
    key_start: torch.Tensor | None,
    causal: bool,
    scale: Number | None,
    sink: torch.Tensor | None,
    window: int | None,
    out: torch.Tensor,
    num_splits: int | None,
) -> torch.Tensor:
    """Write `out` and return the LSE. torch.compile forbids a workspace that outlives the call."""
    starts = None if query_start is None or key_start is None else (query_start, key_start)
    return _run_attention(Call(q, k, v, starts, causal, scale, sink, window, out, num_splits), is_eager=False)[1]
