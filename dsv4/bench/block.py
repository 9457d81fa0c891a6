"""The insert kernel, and a decode step of the attention block beside the same block on FlashMLA and Humming."""

from collections.abc import Iterator, Sequence
from functools import cache, partial
from importlib.util import find_spec
from itertools import groupby, product
from typing import Any, NamedTuple

import torch

from dsv4.bench import decode_peers
from dsv4.bench.comparison import Baseline, measure_case
from dsv4.bench.decode import SLOTS
from dsv4.bench.linear import GLOBAL_SCALE, make_humming_layer
from dsv4.bench.results import Row
from dsv4.bench.timing import Call, Roofline, count_input_copies
from dsv4.formats.keys import Keys
from dsv4.formats.kv_cache import ENTRY_BYTES, HEAD_DIM, ROPE_DIM, V4Cache
from dsv4.formats.rope import PAIRS, Rope
from dsv4.formats.window import WINDOW, Window
from dsv4.layers.attention import AttentionBlock
from dsv4.numerics.blocks import BLOCK_ERROR_LIMIT, FLASH, PRO, BlockSizes, make_block_weights
from dsv4.ops.kv_insert.api import rope_and_insert
from dsv4.ops.norm.api import rms_norm
from dsv4.reference.inputs import Generator


class Case(NamedTuple):
    model: str
    ranks: int
    top_k: int
    tokens: int

    @property
    def sizes(self) -> BlockSizes:
        unsharded = {"Pro": PRO, "Flash": FLASH}[self.model]
        return unsharded._replace(heads=unsharded.heads // self.ranks, groups=unsharded.groups // self.ranks)


STANDARD = [Case("Pro", 8, top_k, tokens) for top_k in (1024, 128) for tokens in (1, 8, 64)]
OTHER = [
    Case(*layer, tokens)
    for layer in (("Pro", 8, 1024), ("Pro", 2, 1024), ("Flash", 4, 512))
    for tokens in (3, 13, 27, 150)
]


def run_insert_suite(
    roofline: Roofline,
    head_counts: Sequence[int] = (8, 16, 64, 128),
    token_counts: Sequence[int] = (1, 8, 64, 777, 4096),
) -> Iterator[Row]:
    """Decode tokens have scattered slots and positions, and a prompt has consecutive ones."""
    generator = Generator("cuda")
    kv_cache, cos_sin = V4Cache.empty(SLOTS, device="cuda"), Rope.v4(compressed=True).table(SLOTS, "cuda")
    for heads, tokens in product(head_counts, token_counts):
        moved_bytes = tokens * (4 * heads * HEAD_DIM + 2 * HEAD_DIM + ENTRY_BYTES + 4 * ROPE_DIM + 16)
        row_count = count_input_copies(moved_bytes) * tokens
        all_slots = generator.sample_normal(SLOTS).argsort() if tokens <= 64 else torch.arange(SLOTS, device="cuda")
        inputs = generator.make_queries(row_count, heads), generator.make_rows(row_count), all_slots[:row_count]
        calls = [
            partial(rope_and_insert, q, kv, kv_cache, slots, slots, cos_sin, out=torch.empty_like(q))
            for q, kv, slots in zip(*(tensor.split(tokens) for tensor in inputs), strict=True)
        ]
        yield measure_case({"heads": heads, "tokens": tokens}, calls, {}, roofline.compute_roofline_us(moved_bytes))


class Step(NamedTuple):
    """The arguments of a block."""

    x: torch.Tensor
    window: Window
    cache: V4Cache
    compressed: Keys


def _make_step(generator: Generator, case: Case, window_cache: Any, compressed_cache: Any) -> Step:
    """Every token is a request of its own, with a long context."""
    starts = generator.sample_normal(len(window_cache) // WINDOW).argsort()[: case.tokens] * WINDOW
    indices = (starts[:, None] + torch.arange(WINDOW, device=starts.device)).int()
    positions = generator.sample_integers(SLOTS // 2, case.tokens).long() + SLOTS // 2
    window = Window(positions, starts + WINDOW - 1, indices, indices.new_full((case.tokens,), WINDOW))
    x = generator.sample_normal(case.tokens, case.sizes.hidden).bfloat16()
    return Step(x, window, window_cache, generator.make_keys(compressed_cache, case.tokens, case.top_k))


def _make_baseline_call(
    block: AttentionBlock, linears: Sequence[Any], step: Step, inverse_cos_sin: torch.Tensor
) -> Call:
    """vLLM's sequence of launches, with its attention and GEMMs, and dsv4's kernels for the norms, RoPE and insert.

    The insert kernel writes into queries padded beforehand, and with `inverse_cos_sin` applies the inverse RoPE.
    """
    x, window, kv_cache, compressed = step
    tokens, heads, (q_a_kv, q_b, o_b) = len(x), block.heads, linears
    padded_q, skipped_slots = x.new_zeros(tokens, heads + -heads % 64, HEAD_DIM), torch.full_like(window.slots, -1)
    flash_mla = decode_peers.load_flash_mla()
    attend = partial(
        flash_mla.flash_mla_with_kvcache,
        *(padded_q[:, None], kv_cache.pages[:, :, None], None, None, HEAD_DIM, flash_mla.get_mla_metadata()[0]),
        is_fp8_kvcache=True,
        indices=window.indices[:, None],
        topk_length=window.lengths,
        attn_sink=torch.nn.functional.pad(block.sink, (0, -heads % 64)),
        extra_k_cache=compressed.cache.parts["pages"][:, :, None],
        extra_indices_in_kvcache=compressed.indices[:, None],
        extra_topk_length=compressed.lengths,
    )

    def run_step() -> torch.Tensor:
        latent, kv = q_a_kv(x).split([len(block.q_norm), HEAD_DIM], 1)
        q = q_b(rms_norm(latent, block.q_norm, block.eps)).view(tokens, heads, HEAD_DIM)
        slots, positions = window.slots, window.positions
        options = block.cos_sin, block.eps, block.kv_norm
        rope_and_insert(q, kv, kv_cache, slots, positions, *options, out=padded_q[:, :heads])
        out = attend()[0][:, 0, :heads]
        out = rope_and_insert(out, kv, kv_cache, skipped_slots, positions, inverse_cos_sin, q_norm=False)
        grouped = x.new_empty(tokens, *block.o_a.shape[:2])
        torch.bmm(out.view(tokens, len(block.o_a), -1).transpose(0, 1), block.o_a.mT, out=grouped.transpose(0, 1))
        return o_b(grouped.flatten(1))

    run_step()  # FlashMLA makes its split plan here, outside the graph.
    return run_step


def _measure_model(roofline: Roofline, generator: Generator, cases: Sequence[Case], caches: Any) -> Iterator[Row]:
    """`cases` have the same sizes. Each call of a graph has its own copy of the weights."""
    sizes = cases[0].sizes
    parts = make_block_weights(generator, sizes, GLOBAL_SCALE)
    blocks = [parts.build_block(AttentionBlock) for _ in range(count_input_copies(sizes.weight_bytes))]
    inverse_cos_sin = blocks[0].cos_sin.clone()
    inverse_cos_sin[:, PAIRS:] *= -1

    @cache
    def get_humming_layers() -> list[list[torch.nn.Module]]:
        return [[make_humming_layer(*linear[:2]) for linear in parts.linears] for _ in blocks]

    def make_baseline_calls(steps: Sequence[Step]) -> list[Call]:
        layers = zip(blocks, get_humming_layers(), steps, strict=True)
        return [_make_baseline_call(*layer, inverse_cos_sin) for layer in layers]

    for case in cases:
        steps, baselines = [_make_step(generator, case, *caches) for _ in blocks], {}
        if find_spec("humming") and decode_peers.has_flash_mla():
            baselines["FlashMLA + Humming"] = Baseline(partial(make_baseline_calls, steps), BLOCK_ERROR_LIMIT)
        calls = [partial(block, *step) for block, step in zip(blocks, steps, strict=True)]
        moved_bytes = sizes.weight_bytes + case.tokens * (WINDOW + case.top_k) * ENTRY_BYTES
        yield measure_case(case._asdict(), calls, baselines, roofline.compute_roofline_us(moved_bytes))


def run_suite(roofline: Roofline, cases: Sequence[Case] = STANDARD) -> Iterator[Row]:
    generator = Generator("cuda")
    caches = generator.make_cache(SLOTS // 8), generator.make_cache(SLOTS)
    for _, model_cases in groupby(cases, lambda case: case.sizes):
        yield from _measure_model(roofline, generator, list(model_cases), caches)
