"""Validation and the launch plan of sparse attention: what depends only on options and tensor metadata, cached."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache, partial
from itertools import repeat
from operator import itemgetter
from typing import Any, NamedTuple

import torch

from dsv4.formats.checks import check_layout, check_num_splits, check_tensor
from dsv4.formats.keys import Angles, Cache, Keys
from dsv4.formats.kv_cache import HEAD_DIM, ROPE_DIM, SplitFp8Cache, V4Cache
from dsv4.formats.latent_cache import V32Cache
from dsv4.kernels.attention.sparse.config import MAX_SPLITS, TILE_N
from dsv4.kernels.common.config import LOG2_E, ceil_div
from dsv4.kernels.kv_formats.config import (
    BF16,
    BF16_LATENT,
    KV_FORMATS,
    V4_FP8,
    V4_OR_SPLIT_FP8,
    V4_OR_SPLIT_FP8_UNALIGNED,
    V32_FP8,
    KvFormat,
)
from dsv4.ops.sparse_attention.heuristics import Shape, list_backends, select_config
from dsv4.runtime.bindings import bindings, convert_tensor, count_unbound_call, make_unowned_handle
from dsv4.runtime.executor import Kernel, executor_for
from dsv4.runtime.plan_cache import Allocator, ArgumentSpec, get_placeholder_tensor, insert_bounded, make_allocator
from dsv4.runtime.target import check_backend_name
from dsv4.runtime.workspace import get_workspace
from dsv4.validation.dense_attention import check_dense_options, check_empty_lse
from dsv4.validation.sparse_attention import check_attention_shapes, check_rope

MAX_HEADS = 128
MAX_WIDTH = 1 << 30
GRID_ARGUMENT_IDX = 10
"""The index of `first_token`, the first of the kernel's four grid arguments."""
WORKSPACE_IDX = 4
"""The index of the workspace in the result of `Plan.order_arguments`."""
MAX_DISCARDED_LSE_ROWS = 1 << 18
"""Up to this many tokens times heads, `return_lse=False` saves the allocation. Larger launches hide its time."""


class Call(NamedTuple):
    """The arguments of `sparse_attention`."""

    q: torch.Tensor
    keys: Sequence[Keys]
    sink: torch.Tensor | None
    scale: float | None
    out: torch.Tensor | None
    num_splits: int | None
    batch_invariant: bool
    backend: str | None
    inverse_rope: Angles | None
    max_logits: torch.Tensor | None
    empty_lse: float
    return_lse: bool = True

    @property
    def tensors(self) -> dict[str, torch.Tensor | None]:
        """Every tensor argument by name, in the order of `arguments` in `api._run_attention`."""
        positions, cos_sin = self.inverse_rope or (None, None)
        tensors = {"q": self.q, "out": self.out, "max_logits": self.max_logits, "sink": self.sink}
        tensors |= {"inverse_rope[0]": positions, "inverse_rope[1]": cos_sin}
        for i, source in enumerate(self.keys):
            tensors |= {f"keys[{i}].{name}": part for name, part in source.parts.items()}
            tensors |= {f"keys[{i}].cache.{name}": part for name, part in source.cache.parts.items()}
        return tensors


def check_call(call: Call) -> None:
    check_arguments(call)
    _check_layouts(call)


def check_arguments(call: Call) -> None:
    """Validate what torch.compile can trace: types, shapes and options."""
    token_count, head_count, _ = check_attention_shapes(call.q, call.keys, call.sink, (torch.bfloat16,))
    if not 1 <= head_count <= MAX_HEADS and call.keys[0].indices is not None:
        raise ValueError(f"q has {head_count} heads, but must have from 1 to {MAX_HEADS}")
    for i, source in enumerate(call.keys):
        if source.width > MAX_WIDTH:
            raise ValueError(f"keys[{i}] lists {source.width} keys for each token, but may list at most {MAX_WIDTH}")
    if call.out is not None:
        check_tensor("out", call.out, (torch.bfloat16,), (token_count, head_count, HEAD_DIM))
    if call.max_logits is not None:
        check_tensor("max_logits", call.max_logits, (torch.float32,), (token_count, head_count))
    if call.inverse_rope is not None:
        check_rope("inverse_rope", call.inverse_rope, token_count)
    check_dense_options(call.scale, None)
    check_empty_lse(call.empty_lse)
    check_num_splits(call.num_splits, MAX_SPLITS)
    check_backend_name(call.backend)


