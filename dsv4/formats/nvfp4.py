"""NVFP4: an E2M1 value, times the E4M3 scale of its block of 16 along K, times an FP32 global scale.

Byte j of a row holds element 2j in its low nibble and 2j + 1 in its high one. Global scales are always multipliers.
"""

from itertools import pairwise
from typing import NamedTuple

import torch
from torch.nn.functional import pad

FP4_CAPABILITIES = ((10, 0), (10, 3))
"""The compute capabilities on which dsv4 passes NVFP4 activations to the MMA without dequantizing them."""
NVFP4_BLOCK = 16
E2M1_MAX = 6.0
MAX_BLOCK_SCALE = 448.0
MAX_SCALED_VALUE = E2M1_MAX * MAX_BLOCK_SCALE
CLIPPING_SCALE = 464.0
"""A block whose unclamped scale exceeds this counts as clipped: clamping then costs more than E4M3 rounding."""
MIN_GLOBAL_SCALE = 2.0**-126
"""The smallest normal FP32, and the global scale of an all-zero tensor."""

_MAGNITUDES = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)


class Nvfp4Tensor(NamedTuple):
    """A quantized [..., K] tensor."""

    codes: torch.Tensor
    """uint8 [..., K/2]"""
    scales: torch.Tensor
    """E4M3 [..., K/16]"""
    global_scale: torch.Tensor
    """FP32: a scalar, or one for each row"""


def encode_e2m1(values: torch.Tensor) -> torch.Tensor:
    """Round to nearest-even E2M1, one value per byte. Magnitudes saturate at 6, and NaN becomes zero."""
    magnitude = values.abs()
    codes = (values.signbit() & ~values.isnan()).to(torch.uint8) << 3
    for code, (lower, upper) in enumerate(pairwise(_MAGNITUDES), start=1):
        midpoint = (lower + upper) / 2
        codes += magnitude > midpoint if code % 2 else magnitude >= midpoint
    return codes


def pack_codes(codes: torch.Tensor) -> torch.Tensor:
    return codes[..., ::2] | codes[..., 1::2] << 4


def unpack_codes(packed: torch.Tensor) -> torch.Tensor:
    return torch.stack([packed & 15, packed >> 4], dim=-1).flatten(-2)


def _divide_by_scalar(values: torch.Tensor, divisor: float) -> torch.Tensor:
    """On a GPU, dividing by a Python number multiplies by its reciprocal, which rounds differently."""
    return values / values.new_full((), divisor)


def compute_global_scale(amax: torch.Tensor) -> torch.Tensor:
    """Return the smallest global scale that represents the magnitude `amax` without clipping."""
    return _divide_by_scalar(amax.float(), MAX_SCALED_VALUE).clamp(min=MIN_GLOBAL_SCALE)


def compute_unclamped_scales(x: torch.Tensor, global_scale: torch.Tensor) -> torch.Tensor:
    """Each block's scale before it is clamped and rounded to E4M3."""
    amax = x.unflatten(-1, (-1, NVFP4_BLOCK)).abs().amax(-1).float()
    return _divide_by_scalar(amax, E2M1_MAX) / global_scale[..., None]


def quantize(x: torch.Tensor, global_scale: torch.Tensor | float | None = None) -> Nvfp4Tensor:
    """Quantize `x` [..., K] in FP32 arithmetic. By default `global_scale` is computed from the amax of all of `x`."""
    if x.ndim == 0 or x.shape[-1] % NVFP4_BLOCK or not x.is_floating_point():
        raise ValueError(f"x is {x.dtype} {tuple(x.shape)}; NVFP4 takes floats whose last size is a multiple of 16")
    if global_scale is None:
        global_scale = compute_global_scale(x.abs().amax())
    global_scale = torch.as_tensor(global_scale, dtype=torch.float32, device=x.device)
    scales = compute_unclamped_scales(x, global_scale).clamp(max=MAX_BLOCK_SCALE).to(torch.float8_e4m3fn)
    element_scales = (scales.float() * global_scale[..., None]).repeat_interleave(NVFP4_BLOCK, dim=-1)
    return Nvfp4Tensor(
        pack_codes(encode_e2m1(torch.where(element_scales > 0, x.float() / element_scales, 0))), scales, global_scale
    )


def dequantize(
    codes: torch.Tensor,
    scales: torch.Tensor,
    global_scale: torch.Tensor | float = 1.0,
    dtype: torch.dtype = torch.float32,
) -> torch.Tensor:
    """Return the values in `dtype`. In float64 they are exact; other dtypes round the FP32 product."""
    compute_dtype = torch.promote_types(dtype, torch.float32)
    magnitudes = torch.tensor(_MAGNITUDES, dtype=compute_dtype, device=codes.device)
    values = torch.cat([magnitudes, -magnitudes])[unpack_codes(codes).int()]
    values *= scales.view(torch.float8_e4m3fn).to(compute_dtype).repeat_interleave(NVFP4_BLOCK, dim=-1)
    return (values * torch.as_tensor(global_scale, dtype=torch.float32, device=codes.device)[..., None]).to(dtype)


def swizzle_scales(scales: torch.Tensor) -> torch.Tensor:
    """[..., rows, groups] as the flat 128 x 4 tiles that Blackwell's block-scaled MMA reads, padded with zeros."""
    rows, groups = scales.shape[-2:]
    padded = pad(scales.view(torch.uint8), (0, -groups % 4, 0, -rows % 128))
    tiles = padded.unflatten(-1, (-1, 4)).unflatten(-3, (-1, 4, 32))
    return tiles.transpose(-4, -2).flatten(-5).view(scales.dtype)


def unswizzle_scales(swizzled: torch.Tensor, rows: int, groups: int) -> torch.Tensor:
    """The inverse of `swizzle_scales`."""
    tiles = swizzled.view(torch.uint8).unflatten(-1, (-(-rows // 128), -1, 32, 4, 4)).transpose(-4, -2)
    return tiles.flatten(-2).flatten(-4, -2)[..., :rows, :groups].contiguous().view(swizzled.dtype)
