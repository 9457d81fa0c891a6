"""Kernels with one injected fault each. They share no code with the fault models, and round as real kernels do."""

import math

import torch

from dsv4 import SplitFp8Cache, reference
from dsv4.formats import nvfp4


def _gather_rows(keys, token, stale_nan=False, lengths=True, dropped_key_count=0):
    """Return the token's dequantized rows, and the same rows without their scales."""
    rows, unscaled_rows = [], []
    for source in keys:
        cache, slots = source.cache, source.indices[token].long()
        if lengths and source.lengths is not None:
            slots = slots[: max(0, int(source.lengths[token]) - dropped_key_count)]
        slots = slots[(slots >= 0) & (slots < len(cache))]
        rows.append(cache.read(slots).float() + (0 * cache.read(slots.new_zeros(1)).float() if stale_nan else 0))
        raw = (cache.nope if isinstance(cache, SplitFp8Cache) else cache.split_regions()[0].flatten(0, 1))[slots, :448]
        unscaled_rows.append(torch.cat([raw.view(torch.float8_e4m3fn).float(), rows[-1][:, 448:]], 1))
    return torch.cat(rows), torch.cat(unscaled_rows)


def make_attention_kernel(transform=None, **gather_options):
    """`transform` returns replacements for entries of a dictionary of q, k, v, unscaled, sink, scale and splits."""

    def run_kernel(q, keys, sink=None, scale=None, out=None, num_splits=None, batch_invariant=False, backend=None):
        outs, lses = [], []
        for token in range(len(q)):
            rows, unscaled_rows = _gather_rows(keys, token, **gather_options)
            logit = torch.full((q.shape[1],), -math.inf, device=q.device) if sink is None else sink
            x = {"q": q[token].float(), "k": rows, "v": rows, "unscaled": unscaled_rows}
            x |= {"sink": logit, "scale": scale, "splits": num_splits or 3}
            x |= transform(x) if transform else {}
            scores = x["q"] @ x["k"].T * x["scale"]
            lses.append(scores.logsumexp(1))
            probabilities = (scores - lses[-1].logaddexp(x["sink"])[:, None]).exp()
            outs.append(probabilities.bfloat16().float() @ x["v"])
        return torch.stack(outs).bfloat16(), torch.stack(lses)

    return run_kernel


def wrap_result(run_kernel, transform):
    return lambda *args, **kwargs: transform(*run_kernel(*args, **kwargs))


def _apply_rope(x, positions):
    angles = positions[:, None].double() * 10000 ** (-torch.arange(32, device=x.device).double() / 32)
    pairs = torch.view_as_complex(x[:, 448:].double().reshape(-1, 32, 2).contiguous()) * (1j * angles).exp()
    return torch.cat([x[:, :448], torch.view_as_real(pairs).flatten(1).float()], 1)


def _apply_rope_again(x):
    positions = torch.arange(len(x["k"]), device=x["k"].device)
    return {"k": _apply_rope(x["k"], positions), "q": _apply_rope(x["q"], positions.new_tensor([len(positions) - 1]))}


def _zero_channels(x, *spans):
    x = x.clone()
    for span in spans:
        x[..., span] = 0
    return x


correct = make_attention_kernel()
rope_twice = make_attention_kernel(_apply_rope_again)
rope_dropped = make_attention_kernel(lambda x: {"q": _zero_channels(x["q"], slice(448, None))})
scale_of_576 = make_attention_kernel(lambda x: {"scale": 576**-0.5})
doubled = wrap_result(correct, lambda out, lse: (2 * out, lse))
unscaled_scores = make_attention_kernel(lambda x: {"k": x["unscaled"]})
unscaled_values = make_attention_kernel(lambda x: {"v": x["unscaled"]})
last_key_lost = make_attention_kernel(dropped_key_count=1)
lengths_ignored = make_attention_kernel(lengths=False)
base_2 = wrap_result(correct, lambda out, lse: (out, lse / math.log(2)))
base_2_and_rope_dropped = wrap_result(rope_dropped, lambda out, lse: (out, lse / math.log(2)))
sink_twice = make_attention_kernel(lambda x: {"sink": x["sink"] + math.log(2)})
sink_in_each_split = make_attention_kernel(lambda x: {"sink": x["sink"] + math.log(x["splits"])})
stale_nan = make_attention_kernel(stale_nan=True)
unscaled = make_attention_kernel(lambda x: {"k": x["unscaled"], "v": x["unscaled"]})
no_sink = make_attention_kernel(lambda x: {"sink": x["sink"] - math.inf})


