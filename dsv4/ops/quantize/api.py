"""Validates activations, and quantizes them to NVFP4."""

from functools import lru_cache
from typing import Any

import numpy as np
import torch

from dsv4.formats.checks import check_layout, check_tensor, convert_scalar
from dsv4.formats.nvfp4 import NVFP4_BLOCK, Nvfp4Tensor
from dsv4.kernels.common.config import DTYPE_NAMES
from dsv4.ops.quantize.heuristics import select_config
from dsv4.runtime.executor import Executor, Kernel, executor_for
from dsv4.runtime.operators import forbid_backward, register_torch_op
from dsv4.runtime.plan_cache import ArgumentSpec, PlanCache, get_placeholder_tensor
from dsv4.validation.nvfp4 import describe_value, validate_global_scale

_plans: PlanCache[None] = PlanCache()
"""Only checks that the caller's `clipped` overlaps no input."""


def check_activations(x: torch.Tensor, k: int | None = None) -> None:
    """Raise unless `x` is BF16 or FP16 [..., k]. With `k=None`, any positive multiple of 16 is valid."""
    if not isinstance(x, torch.Tensor) or x.dtype not in DTYPE_NAMES:
        raise TypeError(f"x is {describe_value(x)}, but must be a bfloat16 or float16 tensor")
    size = x.shape[-1] if x.ndim else 0
    if size != k if k else size == 0 or size % NVFP4_BLOCK:
        raise ValueError(f"x has shape {list(x.shape)}, but its last size must be {k or 'a multiple of 16'}")


def make_aligned_matrix(x: torch.Tensor) -> torch.Tensor:
    """Return `x` as a matrix with contiguous, 16-byte-aligned rows. It is copied only if it has no such view."""
    if x.ndim != 2:
        x = x.reshape(-1, x.shape[-1])
    row_stride, column_stride = x.stride()
    if column_stride != 1 or row_stride % 8 or row_stride < x.shape[1] or x.data_ptr() % 16:
        return x.new_empty(x.shape).copy_(x)
    return x


@lru_cache(maxsize=64)
def _load_kernel(executor: Executor, dtype: torch.dtype, writes_dequantized: bool) -> Kernel:
    return executor.kernel(select_config(DTYPE_NAMES[dtype], writes_dequantized, executor.target.arch))


def launch_quantizer(
    kernel: Kernel,
    x: torch.Tensor,
    static_scale: torch.Tensor | None,
    out: torch.Tensor,
    scales: torch.Tensor,
    token_scales: torch.Tensor,
    clipped: torch.Tensor | None,
) -> None:
    kernel(
        make_aligned_matrix(x),
        get_placeholder_tensor(torch.float32, x.device) if static_scale is None else static_scale.view(1),
        out,
        scales,
        token_scales,
        get_placeholder_tensor(torch.int64, x.device) if clipped is None else clipped.view(1),
        int(static_scale is not None),
        int(clipped is not None),
    )


def _make_spec(x: torch.Tensor, global_scale: torch.Tensor | None, clipped: torch.Tensor) -> tuple[None, ArgumentSpec]:
    return None, ArgumentSpec({"x": x, "global_scale": global_scale, "clipped": clipped}, outputs=["clipped"])


def _launch_kernel(
    x: torch.Tensor,
    static_scale: torch.Tensor | None,
    out: torch.Tensor,
    scales: torch.Tensor | None,
    token_scales: torch.Tensor,
    clipped: torch.Tensor | None,
) -> None:
    """`out` receives the packed E2M1 values, or, if `scales` is None, each value times its block scale."""
    executor: Any = executor_for(x.device, "x")
    if scales is not None and clipped is not None:
        arguments = x, static_scale, clipped
        _plans.prepare_call((x.numel(), static_scale is None), arguments, _make_spec, *arguments)
    if x.shape[0]:
        kernel = _load_kernel(executor, x.dtype, scales is None)
        launch_quantizer(kernel, x, static_scale, out, out if scales is None else scales, token_scales, clipped)


_quantize_op = register_torch_op("quantize_nvfp4", mutates=["out", "scales", "token_scales", "clipped"])(_launch_kernel)


