"""`attention` beside PyTorch's fused backends, and `merge_attention` beside its roofline bound."""

import warnings
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import partial
from typing import NamedTuple

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

from dsv4 import reference
from dsv4.bench.comparison import Baseline, measure_case
from dsv4.bench.results import Row
from dsv4.bench.timing import Call, Roofline, count_input_copies, measure_interleaved_us
from dsv4.numerics.errors import measure
from dsv4.ops.dense_attention.api import attention, attention_varlen
from dsv4.ops.merge.api import merge_attention


class Case(NamedTuple):
    """A causal case has as many queries as keys, because PyTorch aligns its mask to their start."""

    head_dim: int
    batch: int
    queries: int
    keys: int
    heads: int
    key_heads: int
    causal: bool


STANDARD = [
    Case(head_dim, max(1, 8192 // length), length, length, 16, 16, causal)
    for head_dim in (64, 128, 256, 512)
    for length in (1024, 4096, 16384)[: 2 if head_dim == 512 else 3]
    for causal in (False, True)
]
OTHER = [
    Case(64, 3, 1500, 1500, 20, 20, False),
    Case(128, 1, 2777, 2777, 32, 8, True),
    Case(192, 1, 6000, 6000, 16, 16, True),
    Case(128, 1, 200, 200, 32, 8, True),
    Case(128, 1, 100, 30000, 8, 1, False),
    Case(128, 1, 1, 8000, 32, 8, False),
    Case(128, 1, 1, 60000, 8, 1, False),
    Case(128, 3, 4, 4000, 32, 8, False),
    Case(128, 48, 1, 3000, 32, 8, False),
]
"""Not used in tuning: ragged lengths, shared keys, MLA's 192/128, a short prompt, a late chunk, and decode."""
MERGES = [(2, 16384, 16, 128), (2, 2048, 128, 512), (4, 4096, 64, 128), (16, 1024, 16, 512), (2, 8, 16, 128)]
"""Parts, tokens, heads and head_dim."""

_BACKENDS = {
    "cuDNN": SDPBackend.CUDNN_ATTENTION,
    "PyTorch flash": SDPBackend.FLASH_ATTENTION,
    "PyTorch efficient": SDPBackend.EFFICIENT_ATTENTION,
}


def _make_normal(*shape: int) -> torch.Tensor:
    return torch.randn(shape, device="cuda", dtype=torch.bfloat16)


def _run_sdpa(backend: SDPBackend, case: Case, *tensors: torch.Tensor) -> torch.Tensor:
    q, k, v = (x.transpose(1, 2) for x in tensors)
    with sdpa_kernel(backend):
        return scaled_dot_product_attention(q, k, v, is_causal=case.causal, enable_gqa=case.heads != case.key_heads)


def _find_baselines(case: Case, inputs: list[list[torch.Tensor]]) -> dict[str, Baseline]:
    """The backends that support `case`. The efficient one is several times slower, so it only replaces the others."""

    def make_calls(backend: SDPBackend) -> list[Call]:
        return [partial(_run_sdpa, backend, case, *tensors) for tensors in inputs]

    baselines: dict[str, Baseline] = {}
    for name, backend in _BACKENDS.items():
        if backend != SDPBackend.EFFICIENT_ATTENTION or not baselines:
            # PyTorch raises RuntimeError for a shape that a backend does not support.
            with warnings.catch_warnings(action="ignore"), suppress(RuntimeError):
                _run_sdpa(backend, case, *inputs[0])
                baselines[name] = Baseline(partial(make_calls, backend), error_limit=None)
    return baselines


def _measure_attention(roofline: Roofline, case: Case) -> Row:
    head_dim, batch, queries, keys, heads, key_heads, causal = case
    head_dim_v = 128 if head_dim == 192 else head_dim
    moved_bytes = 2 * batch * (queries * heads + keys * key_heads) * (head_dim + head_dim_v)
    flops = 2 * batch * heads * queries * keys * (head_dim + head_dim_v) / (1 + causal)
    shapes = (queries, heads, head_dim), (keys, key_heads, head_dim), (keys, key_heads, head_dim_v)
    inputs = [[_make_normal(batch, *shape) for shape in shapes] for _ in range(count_input_copies(moved_bytes))]
    calls = [partial(attention, q, k, v, causal) for q, k, v in inputs]
    (q, k, v), (out, lse) = inputs[0], calls[0]()
    expected, expected_lse = reference.attention(q[-1:, -64:], k[-1:], v[-1:], causal)
    if not (errors := measure(out[-1:, -64:], expected, lse[-1:, -64:], expected_lse)).passed:
        raise ArithmeticError(f"attention is wrong at {case}: {errors}")
    roofline_us = roofline.compute_roofline_us(moved_bytes, flops)
    row = measure_case(case._asdict(), calls, _find_baselines(case, inputs), roofline_us, cooldown=True)
    starts = [torch.arange(batch + 1, device="cuda", dtype=torch.int32) * length for length in (queries, keys)]
    packed_inputs = ([x.flatten(0, 1) for x in tensors] for tensors in inputs)
    varlen_calls = [partial(attention_varlen, q, k, v, starts[0], starts[1], causal) for q, k, v in packed_inputs]
    row.extra["dsv4 TFLOP/s"] = flops / row.dsv4_us / 1e6
    row.extra["dsv4 varlen"] = measure_interleaved_us(varlen_calls, cooldown=True)
    return row


def run_suite(roofline: Roofline, cases: Sequence[Case] = STANDARD) -> Iterator[Row]:
    return (_measure_attention(roofline, case) for case in cases)


def run_merge_suite(roofline: Roofline, cases: Sequence[tuple[int, int, int, int]] = MERGES) -> Iterator[Row]:
    for parts, tokens, heads, head_dim in cases:
        moved_bytes = (parts + 1) * tokens * heads * (2 * head_dim + 4)
        inputs = [
            (_make_normal(parts, tokens, heads, head_dim).unbind(), _make_normal(parts, tokens, heads).float().unbind())
            for _ in range(count_input_copies(moved_bytes))
        ]
        calls = [partial(merge_attention, outs, lses) for outs, lses in inputs]
        if not (errors := measure(calls[0]()[0], reference.merge_attention(*inputs[0])[0])).passed:
            raise ArithmeticError(f"merge_attention is wrong with {parts} parts of {tokens} tokens: {errors}")
        case = {"parts": parts, "tokens": tokens, "heads": heads, "head_dim": head_dim}
        yield measure_case(case, calls, {}, roofline.compute_roofline_us(moved_bytes))