def attend_with_sink_in_lse(q, keys, sink=None, scale=None):
    out, lse = correct(q, keys, sink, scale)
    return out, lse.logaddexp(sink)


# Faults that no fault model matches.
lost_channels = make_attention_kernel(lambda x: {"q": _zero_channels(x["q"], slice(64, 128))})
swapped_heads = wrap_result(correct, lambda out, lse: (out.flip(1), lse.flip(1)))
gain_of_1_01 = wrap_result(correct, lambda out, lse: (out * 1.01, lse))
almost_doubled = wrap_result(correct, lambda out, lse: (out * 1.96, lse))
always_nan = wrap_result(correct, lambda out, lse: (out * math.nan, lse))
two_faults = wrap_result(rope_dropped, lambda out, lse: (2 * out, lse))
fp8_queries = make_attention_kernel(lambda x: {"q": x["q"].to(torch.float8_e4m3fn).float()})
past_64_keys = make_attention_kernel(lambda x: {"v": x["v"] * (1.5 if len(x["v"]) > 64 else 1)})


def raise_runtime_error(q, keys, sink=None, scale=None):
    raise RuntimeError("no [kernel] today")


def attend_raw_with_unscaled_values(q, k_nope_fp8, k_nope_scale, k_rope_bf16, scale=None, rope_dim=64):
    unscaled_rows = k_nope_fp8.view(torch.float8_e4m3fn).float()
    keys, values = (
        torch.cat([nope, k_rope_bf16.float()], 1) for nope in (unscaled_rows * k_nope_scale[:, None], unscaled_rows)
    )
    scores = q.float() @ keys.T * scale
    return (scores.softmax(-1) @ values).bfloat16(), scores.logsumexp(-1)


class Linear(reference.Nvfp4Linear):
    def __init__(self, weight, weight_scale, global_scale, **options):
        super().__init__(*self.transform_weights(weight, weight_scale, global_scale), **options)

    def transform_weights(self, *tensors):
        return tensors

    def forward(self, x):
        return super().forward(x).to(x.dtype)


class SwappedNibbles(Linear):
    def transform_weights(self, weight, *scales):
        return nvfp4.pack_codes(nvfp4.unpack_codes(weight).unflatten(1, (-1, 2)).flip(2).flatten(1)), *scales


class Inverted(Linear):
    def transform_weights(self, weight, scales, global_scale):
        return weight, scales, global_scale.reciprocal()


class OneScale(Linear):
    def transform_weights(self, weight, scales, global_scale):
        return weight, scales, global_scale.max()


class FrozenAtWarmUp(Linear):
    def forward(self, x):
        if self.input_scale is None:
            self.input_scale = x.abs().max().float() / 2688
        return super().forward(x)


class FrozenAtConstant(Linear):
    def forward(self, x):
        self.input_scale = 0.00371234
        return super().forward(x)


class SharedScale(Linear):
    def forward(self, x):
        self.input_scale = x.abs().max().float() / 2688
        return super().forward(x)


class Doubled(Linear):
    def forward(self, x):
        return 2 * super().forward(x)


class ShiftedScales(Linear):
    """No fault model matches this fault."""

    def transform_weights(self, weight, scales, global_scale):
        return weight, scales.view(torch.uint8).roll(1, 1), global_scale
