"""Blackwell's MMA and tensor memory (TMEM). A TMEM address is `lane << 16 | column`.

With `cta_group=2`, the same warp of both CTAs of a pair allocates and deallocates, and the leader CTA issues the MMAs,
copies and commits for both.
"""

from collections.abc import Sequence
from typing import Any

from cutlass import Float32, Int16, Int32, Uint32, Uint64

from dsv4.kernels.common.ptx.asm import emit_ptx, fence_registers, format_vector
from dsv4.kernels.common.ptx.mma import get_mma_k
from dsv4.kernels.common.ptx.wgmma import make_wgmma_descriptor

TMEM_COLUMNS = 512
SCALE_TILE_BYTES, SCALE_TILE_COLUMNS = 512, 4
"""The size, in shared memory and in TMEM, of the four scales of each of 128 rows that a block-scaled MMA reads."""

# For each dtype, the MMA's `kind` and the operand format in its instruction descriptor.
_FORMATS = {"f16": ("f16", 0), "bf16": ("f16", 1), "e4m3": ("f8f6f4", 0), "e5m2": ("f8f6f4", 1)}
_BLOCK_SCALED_FORMATS = {"e2m1": ("mxf4nvf4.block_scale.block16", 1)}


def tmem_alloc(result_address: Int32, column_count: int, cta_group: int = 1) -> None:
    """A whole warp makes the CTA's only allocation. Its TMEM address is stored to shared memory at `result_address`."""
    emit_ptx(f"tcgen05.alloc.cta_group::{cta_group}.sync.aligned.shared::cta.b32 [$0], {column_count};", result_address)
    emit_ptx(f"tcgen05.relinquish_alloc_permit.cta_group::{cta_group}.sync.aligned;")


def tmem_dealloc(address: Int32, column_count: int, cta_group: int = 1) -> None:
    emit_ptx(f"tcgen05.dealloc.cta_group::{cta_group}.sync.aligned.b32 $0, {column_count};", address)


def tcgen05_fence_before_sync() -> None:
    emit_ptx("tcgen05.fence::before_thread_sync;")


def tcgen05_fence_after_sync() -> None:
    emit_ptx("tcgen05.fence::after_thread_sync;")


def make_tcgen05_descriptor(address: Any, offset: int = 0, leading_bytes: int = 16, stride_bytes: int = 1024) -> Uint64:
    """`make_wgmma_descriptor` with Blackwell's version field and its encoding of the 128-byte swizzle."""
    return make_wgmma_descriptor(address, offset, leading_bytes, stride_bytes, mode=1 << 46 | 2 << 61)


def _encode_instruction(m: int, n: int, operand_format: int) -> int:
    return operand_format << 7 | operand_format << 10 | n >> 3 << 17 | m >> 4 << 24


def _emit_mma(text: str, inputs: Sequence[Any], accumulate: Any) -> None:
    """Append the `enable-input-d` predicate to the instruction `text`."""
    block = f"{{\n.reg .pred accumulate;\nsetp.ne.b32 accumulate, ${len(inputs)}, 0;\n{text}, accumulate;\n}}"
    emit_ptx(block, *inputs, Int32(accumulate))


def tcgen05_mma(
    acc_address: Int32,
    a: Any,
    b: Uint64,
    n: int,
    dtype: str,
    accumulate: Any,
    transpose_b: bool = False,
    m: int = 128,
    weight_stationary: bool = False,
    k: int | None = None,
    cta_group: int = 1,
) -> None:
    """One thread starts an `m` x `n` x `k` MMA into FP32. `a` is a descriptor, or an Int32 TMEM address.

    `m` covers all CTAs of the group. With `m=64`, only the `weight_stationary` form uses all TMEM lanes: the upper 64
    hold the second half of the columns.
    """
    get_mma_k(dtype, k)
    kind, operand_format = _FORMATS[dtype]
    instruction = _encode_instruction(m, n, operand_format) | 1 << 4 | transpose_b << 16
    opcode = f"tcgen05.mma{'.ws' * weight_stationary}.cta_group::{cta_group}.kind::{kind}"
    a_operand = "[$1]" if isinstance(a, Int32) else "$1"
    _emit_mma(f"{opcode} [$0], {a_operand}, $2, $3", [acc_address, a, b, instruction], accumulate)


