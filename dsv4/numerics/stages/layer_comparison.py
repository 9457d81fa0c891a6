"""Runs a layer twice: in dequantized BF16, and with dsv4's kernels.

Every kernel is compared with its reference on the BF16 run's input, so an error is attributed only to the stage that
causes it. The second run consumes its own outputs, and gives the accumulated error.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import torch

from dsv4.checkpoint.attention_layer import AttentionLayer, Projection
from dsv4.checkpoint.files import CheckpointError
from dsv4.formats.keys import Keys
from dsv4.formats.kv_cache import HEAD_DIM, V4Cache
from dsv4.formats.window import WINDOW
from dsv4.numerics.cases.attention import AttentionCase
from dsv4.numerics.cases.call import Implementation
from dsv4.numerics.cases.case import CannotJudge, Case
from dsv4.numerics.cases.key_list import KeyList
from dsv4.numerics.cases.linear import LinearCase
from dsv4.numerics.diagnosis.attention_faults import DenseAttention
from dsv4.numerics.diagnosis.comparison import Comparison
from dsv4.numerics.diagnosis.linear import compute_clipped_fraction, compute_warm_up_scale
from dsv4.numerics.errors import measure
from dsv4.reference.cache import rms_norm

DEFAULT_TOKENS = (1, 450, 8403, 315, 5413, 374)


class ActivationPair(NamedTuple):
    baseline: torch.Tensor
    actual: torch.Tensor


class ScalingError(NamedTuple):
    """The format error of NVFP4 activations under one choice of global scale. No kernel is involved."""

    error: float
    clipped_fraction: float


@dataclass(frozen=True)
class Stage:
    name: str
    format_name: str
    output: ActivationPair
    comparisons: Sequence[Comparison] = ()
    format_error: float = 0.0
    scalings: dict[str, ScalingError] = field(default_factory=dict)
    sampled: bool = False

    @property
    def accumulated_error(self) -> float:
        return measure(self.output.actual, self.output.baseline).worst_row

    @property
    def failure(self) -> Comparison | None:
        return next((comparison for comparison in self.comparisons if not comparison.passed), None)


def _iterate_groups(projection: Projection, x: torch.Tensor) -> Iterator[tuple[torch.Tensor, slice]]:
    """An input wider than the weight is the grouped output projection's: each part has its own rows."""
    group_count, remainder = divmod(x.shape[1], projection.in_features)
    if remainder or len(projection.weight) % group_count:
        sizes = f"{len(projection.weight)} x {projection.in_features}"
        raise CheckpointError(f"{projection.name} is {sizes}, which does not fit its input of {x.shape[1]}")
    rows = len(projection.weight) // group_count
    return ((part, slice(i * rows, (i + 1) * rows)) for i, part in enumerate(x.chunk(group_count, 1)))


def _project_in_bf16(projection: Projection, x: torch.Tensor) -> torch.Tensor:
    parts = [
        part.float() @ weight.float().T
        for part, rows in _iterate_groups(projection, x)
        for weight in projection.dequantize_rows(rows, x.device)
    ]
    return (torch.cat(parts, 1) + (0 if projection.bias is None else projection.bias.to(x.device))).bfloat16()


def _build_cases(projection: Projection, x: torch.Tensor) -> list[LinearCase]:
    assert projection.stored is not None
    weight, scales, global_scale, bias, _ = projection.stored
    tensors = [weight, scales.view(torch.uint8), global_scale, *([] if bias is None else [bias])]
    return [
        LinearCase(part, *(tensor[rows].to(x.device) for tensor in tensors))  # type: ignore[arg-type]
        for part, rows in _iterate_groups(projection, x)
    ]


def _measure_scaling(cases: Sequence[LinearCase], scale: torch.Tensor | None, baseline: torch.Tensor) -> ScalingError:
    out = torch.cat([case.quantize_activations(scale).expected.out for case in cases], 1)
    x = torch.cat([case.x for case in cases], 1)
    return ScalingError(
        measure(out, baseline).worst_row, 0 if scale is None else compute_clipped_fraction(x, scale.to(x.device))
    )


