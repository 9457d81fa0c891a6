"""Launches the NVFP4 GEMM, and the activation quantizer before it."""

from functools import lru_cache
from typing import Any, NamedTuple

import torch
from torch.nn.functional import pad

from dsv4.formats.weight_format import WEIGHT_BLOCK, PackedWeights
from dsv4.formats.weight_packing_sm100 import has_sm100_layout
from dsv4.kernels.common.config import DTYPE_NAMES, ceil_div
from dsv4.kernels.gemm.config import GemmLaunch
from dsv4.kernels.gemm.sm100.config import GemmSm100Config, TileQuantizeConfig
from dsv4.ops.gemm.heuristics import select_backend, select_sm80_config, select_sm90_config, select_sm100_config
from dsv4.ops.quantize.api import launch_quantizer, make_aligned_matrix, quantize_and_dequantize
from dsv4.runtime.executor import Executor, Kernel, executor_for
from dsv4.runtime.operators import register_torch_op
from dsv4.runtime.plan_cache import get_placeholder_tensor, insert_bounded


class _Plan(NamedTuple):
    kernel: Kernel
    out_shape: tuple[int, int]
    k_padding: int
    """Kernels read `x` in whole K blocks and write rows in multiples of 16 bytes. Other sizes cost a copy."""
    placeholder_scales: Any
    launch: tuple[int, ...]


_plans: dict[Any, _Plan] = {}


@lru_cache(maxsize=1 << 14)
def _load_kernel(
    executor: Executor, m: int, n: int, k: int, dtype: str, batch_invariant: bool, backend: str | None
) -> tuple[Kernel, tuple[int, ...]]:
    """Every `tile_m` is a multiple of 8, so callers round `m` up, which reduces misses in this cache."""
    arguments = m, n, k, dtype, executor.target.sm_count, batch_invariant
    if select_backend(executor.target.arch, backend, quantizes_activations=False) == "sm80":
        return executor.kernel(select_sm80_config(*arguments)), ()
    config, launch = select_sm90_config(*arguments)
    return executor.kernel(config), tuple(launch)


@lru_cache(maxsize=1 << 14)
def _load_sm100_kernels(
    executor: Executor, m: int, n: int, k: int, dtype: str, batch_invariant: bool
) -> tuple[Kernel, Kernel, GemmSm100Config, GemmLaunch]:
    select_backend(executor.target.arch, "sm100", quantizes_activations=True)
    config, launch = select_sm100_config(m, n, k, dtype, executor.target.sm_count, batch_invariant)
    return executor.kernel(TileQuantizeConfig(dtype)), executor.kernel(config), config, launch


def _make_plan(executor: Any, x: torch.Tensor, n: int, batch_invariant: bool, backend: str | None) -> _Plan:
    k, padded_n = x.shape[-1], n + -n % 8
    m = x.numel() // k
    kernel, launch = _load_kernel(executor, m + -m % 8, padded_n, k, DTYPE_NAMES[x.dtype], batch_invariant, backend)
    return _Plan(kernel, (m, padded_n), -k % WEIGHT_BLOCK, get_placeholder_tensor(torch.float32, x.device), launch)


def _remove_padding(out: torch.Tensor, x_shape: torch.Size, n: int) -> torch.Tensor:
    """Return the first `n` columns of a kernel's output, contiguous, with the leading dimensions of `x_shape`."""
    if n % 8:
        out = out.new_empty(len(out), n).copy_(out[:, :n])
    return out if len(x_shape) == 2 else out.view(*x_shape[:-1], n)


