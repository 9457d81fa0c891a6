"""Random inputs that are sensitive to faults. Unit-normal inputs are not: their softmax is nearly uniform."""

from collections.abc import Sequence
from typing import NamedTuple

import torch

from dsv4.formats.keys import Cache, Keys, MixedCache
from dsv4.formats.kv_cache import HEAD_DIM, SplitFp8Cache, V4Cache
from dsv4.formats.window import WINDOW

OUTLIER_CHANNELS = [3, 200, 447, 500]


class SparseAttentionInputs(NamedTuple):
    """The leading arguments of `sparse_attention`."""

    q: torch.Tensor
    keys: list[Keys]
    sink: torch.Tensor


def make_constant_cache(values: Sequence[float], device: torch.device | str, page_size: int = 64) -> V4Cache:
    """Return a cache whose slot i is filled with `values[i]`. All other bytes are 0xFF, which dequantizes to NaN."""
    cache = V4Cache.empty(len(values), page_size, device)
    cache.pages.fill_(0xFF)
    column = torch.tensor(values, dtype=torch.float32, device=device)
    slots = torch.arange(len(values), device=device)
    cache.write(slots.where(~column.isnan(), -1), column[:, None].expand(-1, HEAD_DIM))
    return cache


class Generator:
    """Generates seeded random inputs on `device`."""

    def __init__(self, device: torch.device | str, seed: int = 0) -> None:
        self.device = device
        self._state = torch.Generator(device).manual_seed(seed)

    def sample_normal(self, *shape: int) -> torch.Tensor:
        return torch.randn(shape, generator=self._state, device=self.device)

    def sample_integers(self, stop: int, *shape: int) -> torch.Tensor:
        return torch.randint(stop, shape, generator=self._state, device=self.device, dtype=torch.int32)

    def make_rows(self, row_count: int, width: int = HEAD_DIM) -> torch.Tensor:
        """Return BF16 cache rows of varying magnitude, with `OUTLIER_CHANNELS` scaled by 8."""
        rows = self.sample_normal(row_count, width) * (self.sample_normal(row_count, 1) / 4).exp2()
        rows[:, OUTLIER_CHANNELS] *= 8
        return rows.bfloat16()

    def make_queries(self, token_count: int, head_count: int, width: int = HEAD_DIM) -> torch.Tensor:
        """Return queries whose logits against `make_rows` have a standard deviation near 4."""
        return (self.sample_normal(token_count, head_count, width) * 3.2).bfloat16()

    def make_cache(self, slot_count: int, page_size: int | None = 64) -> MixedCache:
        """Return a `V4Cache`, or a `SplitFp8Cache` if `page_size` is None."""
        return (
            SplitFp8Cache.from_rows(self.make_rows(slot_count))
            if page_size is None
            else V4Cache.from_rows(self.make_rows(slot_count), page_size)
        )

    def make_keys(
        self, cache: Cache, token_count: int, width: int, consecutive: bool = False, ragged: bool = False
    ) -> Keys:
        if consecutive:
            offsets = torch.arange(width, device=self.device, dtype=torch.int32)
            indices = (self.sample_integers(len(cache), token_count, 1) + offsets) % len(cache)
        else:
            indices = self.sample_integers(len(cache), token_count, width)
        return Keys(
            cache,
            indices,
            self.sample_integers(width + 1, token_count) if ragged else indices.new_full((token_count,), width),
        )

    def make_decode_inputs(
        self, token_count: int, head_count: int, top_k: int, window: Cache, compressed: Cache, ragged: bool = False
    ) -> SparseAttentionInputs:
        """Return a decode step: a full window, then up to `top_k` scattered compressed entries."""
        keys = [self.make_keys(window, token_count, WINDOW, consecutive=True)]
        if top_k:
            keys.append(self.make_keys(compressed, token_count, top_k, ragged=ragged))
        return SparseAttentionInputs(
            self.make_queries(token_count, head_count, window.key_dim), keys, self.sample_normal(head_count) * 4 + 8
        )
