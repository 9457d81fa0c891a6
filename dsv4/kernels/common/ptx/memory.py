"""Loads, stores, atomics, prefetches and `cp.async`. A `count` or a list of `words` is 1, 2 or 4 32-bit words."""

from collections.abc import Sequence
from typing import Any

import cutlass
import cutlass.cute as cute
from cutlass import Boolean, Int32, Int64

from dsv4.kernels.common.ptx.asm import emit_ptx, format_vector

SMEM_START = 1024
"""The value of `get_smem_base()` within the CTA's window, from Hopper on, if a kernel has no static shared memory.

MMA descriptors built on it are constants. A kernel that relies on it calls `check_smem_start`.
"""

EVICT_FIRST = 0x12F0_0000_0000_0000
"""The L2 cache policy for data that is read once."""
EVICT_NORMAL = 0x1000_0000_0000_0000

_VECTOR_TYPES = {1: "b32", 2: "v2.b32", 4: "v4.b32"}


def get_smem_base() -> Int32:
    """The start of dynamic shared memory, aligned for the 128-byte swizzle."""
    return Int32(cute.arch.get_dyn_smem(cutlass.Uint8, 1024).toint())


def check_smem_start() -> None:
    """Trap unless dynamic shared memory starts at `SMEM_START`."""
    emit_ptx("trap;", predicate=(get_smem_base() & 0xFFFFFF) != SMEM_START)


def _format_load(space: str, count: int) -> str:
    return f"ld.{space}.{_VECTOR_TYPES[count]} {format_vector(0, count)}, [${count}];"


def _format_store(space: str, count: int) -> str:
    return f"st.{space}.{_VECTOR_TYPES[count]} [$0], {format_vector(1, count)};"


# Global memory


def load_global(address: Int64, count: int = 1, dtype: type = Int32) -> list[Any]:
    return emit_ptx(_format_load("global", count), address, returns=[dtype] * count)


def load_global_or(address: Int64, defaults: Sequence[Any], predicate: Any) -> list[Any]:
    """Load `len(defaults)` words. Threads whose `predicate` is false get `defaults`."""
    return emit_ptx(_format_load("global", len(defaults)), address, updates=defaults, predicate=predicate)


def load_global_b64_or(address: Int64, default: Int64, predicate: Any, relaxed: bool = False) -> Int64:
    """`load_global_or` for one Int64. A `relaxed` load may race with a store from another SM."""
    text = f"ld{'.relaxed.gpu' * relaxed}.global.b64 $0, [$1];"
    return emit_ptx(text, address, updates=[default], predicate=predicate)[0]


def load_global_streaming(address: Int64) -> list[Int32]:
    """Load four words that are read once: they bypass L1, and L2 fetches the whole line and evicts it first."""
    opcode = "ld.global.L1::no_allocate.L2::cache_hint.L2::128B.v4.b32"
    return emit_ptx(f"{opcode} {format_vector(0, 4)}, [$4], $5;", address, Int64(EVICT_FIRST), returns=[Int32] * 4)


def store_global(address: Int64, words: Sequence[Any], predicate: Any = None) -> None:
    emit_ptx(_format_store("global", len(words)), address, *words, predicate=predicate)


def store_global_u8(address: Int64, value: Int32) -> None:
    emit_ptx("st.global.u8 [$0], $1;", address, value)


def prefetch_l2(address: Int64, predicate: Any = None) -> None:
    emit_ptx("prefetch.global.L2 [$0];", address, predicate=predicate)


# Global memory that several CTAs access concurrently. All of these have GPU scope.


def ld_relaxed(address: Int64, defaults: Sequence[Int32], predicate: Any) -> list[Int32]:
    """`load_global_or` for one word that another SM may be writing. It leaves no copy in L1."""
    return emit_ptx("ld.relaxed.gpu.global.b32 $0, [$1];", address, updates=defaults, predicate=predicate)


def ld_acquire(address: Int64, dtype: Any = Int32) -> Any:
    return emit_ptx(f"ld.acquire.gpu.global.b{dtype.width} $0, [$1];", address, returns=[dtype])[0]


def st_relaxed(address: Int64, value: Int32 | Int64, predicate: Any = None) -> None:
    emit_ptx(f"st.relaxed.gpu.global.b{value.width} [$0], $1;", address, value, predicate=predicate)


def st_release(address: Int64, value: Int32 | Int64, predicate: Any = None) -> None:
    emit_ptx(f"st.release.gpu.global.b{value.width} [$0], $1;", address, value, predicate=predicate)


def atom_increment_relaxed(address: Int64) -> Int32:
    """Add 1 to a word, and return its previous value."""
    return emit_ptx("atom.relaxed.gpu.global.add.u32 $0, [$1], 1;", address, returns=[Int32])[0]


def atom_add_acq_rel(address: Int64, amount: Any) -> Int32:
    """Add `amount` to a word, and return its previous value."""
    return emit_ptx("atom.acq_rel.gpu.global.add.u32 $0, [$1], $2;", address, amount, returns=[Int32])[0]