def _launch_gemm(
    x: torch.Tensor,
    weights: torch.Tensor,
    scale_bias: torch.Tensor,
    n: int,
    batch_invariant: bool,
    token_scales: torch.Tensor | None,
    backend: str | None,
) -> torch.Tensor:
    executor: Any = executor_for(x.device, "x")
    shape = x.shape
    plan = _plans.get(cache_key := (executor, shape, x.dtype, n, batch_invariant, backend))
    if plan is None:
        if x.numel() == 0:
            return x.new_empty(*shape[:-1], n)
        plan = insert_bounded(_plans, cache_key, _make_plan(executor, x, n, batch_invariant, backend))
    kernel, out_shape, k_padding, placeholder_scales, launch = plan
    matrix, out = make_aligned_matrix(pad(x, (0, k_padding)) if k_padding else x), x.new_empty(*out_shape)
    if token_scales is None:
        kernel(matrix, weights, scale_bias, placeholder_scales, out, 0, *launch)
    else:
        kernel(matrix, weights, scale_bias, token_scales, out, 1, *launch)
    return _remove_padding(out, shape, n)


def _launch_sm100_gemm(
    x: torch.Tensor,
    weights: torch.Tensor,
    scale_bias: torch.Tensor,
    n: int,
    batch_invariant: bool,
    static_scale: torch.Tensor | None,
    clipped: torch.Tensor | None,
) -> torch.Tensor:
    executor: Any = executor_for(x.device, "x")
    k, padded_n = x.shape[-1], n + -n % 8
    m = x.numel() // k
    out = x.new_empty(m, padded_n)
    if m:
        quantizer, gemm, config, launch = _load_sm100_kernels(
            executor, m + -m % 8, padded_n, k, DTYPE_NAMES[x.dtype], batch_invariant
        )
        num_x_tiles = ceil_div(m, config.tile_m) * weights.shape[1]
        x_values = weights.new_empty(num_x_tiles, config.x_value_bytes)
        x_scales = weights.new_empty(num_x_tiles, config.x_scale_bytes)
        token_scales = x.new_empty(m, dtype=torch.float32)
        launch_quantizer(quantizer, x, static_scale, x_values, x_scales, token_scales, clipped)
        gemm(x_values, x_scales, weights, scale_bias, token_scales, out, launch)
    return _remove_padding(out, x.shape, n)


def _make_fake_output(
    x: torch.Tensor, weights: torch.Tensor, scale_bias: torch.Tensor, n: int, *_: Any
) -> torch.Tensor:
    return x.new_empty(*x.shape[:-1], n)


_gemm_op = register_torch_op("nvfp4_linear", _make_fake_output)(_launch_gemm)
_sm100_gemm_op = register_torch_op("nvfp4_linear_fp4", _make_fake_output, mutates=["clipped"])(_launch_sm100_gemm)


def run_gemm(
    x: torch.Tensor,
    weights: PackedWeights,
    scale_bias: torch.Tensor,
    n: int,
    batch_invariant: bool,
    backend: str | None,
    token_scales: torch.Tensor | None = None,
) -> torch.Tensor:
    """Return `x` [..., K] times the first `n` rows of `weights`, times FP32 `token_scales`, with `scale_bias` applied.

    `scale_bias` holds an FP32 scale and bias for each padded weight row, viewed as int32. The kernel reads `weights`
    before its PDL wait, so whatever wrote them must have completed.
    """
    launch = _gemm_op if x.requires_grad or torch.compiler.is_compiling() else _launch_gemm
    return launch(x, weights, scale_bias, n, batch_invariant, token_scales, backend)


def run_quantized_gemm(
    x: torch.Tensor,
    weights: PackedWeights,
    scale_bias: torch.Tensor,
    n: int,
    batch_invariant: bool,
    backend: str | None,
    static_scale: torch.Tensor | None,
    clipped: torch.Tensor | None,
) -> torch.Tensor:
    """`run_gemm` with `x` quantized to NVFP4. Weights in the sm100 layout select the FP4 tensor cores."""
    if not has_sm100_layout(weights):
        dequantized, token_scales = quantize_and_dequantize(x, static_scale, clipped)
        return run_gemm(dequantized, weights, scale_bias, n, batch_invariant, backend, token_scales)
    launch = _sm100_gemm_op if x.requires_grad or torch.compiler.is_compiling() else _launch_sm100_gemm
    return launch(x, weights, scale_bias, n, batch_invariant, static_scale, clipped)
