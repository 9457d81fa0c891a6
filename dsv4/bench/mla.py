"""Latent attention over a shuffled, cold, paged cache, beside FlashMLA's dense decode."""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import NamedTuple

import torch

from dsv4.bench import decode_peers
from dsv4.bench.comparison import Baseline, measure_case
from dsv4.bench.results import Row
from dsv4.bench.timing import Call, Roofline, count_input_copies
from dsv4.formats.kv_cache import HEAD_DIM
from dsv4.formats.latent_cache import LATENT_DIM
from dsv4.ops.mla.api import mla_attention

SCALE = LATENT_DIM**-0.5
FLASH_MLA_PAGE = 64
"""The only page size that FlashMLA takes."""
_ROW_ALIGNMENT = 256
"""Each request starts at a multiple of this many rows, the largest page."""


class Case(NamedTuple):
    heads: int
    requests: int
    keys: int
    tokens: int = 1
    """Query tokens per request."""
    lengths: str = "full"
    """Or "ragged" (uniform up to `keys`), or "skewed" (one full, the rest a sixteenth)."""
    page: int = FLASH_MLA_PAGE


SMALL = [Case(16, requests, keys) for requests in (1, 2, 4, 8) for keys in (1024, 2048, 4096)]
STANDARD = [
    *SMALL,
    *(Case(heads, *size) for heads in (16, 64, 128) for size in [(1, 32768), (32, 2048), (128, 512), (128, 4096)]),
    *(Case(heads, *size) for heads in (64, 128) for size in [(1, 1024), (8, 4096)]),
    *(Case(heads, *size, tokens) for heads, tokens in [(16, 4), (128, 2)] for size in [(4, 2048), (64, 4096)]),
]
UNEVEN = [
    *(Case(heads, *size, 1, "ragged") for heads in (16, 128) for size in [(5, 3000), (50, 6000), (300, 1500)]),
    *(Case(heads, 40, 32768, 1, "skewed") for heads in (16, 128)),
    *(Case(heads, 48, 3000, page=page) for heads in (16, 128) for page in (1, 16, 256)),
    *(Case(heads, 19, 5000, tokens, "ragged") for heads, tokens in [(32, 3), (40, 2), (64, 4), (128, 3), (128, 4)]),
    Case(16, 1, 131072),
    Case(128, 2, 131072),
    Case(8, 140, 1000),
    Case(96, 67, 2000),
    Case(16, 512, 128),
    Case(128, 512, 128),
    Case(128, 16, 100),
]


class Steps:
    """The inputs of several calls, all with the same lengths and each on its own rows."""

    def __init__(self, case: Case) -> None:
        generator = torch.Generator("cuda").manual_seed(0)
        normal = partial(torch.randn, generator=generator, device="cuda", dtype=torch.bfloat16)
        lengths = torch.randint(case.tokens, case.keys + 1, (case.requests,), generator=generator, device="cuda")
        if case.lengths != "ragged":
            lengths.fill_(case.keys // 16 if case.lengths == "skewed" else case.keys)[case.requests // 2] = case.keys
        self.case, self.lengths = case, lengths.int()
        keys, rows = int(lengths.sum()), case.tokens * case.heads
        self.moved_bytes = 2 * (keys * LATENT_DIM + case.requests * rows * (LATENT_DIM + HEAD_DIM))
        self.flops = 2 * keys * rows * (LATENT_DIM + HEAD_DIM)
        self.spans = (lengths + _ROW_ALIGNMENT - 1) // _ROW_ALIGNMENT
        count = count_input_copies(self.moved_bytes)
        self.q = normal(count, case.requests, case.tokens, case.heads, LATENT_DIM)
        self.rows = normal(count * int(self.spans.sum()) * _ROW_ALIGNMENT, LATENT_DIM)
        self.order = torch.randperm(len(self.rows) // _ROW_ALIGNMENT, generator=generator, device="cuda").view(
            count, -1
        )

    def _make_block_tables(self, page: int) -> torch.Tensor:
        """The same rows in the same order, whatever the page size."""
        key = torch.arange(0, self.case.keys, page, device="cuda")
        span = (self.spans.cumsum(0) - self.spans)[:, None] + key // _ROW_ALIGNMENT
        return (
            (self.order[:, span.clamp(max=self.order.shape[1] - 1)] * _ROW_ALIGNMENT + key % _ROW_ALIGNMENT) // page
        ).int()

    def make_dsv4_calls(self, backend: str | None = None) -> list[Call]:
        cache = self.rows.view(-1, self.case.page, LATENT_DIM).split(HEAD_DIM, -1)
        starts = torch.arange(self.case.requests + 1, dtype=torch.int32, device="cuda") * self.case.tokens
        attend = partial(mla_attention, scale=SCALE, backend=backend)
        return [
            partial(attend, *q.flatten(0, 1).split(HEAD_DIM, -1), *cache, table, self.lengths, starts)
            for q, table in zip(self.q, self._make_block_tables(self.case.page), strict=True)
        ]

    def make_flash_mla_calls(self) -> list[Call]:
        """Its split plan is made once, by the first call."""
        flash_mla = decode_peers.load_flash_mla()
        schedule, cache = flash_mla.get_mla_metadata()[0], self.rows.view(-1, FLASH_MLA_PAGE, 1, LATENT_DIM)
        return [
            partial(flash_mla.flash_mla_with_kvcache, q, cache, table, self.lengths, HEAD_DIM, schedule, causal=True)
            for q, table in zip(self.q, self._make_block_tables(FLASH_MLA_PAGE), strict=True)
        ]


def run_suite(roofline: Roofline, cases: Sequence[Case] = STANDARD, backend: str | None = None) -> Iterator[Row]:
    has_baseline = decode_peers.has_flash_mla() and torch.cuda.get_device_capability()[0] == 9
    for case in cases:
        steps = Steps(case)
        baselines = {"FlashMLA": Baseline(steps.make_flash_mla_calls)} if has_baseline else {}
        roofline_us = roofline.compute_roofline_us(steps.moved_bytes, steps.flops)
        yield measure_case(case._asdict(), steps.make_dsv4_calls(backend), baselines, roofline_us, cooldown=True)