def red_add_u64(address: Int64, amount: Int32, predicate: Any = None) -> None:
    emit_ptx("red.relaxed.gpu.global.add.u64 [$0], $1;", address, Int64(amount), predicate=predicate)


# Shared memory


def load_shared(address: Int32, count: int = 1, dtype: type = Int32) -> list[Any]:
    return emit_ptx(_format_load("shared", count), address, returns=[dtype] * count)


def load_shared_or(address: Int32, defaults: Sequence[Any], predicate: Any) -> list[Any]:
    """Load `len(defaults)` words. Threads whose `predicate` is false get `defaults`."""
    return emit_ptx(_format_load("shared", len(defaults)), address, updates=defaults, predicate=predicate)


def load_shared_u16(address: Int32) -> Int32:
    return emit_ptx("ld.shared.u16 $0, [$1];", address, returns=[Int32])[0]


def store_shared(address: Int32, words: Sequence[Any], predicate: Any = None) -> None:
    emit_ptx(_format_store("shared", len(words)), address, *words, predicate=predicate)


def store_shared_u16(address: Int32, word: Int32) -> None:
    """Store the low 16 bits of `word`."""
    emit_ptx("st.shared.b16 [$0], $1;", address, word)


def red_max_shared(address: Int32, value: Int32, predicate: Any = None) -> None:
    """An atomic signed maximum."""
    emit_ptx("red.shared.max.s32 [$0], $1;", address, value, predicate=predicate)


def ldmatrix(address: Int32, count: int = 4, transpose: bool = False) -> list[Int32]:
    """Load `count` 8 x 8 matrices of 16-bit values as MMA fragments. Lane 8i + r addresses row r of matrix i."""
    opcode = f"ldmatrix.sync.aligned.m8n8.x{count}{'.trans' * transpose}.shared.b16"
    return emit_ptx(f"{opcode} {format_vector(0, count)}, [${count}];", address, returns=[Int32] * count)


def stmatrix(address: Int32, words: Sequence[Int32], transpose: bool = False) -> None:
    """The inverse of `ldmatrix`."""
    opcode = f"stmatrix.sync.aligned.m8n8.x{len(words)}{'.trans' * transpose}.shared.b16"
    emit_ptx(f"{opcode} [$0], {format_vector(1, len(words))};", address, *words)


# Distributed shared memory


def mapa(address: Int32, cta_rank: Any) -> Int32:
    """The cluster-wide address of the shared-memory `address` in the CTA `cta_rank`."""
    return emit_ptx("mapa.shared::cluster.u32 $0, $1, $2;", address, cta_rank, returns=[Int32], pure=True)[0]


def st_async(cluster_address: Int32, words: Sequence[Any], cluster_mbarrier: Int32, predicate: Any = None) -> None:
    """Store `words` to another CTA's shared memory, and count their bytes on an mbarrier of that CTA."""
    opcode = f"st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.{_VECTOR_TYPES[len(words)]}"
    text = f"{opcode} [$0], {format_vector(2, len(words))}, [$1];"
    emit_ptx(text, cluster_address, cluster_mbarrier, *words, predicate=predicate)


# Asynchronous copies from global to shared memory


def cp_async(
    destination: Int32,
    source: Int64,
    size: int,
    is_valid: Any = True,
    predicate: Any = None,
    policy: Any = None,
    prefetch_bytes: int = 64,
) -> None:
    """Start copying 4, 8 or 16 bytes. Unless `is_valid`, zeros are written and `source` is not read.

    `policy` is an L2 cache policy such as `EVICT_FIRST`. On a miss, L2 fetches `prefetch_bytes` around `source`.
    """
    cache_hint, policy_operand = ("", "") if policy is None else (".L2::cache_hint", ", $3")
    opcode = f"cp.async.{'cg' if size == 16 else 'ca'}.shared.global{cache_hint}.L2::{prefetch_bytes}B"
    operands = destination, source, ~Boolean(is_valid), *([] if policy is None else [Int64(policy)])
    emit_ptx(f"{opcode} [$0], [$1], {size}, $2{policy_operand};", *operands, predicate=predicate)


def cp_async_commit_group() -> None:
    emit_ptx("cp.async.commit_group;")


def cp_async_wait_group(pending: int = 0) -> None:
    """Wait until at most `pending` of this thread's groups of copies are incomplete."""
    emit_ptx(f"cp.async.wait_group {pending};")


def cp_async_mbarrier_arrive_noinc(mbarrier: Int32, predicate: Any = None) -> None:
    """Arrive on `mbarrier` once this thread's earlier copies are complete."""
    emit_ptx("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [$0];", mbarrier, predicate=predicate)


def cp_async_mbarrier_arrive(mbarrier: Int32) -> None:
    """Delay the current phase of `mbarrier` until this thread's earlier copies are complete. Counts as no arrival."""
    emit_ptx("cp.async.mbarrier.arrive.shared::cta.b64 [$0];", mbarrier)