def tcgen05_mma_block_scaled(
    acc_address: Int32,
    a: Uint64,
    b: Uint64,
    scale_addresses: tuple[Int32, Int32],
    n: int,
    accumulate: Any,
    cta_group: int = 1,
    dtype: str = "e2m1",
    k: int | None = None,
) -> None:
    """One thread starts a `128 * cta_group` x `n` x `k` MMA, with an E4M3 scale in TMEM for every 16 values."""
    get_mma_k(dtype, k)
    kind, operand_format = _BLOCK_SCALED_FORMATS[dtype]
    instruction = _encode_instruction(128 * cta_group, n, operand_format)
    text = f"tcgen05.mma.cta_group::{cta_group}.kind::{kind} [$0], $1, $2, $3, [$4], [$5]"
    _emit_mma(text, [acc_address, a, b, instruction, *scale_addresses], accumulate)


def tcgen05_copy_scales(destination: Int32, source: Int32, cta_group: int = 1) -> None:
    """Start copying a tile of scales from shared memory to TMEM, in order with this thread's MMAs."""
    descriptor = Uint64(Uint32(source >> 4)) | (128 >> 4 << 32 | 1 << 46)
    emit_ptx(f"tcgen05.cp.cta_group::{cta_group}.32x128b.warpx4 [$0], $1;", destination, descriptor)


def tcgen05_commit(mbarrier: Int32, cta_group: int = 1) -> None:
    """Arrive on `mbarrier` in each CTA of the group, once this thread's earlier MMAs are complete."""
    opcode = f"tcgen05.commit.cta_group::{cta_group}.mbarrier::arrive::one.shared::cluster"
    if cta_group == 1:
        emit_ptx(f"{opcode}.b64 [$0];", mbarrier)
    else:
        emit_ptx(f"{opcode}.multicast::cluster.b64 [$0], $1;", mbarrier, Int16(3))


def _emit_load(shape: str, address: Int32, count: int) -> list[Float32]:
    text = f"tcgen05.ld.sync.aligned.{shape}.b32 {format_vector(0, count)}, [${count}];"
    return emit_ptx(text, address, returns=[Float32] * count)


def tmem_load_32x32b(address: Int32, column_count: int) -> list[Float32]:
    """Start loading one TMEM lane into each thread. `column_count` is a power of two, or a multiple of 32."""
    step = min(column_count, 32)
    return [x for first in range(0, column_count, step) for x in _emit_load(f"32x32b.x{step}", address + first, step)]


def tmem_load_16x256b(address: Int32, column_count: int) -> list[Float32]:
    """Start loading 16 TMEM lanes in the layout of `mma_sync` accumulators. `column_count` is 8, 16, 32 or 64n."""
    step = min(column_count, 64)
    shape = f"16x256b.x{step // 8}"
    return [x for first in range(0, column_count, step) for x in _emit_load(shape, address + first, step // 2)]


def wait_tmem_load(*loads: Sequence[Float32]) -> list[list[Float32]]:
    """Wait for `loads` and return their values, which may be read only through this result."""
    emit_ptx("tcgen05.wait::ld.sync.aligned;")
    return [fence_registers(values) for values in loads]


def tmem_load_and_wait(address: Int32, column_count: int) -> list[Float32]:
    return wait_tmem_load(tmem_load_32x32b(address, column_count))[0]


def tmem_store_32x32b(address: Int32, words: Sequence[Any]) -> None:
    """Start storing a multiple of 16 `words` from each thread to its TMEM lane."""
    for first in range(0, len(words), 16):
        text = f"tcgen05.st.sync.aligned.32x32b.x16.b32 [$0], {format_vector(1, 16)};"
        emit_ptx(text, address + first, *words[first : first + 16])


def wait_tmem_store() -> None:
    emit_ptx("tcgen05.wait::st.sync.aligned;")
