"""Default cases, generated on the CPU so that they are identical on every machine."""

import inspect
from collections.abc import Iterator, Sequence
from dataclasses import replace

import torch

from dsv4.formats import nvfp4
from dsv4.formats.keys import Keys
from dsv4.formats.kv_cache import SplitFp8Cache, V4Cache
from dsv4.numerics.cases.attention import AttentionCase
from dsv4.numerics.cases.call import Implementation, has_raw_signature
from dsv4.numerics.cases.case import Case
from dsv4.numerics.cases.key_list import KeyList
from dsv4.numerics.cases.linear import LinearCase
from dsv4.reference.inputs import WINDOW, Generator


def is_linear(implementation: Implementation) -> bool:
    """Return whether `implementation` is a linear layer: a class, or a function with a `weight` parameter."""
    return inspect.isclass(implementation) or "weight" in inspect.signature(implementation).parameters


def _make_key_list(generator: Generator, token_count: int, width: int, page_size: int | None, ragged: bool) -> KeyList:
    """A ragged list also has about 1/32 invalid indices, and every fourth token from index 1 has at most 3 keys."""
    rows = generator.make_rows(256 * -(-width // 64))
    cache = SplitFp8Cache.from_rows(rows) if page_size is None else V4Cache.from_rows(rows, page_size)
    keys = generator.make_keys(cache, token_count, width, consecutive=not ragged)
    if ragged:
        lengths = width - generator.sample_integers(max(1, width // 2), token_count)
        lengths[1::4] = min(width, 3)
        keys = Keys(cache, keys.indices.where(generator.sample_integers(32, token_count, width) > 0, -1), lengths)
    return KeyList.from_keys(keys, token_count, rows)


def make_attention_case(
    token_count: int, head_count: int, window_size: int, top_k: int, page_size: int | None, seed: int = 0
) -> AttentionCase:
    """Make a decode step over a window (none for `window_size=0`) and `top_k` scattered entries.

    The sink has about as much probability as all keys together.
    """
    generator = Generator("cpu", seed)
    lists = [_make_key_list(generator, token_count, window_size, 64, ragged=False)] if window_size else []
    lists.append(_make_key_list(generator, token_count, top_k, page_size, ragged=True))
    case = AttentionCase(generator.make_queries(token_count, head_count), tuple(lists))
    assert case.expected.lse is not None
    return replace(case, sink=(case.expected.lse[0].clamp(min=0) + generator.sample_normal(head_count)).float())


def make_linear_case(token_count: int, shard_sizes: Sequence[int], in_features: int, seed: int = 0) -> LinearCase:
    """Make fused shards of different magnitudes, and tokens whose outlier channels far exceed the warm-up input."""
    generator = Generator("cpu", seed)
    weights = [
        (generator.sample_normal(size, in_features) * 0.02 * 3**i).bfloat16() for i, size in enumerate(shard_sizes)
    ]
    quantized_shards = [nvfp4.quantize(weight) for weight in weights]
    x = generator.sample_normal(token_count, in_features) * generator.sample_normal(token_count, 1).exp2()
    x[:, ::61] *= 30
    return LinearCase(
        x.bfloat16(),
        torch.cat([shard.codes for shard in quantized_shards]),
        torch.cat([shard.scales.view(torch.uint8) for shard in quantized_shards]),
        torch.cat([shard.global_scale.expand(len(shard.codes)) for shard in quantized_shards]),
        unquantized=torch.cat(weights),
    )


def _generate_attention_cases(small: bool, seed: int) -> Iterator[Case]:
    yield (
        make_attention_case(2, 16, WINDOW, 100, 64, seed)
        if small
        else make_attention_case(32, 16, WINDOW, 1024, 64, seed)
    )
    yield make_attention_case(2, 8, 0, 7, 2, seed) if small else make_attention_case(5, 128, 0, 70, 2, seed)
    yield (
        make_attention_case(2, 8, 0, 200, None, seed) if small else make_attention_case(4, 64, WINDOW, 512, None, seed)
    )


def _generate_raw_cases(small: bool, seed: int) -> Iterator[Case]:
    for head_count, key_count in ((4, 128), (16, 7), (16 if small else 128, 200 if small else 1152)):
        yield replace(make_attention_case(1, head_count, 0, key_count, None, seed), sink=None, raw=True)


def _generate_linear_cases(small: bool, seed: int, activations: str | None) -> Iterator[Case]:
    case = make_linear_case(3, (96, 32), 256, seed) if small else make_linear_case(32, (1536, 512), 7168, seed)
    if activations != "nvfp4":
        yield case
    if activations != "bf16":
        yield case.quantize_activations()


def generate_cases(
    implementation: Implementation | None, small: bool, seed: int = 0, activations: str | None = None
) -> Iterator[Case]:
    """Yield cases for the signature of `implementation`, or for all operations if it is None.

    `small` selects sizes for the emulator.
    """
    linear_only = implementation is not None and is_linear(implementation)
    if implementation is not None and has_raw_signature(implementation):
        yield from _generate_raw_cases(small, seed)
    elif not linear_only:
        yield from _generate_attention_cases(small, seed)
    if implementation is None or linear_only:
        yield from _generate_linear_cases(small, seed, activations)
