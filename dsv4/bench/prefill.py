"""Prefill from FP8 pages: consecutive tokens of one request, with causal windows and top-k lists."""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import NamedTuple

import torch
from torch.nn.functional import pad

from dsv4.bench import decode_peers
from dsv4.bench.comparison import Baseline, measure_case
from dsv4.bench.results import Row
from dsv4.bench.timing import Call, Roofline, count_input_copies
from dsv4.formats.keys import Keys
from dsv4.formats.kv_cache import ENTRY_BYTES, HEAD_DIM
from dsv4.ops.sparse_attention.api import sparse_attention
from dsv4.reference.inputs import WINDOW, Generator, SparseAttentionInputs


class Case(NamedTuple):
    heads: int
    top_k: int
    start: int
    """The position of the first token."""
    tokens: int = 4096
    ratio: int = 4
    """Tokens per compressed entry. At 128 a token lists all that it can see."""
    spread: int = 1


SHAPES = [(8, 512), (16, 1024), (32, 1024), (64, 512), (128, 1024)]
STANDARD = [Case(heads, top_k, start) for heads, top_k in SHAPES for start in (0, 28672, 126976)]
OTHER = [
    Case(16, 1024, 1000000, 8000),
    Case(16, 1024, 50000, spread=4),
    Case(16, 1024, 9000, 700),
    Case(8, 0, 0, 16384),
    Case(16, 0, 5000),
    Case(16, 1024, 100000, ratio=128),
    Case(24, 512, 3000, 1500),
    Case(64, 2048, 200000, 2000, ratio=128),
    Case(128, 0, 0),
]


def make_step(case: Case, generator: Generator) -> SparseAttentionInputs:
    """The lists are as vLLM has them: slots for the window, and request-local entries with a block table."""
    positions = torch.arange(case.start, case.start + case.tokens, device=generator.device)
    lengths = (positions + 1).clamp(max=WINDOW)
    oldest = positions + 1 - lengths - max(case.start + 1 - WINDOW, 0)
    slots = oldest[:, None] + torch.arange(WINDOW, device=generator.device)
    keys = [Keys(generator.make_cache(case.tokens + WINDOW), slots.int(), lengths.int())]
    if case.top_k:
        visible = (positions + 1) // case.ratio
        lengths, page_size = visible.clamp(max=case.top_k), 256 // case.ratio
        cache = generator.make_cache((int(visible[-1]) // page_size + 1) * page_size, page_size)
        # One entry from each of `lengths` equal intervals, so that none repeats.
        stride = (visible // lengths.clamp(min=1))[:, None]
        entries = torch.arange(case.top_k, device=generator.device) * stride
        entries += generator.sample_integers(2**30, case.tokens, case.top_k) % stride.clamp(min=1)
        table = generator.sample_normal(1, len(cache) // page_size).argsort().int()
        keys.append(Keys(cache, entries.int(), lengths.int(), table, torch.zeros_like(lengths).int()))
    q = generator.make_queries(case.tokens, case.heads) * (case.spread / 4)
    return SparseAttentionInputs(q, keys, generator.sample_normal(case.heads))


def gather_rows(step: SparseAttentionInputs) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """FlashMLA's inputs: every row in BF16, one packed list for each token, and its length."""
    rows: list[torch.Tensor] = []
    lists = []
    for keys in step.keys:
        assert keys.lengths is not None
        listed = torch.arange(keys.width, device=step.q.device) < keys.lengths[:, None]
        lists.append((keys.resolve_slots(range(len(step.q))) + sum(len(part) for part in rows)).where(listed, -1))
        rows.append(keys.cache.read(torch.arange(len(keys.cache), device=step.q.device)).bfloat16())
    indices = torch.cat(lists, 1)
    indices = indices.gather(1, (indices < 0).int().argsort(stable=True))
    return torch.cat(rows)[:, None], indices[:, None].int(), (indices >= 0).sum(1).int()


def _make_flash_mla_calls(
    steps: Sequence[SparseAttentionInputs], gathered: Sequence[tuple[torch.Tensor, ...]], padded_heads: int
) -> list[Call]:
    flash_mla, heads = decode_peers.load_flash_mla(), steps[0].q.shape[1]

    def prepare_call(
        step: SparseAttentionInputs, rows: torch.Tensor, indices: torch.Tensor, lengths: torch.Tensor
    ) -> Call:
        q, sink = pad(step.q, (0, 0, 0, padded_heads - heads)), pad(step.sink, (0, padded_heads - heads))
        arguments = q, rows, indices, HEAD_DIM**-0.5, HEAD_DIM, sink, lengths
        return lambda: flash_mla.flash_mla_sparse_fwd(*arguments)[0][:, :heads]

    return [prepare_call(step, *inputs) for step, inputs in zip(steps, gathered, strict=True)]


def run_suite(roofline: Roofline, cases: Sequence[Case] = STANDARD, backend: str | None = None) -> Iterator[Row]:
    """vLLM pads V4's heads to 64 or 128. On Hopper its FlashMLA also takes 8, 16 or 32, which it uses for V4.1."""
    generator = Generator("cuda")
    for case in cases:
        steps = [make_step(case, generator) for _ in range(count_input_copies(4 * case.tokens * case.heads * HEAD_DIM))]
        gathered = [gather_rows(step) for step in steps]
        row_count, key_count = len(gathered[0][0]), int(gathered[0][2].sum())
        baselines = {}
        if decode_peers.has_flash_mla():
            make_calls = partial(_make_flash_mla_calls, steps, gathered)
            dequantize_us = roofline.compute_roofline_us(row_count * (ENTRY_BYTES + 2 * HEAD_DIM))
            baselines["FlashMLA"] = Baseline(partial(make_calls, case.heads + -case.heads % 64), added_us=dequantize_us)
            if case.heads <= 32 and torch.cuda.get_device_capability()[0] == 9:
                unpadded = partial(make_calls, max(8, 1 << (case.heads - 1).bit_length()))
                baselines["FlashMLA unpadded"] = Baseline(unpadded, added_us=dequantize_us, is_secondary=True)
        calls = [partial(sparse_attention, *step, backend=backend, out=torch.empty_like(step.q)) for step in steps]
        moved_bytes = 2 * steps[0].q.nbytes + row_count * ENTRY_BYTES + 4 * key_count
        roofline_us = roofline.compute_roofline_us(moved_bytes, key_count * case.heads * 4 * HEAD_DIM)
        yield measure_case(case._asdict(), calls, baselines, roofline_us, cooldown=True)
