"""Sets of lanes. A set is an int with one byte for each lane, since a predicate converts to that in a single step."""

from functools import lru_cache
from typing import NamedTuple

import numpy as np

LANE_IDS = np.arange(32)


def to_lane_set(predicate: np.ndarray) -> int:
    return int.from_bytes(predicate.tobytes(), "little")


ALL_LANES = to_lane_set(np.ones(32, bool))


class Lanes(NamedTuple):
    """A lane set in each representation that instructions need."""

    bits: int
    mask: np.ndarray
    selector: np.ndarray | slice  # indexes the active lanes of an array
    indices: list[int]
    first: int


@lru_cache(maxsize=4096)
def expand_lane_set(bits: int) -> Lanes:
    mask = np.frombuffer(bits.to_bytes(32, "little"), bool)
    indices = LANE_IDS[mask].tolist()
    return Lanes(bits, mask, slice(None) if bits == ALL_LANES else LANE_IDS[mask], indices, indices[0])


@lru_cache(maxsize=4096)
def convert_member_mask(mask: int) -> int:
    return to_lane_set((mask >> LANE_IDS & 1).astype(bool))


def expand_to_warp(values: np.ndarray, lanes: Lanes) -> np.ndarray:
    """A row for each of the 32 lanes, from a row for each of `lanes`."""
    if lanes.bits == ALL_LANES:
        return values
    full = np.zeros((32, *values.shape[1:]), values.dtype)
    full[lanes.selector] = values
    return full
