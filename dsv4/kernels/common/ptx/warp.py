"""Thread indices, and warp-wide shuffles, votes and reductions. All 32 lanes must execute these."""

from typing import Any

import cutlass.cute as cute
from cutlass import Boolean, Int32, Int64

from dsv4.kernels.common.ptx.arith import pack_b64, split_b64
from dsv4.kernels.common.ptx.asm import emit_ptx


def get_thread_idx() -> Int32:
    return Int32(cute.arch.thread_idx()[0])


def get_lane_idx() -> Int32:
    return get_thread_idx() & 31


def shuffle_idx(value: Any, source_lane: Any) -> Any:
    """The 32-bit `value` of `source_lane`."""
    return emit_ptx("shfl.sync.idx.b32 $0, $1, $2, 31, 0xffffffff;", value, source_lane, returns=[type(value)])[0]


def shuffle_b64(value: Int64, source_lane: Any) -> Int64:
    return pack_b64(*(shuffle_idx(word, source_lane) for word in split_b64(value)))


def shuffle_xor(value: Any, lane_mask: int) -> Any:
    """The 32-bit `value` of lane `lane_idx ^ lane_mask`."""
    return emit_ptx(f"shfl.sync.bfly.b32 $0, $1, {lane_mask}, 31, 0xffffffff;", value, returns=[type(value)])[0]


def make_warp_uniform(value: Any) -> Any:
    """Broadcast a `value` that is already equal in all lanes, so that ptxas can prove it uniform."""
    return shuffle_idx(value, 0)


def vote_ballot(condition: Any) -> Int32:
    """A mask of the lanes in which `condition` holds."""
    return emit_ptx("vote.sync.ballot.b32 $0, $1, 0xffffffff;", Boolean(condition), returns=[Int32])[0]


def vote_any(condition: Any) -> Boolean:
    return emit_ptx("vote.sync.any.pred $0, $1, 0xffffffff;", Boolean(condition), returns=[Boolean])[0]


def redux_max(value: Int32) -> Int32:
    return emit_ptx("redux.sync.max.s32 $0, $1, 0xffffffff;", value, returns=[Int32])[0]


def redux_or(value: Int32) -> Int32:
    return emit_ptx("redux.sync.or.b32 $0, $1, 0xffffffff;", value, returns=[Int32])[0]
