"""`Nvfp4Linear` beside Humming's NVFP4 kernel, where that is installed, and cuBLAS on BF16 weights."""

import random
from collections.abc import Iterator, Mapping, Sequence
from functools import cache, partial
from importlib.util import find_spec
from typing import Any

import torch

from dsv4 import reference
from dsv4.bench.comparison import Baseline, measure_case
from dsv4.bench.results import Row
from dsv4.bench.timing import Call, Roofline, count_input_copies
from dsv4.layers.linear import Nvfp4Linear
from dsv4.numerics.errors import measure

Cases = Mapping[tuple[int, int], Sequence[int]]
"""The token counts for each (N, K)."""

GLOBAL_SCALE = 1e-3
COOLDOWN_MIN_TOKENS = 128
"""With fewer tokens a GEMM is bound by memory, and stays below the power limit."""


def make_random_cases(seed: int, shape_count: int = 4) -> Cases:
    """Log-uniform shapes, each with five token counts, of which two are at most 64."""
    generator = random.Random(seed)

    def sample_size(low: int, high: int) -> int:
        return round(low * (high / low) ** generator.random())

    ranges = (1, 12), (13, 64), (65, 300), (301, 1500), (1501, 5000)
    return {
        (128 * sample_size(6, 240), 128 * sample_size(4, 96)): [sample_size(*bounds) for bounds in ranges]
        for _ in range(shape_count)
    }


STANDARD: Cases = dict.fromkeys(
    [(2048, 7168), (8192, 1536), (7168, 2048), (65536, 1536), (7168, 16384)], (1, 16, 64, 256, 4096)
)
"""V4-Pro's fused wq_a and wkv, then wq_b and wo_b split eight ways, then those two unsharded."""
OTHER: Cases = dict.fromkeys(
    [(7168, 4096), (4096, 512), (1536, 7168), (8192, 1024), (32320, 4096)], (3, 21, 57, 150, 777)
)
"""Not used in fitting the heuristics: wo_b, down_proj, gate_up_proj, wq_b and lm_head of V4-Pro or V4-Flash."""
RANDOM = make_random_cases(seed=2)


def make_humming_layer(codes: torch.Tensor, scales: torch.Tensor) -> torch.nn.Module:
    from humming.layer import HummingLayer

    settings = {"quant_method": "modelopt", "quant_algo": "nvfp4"}
    n, k = len(codes), 2 * codes.shape[1]
    layer = HummingLayer(
        shape_n=n, shape_k=k, weight_config=settings, torch_dtype=torch.bfloat16, pad_n_to_multiple=256
    ).cuda()
    global_scale = torch.full((1,), GLOBAL_SCALE, device="cuda")
    layer.load_from_tensors({"weight": codes.clone(), "weight_scale": scales.clone(), "weight_scale_2": global_scale})
    layer.transform()
    return layer


def _measure_shape(
    roofline: Roofline, n: int, k: int, token_counts: Sequence[int], options: dict[str, Any]
) -> Iterator[Row]:
    """Each call of a graph has its own copy of the weights."""
    weight_bytes = n * k * 9 / 16
    copies = range(count_input_copies(weight_bytes, max_count=32))
    codes = torch.randint(256, (n, k // 2), device="cuda", dtype=torch.uint8)
    scales = (torch.rand(n, k // 16, device="cuda") * 64 + 8).to(torch.float8_e4m3fn)
    layers = [Nvfp4Linear(codes, scales, GLOBAL_SCALE, **options) for _ in copies]
    reference_layer = reference.Nvfp4Linear(codes, scales, GLOBAL_SCALE, **options)
    bf16_weights = [torch.randn(n, k, device="cuda", dtype=torch.bfloat16) for _ in copies]
    get_humming_layers = cache(lambda: [make_humming_layer(codes, scales) for _ in copies])

    def make_humming_calls(x: torch.Tensor) -> list[Call]:
        return [partial(layer, x) for layer in get_humming_layers()]

    def make_cublas_calls(x: torch.Tensor) -> list[Call]:
        return [partial(torch.mm, x, weight.T) for weight in bf16_weights]

    factories = ({"Humming": make_humming_calls} if find_spec("humming") else {}) | {"cuBLAS BF16": make_cublas_calls}
    for m in token_counts:
        x = torch.randn(m, k, device="cuda", dtype=torch.bfloat16)
        if not (errors := measure(layers[0](x)[-64:], reference_layer(x[-64:]))).passed:
            raise ArithmeticError(f"Nvfp4Linear is wrong at N = {n}, K = {k}, M = {m}: {errors}")
        calls = [partial(layer, x) for layer in layers]
        baselines = {name: Baseline(partial(factory, x), error_limit=None) for name, factory in factories.items()}
        roofline_us = roofline.compute_roofline_us(weight_bytes + 2 * m * (n + k), 2 * m * n * k)
        yield measure_case({"N": n, "K": k, "M": m}, calls, baselines, roofline_us, m >= COOLDOWN_MIN_TOKENS)


def run_suite(roofline: Roofline, cases: Cases = STANDARD, **options: Any) -> Iterator[Row]:
    """`options` go to the layer. The baselines and the roofline bound stay those of BF16 activations."""
    for (n, k), token_counts in cases.items():
        yield from _measure_shape(roofline, n, k, token_counts, options)
