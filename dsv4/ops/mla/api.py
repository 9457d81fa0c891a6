"""`mla_attention`, eagerly and as the operator `dsv4::mla_attention`."""

import math
from functools import partial
from typing import Any

import torch
from torch.compiler import is_compiling, is_dynamo_compiling
from torch.types import Number

from dsv4.formats.checks import convert_scalar
from dsv4.formats.keys import Keys
from dsv4.formats.latent_cache import LATENT_DIM, Bf16Cache
from dsv4.kernels.attention.sparse.config import MAX_SPLITS as MAX_SPARSE_SPLITS
from dsv4.kernels.common.config import LOG2_E
from dsv4.ops.mla.plan import Plan, check_arguments, check_call, make_plan
from dsv4.ops.sparse_attention.api import sparse_attention
from dsv4.runtime.autograd import record_outputs
from dsv4.runtime.executor import executor_for
from dsv4.runtime.operators import convert_traced_scalar, register_torch_op
from dsv4.runtime.plan_cache import ArgumentSpec, PlanCache, raise_validation_error
from dsv4.runtime.workspace import get_workspace
from dsv4.validation.dense_attention import check_empty_lse
from dsv4.validation.mla import PagedBatch

_plans: PlanCache[Plan] = PlanCache()


def mla_attention(
    q_nope: torch.Tensor,
    q_rope: torch.Tensor,
    latent_cache: torch.Tensor,
    rope_cache: torch.Tensor,
    block_table: torch.Tensor,
    seq_lens: torch.Tensor,
    query_start: torch.Tensor | None = None,
    *,
    scale: float,
    causal: bool = True,
    out: torch.Tensor | None = None,
    num_splits: int | None = None,
    batch_invariant: bool = False,
    backend: str | None = None,
    empty_lse: float = -math.inf,
) -> tuple[torch.Tensor, torch.Tensor]:
    """DeepSeek V2 and V3's latent attention over paged caches. Keys are latent and RoPE channels; values the latent.

    Args:
        q_nope: BF16 [T, H, 512], already multiplied by the keys' up-projection, with H from 1 to 128.
        q_rope: BF16 [T, H, 64].
        latent_cache: BF16 [blocks, block, 512] or [blocks, block, 1, 512]. It already holds the new tokens.
        rope_cache: like `latent_cache`, with 64 channels.
        block_table: int32 [B, N], each request's blocks. One that is negative or out of range is skipped.
        seq_lens: int32 [B], each request's keys, the new tokens' included. They are clamped to the table.
        query_start: int32 [B + 1], ascending: where each request's tokens start. By default each has T / B.
        scale: multiplies the scores. For these models it is 192 ** -0.5, times YaRN's factor.
        causal: a request's last token sees all its keys, the one before sees one fewer, and so on.
        out: where to write the result, which must overlap no other argument; by default a new tensor.
        num_splits: the maximum split-KV count, from 1 to 128; by default chosen from the lengths.
        batch_invariant: make each request's result bitwise independent of the batch, as any `num_splits` does.
        backend: "sm90", "sm100" or "sm80"; by default the fastest that the GPU has.
        empty_lse: the LSE of a token that sees no key or is in no request, whose result is zeros.

    Returns:
        `out`, BF16 [T, H, 512], and the LSE, FP32 [T, H], in natural log.
    """
    tensors = q_nope, q_rope, latent_cache, rope_cache, block_table, seq_lens, query_start
    if batch_invariant and num_splits is None:
        num_splits = 1
    options = scale, causal, num_splits, backend, empty_lse
    if is_dynamo_compiling() or (type(q_nope) is not torch.Tensor and is_compiling()):
        scale, causal, num_splits, backend, empty_lse = [convert_traced_scalar(option) for option in options]
        check_arguments(PagedBatch(*tensors), 1.0, out, None)
        out = q_nope.new_empty(q_nope.shape) if out is None else out
        return out, _run_torch_op(*tensors, out, scale, causal, num_splits, backend, empty_lse)
    return _run_attention((*tensors, out), options, is_eager=True)


def _check_all_arguments(arguments: tuple[Any, ...], options: tuple[Any, ...]) -> None:
    scale, _, num_splits, _, empty_lse = options
    check_call(PagedBatch(*arguments[:-1]), scale, arguments[-1], num_splits)
    check_empty_lse(empty_lse)


