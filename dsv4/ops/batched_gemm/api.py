"""`project_groups`, eagerly and as the operator `dsv4::project_groups`. `AttentionBlock` validates the arguments."""

from functools import lru_cache
from typing import Any

import torch
from torch.compiler import is_compiling

from dsv4.formats.kv_cache import HEAD_DIM
from dsv4.kernels.gemm.config import BATCHED_TILE_M, BATCHED_TILE_N, GROUP_HEADS
from dsv4.ops.batched_gemm.heuristics import list_configs
from dsv4.runtime.executor import Executor, Kernel, executor_for
from dsv4.runtime.operators import register_torch_op


@lru_cache(maxsize=64)
def _load_kernel(executor: Executor) -> Kernel:
    (config,) = list_configs(executor.target.arch)
    return executor.kernel(config)


def supports_weight_shape(weight: torch.Tensor) -> bool:
    """Whether the batched GEMM kernel accepts `weight` [G, N, K]."""
    return weight.shape[1] % BATCHED_TILE_N == 0 and weight.shape[2] == GROUP_HEADS * HEAD_DIM


def _run_batched_gemm(x: torch.Tensor, weight: torch.Tensor, batch_invariant: bool) -> torch.Tensor:
    executor: Any = executor_for(x.device, "x")
    token_count, group_count, _ = x.shape
    out = x.new_empty(token_count, group_count, weight.shape[1])
    if token_count and supports_weight_shape(weight) and (batch_invariant or token_count <= BATCHED_TILE_M):
        _load_kernel(executor)(x, weight, out)
    else:
        torch.bmm(x.transpose(0, 1), weight.mT, out=out.transpose(0, 1))
    return out


def _make_fake_output(x: torch.Tensor, weight: torch.Tensor, *_: Any) -> torch.Tensor:
    return x.new_empty(x.shape[0], *weight.shape[:2])


_run_torch_op = register_torch_op("project_groups", _make_fake_output)(_run_batched_gemm)


def project_groups(x: torch.Tensor, weight: torch.Tensor, batch_invariant: bool = False) -> torch.Tensor:
    """Multiply `x` [T, G, K] by `weight` [G, N, K] for each group, giving [T, G, N]. All are BF16 and contiguous.

    Up to one tile of tokens runs in dsv4's kernel, which loads `weight` before its PDL wait. Larger batches use
    cuBLAS unless `batch_invariant` is set, since cuBLAS is fast there but not batch-invariant.
    """
    return (_run_torch_op if is_compiling() else _run_batched_gemm)(x, weight, batch_invariant)