def _check_layouts(call: Call) -> None:
    """Validate devices, strides and alignment."""
    alignments = {"q": 16, "out": 16}
    for i, source in enumerate(call.keys):
        row_alignment = 8 if isinstance(source.cache, V4Cache) else 16
        alignments |= {f"keys[{i}].cache.{name}": row_alignment for name in source.cache.parts if name != "scale"}
    for name, tensor in call.tensors.items():
        if tensor is not None:
            check_layout(name, tensor, call.q.device, alignments.get(name, 0))


@dataclass(frozen=True, slots=True)
class Plan:
    kernel: Kernel
    allocate_out: Allocator
    allocate_lse: Allocator
    workspace_bytes: int
    device_index: int
    identifier: object
    order_arguments: Callable[[tuple[Any, ...]], Sequence[Any]]
    """Maps the values of `Call.tensors` to the kernel's arguments that follow q, the output and the LSE."""


def _get_kv_format(cache: Cache) -> KvFormat:
    if isinstance(cache, V4Cache):
        return V4_FP8 if cache.alignment == 16 else V4_OR_SPLIT_FP8_UNALIGNED
    if isinstance(cache, SplitFp8Cache):
        return V4_OR_SPLIT_FP8
    if isinstance(cache, V32Cache):
        return V32_FP8
    return BF16 if cache.rope is None else BF16_LATENT


def _list_source_parameters(name: str, kv_format: KvFormat, device: torch.device) -> list[tuple[tuple[str, ...], Any]]:
    """The kernel's parameters for one `Keys`: for each, the names that its tensor may have, and its placeholder."""
    matrix, vector = get_placeholder_tensor(torch.int32, device, 1), get_placeholder_tensor(torch.int32, device)
    pages = get_placeholder_tensor(torch.uint8 if kv_format.is_quantized else torch.bfloat16, device, 2, 16)
    parameters: list[tuple[tuple[str, ...], Any]] = [(("indices",), matrix), (("lengths",), vector)]
    parameters += [(("block_table",), matrix), (("requests",), vector)]
    parameters += [(("cache.pages", "cache.rows", "cache.nope"), pages)]
    if kv_format.has_separate_rope:
        parameters += [(("cache.scale",), get_placeholder_tensor(torch.float32, device))]
        parameters += [(("cache.rope",), get_placeholder_tensor(torch.bfloat16, device, 1, ROPE_DIM))]
    return [(tuple(f"{name}.{part}" for part in parts), placeholder) for parts, placeholder in parameters]


@cache
def _get_discarded_lse(device: torch.device) -> Allocator:
    """The kernels always store the LSE. Nothing reads this buffer, so all streams and graphs share it."""
    buffer = torch.empty(MAX_DISCARDED_LSE_ROWS, 1, dtype=torch.float32, device=device)
    return repeat(convert_tensor(buffer)).__next__


