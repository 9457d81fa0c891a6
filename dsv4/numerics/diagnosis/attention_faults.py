"""Float64 models of known attention kernel faults."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from itertools import product
from typing import Self

import torch

from dsv4.formats.kv_cache import HEAD_DIM, NOPE_DIM, ROPE_DIM
from dsv4.formats.rope import Rope, apply_rope
from dsv4.numerics.cases.attention import AttentionCase
from dsv4.numerics.cases.call import Implementation
from dsv4.numerics.cases.case import Result
from dsv4.numerics.cases.key_list import KeyList
from dsv4.numerics.diagnosis.comparison import Comparison, compare_results, compute_error_to_tolerance
from dsv4.numerics.diagnosis.hooks import Fault

_MAX_ROWS_PER_CHUNK = 1 << 15
_MAX_SINK_COUNT = 16
_FIT_STEPS = 18


@dataclass(frozen=True, eq=False)
class DenseAttention:
    """A subset of a case's tokens as dense float64 tensors, with the key lists concatenated into N columns."""

    case: AttentionCase
    tokens: torch.Tensor
    q: torch.Tensor
    keys: torch.Tensor
    values: torch.Tensor
    valid: torch.Tensor
    sink: torch.Tensor | None
    scale: float

    @classmethod
    def from_case(cls, case: AttentionCase, tokens: torch.Tensor) -> Self:
        rows = torch.cat([keys.dequantized_rows[keys.row_indices[tokens]] for keys in case.replay_lists], 1)
        valid = torch.cat([keys.valid[tokens] for keys in case.replay_lists], 1)
        sink = None if case.sink is None else case.sink.double()
        return cls(case, tokens, case.q[tokens].double(), rows, rows, valid, sink, case.scale)

    def concat_columns(self, get_columns: Callable[[KeyList], torch.Tensor]) -> torch.Tensor:
        """Concatenate a per-index tensor of each key list into [tokens, N]."""
        return torch.cat([get_columns(keys)[self.tokens] for keys in self.case.replay_lists], 1)

    def gather_rows(self, get_rows: Callable[[KeyList], torch.Tensor]) -> torch.Tensor:
        """Gather [tokens, N, 512] from `get_rows(keys)` instead of `keys.dequantized_rows`."""
        return torch.cat([get_rows(keys)[keys.row_indices[self.tokens]] for keys in self.case.replay_lists], 1)

    def compute_scores(self) -> torch.Tensor:
        return (self.q @ self.keys.mT * self.scale).masked_fill(~self.valid[:, None], -torch.inf)

    def compute_attention(self) -> Result:
        scores = self.compute_scores()
        lse = scores.logsumexp(-1)
        lse_with_sink = lse if self.sink is None else lse.logaddexp(self.sink)
        out = (scores - lse_with_sink[..., None]).exp().where(self.valid[:, None], 0) @ self.values
        if self.case.inverse_rope is not None:
            cos, sin = self.case.inverse_rope[self.tokens, None].double().chunk(2, -1)
            out = apply_rope(out, cos, -sin)
        return Result(out, lse)


FaultModel = Callable[[DenseAttention], Result]


