"""Validation and the launch plan of MLA: everything that depends only on shapes and options, computed once."""

from typing import Any, NamedTuple

import torch

from dsv4.formats.checks import check_layout, check_num_splits, check_tensor
from dsv4.kernels.attention.mla.config import MAX_SPLITS, WORKSPACE_BYTES_PER_CTA, FlattenConfig, MlaConfig
from dsv4.ops.mla.heuristics import FALLBACK_BACKEND, Shape, select_backend, select_launch
from dsv4.runtime.executor import Kernel, executor_for
from dsv4.runtime.plan_cache import Allocator, get_placeholder_tensor, make_allocator
from dsv4.validation.mla import PagedBatch

MAX_HEADS = 128
MAX_SEQ_LEN = 1 << 30
MAX_TOKENS = MAX_PAGE_SIZE = 1 << 23


class Plan(NamedTuple):
    kernel: Kernel | None
    """None if the call runs through sparse attention, or is empty."""
    allocate_out: Allocator
    allocate_lse: Allocator
    query_start_placeholder: Any
    workspace_placeholder: Any
    workspace_bytes: int = 0
    scalars: tuple[int, ...] = ()
    flatten_kernel: Kernel | None = None
    """Converts the batch to the arguments of sparse attention. None if there is no token or no key."""
    sparse_backend: str | None = None


def check_arguments(batch: PagedBatch, scale: float, out: torch.Tensor | None, num_splits: int | None) -> None:
    """Validate what torch.compile can trace: types, shapes and options."""
    batch.check(scale, (torch.bfloat16,))
    token_count, head_count, _ = shape = batch.q_nope.shape
    if not 1 <= head_count <= MAX_HEADS:
        raise ValueError(f"q_nope has {head_count} heads, but must have from 1 to {MAX_HEADS}")
    if token_count > MAX_TOKENS:
        raise ValueError(f"q_nope has {token_count} tokens, but may have at most {MAX_TOKENS}")
    if batch.latent_cache.shape[1] > MAX_PAGE_SIZE:
        raise ValueError(f"latent_cache has blocks of {batch.latent_cache.shape[1]}, but the limit is {MAX_PAGE_SIZE}")
    if out is not None:
        check_tensor("out", out, (torch.bfloat16,), shape)
    check_num_splits(num_splits, MAX_SPLITS)


def check_call(batch: PagedBatch, scale: float, out: torch.Tensor | None, num_splits: int | None) -> None:
    """Run `check_arguments`, then validate devices, strides and alignment."""
    check_arguments(batch, scale, out, num_splits)
    for name, tensor in (*batch._asdict().items(), ("out", out)):
        if tensor is not None:
            check_layout(name, tensor, batch.q_nope.device, 16 if tensor.dtype is torch.bfloat16 else 0)


def make_plan(batch: PagedBatch, num_splits: int | None, backend: str | None) -> Plan:
    """The arguments must have passed `check_call`."""
    q, (page_count, page_size) = batch.q_nope, batch.latent_cache.shape[:2]
    (token_count, head_count, _), (request_count, pages_per_request) = q.shape, batch.block_table.shape
    executor = executor_for(q.device, "q_nope")
    selected_backend = select_backend(executor.target.arch, backend, page_size)
    plan = Plan(
        kernel=None,
        allocate_out=make_allocator(q.device, q.dtype, *q.shape),
        allocate_lse=make_allocator(q.device, torch.float32, token_count, head_count),
        query_start_placeholder=get_placeholder_tensor(torch.int32, q.device),
        workspace_placeholder=get_placeholder_tensor(torch.uint8, q.device),
    )
    if 0 in (token_count, request_count, page_count, pages_per_request):
        return plan
    max_seq_len = min(pages_per_request * page_size, MAX_SEQ_LEN)
    scalars = token_count // request_count, max_seq_len
    if selected_backend == FALLBACK_BACKEND:
        return plan._replace(flatten_kernel=executor.kernel(FlattenConfig()), scalars=scalars, sparse_backend=backend)
    launch = select_launch(executor.target, Shape(token_count, head_count, request_count, max_seq_len, num_splits))
    ctas_per_launch = launch.cta_sets_per_launch * launch.ctas_per_set
    return plan._replace(
        kernel=executor.kernel(MlaConfig(selected_backend)),
        workspace_bytes=0 if num_splits == 1 else ctas_per_launch * WORKSPACE_BYTES_PER_CTA,
        scalars=(*scalars, *launch),
    )
