"""Probes of an attention kernel, and the coverage gaps and format error of an attention input."""

import inspect
from collections.abc import Iterator
from dataclasses import replace

import torch

from dsv4.formats.kv_cache import NOPE_DIM, ROPE_DIM
from dsv4.numerics.cases.attention import AttentionCase
from dsv4.numerics.cases.call import Implementation, has_raw_signature
from dsv4.numerics.cases.key_list import KeyList
from dsv4.numerics.diagnosis.attention_faults import FAULTS, DenseAttention, evaluate_model, generate_candidates
from dsv4.numerics.diagnosis.hooks import DiagnosisHooks, FormatError, Probe
from dsv4.numerics.errors import measure
from dsv4.reference.inputs import Generator

_SWEEP_LENGTHS = (1, 2, 16, 17, 63, 64, 65, 128, 129, 256, 257, 512, 1024)
_SWEEP_SPLIT_COUNTS = (1, 2, 3, 8)
_MAX_SAMPLED_TOKENS = 16
_MIN_LOGIT_STD = 1.5
_MAX_TOP_PROBABILITY = 0.99
_MIN_FRACTION = 0.01


def _shuffle_keys(keys: KeyList) -> KeyList:
    """Permute the indices within each token's length."""
    noise = Generator(keys.indices.device).sample_normal(*keys.indices.shape)
    order = noise.where(keys.in_length, torch.inf).argsort(dim=1, stable=True)
    return keys.replace_indices(keys.indices.gather(1, order), keys.lengths)


def _truncate_keys(case: AttentionCase, key_count: int) -> AttentionCase:
    """Return a case with the same list widths, and lengths that sum to at most `key_count`."""
    lists, remaining = [], torch.full((len(case.q),), key_count, device=case.q.device)
    for keys in case.lists:
        lengths = keys.in_length.sum(1).minimum(remaining)
        lists.append(keys.replace_indices(keys.indices, lengths.int()))
        remaining = remaining - lengths
    return replace(case, lists=tuple(lists))


def generate_probes(case: AttentionCase, implementation: Implementation) -> Iterator[Probe]:
    """Keys are also values, so q = 0 isolates the value path, and the LSE isolates the score path."""
    q, pad = case.q, torch.nn.functional.pad
    yield Probe("run again", case, expects_same_result=True)
    yield Probe("keys permuted", replace(case, lists=tuple(map(_shuffle_keys, case.lists))), expects_same_result=True)
    yield Probe("no NaN in unused slots", replace(case, poison=False))
    yield Probe("value path alone (q = 0)", replace(case, q=torch.zeros_like(q), sink=None))
    yield Probe("noPE scores alone", replace(case, q=pad(q[..., :NOPE_DIM], (0, ROPE_DIM))))
    yield Probe("RoPE scores alone", replace(case, q=pad(q[..., NOPE_DIM:], (NOPE_DIM, 0))))
    if case.sink is not None:
        yield Probe("no sink", replace(case, sink=None))
    if case.inverse_rope is not None:
        yield Probe("no inverse RoPE", replace(case, inverse_rope=None))
    max_key_count = int(sum(keys.in_length.sum(1) for keys in case.lists).max())  # type: ignore[union-attr]
    for key_count in (*(key_count for key_count in _SWEEP_LENGTHS if key_count < max_key_count), max_key_count):
        yield Probe("length", _truncate_keys(case, key_count), str(key_count))
    parameters = inspect.signature(implementation).parameters
    accepts_kwargs = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values())
    if ("num_splits" in parameters or accepts_kwargs) and not has_raw_signature(implementation):
        for split_count in _SWEEP_SPLIT_COUNTS:
            yield Probe("splits", replace(case, options=case.options | {"num_splits": split_count}), str(split_count))


def _compute_variance(scores: torch.Tensor, valid: torch.Tensor) -> torch.Tensor:
    scores = scores.where(valid[:, None], torch.nan)
    return (scores - scores.nanmean(-1, keepdim=True)).square().nanmean(-1)


def list_coverage_gaps(case: AttentionCase) -> Iterator[str]:
    """Describe faults that this input cannot detect, from the median row of the tokens with at least two keys."""
    tokens = (sum(keys.valid.sum(1) for keys in case.lists) > 1).nonzero()[:, 0]  # type: ignore[union-attr]
    if not len(tokens):
        yield "no token has more than one key, so the output is insensitive to the scores"
        return
    dense = DenseAttention.from_case(case, tokens[:: -(-len(tokens) // _MAX_SAMPLED_TOKENS)])
    scores = dense.compute_scores()
    variance = _compute_variance(scores, dense.valid)
    if (logit_std := variance.median().sqrt()) < _MIN_LOGIT_STD:
        yield f"the softmax is nearly flat (logit spread {logit_std:.2f}, recommended 4), which hides score faults"
    if (top_probability := scores.softmax(-1).amax(-1).median()) > _MAX_TOP_PROBABILITY:
        yield f"the softmax is one-hot (top probability {top_probability:.3f}), which hides score and other-key faults"
    rope_variance = _compute_variance(
        dense.q[..., NOPE_DIM:] @ dense.keys[..., NOPE_DIM:].mT * dense.scale, dense.valid
    )
    if (rope_fraction := (rope_variance / variance).nan_to_num(0).median()) < _MIN_FRACTION:
        yield f"RoPE has no share of the scores ({rope_fraction:.1%} of their variance), which hides RoPE faults"
    if (
        dense.sink is not None
        and (sink_probability := (dense.sink - scores.logsumexp(-1)).sigmoid().max()) < _MIN_FRACTION
    ):
        yield f"the sink has negligible probability (at most {sink_probability:.1%}), which hides sink faults"


def _estimate_unquantized_rows(keys: KeyList) -> torch.Tensor:
    """Return the unquantized rows if known, otherwise a uniform sample within each value's FP8 rounding interval."""
    if keys.unquantized is not None:
        return torch.cat([keys.unquantized.double(), keys.dequantized_rows[-1:]])
    fp8_values, values = (
        keys.with_unit_scales.dequantized_rows[:, :NOPE_DIM].abs(),
        keys.dequantized_rows[:, :NOPE_DIM].abs(),
    )
    steps = (fp8_values.clamp(min=2**-6).log2().floor() - 3).exp2() * (values / fp8_values).nan_to_num(0)
    noise = torch.special.ndtr(Generator(fp8_values.device).sample_normal(*fp8_values.shape)) - 0.5
    return keys.dequantized_rows + torch.nn.functional.pad(steps * noise, (0, ROPE_DIM))


def measure_format_error(case: AttentionCase) -> FormatError:
    rows_by_list = {keys: _estimate_unquantized_rows(keys) for keys in case.replay_lists}
    out, lse = evaluate_model(
        lambda dense: replace(
            dense, keys=(rows := dense.gather_rows(rows_by_list.__getitem__)), values=rows
        ).compute_attention(),
        case,
    )
    is_measured = all(keys.unquantized is not None for keys in case.lists)
    description = "FP8 cache against the BF16 rows" if is_measured else "FP8 cache, estimated from its step sizes"
    return FormatError(measure(case.expected.out, out, case.expected.lse, lse), description)


HOOKS = DiagnosisHooks(tuple(FAULTS), generate_candidates, generate_probes, list_coverage_gaps, measure_format_error)
