"""Hopper's warpgroup MMA, with FP32 accumulators."""

from collections.abc import Sequence
from typing import Any

from cutlass import Float32, Uint32, Uint64

from dsv4.kernels.common.ptx.asm import emit_ptx, fence_registers, format_vector
from dsv4.kernels.common.ptx.mma import DTYPE_BITS, get_mma_k

_SWIZZLE_128B = 1 << 62


def make_wgmma_descriptor(
    address: Any, offset: int = 0, leading_bytes: int = 16, stride_bytes: int = 1024, mode: int = _SWIZZLE_128B
) -> Uint64:
    """The shared-memory descriptor of an operand at `address + offset`, in swizzled 128-byte rows.

    Groups of eight rows are `stride_bytes` apart. `address` must not include a CTA rank. Adding n to the descriptor
    advances it by 16n bytes.
    """
    low_word = Uint32(address >> 4) + ((offset >> 4) + (leading_bytes >> 4 << 16))
    return Uint64(low_word) | (stride_bytes >> 4 << 32 | mode)


def make_wgmma_descriptor_in_cluster(address: Any) -> Uint64:
    """`make_wgmma_descriptor` for an `address` that may include a CTA rank."""
    return Uint64((address >> 4) & 0x3FFF) + (1 << 16 | 1024 >> 4 << 32 | _SWIZZLE_128B)


def wgmma_async(
    acc: Sequence[Float32],
    a: Any,
    b: Uint64,
    *,
    accumulate: bool = True,
    transpose_b: bool = False,
    dtype: str = "bf16",
    k: int | None = None,
) -> list[Float32]:
    """Start a 64 x `2 * len(acc)` x `k` MMA. `a` is a descriptor, or a list of four registers.

    Without `accumulate`, only the length of `acc` matters. The result may be read only through `wgmma_wait`.
    """
    size, is_a_in_registers = len(acc), isinstance(a, list)
    flags = [int(accumulate), 1, 1]
    if DTYPE_BITS[dtype] == 16:
        flags += [int(transpose_b)] if is_a_in_registers else [0, int(transpose_b)]
    elif transpose_b:
        raise ValueError(f"transpose_b=True is not supported with dtype={dtype!r}; expected a 16-bit dtype")
    opcode = f"wgmma.mma_async.sync.aligned.m64n{2 * size}k{get_mma_k(dtype, k)}.f32.{dtype}.{dtype}"
    a_operand, inputs = (format_vector(size, 4), [*a, b]) if is_a_in_registers else (f"${size}", [a, b])
    text = f"{opcode} {format_vector(0, size)}, {a_operand}, ${size + len(inputs) - 1}, {', '.join(map(str, flags))};"
    return emit_ptx(text, *inputs, updates=acc) if accumulate else emit_ptx(text, *inputs, returns=[Float32] * size)


def wgmma_fence(values: Sequence[Any] = ()) -> list[Any]:
    """Order earlier register writes before the next `wgmma_async`. Returns `values` through `fence_registers`."""
    fenced = fence_registers(values)
    emit_ptx("wgmma.fence.sync.aligned;")
    return fenced


def wgmma_commit() -> None:
    emit_ptx("wgmma.commit_group.sync.aligned;")


def wgmma_wait(pending: int, acc: Sequence[Float32] = ()) -> list[Float32]:
    """Wait until at most `pending` groups are in flight, and return the completed accumulator `acc`."""
    emit_ptx(f"wgmma.wait_group.sync.aligned {pending};")
    return fence_registers(acc)