def make_launch_plan(
    call: Call, kv_format: KvFormat, kernel: Kernel, workspace_bytes: int, grid: Sequence[int]
) -> Plan:
    """`grid` holds the `num_cta_sets`, `splits` and `prefetch` of a `Launch`."""
    device, (token_count, head_count, key_dim) = call.q.device, call.q.shape
    scale = key_dim**-0.5 if call.scale is None else call.scale
    parameters: list[tuple[tuple[str, ...], Any]] = [
        (("max_logits",), get_placeholder_tensor(torch.float32, device, 1)),
        (("sink",), get_placeholder_tensor(torch.float32, device)),
        (("inverse_rope[0]",), get_placeholder_tensor(torch.int64, device)),
        (("inverse_rope[1]",), get_placeholder_tensor(torch.float32, device, ROPE_DIM)),
        ((), get_placeholder_tensor(torch.uint8, device)),
        *(((), scalar) for scalar in (scale * LOG2_E, float(call.empty_lse), 0, *grid)),
        *_list_source_parameters("keys[0]", kv_format, device),
        *_list_source_parameters("keys[1]", kv_format, device),
    ]
    tensors = call.tensors
    indices = {name: i for i, (name, tensor) in enumerate(tensors.items()) if tensor is not None}
    order: list[int] = []
    constants: list[Any] = []
    for names, constant in parameters:
        given = [indices[name] for name in names if name in indices]
        order.append(given[0] if given else len(tensors) + len(constants))
        constants += [] if given else [constant]

    split_caches = [i for i, source in enumerate(call.keys) if isinstance(source.cache, SplitFp8Cache)]
    split_indices = [indices[f"keys[{i}].cache.{part}"] for i in split_caches for part in ("nope", "rope")]
    get_ordered, constant_values = itemgetter(*order), tuple(constants)

    def order_arguments(arguments: tuple[Any, ...]) -> Sequence[Any]:
        if split_indices:  # The kernel sees a split cache as pages of one row.
            arguments = tuple([x.unsqueeze(1) if i in split_indices else x for i, x in enumerate(arguments)])
        return get_ordered(arguments + constant_values)

    allocate_out = make_allocator(device, torch.bfloat16, token_count, head_count, HEAD_DIM)
    # Memory that is allocated during a capture belongs to the graph's pool, so the shared buffer cannot start there.
    can_discard = token_count * head_count <= MAX_DISCARDED_LSE_ROWS and not call.return_lse
    if can_discard and not (device.type == "cuda" and torch.cuda.is_current_stream_capturing()):
        allocate_lse = _get_discarded_lse(device)
    else:
        allocate_lse = make_allocator(device, torch.float32, token_count, head_count)
    return Plan(kernel, allocate_out, allocate_lse, workspace_bytes, call.q.get_device(), object(), order_arguments)


def make_plan(call: Call) -> tuple[Plan, ArgumentSpec]:
    check_call(call)
    spec = ArgumentSpec(call.tensors, outputs=("out", "max_logits"))
    executor, (token_count, head_count, _) = executor_for(call.q.device, "q"), call.q.shape
    kv_format = max((_get_kv_format(source.cache) for source in call.keys), key=KV_FORMATS.index)
    list_backends(executor.target.arch, call.backend, kv_format)
    if token_count == 0 or head_count == 0:
        return make_launch_plan(call, kv_format, lambda *_: None, 0, ()), spec
    tile_count = sum(ceil_div(source.width, TILE_N) for source in call.keys)
    options = call.num_splits, bool(call.batch_invariant), call.backend
    config, workspace_bytes, *grid = select_config(
        executor.target, Shape(token_count, head_count, tile_count, kv_format, *options)
    )
    kernel = executor.kernel(config)
    if config.has_split_grid and grid[0] < token_count:
        kernel = partial(_launch_in_chunks, kernel, token_count)
    return make_launch_plan(call, kv_format, kernel, workspace_bytes, grid), spec


def prepare_arguments(
    plan: Plan, spec: ArgumentSpec, arguments: tuple[Any, ...], binding_key: tuple[Any, ...]
) -> Sequence[Any]:
    """Check that no output overlaps another argument, then order the arguments of a call that has no binding."""
    spec.overlap_checker.check_addresses(binding_key)
    if spec.strided_vectors:
        return plan.order_arguments(spec.pack_vectors(arguments))
    ordered = plan.order_arguments(arguments)
    if count_unbound_call(binding_key):
        insert_bounded(bindings, binding_key, tuple(map(make_unowned_handle, ordered)))
    return ordered


def insert_workspace(plan: Plan, ordered: Sequence[Any], q: torch.Tensor, cache_workspace: bool) -> list[Any]:
    """Return `ordered`, a result of `Plan.order_arguments`, with a workspace in place of its placeholder."""
    arguments = list(ordered)
    arguments[WORKSPACE_IDX] = get_workspace(q, plan.device_index, plan.workspace_bytes, cache_workspace)
    return arguments


def _launch_in_chunks(kernel: Kernel, token_count: int, *arguments: Any) -> None:
    """Launch `num_cta_sets` tokens at a time, which bounds the workspace."""
    leading, (_, num_cta_sets, *trailing) = arguments[:GRID_ARGUMENT_IDX], arguments[GRID_ARGUMENT_IDX:]
    for first_token in range(0, token_count, num_cta_sets):
        kernel(*leading, first_token, min(num_cta_sets, token_count - first_token), *trailing)
