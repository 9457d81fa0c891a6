"""Seeded sizes and poisoned tensors. Values are slices of pools, since a call itself takes only microseconds."""

import math
import random
from contextlib import contextmanager
from functools import cache

import torch

import dsv4
from dsv4.reference.inputs import Generator

SLOTS = 2048
POISONED = 7 * 200 + 3
POSITIONS = 4096
INVALID_INDICES = [-1, -7, SLOTS + 64, 2**31 - 1, -(2**31)]


@contextmanager
def fill_allocations_with_nan():
    """In this mode torch fills `empty` tensors with NaN or the largest integer: outputs and workspaces alike."""
    torch.use_deterministic_algorithms(True, warn_only=True)
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(False)


def is_poisoned(slots):
    """The first half of a cache has no poisoned rows, for block tables to point into."""
    return (slots >= SLOTS // 2) & (slots % 7 == 3)


@cache
def get_cache(device, kv_format, page_size):
    generator, slots = Generator(device), torch.arange(SLOTS, device=device)
    rows, rope = generator.make_rows(SLOTS), generator.sample_normal(SLOTS, 64).bfloat16()
    if kv_format == "v4":
        result = dsv4.V4Cache.empty(SLOTS, page_size, device)
        result.pages.fill_(0xFF)
        result.write(slots.where(~is_poisoned(slots), -1), rows)
        return result
    rows[is_poisoned(slots)] = rope[is_poisoned(slots)] = math.nan
    if kv_format == "split":
        return dsv4.SplitFp8Cache.from_rows(rows)
    if kv_format == "v32":
        return dsv4.V32Cache.from_rows(torch.cat([rows, rope], 1), page_size)
    rows, rope = (part[: SLOTS - SLOTS % page_size].unflatten(0, (-1, page_size)) for part in (rows, rope))
    return dsv4.Bf16Cache(rows, rope if kv_format == "latent" else None)


@cache
def _get_pool(device, dtype, spread):
    return (Generator(device).sample_normal(1 << (24 if device == "cuda" else 20)) * spread).to(dtype)


class Sampler(random.Random):
    def __init__(self, seed, device):
        super().__init__(seed)
        self.device, self.integers = device, torch.Generator().manual_seed(seed)
        self.lengths = []
        """The tensors that stay valid when they are scaled down."""
        self.inputs = []
        """The tensors that the call reads, other than a layer's weights."""

    def register_input(self, tensor):
        self.inputs.append(tensor)
        return tensor

    def register_cache(self, cache):
        self.inputs += cache.parts.values()
        return cache

    def sample_size(self, max_size, max_emulated=4):
        """Log-uniform from 1, and one time in four next to a power of two."""
        max_size = max_size if self.device == "cuda" else min(max_size, max_emulated)
        size = math.exp(self.uniform(0, math.log(max_size + 1)))
        if self.random() < 0.25:
            size = 2 ** round(math.log2(size)) + self.choice([-1, 0, 1])
        return min(max(int(size), 1), max_size)

    def choose_optional(self, value, probability=0.5):
        return value if self.random() < probability else None

    def sample_normal(self, *shape, dtype=torch.bfloat16, spread=1):
        """A view of the pool, to read only."""
        pool, count = _get_pool(self.device, dtype, spread), math.prod(shape)
        start = self.randrange(0, len(pool) - count, 8)
        return pool[start : start + count].view(shape)

    def make_nan_tensor(self, *shape, dtype=torch.bfloat16):
        """NaNs, with more of them before, after and perhaps between its rows."""
        padded = shape[0] + 2, *shape[1:-1], shape[-1] + self.choice([0, 8, 64])
        return torch.full(padded, math.nan, dtype=dtype, device=self.device)[1:-1, ..., : shape[-1]]

    def make_input(self, *shape, dtype=torch.bfloat16, spread=1):
        values = self.sample_normal(*shape, dtype=dtype, spread=spread)
        return self.register_input(self.make_nan_tensor(*shape, dtype=dtype).copy_(values))

    def sample_integers(self, stop, *shape):
        """On the CPU."""
        return torch.randint(stop, shape, generator=self.integers)

    def add_invalid_indices(self, indices):
        """On the CPU, with a few that must be skipped."""
        invalid = torch.tensor(INVALID_INDICES)[self.sample_integers(len(INVALID_INDICES), *indices.shape)]
        return indices.where(self.sample_integers(100, *indices.shape) >= self.choice([0, 0, 5, 60]), invalid)

    def to_device(self, values, dtype=torch.int32):
        return self.register_input(values.to(dtype).to(self.device, non_blocking=True))

    def make_lengths(self, values, dtype=torch.int32):
        self.lengths.append(self.to_device(values, dtype))
        return self.lengths[-1]

    def sample_starts(self, count, total):
        """Where each of `count` sequences begins and ends, on the CPU. Some are empty, and the last may end early."""
        inner = self.sample_integers(total + 1, count).sort().values
        inner[-1] = self.choice([total, total, inner[-1]])
        return torch.cat([inner.new_zeros(1), inner])

    def make_keys(self, cache, tokens, max_size):
        """Indices past a length point to poisoned rows."""
        width, page_size = self.sample_size(max_size, 70), self.register_cache(cache).page_size
        lengths = self.sample_integers(width + 1, tokens).clamp(min=self.choice([0, width]))
        if self.random() < 0.3:
            pages, requests = -(-width // page_size), self.randint(1, 5)
            table = self.add_invalid_indices(self.sample_integers(SLOTS // 2 // page_size, requests, pages))
            indices = self.choose_optional(
                self.to_device(self.add_invalid_indices(self.sample_integers(pages * page_size, tokens, width)))
            )
            return dsv4.Keys(
                cache,
                indices,
                self.make_lengths(lengths),
                *map(self.to_device, (table, self.sample_integers(requests, tokens))),
            )
        slots = self.sample_integers(SLOTS - 64, tokens, width)
        slots = self.add_invalid_indices(slots + is_poisoned(slots)).where(
            torch.arange(width) < lengths[:, None], POISONED
        )
        return dsv4.Keys(cache, self.to_device(slots), self.make_lengths(lengths))