def evaluate_model(model: FaultModel, case: AttentionCase) -> Result:
    """Evaluate `model` on every token, in chunks that bound memory use."""
    tokens_per_chunk = max(1, _MAX_ROWS_PER_CHUNK // (case.sizes["keys"] + case.sizes["heads"]))
    chunks = [
        model(DenseAttention.from_case(case, tokens))
        for tokens in torch.arange(len(case.q), device=case.q.device).split(tokens_per_chunk)
    ]
    return Result(*map(torch.cat, zip(*chunks, strict=True)))


Variants = Iterator[tuple[str, FaultModel]]


def _attend_with_extra_rope(
    key_position: str, query_position: str, values: bool, compressed: bool, split_halves: bool, dense: DenseAttention
) -> Result:
    rank = dense.valid.cumsum(1) - 1
    positions = {
        "": torch.zeros_like(rank[:, :1]),
        "index in the list": torch.arange(rank.shape[1], device=rank.device)[None],
        "index among the valid keys": rank,
        "slot": dense.concat_columns(lambda keys: keys.indices),
        "last key's index": rank[:, -1:],
        "index in the batch": dense.tokens[:, None],
    }
    keys = Rope.v4(compressed).rotate(dense.keys, positions[key_position], split_halves) if key_position else dense.keys
    q = Rope.v4(compressed).rotate(dense.q, positions[query_position], split_halves)
    return replace(dense, q=q, keys=keys, values=keys if values else dense.values).compute_attention()


def _model_rope_twice(sample: DenseAttention, observed: Result) -> Variants:
    key_positions = ("index in the list", "index among the valid keys", "slot", "")
    query_positions = ("", "last key's index", "index in the batch")
    for compressed, split_halves, key, query, values in product(
        (False, True), (False, True), key_positions, query_positions, (False, True)
    ):
        if (key or (query and not values)) and sample.valid.shape[1]:
            rotated = [f"keys {'and values ' * values}by their {key}"] * bool(key) + [f"q by the {query}"] * bool(query)
            base = "160000 with YaRN" if compressed else "10000"
            style = f"base {base}, {'split halves' if split_halves else 'adjacent pairs'}"
            detail = f"the inputs are rotated already, and the kernel rotates {' and '.join(rotated)} ({style})"
            yield detail, partial(_attend_with_extra_rope, key, query, values, compressed, split_halves)


def _zero_rope_channels(rows: torch.Tensor) -> torch.Tensor:
    return torch.nn.functional.pad(rows[..., :NOPE_DIM], (0, ROPE_DIM))


def _model_rope_dropped(sample: DenseAttention, observed: Result) -> Variants:
    prefix = "the 64 RoPE channels are missing from the"
    yield f"{prefix} scores", lambda dense: replace(dense, q=_zero_rope_channels(dense.q)).compute_attention()
    yield f"{prefix} output", lambda dense: replace(dense, values=_zero_rope_channels(dense.values)).compute_attention()
    yield (
        f"{prefix} scores and output",
        lambda dense: replace(
            dense, q=_zero_rope_channels(dense.q), values=_zero_rope_channels(dense.values)
        ).compute_attention(),
    )


def _model_wrong_scale(sample: DenseAttention, observed: Result) -> Variants:
    def compute_loss(exponent: float) -> float:
        return (
            compute_error_to_tolerance(observed, replace(sample, scale=sample.scale * 2**exponent).compute_attention())
            .square()
            .mean()
            .item()
        )

    best_exponent = min((step / 2 for step in range(-20, 21)), key=compute_loss)
    for iteration in range(2, _FIT_STEPS):
        best_exponent = min(
            (best_exponent, best_exponent - 2**-iteration, best_exponent + 2**-iteration), key=compute_loss
        )
    factor = 2**best_exponent
    fitted_scale = sample.scale * factor
    common_scales = {f"{size} ** -0.5": size**-0.5 for size in (64, 128, 192, NOPE_DIM, HEAD_DIM, 576)}
    common_scales |= {"no scale at all": 1, "the scale applied twice": sample.scale**2}
    common_scales |= {
        "an extra log2(e)": sample.scale / math.log(2),
        "exp2 without log2(e)": sample.scale * math.log(2),
    }
    hint = "".join(
        f", which matches {name}"
        for name, value in common_scales.items()
        if math.isclose(fitted_scale, value, rel_tol=1e-3)
    )
    yield (
        f"the kernel uses {fitted_scale:.5g} for {sample.scale:.5g}, or {factor:.4f} times it{hint}",
        lambda dense: replace(dense, scale=dense.scale * factor).compute_attention(),
    )


def _model_doubled_output(sample: DenseAttention, observed: Result) -> Variants:
    yield (
        "every value is twice the expected value",
        lambda dense: replace(dense, values=2 * dense.values).compute_attention(),
    )


def _model_missing_scales(*paths: str) -> Variants:
    def predict_result(dense: DenseAttention) -> Result:
        rows = dense.gather_rows(lambda keys: keys.with_unit_scales.dequantized_rows)
        keys, values = rows if "scores" in paths else dense.keys, rows if "values" in paths else dense.values
        return replace(dense, keys=keys, values=values).compute_attention()

    yield f"the {' and '.join(paths)} use the FP8 values without their scales", predict_result


def _attend_without_last_key(spans: list[tuple[int, int]], dense: DenseAttention) -> Result:
    """Drop the last in-length key of each span. A span is a half-open range of key lists."""
    in_length = dense.concat_columns(lambda keys: keys.in_length)
    starts = [0, *torch.tensor([keys.width for keys in dense.case.lists]).cumsum(0).tolist()]
    valid = dense.valid.clone()
    for first, stop in spans:
        columns = slice(starts[first], starts[stop])
        valid[:, columns] &= in_length[:, columns].cumsum(1) < in_length[:, columns].sum(1, keepdim=True)
    return replace(dense, valid=valid).compute_attention()


def _model_last_key_lost(sample: DenseAttention, observed: Result) -> Variants:
    count = len(sample.case.lists)
    yield "each token's last key is dropped", partial(_attend_without_last_key, [(0, count)])
    if count == 2:
        yield "the last key of each list is dropped", partial(_attend_without_last_key, [(0, 1), (1, 2)])
        yield "the last key of the first list is dropped", partial(_attend_without_last_key, [(0, 1)])
        yield "the last key of the second list is dropped", partial(_attend_without_last_key, [(1, 2)])
    yield (
        "each token's last valid key is dropped",
        lambda dense: replace(
            dense, valid=dense.valid & (dense.valid.cumsum(1) < dense.valid.sum(1, keepdim=True))
        ).compute_attention(),
    )


def _model_lengths_ignored(sample: DenseAttention, observed: Result) -> Variants:
    yield (
        "indices past a length are attended to",
        lambda dense: replace(dense, valid=dense.concat_columns(lambda keys: keys.in_range)).compute_attention(),
    )


def _attend_with_repeated_sink(count: int, dense: DenseAttention) -> Result:
    return replace(
        dense, sink=None if dense.sink is None or not count else dense.sink + math.log(count)
    ).compute_attention()


def _model_sink_counts(*counts: int) -> Variants:
    for count in counts:
        hint = "; a sink that is added in each split does this" if count else ""
        yield f"the softmax holds the sink {count} times{hint}", partial(_attend_with_repeated_sink, count)


def _model_sink_in_lse(sample: DenseAttention, observed: Result) -> Variants:
    def predict_result(dense: DenseAttention) -> Result:
        out, lse = dense.compute_attention()
        return Result(out, lse if lse is None or dense.sink is None else lse.logaddexp(dense.sink))

    yield "the LSE must exclude the sink", predict_result


FAULTS = {
    "RoPE applied twice": _model_rope_twice,
    "RoPE dropped": _model_rope_dropped,
    "wrong softmax scale": _model_wrong_scale,
    "doubled output": _model_doubled_output,
    "cache scale missing from scores": lambda *_: _model_missing_scales("scores"),
    "cache scale missing from values": lambda *_: _model_missing_scales("values"),
    "cache scale missing from scores and values": lambda *_: _model_missing_scales("scores", "values"),
    "last key lost": _model_last_key_lost,
    "lengths ignored": _model_lengths_ignored,
    "sink counted twice": lambda *_: _model_sink_counts(2),
    "sink counted many times": lambda *_: _model_sink_counts(*range(3, _MAX_SINK_COUNT + 1)),
    "sink ignored": lambda *_: _model_sink_counts(0),
    "sink included in the LSE": _model_sink_in_lse,
}


def generate_candidates(case: AttentionCase, result: Result, implementation: Implementation | None) -> Iterator[Fault]:
    """Yield the fault variants that reproduce `result` on the token with the largest error."""
    tokens = Comparison(case, result).find_worst_tokens(1)
    sample, observed = DenseAttention.from_case(case, tokens), result.select_tokens(tokens)
    for name, variants in FAULTS.items():
        for detail, model in variants(sample, observed):
            if compare_results(observed, model(sample)).passed:
                yield Fault(name, detail, partial(evaluate_model, model))
