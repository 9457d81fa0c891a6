"""Warp-level MMA on register fragments, with FP32 accumulators."""

from collections.abc import Sequence

from cutlass import Float32, Int32

from dsv4.kernels.common.ptx.asm import emit_ptx, format_vector

DTYPE_BITS = {"bf16": 16, "f16": 16, "e4m3": 8, "e5m2": 8, "e2m1": 4}


def get_mma_k(dtype: str, k: int | None = None) -> int:
    """The K of one MMA instruction, which reads 32 bytes of each row. Raises if `k` is given and differs."""
    expected = 256 // DTYPE_BITS[dtype]
    if k not in (None, expected):
        raise ValueError(f"k={k} is not supported with dtype={dtype!r}; expected {expected}")
    return expected


def mma_sync(
    acc: Sequence[Float32], a: Sequence[Int32], b: Sequence[Int32], dtype: str = "bf16", k: int | None = None
) -> list[Float32]:
    """Return `acc + a @ b` for a 16 x 8 x `k` tile."""
    opcode = f"mma.sync.aligned.m16n8k{get_mma_k(dtype, k)}.row.col.f32.{dtype}.{dtype}.f32"
    operands = f"{format_vector(0, 4)}, {format_vector(4, 4)}, {format_vector(8, 2)}, {format_vector(0, 4)}"
    return emit_ptx(f"{opcode} {operands};", *a, *b, updates=acc)


def mma_sync_n_tiles(
    acc: Sequence[Float32], a: Sequence[Int32], b_fragments: Sequence[Sequence[Int32]], dtype: str = "bf16"
) -> list[Float32]:
    """`mma_sync` of one A fragment with a B fragment for every eight columns."""
    return [x for j, b in enumerate(b_fragments) for x in mma_sync(acc[4 * j : 4 * j + 4], a, b, dtype)]
