"""`rms_norm`, eagerly and as the operator `dsv4::rms_norm`. `AttentionBlock` validates the arguments."""

from functools import lru_cache
from typing import Any

import torch
from torch.compiler import is_compiling

from dsv4.ops.norm.heuristics import list_configs
from dsv4.runtime.executor import Executor, Kernel, executor_for
from dsv4.runtime.operators import register_torch_op


@lru_cache(maxsize=64)
def _load_kernel(executor: Executor) -> Kernel:
    (config,) = list_configs(executor.target.arch)
    return executor.kernel(config)


def _run_rms_norm(x: torch.Tensor, weight: torch.Tensor, eps: float) -> torch.Tensor:
    executor: Any = executor_for(x.device, "x")
    out = torch.empty_like(x, memory_format=torch.contiguous_format)
    if len(x):
        _load_kernel(executor)(x, weight, out, eps)
    return out


_run_torch_op = register_torch_op("rms_norm", lambda x, *_: x.new_empty(x.shape))(_run_rms_norm)


def rms_norm(x: torch.Tensor, weight: torch.Tensor, eps: float) -> torch.Tensor:
    """Normalize BF16 `x` [T, W] and scale it by FP32 `weight` [W]. W is a multiple of 8, at most `MAX_NORM_WIDTH`."""
    return (_run_torch_op if is_compiling() else _run_rms_norm)(x, weight, eps)
