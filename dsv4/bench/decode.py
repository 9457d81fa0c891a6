"""Decode attention: a 128-key window plus scattered compressed entries, with a cold cache."""

from collections.abc import Iterator, Sequence
from functools import cache, partial
from typing import NamedTuple

from dsv4.bench import decode_peers
from dsv4.bench.comparison import Baseline, measure_case
from dsv4.bench.results import Row
from dsv4.bench.timing import Roofline, count_input_copies, measure_graph_us
from dsv4.formats.keys import Cache, Keys
from dsv4.formats.kv_cache import ENTRY_BYTES, HEAD_DIM
from dsv4.ops.sparse_attention.api import sparse_attention
from dsv4.reference.inputs import WINDOW, Generator, SparseAttentionInputs

SLOTS = 1 << 20


class Case(NamedTuple):
    heads: int
    top_k: int
    tokens: int
    lengths: str = "full"
    """Of the compressed lists: "full", "ragged" (uniform up to top_k) or "skewed" (one full, the rest a sixteenth)."""
    page: int = 64
    spread: int = 1
    """The standard deviation of the logits. A sharp softmax updates its row maximum more often."""


STANDARD = [
    Case(heads, top_k, tokens)
    for heads, top_k in [(8, 512), (16, 1024), (32, 1024), (64, 512), (128, 1024), (16, 0), (128, 0)]
    for tokens in [1, 8, 32, 128, 512]
]
UNEVEN = [
    *(
        Case(heads, top_k, tokens)
        for heads, top_k in [(16, 1024), (64, 512), (128, 1024)]
        for tokens in [3, 19, 67, 140, 300]
    ),
    *(Case(heads, 1024, tokens, "ragged") for heads in [16, 128] for tokens in [13, 90, 200]),
    *(Case(heads, 8192, tokens, page=2) for heads in [16, 64, 128] for tokens in [1, 24]),
    *(Case(heads, 8192, 100, lengths, page=2) for heads in [16, 64, 128] for lengths in ["ragged", "skewed"]),
    *(Case(heads, 1024, 128, spread=4) for heads in [16, 32, 64, 128]),
    Case(128, 0, 45),
    Case(64, 0, 128),
    Case(24, 512, 50),
    Case(96, 512, 77),
    Case(64, 0, 200),
]
PORTABLE = [case._replace(tokens=64) if case.tokens == 512 else case for case in STANDARD]


def make_steps(
    case: Case, generator: Generator, window: Cache, compressed: Cache
) -> tuple[list[SparseAttentionInputs], int]:
    """Steps with their own queries and indices but the same lengths, and the number of keys in one."""
    tokens, top_k = case.tokens, case.top_k
    lengths = generator.sample_integers(top_k + 1, tokens)
    if case.lengths != "ragged":
        lengths.fill_(top_k // 16 if case.lengths == "skewed" else top_k)[tokens // 2] = top_k
    key_count = tokens * WINDOW + int(lengths.sum())
    step_count = count_input_copies(count_moved_bytes(case, key_count))
    batch = generator.make_decode_inputs(step_count * tokens, case.heads, top_k, window, compressed)
    q, sink = (x * (case.spread / 4) for x in (batch.q, batch.sink))
    all_lengths = [lengths.new_full((step_count, tokens), WINDOW), lengths.repeat(step_count, 1)]
    steps = []
    for i in range(step_count):
        rows = slice(i * tokens, (i + 1) * tokens)
        lists = [Keys(k.cache, k.indices[rows], n[i]) for k, n in zip(batch.keys, all_lengths, strict=False)]
        steps.append(SparseAttentionInputs(q[rows], lists, sink))
    return steps, key_count


def count_moved_bytes(case: Case, key_count: int) -> int:
    return key_count * (ENTRY_BYTES + 4) + case.tokens * case.heads * 4 * HEAD_DIM


def run_suite(roofline: Roofline, cases: Sequence[Case] = STANDARD, backend: str | None = None) -> Iterator[Row]:
    generator, adapters = Generator("cuda"), decode_peers.find_adapters()
    window, get_compressed_cache = generator.make_cache(SLOTS), cache(partial(generator.make_cache, SLOTS))
    for case in cases:
        steps, key_count = make_steps(case, generator, window, get_compressed_cache(case.page))
        calls = [partial(sparse_attention, *step, backend=backend) for step in steps]
        baselines = {name: Baseline(partial(adapter, steps)) for name, adapter in adapters.items()}
        flops = key_count * case.heads * 4 * HEAD_DIM
        roofline_us = roofline.compute_roofline_us(count_moved_bytes(case, key_count), flops)
        row = measure_case(case._asdict(), calls, baselines, roofline_us)
        row.extra["dsv4 back-to-back"] = measure_graph_us(calls)
        yield row
