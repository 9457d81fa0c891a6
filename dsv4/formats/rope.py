"""DeepSeek-V4's rotary embedding, on the last 64 channels, and the table that kernels read it from."""

import math
from dataclasses import dataclass
from numbers import Integral, Real
from weakref import WeakValueDictionary

import torch

from dsv4.formats.kv_cache import ROPE_DIM

PAIRS = ROPE_DIM // 2
DEFAULT_MAX_POSITIONS = 1 << 20

_tables: WeakValueDictionary[tuple["Rope", int, torch.device], torch.Tensor] = WeakValueDictionary()


@dataclass(frozen=True)
class Rope:
    """A set of frequencies. With a `factor` above 1, YaRN divides the low ones by it; it never scales magnitudes."""

    theta: float
    factor: float = 1
    original_length: float = 65536
    beta_fast: float = 32
    beta_slow: float = 1

    def __post_init__(self) -> None:
        for name in ("theta", "factor", "original_length", "beta_fast", "beta_slow"):
            value, minimum = getattr(self, name), 1 if name == "theta" else 0
            if not isinstance(value, Real) or not minimum < float(value) < math.inf:
                raise ValueError(f"{name} is {value!r}; expected a finite number above {minimum}")
            # A NumPy float32 would lower the precision of the frequencies.
            object.__setattr__(self, name, int(value) if isinstance(value, Integral) else float(value))

    @classmethod
    def v4(cls, compressed: bool) -> "Rope":
        """Return the frequencies of V4-Pro and V4-Flash for layers with a compressor, or for window-only ones."""
        return cls(160000, 16) if compressed else cls(10000)

    def _find_pair_index(self, rotation_count: float) -> float:
        """Return the fractional pair index that rotates `rotation_count` times in `original_length` positions."""
        return PAIRS * math.log(self.original_length / (2 * math.pi * rotation_count), self.theta)

    def compute_frequencies(self, dtype: torch.dtype = torch.float64) -> torch.Tensor:
        pair_index = torch.arange(PAIRS, dtype=dtype, device="cpu")
        first = max(math.floor(self._find_pair_index(self.beta_fast)), 0)
        last = min(math.ceil(self._find_pair_index(self.beta_slow)), ROPE_DIM - 1)
        ramp = ((pair_index - first) / max(last - first, 1e-3)).clamp(0, 1)
        return 1 / self.theta ** (pair_index / PAIRS) * (1 - ramp * (1 - 1 / self.factor))

    def table(self, positions: int = DEFAULT_MAX_POSITIONS, device: torch.device | str = "cpu") -> torch.Tensor:
        """Return FP32 [positions, 64]: 32 cosines, then 32 sines. Equal calls share one tensor, so do not modify it.

        Angles are rounded to FP32 as in vLLM and transformers, which near 2^20 moves some by 0.06.
        """
        if not isinstance(positions, Integral) or not 0 < positions <= 1 << 24:
            raise ValueError(f"positions is {positions!r}; a RoPE table needs an integer from 1 to 2^24")
        key = self, int(positions), torch.empty(0, device=device).device
        if (table := _tables.get(key)) is None:
            position_ids = torch.arange(int(positions), dtype=torch.float32, device=device)
            angles = position_ids[:, None] * self.compute_frequencies(torch.float32).to(device)
            table = _tables[key] = torch.cat([angles.cos(), angles.sin()], 1)
        return table

    def rotate(self, x: torch.Tensor, positions: torch.Tensor, halves: bool = False) -> torch.Tensor:
        """`apply_rope` with exact angles. Negative positions give the inverse rotation."""
        angles = positions.double()[..., None] * self.compute_frequencies().to(x.device)
        return apply_rope(x, angles.cos(), angles.sin(), halves)


def apply_rope(x: torch.Tensor, cos: torch.Tensor, sin: torch.Tensor, halves: bool = False) -> torch.Tensor:
    """Rotate in float64. `cos` and `sin` are [..., 32], and broadcast against the pairs of `x`.

    V4 pairs adjacent channels. `halves` pairs channel i with i + 32 instead, as GPT-NeoX does.
    """
    axis, shape = (-2, (2, PAIRS)) if halves else (-1, (PAIRS, 2))
    a, b = x[..., -ROPE_DIM:].double().unflatten(-1, shape).unbind(axis)
    rotated = torch.stack([a * cos - b * sin, b * cos + a * sin], axis)
    return torch.cat([x[..., :-ROPE_DIM].double(), rotated.flatten(-2)], -1)
