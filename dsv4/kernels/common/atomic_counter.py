"""Counters and flags through which CTAs synchronize in uninitialized workspace memory.

Each is valid only while a 64-bit marker holds a magic value, and its last user clears the marker. As FP32, BF16 or
FP16, the magic values are NaNs with arbitrary payloads, which no computation leaves in memory.
"""

from typing import Any

from cutlass import Int32, Int64

from dsv4.kernels.common.control_flow import while_loop
from dsv4.kernels.common.ptx import memory, sync
from dsv4.kernels.common.ptx.warp import get_lane_idx, vote_any

COUNT_OFFSET = 8
"""A counter takes 16 bytes: the marker, then a 32-bit count."""
_COUNTER_MAGIC = 0x7FC9_FFD1_7FE3_FFB7
_FLAG_MAGIC = 0x7FD3_FFA9_7FB5_FFC7


def init_counter(address: Int64) -> None:
    """Set the count to 0 and publish the counter. Called by one thread of the CTA that starts first."""
    memory.st_relaxed(address + COUNT_OFFSET, Int32(0))
    memory.st_release(address, Int64(_COUNTER_MAGIC))


def wait_for_counter_init(address: Int64) -> None:
    """Called by every other thread before it first uses the counter."""
    with while_loop(lambda: memory.ld_acquire(address, Int64) != _COUNTER_MAGIC):
        pass


def invalidate_counter(address: Int64, predicate: Any) -> None:
    """Clear the marker, once every thread has passed `wait_for_counter_init`. The count stays readable."""
    memory.st_relaxed(address, Int64(0), predicate)


def fetch_next_tile_idx(address: Int64, fetch_count: Any) -> Int32:
    """The next index, from 0. The grid must call this exactly `fetch_count` times: the last call invalidates it."""
    tile_idx = memory.atom_increment_relaxed(address + COUNT_OFFSET)
    invalidate_counter(address, predicate=tile_idx == fetch_count - 1)
    return tile_idx


def release_flag(address: Int64) -> None:
    """Publish this warp's global stores to the warp that calls `acquire_and_reset_flag`."""
    sync.sync_warp()
    memory.st_release(address, Int64(_FLAG_MAGIC), predicate=get_lane_idx() == 0)


def acquire_and_reset_flag(address: Int64) -> None:
    with while_loop(lambda: vote_any(memory.ld_acquire(address, Int64) != _FLAG_MAGIC)):
        pass
    sync.sync_warp()
    memory.st_relaxed(address, Int64(0), predicate=get_lane_idx() == 0)
