"""The index lists of sparse attention."""

from typing import Any, get_args

import torch

from dsv4.formats.checks import check_tensor
from dsv4.formats.kv_cache import SplitFp8Cache, V4Cache
from dsv4.formats.latent_cache import Bf16Cache, V32Cache

MixedCache = V4Cache | SplitFp8Cache
"""FP8 noPE and BF16 RoPE."""
Cache = MixedCache | Bf16Cache | V32Cache
CACHE_TYPES = get_args(Cache)
Angles = tuple[torch.Tensor, torch.Tensor]
"""Positions, int64 [T], and a table, FP32 [N, 64], of 32 cosines and then 32 sines for each position."""


class Keys:
    """The rows of `cache` that each query token attends to.

    `indices` is int32 [T, W] (or [T, 1, W], as in vLLM), or None for 0, 1, 2 and so on. Only the first
    `lengths[t]` columns of row t are used, and a repeated index counts twice.

    Indices are physical slots, unless there is a `block_table`, int32 [B, N]. Then index i of token t is row `i % P`
    of page `block_table[requests[t], i // P]`. `requests` is int32 [T], and by default token t has row t.
    An index, request or page that is negative or out of range is skipped.
    """

    __slots__ = ("_cache", "_is_none", "_tensors")

    def __init__(
        self,
        cache: Cache,
        indices: torch.Tensor | None,
        lengths: torch.Tensor | None = None,
        block_table: torch.Tensor | None = None,
        requests: torch.Tensor | None = None,
    ) -> None:
        if isinstance(indices, torch.Tensor) and indices.ndim == 3:
            indices = indices.squeeze(1)
        self._cache, self._tensors = cache, (indices, lengths, block_table, requests)
        self._is_none = indices is None, lengths is None, block_table is None, requests is None

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickles store the constructor's arguments, so that they do not depend on `__slots__`."""
        return Keys, (self.cache, *self.parts.values())

    def __setstate__(self, state: tuple[None, dict[str, Any]]) -> None:
        """Migrate a pickle from 0.1.0, which stores the `__slots__` of that release."""
        Keys.__init__(self, *(state[1][name] for name in ("_cache", "_indices", "_lengths")))

    @property
    def cache(self) -> Cache:
        return self._cache

    @property
    def indices(self) -> Any:
        return self._tensors[0]

    @property
    def lengths(self) -> torch.Tensor | None:
        return self._tensors[1]

    @property
    def block_table(self) -> torch.Tensor | None:
        return self._tensors[2]

    @property
    def requests(self) -> torch.Tensor | None:
        return self._tensors[3]

    @property
    def parts(self) -> dict[str, torch.Tensor | None]:
        """The constructor's arguments after `cache`, by name."""
        return {name: getattr(self, name) for name in ("indices", "lengths", "block_table", "requests")}

    @property
    def width(self) -> int:
        if self.indices is not None:
            return int(self.indices.shape[1])
        return len(self.cache) if self.block_table is None else self.block_table.shape[1] * self.cache.page_size

    def resolve_slots(self, tokens: range) -> torch.Tensor:
        """The physical slot of each column, int64 [len(tokens), W], or -1 if it is skipped. Ignores `lengths`."""
        device, page_size = next(iter(self.cache.parts.values())).device, self.cache.page_size
        token_indices = torch.arange(tokens.start, tokens.stop, device=device)
        if self.indices is None:
            slots = torch.arange(self.width, device=device).expand(len(tokens), -1)
        else:
            slots = self.indices[token_indices].long()
        if (table := self.block_table) is not None:
            rows, columns = (
                (token_indices if self.requests is None else self.requests[token_indices])[:, None],
                slots // page_size,
            )
            is_in_range = (rows >= 0) & (rows < len(table)) & (columns >= 0) & (columns < table.shape[1])
            slots = (table[rows * is_in_range, columns * is_in_range].long() * page_size + slots % page_size).where(
                is_in_range, -1
            )
        return slots.where((slots >= 0) & (slots < len(self.cache)), -1)

    def check(self, name: str, token_count: int) -> None:
        if not isinstance(self.cache, Cache):
            expected = "dsv4.V4Cache, dsv4.SplitFp8Cache, dsv4.Bf16Cache or dsv4.V32Cache"
            raise TypeError(f"{name}.cache is a {type(self.cache).__name__}, but must be a {expected}")
        check_cache_tensors(f"{name}.cache", self.cache)
        table_rows = token_count if self.requests is None else "B"
        shapes: list[tuple[int | str, ...]] = [(token_count, "W"), (token_count,), (table_rows, "N"), (token_count,)]
        for (field, tensor), shape in zip(self.parts.items(), shapes, strict=True):
            if tensor is not None:
                check_tensor(f"{name}.{field}", tensor, (torch.int32,), shape)
        if self.block_table is None:
            if self.requests is not None:
                raise ValueError(f"{name}.requests indexes rows of a block table, but {name}.block_table is None")
        elif token_count and not self.block_table.numel():
            raise ValueError(f"{name}.block_table has shape {list(self.block_table.shape)}, but must not be empty")


def check_cache_tensors(name: str, cache: Any) -> None:
    """The tensors may have been rebound or resized since the constructor validated and normalized them."""
    cache_type = next(base for base in CACHE_TYPES if isinstance(cache, base))
    normalized = cache_type(*cache.tensors)
    for (field, tensor), expected in zip(cache.parts.items(), normalized.tensors, strict=True):
        check_tensor(f"{name}.{field}", tensor, (expected.dtype,), expected.shape)
