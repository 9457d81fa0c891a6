"""The launch plan of dense attention: everything that depends only on shapes and options, computed once."""

from typing import Any, NamedTuple

import torch

from dsv4.kernels.attention.dense.config import COUNTER_BYTES, UNBOUNDED
from dsv4.kernels.common.config import DTYPE_NAMES, LOG2_E
from dsv4.ops.dense_attention.heuristics import Shape, select_launch
from dsv4.runtime.executor import Executor, Kernel
from dsv4.runtime.plan_cache import Allocator, get_placeholder_tensor, make_allocator
from dsv4.runtime.workspace import get_workspace
from dsv4.validation.dense_attention import Starts

_MAX_CACHED_WORKSPACE_BYTES = 1 << 22


class Call(NamedTuple):
    q: torch.Tensor
    k: torch.Tensor
    v: torch.Tensor
    starts: Starts | None
    causal: bool
    scale: float | None
    sink: torch.Tensor | None
    window: int | None
    out: torch.Tensor | None
    num_splits: int | None


class Plan(NamedTuple):
    kernel: Kernel
    allocate_out: Allocator
    allocate_lse: Allocator
    workspace_bytes: int
    sink_placeholder: Any
    starts_placeholder: tuple[Any, Any]
    scalars: tuple[float, ...]

    def launch_kernel(self, call: Call, cache_workspace: bool) -> tuple[torch.Tensor, torch.Tensor]:
        (q, k, v, starts), out = call[:4], call.out
        if out is None:
            out = self.allocate_out()
        lse = self.allocate_lse()
        tensors = [tensor.unsqueeze(0) for tensor in (q, k, v, out, lse)] if starts else (q, k, v, out, lse)
        sink = self.sink_placeholder if call.sink is None else call.sink
        workspace = lse  # A placeholder, if the kernel uses no workspace.
        if size := self.workspace_bytes:
            workspace = get_workspace(q, q.get_device(), size, cache_workspace and size <= _MAX_CACHED_WORKSPACE_BYTES)
        self.kernel(*tensors, sink, *(starts or self.starts_placeholder), workspace.data_ptr(), *self.scalars)
        return out, lse


def make_plan(executor: Executor, call: Call, out_shape: tuple[int, ...]) -> Plan:
    device, dtype = call.q.device, call.q.dtype
    batch_size, query_count, head_count, head_dim_v = (1, *out_shape)[-4:]
    key_count, kv_head_count, head_dim = call.k.shape[-3:]
    window_left = min(call.window or UNBOUNDED, UNBOUNDED) - 1
    window_right = 0 if call.causal else window_left
    shape = Shape(
        DTYPE_NAMES[dtype],
        head_dim,
        head_dim_v,
        num_batch_kv_heads=batch_size * kv_head_count,
        gqa_ratio=head_count // kv_head_count,
        query_count=query_count,
        key_count=key_count,
        window_left=window_left,
        is_masked=window_right < UNBOUNDED - 1,
        sequence_count=None if call.starts is None else len(call.starts[0]) - 1,
        num_splits=call.num_splits,
    )
    launch = select_launch(executor.target, shape)
    config, *scheduler_params, use_dynamic_scheduler = launch
    scale_log2 = (head_dim**-0.5 if call.scale is None else call.scale) * LOG2_E
    split_bytes = batch_size * query_count * head_count * 4 * (head_dim_v + 1) if launch.num_splits > 1 else 0
    return Plan(
        executor.kernel(config),
        allocate_out=make_allocator(device, dtype, *out_shape),
        allocate_lse=make_allocator(device, torch.float32, *out_shape[:-1]),
        workspace_bytes=COUNTER_BYTES + launch.num_splits * split_bytes if use_dynamic_scheduler or split_bytes else 0,
        sink_placeholder=get_placeholder_tensor(torch.float32, device),
        starts_placeholder=(get_placeholder_tensor(torch.int32, device),) * 2,
        scalars=(int(use_dynamic_scheduler), scale_log2, window_left, window_right, *scheduler_params),
    )