def _quantize_into(
    x: torch.Tensor,
    static_scale: torch.Tensor | None,
    out: torch.Tensor,
    scales: torch.Tensor | None,
    clipped: torch.Tensor | None,
) -> torch.Tensor:
    token_scales = x.new_empty(out.shape[0], dtype=torch.float32)
    x = x.detach() if x.requires_grad else x
    matrix = x if x.ndim == 2 else x.reshape(-1, x.shape[-1])
    (_quantize_op if torch.compiler.is_compiling() else _launch_kernel)(
        matrix, static_scale, out, scales, token_scales, clipped
    )
    return token_scales


def quantize_and_dequantize(
    x: torch.Tensor, static_scale: torch.Tensor | None, clipped: torch.Tensor | None
) -> tuple[torch.Tensor, torch.Tensor]:
    """Return each E2M1 value times its block scale, exact in the dtype of `x`, and the flat per-token global scales."""
    out = x.new_empty(x.numel() // x.shape[-1], x.shape[-1])
    token_scales = _quantize_into(x, static_scale, out, None, clipped)
    if x.requires_grad and torch.is_grad_enabled():
        # Keep `out` in the autograd graph of `x`, so that a backward pass raises in the GEMM and does not stop here.
        out = out + x[..., :0].sum()
    return out if x.ndim == 2 else out.view(x.shape), token_scales


def _make_static_scale(global_scale: torch.Tensor | float, device: torch.device) -> torch.Tensor:
    if isinstance(global_scale, np.ndarray) and torch.compiler.is_compiling():  # A traced NumPy scalar.
        return torch.as_tensor(global_scale).to(device, torch.float32)
    if not isinstance(global_scale, torch.Tensor):
        if not 2.0**-149 <= global_scale < 2.0**127:
            raise ValueError(f"global_scale is {global_scale}, but must be positive and finite in float32")
        return torch.full((), global_scale, dtype=torch.float32, device=device)
    if global_scale.numel() != 1 or not global_scale.is_floating_point():
        raise ValueError(f"global_scale is {describe_value(global_scale)}, but must be one float, or None")
    if global_scale.device != device and global_scale.is_cpu:
        return _make_static_scale(validate_global_scale(global_scale, "global_scale").item(), device)
    check_layout("global_scale", global_scale.view(1), device)
    return global_scale.detach().float()


def quantize_activation_nvfp4(
    x: torch.Tensor, global_scale: torch.Tensor | float | None = None, clipped: torch.Tensor | None = None
) -> Nvfp4Tensor:
    """Quantize BF16 or FP16 `x` [..., K] to E2M1 values [..., K/2], block scales [..., K/16] and global scales [...].

    By default each token's global scale is computed on every call. A calibrated `global_scale` (a multiplier: the
    largest expected magnitude over 2688) clips larger values, and the number of clipped blocks of 16 is added to
    `clipped`, a one-element int64 tensor. The call does not synchronize, so a `global_scale` on the GPU that is not
    positive and finite cannot raise; it gives NaN scales, as NaN in `x` does.
    """
    check_activations(x)
    static_scale = None if global_scale is None else _make_static_scale(convert_scalar(global_scale), x.device)
    if clipped is not None:
        check_tensor("clipped", clipped, [torch.int64], [1] if getattr(clipped, "ndim", 1) else [])
        check_layout("clipped", clipped.view(1), x.device)
    *batch_shape, k = x.shape
    m = x.numel() // k
    values, scales = x.new_empty(m, k // 2, dtype=torch.uint8), x.new_empty(m, k // NVFP4_BLOCK, dtype=torch.uint8)
    token_scales = _quantize_into(x, static_scale, values, scales, clipped)
    forbid_backward("quantize_activation_nvfp4", [token_scales], (x, global_scale))
    if x.ndim != 2:
        values, scales, token_scales = (
            values.view(*batch_shape, k // 2),
            scales.view(*batch_shape, k // NVFP4_BLOCK),
            token_scales.view(batch_shape),
        )
    return Nvfp4Tensor(values, scales.view(torch.float8_e4m3fn), token_scales)
