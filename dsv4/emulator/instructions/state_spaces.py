"""Routes the addresses of a warp's active lanes to their state space."""

from collections.abc import Iterator

import numpy as np

from dsv4.emulator.cluster import Cta
from dsv4.emulator.decoder import Decoder, Reader
from dsv4.emulator.faults import BadAccess, Unsupported
from dsv4.emulator.memory import require_aligned
from dsv4.emulator.parser import Operand
from dsv4.emulator.shared import GENERIC_BASE, OFFSET_MASK, RANK_SHIFT
from dsv4.emulator.warp import Warp

LOCAL_BASE = 2 * GENERIC_BASE
SHARED = ("shared", "shared::cta", "shared::cluster")
CACHE_HINTS = (
    *("ca", "cg", "cs", "lu", "cv", "wb", "wt", "nc", "L1::no_allocate", "L2::64B", "L2::128B", "L2::256B"),
    *(f"L{level}::evict_{policy}" for level in (1, 2) for policy in ("normal", "unchanged", "first", "last")),
)
SCOPES = ("cta", "cluster", "gpu", "sys")


def take_cache_policy(decoder: Decoder) -> None:
    if decoder.take_flag("L2::cache_hint"):
        decoder.operands = decoder.operands[:-1]


def take_space(decoder: Decoder) -> str:
    """One of "global", "local", "generic" and the names in SHARED. Parameters and constants lie in global memory."""
    space = decoder.take_option(*SHARED, "global", "local", "const", "param", "param::entry") or "generic"
    return "global" if space in ("const", "param", "param::entry") else space


def make_shared_address_reader(decoder: Decoder, operand: Operand) -> Reader:
    """The low 32 bits, which are the same in a generic address of shared memory."""
    read = decoder.make_address_reader(operand)
    return lambda registers: read(registers) & 0xFFFFFFFF


def to_cta_offsets(warp: Warp, addresses: np.ndarray) -> np.ndarray:
    """Offsets for shared::cta addresses, which may carry this CTA's rank or none."""
    offsets = addresses ^ warp.cta.rank << RANK_SHIFT if warp.cta.rank else addresses
    return np.minimum(offsets, addresses) if warp.cta.rank else offsets


def split_by_cta(warp: Warp, space: str, addresses: np.ndarray) -> Iterator[tuple[np.ndarray | slice, Cta, np.ndarray]]:
    """Split shared addresses into (rows, CTA, offsets)."""
    if space in ("shared", "shared::cta"):
        yield slice(None), warp.cta, to_cta_offsets(warp, addresses)
        return
    ranks = (addresses & 0xFFFFFFFF) >> RANK_SHIFT
    for rank in sorted(set(ranks.tolist())):
        cta, rows = warp.cluster.get_cta(rank << RANK_SHIFT), ranks == rank
        cta.require_running()
        yield rows, cta, addresses[rows] & OFFSET_MASK


def resolve_space(space: str, addresses: np.ndarray) -> str:
    if space != "generic":
        return space
    windows = set((addresses // GENERIC_BASE).tolist())
    if len(windows) > 1:
        raise Unsupported("the lanes of one generic access name different state spaces")
    return {1: "shared::cluster", 2: "local"}.get(windows.pop(), "global")


def allocate_local_memory(warp: Warp) -> np.ndarray:
    return np.full((32, warp.grid.local_bytes), 0xFF, np.uint8)


def _get_local_indices(warp: Warp, addresses: np.ndarray, size: int) -> tuple[np.ndarray, np.ndarray]:
    offsets = addresses % GENERIC_BASE
    if offsets.max() + size > warp.grid.local_bytes:
        raise BadAccess(f"local offset {offsets.max()} is out of bounds: a thread has {warp.grid.local_bytes} bytes")
    return np.array(warp.lanes.indices)[:, None], offsets[:, None] + np.arange(size)


def load_rows(warp: Warp, space: str, addresses: np.ndarray, size: int) -> np.ndarray:
    """A row of `size` bytes for each active lane."""
    space = resolve_space(space, addresses)
    require_aligned(addresses, size, f"{space} address")
    if space == "global":
        return warp.grid.memory.read_rows(addresses, size)
    if space == "local":
        return warp.get_state(allocate_local_memory)[_get_local_indices(warp, addresses, size)]
    data = np.empty((len(addresses), size), np.uint8)
    for rows, cta, offsets in split_by_cta(warp, space, addresses):
        data[rows] = cta.shared.read_rows(offsets, size, warp.record_access())
    return data


def store_rows(warp: Warp, space: str, addresses: np.ndarray, data: np.ndarray) -> None:
    space = resolve_space(space, addresses)
    require_aligned(addresses, data.shape[1], f"{space} address")
    if space == "global":
        warp.grid.memory.write_rows(addresses, data)
    elif space == "local":
        warp.get_state(allocate_local_memory)[_get_local_indices(warp, addresses, data.shape[1])] = data
    else:
        for rows, cta, offsets in split_by_cta(warp, space, addresses):
            cta.shared.write_rows(offsets, data[rows], warp.record_access())