@dataclass
class LayerComparison:
    layer: AttentionLayer
    device: str
    linear: Implementation
    attention: Implementation
    activations: str | None = None
    """The activation format. By default both are compared, and the accumulated error is that of BF16."""
    max_outputs: int | None = None
    """For the emulator. A larger projection is compared on a sample of outputs; later stages use the reference's."""

    def _compare_kernel(self, case: Case, implementation: Implementation) -> Comparison:
        return Comparison(case, case.run_kernel(implementation))

    def _run_projection(self, projection: Projection, x: ActivationPair) -> Stage:
        baseline = _project_in_bf16(projection, x.baseline)
        if projection.stored is None:
            return Stage(
                projection.name,
                projection.format_name,
                ActivationPair(baseline, _project_in_bf16(projection, x.actual)),
            )
        cases, size = _build_cases(projection, x.baseline), len(projection.weight)
        scalings = {"per call": _measure_scaling(cases, None, baseline)}
        scalings["warm-up"] = _measure_scaling(cases, compute_warm_up_scale(cases[0]), baseline)
        if projection.stored.input_scale is not None:
            scalings["calibrated"] = _measure_scaling(cases, projection.stored.input_scale, baseline)
        sampled = self.max_outputs is not None and size > self.max_outputs
        if self.max_outputs and sampled:
            sampled_outputs = torch.arange(0, size // len(cases), -(-size // self.max_outputs))
            cases = [case.select_indices("outputs", sampled_outputs) for case in cases]
        compared = [
            *(cases * (self.activations != "nvfp4")),
            *(case.quantize_activations() for case in cases if self.activations != "bf16"),
        ]
        chained = [
            case.quantize_activations() if self.activations == "nvfp4" else case
            for case in _build_cases(projection, x.actual)
        ]
        actual = torch.cat([(case.expected if sampled else case.run_kernel(self.linear)).out for case in chained], 1)
        comparisons = [self._compare_kernel(case, self.linear) for case in compared]
        format_error = scalings["per call"].error if self.activations == "nvfp4" else 0.0
        return Stage(
            projection.name,
            "NVFP4",
            ActivationPair(baseline, actual.bfloat16()),
            comparisons,
            format_error,
            scalings,
            sampled,
        )

    def _apply_rms_norm(self, x: ActivationPair, role: str | None) -> ActivationPair:
        weight = None if role is None else self.layer.read_norm(role, x.baseline.shape[-1]).to(self.device)
        return ActivationPair(*(rms_norm(tensor, weight, self.layer.config.eps).bfloat16() for tensor in x))

    def _apply_rope(self, x: ActivationPair, direction: int) -> ActivationPair:
        """`x` is [tokens, heads, 512]."""
        positions = direction * torch.arange(len(x.baseline), device=self.device)[:, None]
        return ActivationPair(*(self.layer.rope.rotate(tensor, positions).bfloat16() for tensor in x))

    def _build_attention_case(self, q: torch.Tensor, rows: torch.Tensor) -> AttentionCase:
        slots = torch.arange(len(q), dtype=torch.int32, device=self.device)
        keys = Keys(V4Cache.from_rows(rows), slots.repeat(len(q), 1), slots + 1)
        sink = self.layer.read_sink()
        if sink is not None and sink.shape != q.shape[1:2]:
            raise CheckpointError(
                f"{self.layer.get_prefix('sink')} has shape {list(sink.shape)}, for {q.shape[1]} heads"
            )
        return AttentionCase(
            q, (KeyList.from_keys(keys, len(q), rows),), None if sink is None else sink.to(self.device)
        )

    def _run_attention(self, q: ActivationPair, kv: ActivationPair) -> Stage:
        if q.baseline.shape[1] % HEAD_DIM or kv.baseline.shape[1] != HEAD_DIM:
            sizes = f"{q.baseline.shape[1]} and {kv.baseline.shape[1]}"
            raise CheckpointError(f"q and kv have {sizes} outputs, but V4 attention has heads of {HEAD_DIM}")
        q = self._apply_rope(
            self._apply_rms_norm(ActivationPair(*(tensor.unflatten(1, (-1, HEAD_DIM)) for tensor in q)), None), 1
        )
        kv = self._apply_rope(ActivationPair(*(tensor[:, None] for tensor in self._apply_rms_norm(kv, "kv_norm"))), 1)
        case, chained = (self._build_attention_case(tensor, rows[:, 0]) for tensor, rows in zip(q, kv, strict=True))
        rows = kv.baseline[:, 0].double()[None]
        exact = (
            replace(
                DenseAttention.from_case(case, torch.arange(len(case.q), device=self.device)), keys=rows, values=rows
            )
            .compute_attention()
            .out
        )
        output = ActivationPair(exact.bfloat16(), chained.run_kernel(self.attention).out.bfloat16())
        format_error = measure(case.expected.out, exact).worst_row
        return Stage("attention", "FP8 cache", output, [self._compare_kernel(case, self.attention)], format_error)

    def _embed_tokens(self, tokens: Sequence[int] | None) -> torch.Tensor:
        table = self.layer.read_embedding()
        tokens = tokens or [token % len(table) for token in DEFAULT_TOKENS[: self.layer.config.window_size]]
        max_tokens = min(WINDOW, self.layer.config.window_size)
        if len(tokens) > max_tokens or not all(0 <= token < len(table) for token in tokens):
            raise CannotJudge(f"--tokens takes up to {max_tokens} ids, each from 0 to {len(table) - 1}")
        hidden = table[list(tokens)].to(self.device).bfloat16()
        if not hidden.isfinite().all():
            raise CheckpointError(f"{self.layer.get_prefix('embedding')}.weight holds NaN or infinity")
        return hidden

    def run_stages(self, tokens: Sequence[int] | None = None) -> Iterator[Stage]:
        """Yield each stage, from the embeddings of `tokens` to the logits."""
        layer, hidden = self.layer, self._embed_tokens(tokens)
        x = self._apply_rms_norm(ActivationPair(hidden, hidden), "input_norm")
        yield (q_a := self._run_projection(layer.read_projection("q_a"), x))
        yield (kv := self._run_projection(layer.read_projection("kv"), x))
        latent, row = q_a.output, kv.output
        if q_a.format_name == kv.format_name == "NVFP4":
            yield (fused := self._run_projection(layer.read_projection("q_a", "kv"), x))
            rank = latent.baseline.shape[1]
            latent, row = (
                latent._replace(actual=fused.output.actual[:, :rank]),
                row._replace(actual=fused.output.actual[:, rank:]),
            )
        yield (q := self._run_projection(layer.read_projection("q_b"), self._apply_rms_norm(latent, "q_norm")))
        yield (attended := self._run_attention(q.output, row))
        heads = ActivationPair(*(tensor.flatten(1) for tensor in self._apply_rope(attended.output, -1)))
        yield (o_a := self._run_projection(layer.read_projection("o_a"), heads))
        yield (o_b := self._run_projection(layer.read_projection("o_b"), o_a.output))
        if o_b.output.baseline.shape != hidden.shape:
            raise CheckpointError(
                f"{o_b.name} has {o_b.output.baseline.shape[1]} outputs, but must have {hidden.shape[1]}"
            )
        final = self._apply_rms_norm(ActivationPair(*(hidden + tensor for tensor in o_b.output)), "final_norm")
        yield replace(self._run_projection(layer.read_projection("head"), final), name="logits")
