"""Floating-point formats: conversion to and from float32, and the rounding modes that NumPy lacks."""

from functools import cache

import numpy as np
import torch

U8, U16, U32, U64, F16, F32, F64 = map(np.dtype, ("u1", "u2", "u4", "u8", "f2", "f4", "f8"))
MIN_NORMAL = np.float32(2.0**-126)

_TORCH_TYPES = {"e4m3": torch.float8_e4m3fn, "e5m2": torch.float8_e5m2, "ue8m0": torch.float8_e8m0fnu}


@cache
def get_value_table(ptx_type: str) -> np.ndarray:
    """Return the value of every bit pattern of a format of at most 8 bits."""
    if ptx_type == "e2m1":
        magnitudes = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6], F32)
        return np.concatenate([magnitudes, -magnitudes])
    return torch.arange(256, dtype=torch.uint8).view(_TORCH_TYPES[ptx_type]).float().numpy()


def decode_floats(data: np.ndarray, ptx_type: str) -> np.ndarray:
    """The float32 values packed along the last axis of `data`, lowest bits first."""
    if ptx_type == "bf16":
        return (data.view(U16).astype(U32) << 16).view(F32)
    if ptx_type == "f16":
        return data.view(F16).astype(F32)
    if ptx_type == "tf32":
        return (data.view(U32) & 0xFFFFE000).view(F32)
    codes = data.view(U8)
    if ptx_type == "e2m1":
        codes = np.stack([codes & 15, codes >> 4], -1).reshape(*codes.shape[:-1], -1)
    return get_value_table(ptx_type).take(codes)


def encode_floats(values: np.ndarray, ptx_type: str) -> np.ndarray:
    """Round to nearest even. Formats of at most 8 bits saturate, as their only PTX conversion does."""
    if ptx_type == "f16":
        codes = values.astype(F16).view(U16)
    elif ptx_type == "bf16":
        bits = (values if values.dtype == F32 else _round_to_odd(values)).view(U32)
        codes = ((bits + ((bits >> 16 & 1) + 0x7FFF)) >> 16).astype(U16)
    else:
        return _encode_narrow(values, ptx_type)
    codes[values != values] = 0x7FFF
    return codes


def _encode_narrow(values: np.ndarray, ptx_type: str) -> np.ndarray:
    table = get_value_table(ptx_type)
    sign = len(table) // 2
    finite = table[:sign][np.isfinite(table[:sign])]
    midpoints = (finite[1:] + finite[:-1]) / 2
    below, above = (np.searchsorted(midpoints, np.abs(values), side) for side in ("left", "right"))
    codes = np.where(below & 1, above, below) + sign * np.signbit(values)
    return np.where(values != values, sign - 1, codes).astype(U8)


def _round_to_odd(values: np.ndarray) -> np.ndarray:
    """Round to odd in float32, so that rounding again to fewer bits has no double-rounding error."""
    truncated = round_towards(values, "rz")
    return (truncated.view(U32) | (truncated != values)).view(F32)


def round_towards(values: np.ndarray, mode: str) -> np.ndarray:
    """Float64 to float32 towards zero ("rz"), minus infinity ("rm") or plus infinity ("rp")."""
    nearest = values.astype(F32)
    if mode == "rz":
        overshot, towards = np.abs(nearest) > np.abs(values), 0.0
    else:
        overshot, towards = (nearest > values, -np.inf) if mode == "rm" else (nearest < values, np.inf)
    return np.where(overshot, np.nextafter(nearest, np.float32(towards)), nearest)


def add_round_to_odd(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """Add in float64 with round-to-odd, so that the sum rounds to a narrower format as the exact sum would."""
    total = a + b
    part = total - a
    error = (a - (total - part)) + (b - part)
    needs_adjustment = (np.abs(error) > 0) & (total.view(U64) & 1 == 0)
    return np.where(needs_adjustment, np.nextafter(total, error * np.inf), total)


def flush_subnormals(values: np.ndarray, min_normal: np.floating = MIN_NORMAL) -> np.ndarray:
    """Subnormals become zeros of the same sign."""
    return values * (np.abs(values) >= min_normal)