def _make_plan(arguments: tuple[Any, ...], options: tuple[Any, ...]) -> tuple[Plan, ArgumentSpec]:
    _check_all_arguments(arguments, options)
    batch, (_, _, num_splits, backend, _) = PagedBatch(*arguments[:-1]), options
    spec = ArgumentSpec({**batch._asdict(), "out": arguments[-1]}, outputs=["out"])
    return make_plan(batch, convert_scalar(num_splits), backend), spec


def _run_attention(
    arguments: tuple[Any, ...], options: tuple[Any, ...], is_eager: bool
) -> tuple[torch.Tensor, torch.Tensor]:
    """`arguments` are the fields of a `PagedBatch`, and then `out`."""
    q_nope, (scale, causal, num_splits, _, empty_lse) = arguments[0], options
    try:
        executor = q_nope.is_cpu and executor_for(q_nope.device, "q_nope")
        key = executor, q_nope.numel(), arguments[-2] is None, arguments[-1] is None, options
        plan, spec, packed = _plans.prepare_call(key, arguments, _make_plan, arguments, options)
        _, q_rope, latent, rope, block_table, seq_lens, query_start, out = packed
        kernel, allocate_out, allocate_lse, query_start_placeholder, workspace, workspace_bytes, scalars, _, _ = plan
        out = allocate_out() if out is None else out
        if kernel is None:
            with torch.no_grad():
                lse = _run_sparse_fallback(
                    plan, PagedBatch(*packed[:-1]), scale, causal, out.data, num_splits, empty_lse
                )
        else:
            if latent.ndim == 4:
                latent, rope = latent.squeeze(2), rope.squeeze(2)
            lse = allocate_lse()
            if workspace_bytes:
                workspace = get_workspace(q_nope, q_nope.get_device(), workspace_bytes, is_eager and not num_splits)
            kernel(
                q_nope,
                q_rope,
                latent,
                rope,
                out,
                block_table,
                seq_lens,
                query_start_placeholder if query_start is None else query_start,
                lse,
                workspace,
                float(scale) * LOG2_E,
                float(empty_lse),
                1 if causal else 0,
                *scalars,
            )
    except Exception as error:
        raise_validation_error(error, partial(_check_all_arguments, arguments, options))
    if spec.affects_autograd and is_eager:
        record_outputs("mla_attention", (out, lse), arguments)
    return out, lse


def _run_sparse_fallback(
    plan: Plan,
    batch: PagedBatch,
    scale: float,
    causal: bool,
    out: torch.Tensor,
    num_splits: int | None,
    empty_lse: float,
) -> torch.Tensor:
    """Write `out` and return the LSE through sparse attention, which supports every GPU and page size."""
    if plan.flatten_kernel is None:
        return out.zero_().new_full(out.shape[:2], empty_lse, dtype=torch.float32)
    q, (requests, lengths) = out.new_empty(*out.shape[:2], LATENT_DIM), batch.seq_lens.new_empty(2, len(out))
    metadata = batch.seq_lens, plan.query_start_placeholder if batch.query_start is None else batch.query_start
    plan.flatten_kernel(batch.q_nope, batch.q_rope, q, requests, lengths, *metadata, 1 if causal else 0, *plan.scalars)
    keys = Keys(Bf16Cache(batch.latent_cache, batch.rope_cache), None, lengths, batch.block_table, requests)
    options: dict[str, Any] = {"num_splits": num_splits and min(num_splits, MAX_SPARSE_SPLITS), "empty_lse": empty_lse}
    return sparse_attention(q, [keys], scale=scale, out=out, backend=plan.sparse_backend, **options)[1]


def _make_fake_lse(q_nope: torch.Tensor, *_: Any) -> torch.Tensor:
    return q_nope.new_empty(q_nope.shape[:2], dtype=torch.float32)


@register_torch_op("mla_attention", _make_fake_lse, mutates=("out",))
def _run_torch_op(
    q_nope: torch.Tensor,
    q_rope: torch.Tensor,
    latent_cache: torch.Tensor,
    rope_cache: torch.Tensor,
    block_table: torch.Tensor,
    seq_lens: torch.Tensor,
    query_start: torch.Tensor | None,
    out: torch.Tensor,
    scale: Number,
    causal: bool,
    num_splits: int | None,
    backend: str | None,
    empty_lse: Number,
) -> torch.Tensor:
    """Write `out` and return the LSE. torch.compile forbids a workspace that outlives the call."""
    tensors = q_nope, q_rope, latent_cache, rope_cache, block_table, seq_lens, query_start
    return _run_attention((*tensors, out), (scale, causal, num_splits, backend, empty_lse), is_eager=False)[1]
