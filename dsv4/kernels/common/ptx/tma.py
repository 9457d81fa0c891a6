"""TMA: tensor copies and bulk copies. Dimensions and coordinates are listed innermost first."""

from collections.abc import Sequence
from typing import Any

import cutlass.cute as cute
from cutlass import Int32, Int64
from cutlass._mlir import ir
from cutlass._mlir.dialects import cute_nvgpu
from cutlass.cute.nvgpu import cpasync

from dsv4.kernels.common.ptx.asm import emit_ptx, format_vector


def make_tma_descriptor(
    tensor: cute.Tensor, extents: Sequence[Any], strides: Sequence[Any], box: Sequence[int], store: bool = False
) -> cute.CopyAtom:
    """A kernel argument that describes `tensor`, with the 128-byte swizzle. `strides` omits the innermost one."""
    view = cute.make_tensor(tensor.iterator, cute.make_layout(tuple(extents), stride=(1, *strides)))
    layout = cute.make_composed_layout(cute.make_swizzle(3, 4, 3), 0, cute.make_layout(tuple(box)))
    operation = cpasync.CopyBulkTensorTileS2GOp() if store else cpasync.CopyBulkTensorTileG2SOp()
    atom, coords = cpasync.make_tiled_tma_atom(operation, view, layout, tuple(box))
    assert list(map(str, coords.stride)) == [f"1@{i}" for i in range(len(box))], "the DSL reordered the dimensions"
    return atom


def get_tma_descriptor_address(atom: cute.CopyAtom) -> Int64:
    """Inside a kernel, the `descriptor` that the instructions below take."""
    pointer = ir.Type.parse("!cute.ptr<!cute_nvgpu.tma_descriptor_tiled, generic, align<128>>")
    return Int64(cute_nvgpu.get_tma_desc_addr(pointer, cute_nvgpu.atom_make_exec_tma(atom._trait.value)).toint())


def prefetch_tma_descriptor(descriptor: Int64) -> None:
    emit_ptx("prefetch.tensormap [$0];", descriptor)


def tma_load(destination: Int32, descriptor: Int64, coords: Sequence[Any], mbarrier: Int32) -> None:
    """Start loading a box, and count all its bytes on `mbarrier`. Out-of-bounds elements are filled with zeros."""
    opcode = f"cp.async.bulk.tensor.{len(coords)}d.shared::cluster.global.mbarrier::complete_tx::bytes"
    emit_ptx(f"{opcode} [$0], [$1, {format_vector(3, len(coords))}], [$2];", destination, descriptor, mbarrier, *coords)


def tma_store(descriptor: Int64, coords: Sequence[Any], source: Int32) -> None:
    """Start storing a box, and commit a bulk group. Out-of-bounds elements are dropped."""
    opcode = f"cp.async.bulk.tensor.{len(coords)}d.global.shared::cta.bulk_group"
    emit_ptx(f"{opcode} [$0, {format_vector(2, len(coords))}], [$1];", descriptor, source, *coords)
    bulk_commit_group()


def tma_prefetch(descriptor: Int64, coords: Sequence[Any]) -> None:
    """Prefetch a box into L2."""
    opcode = f"cp.async.bulk.prefetch.tensor.{len(coords)}d.L2.global"
    emit_ptx(f"{opcode} [$0, {format_vector(1, len(coords))}];", descriptor, *coords)


def create_l2_policy(eviction_priority: str) -> Int64:
    """`eviction_priority` is "first", "normal" or "last"."""
    text = f"createpolicy.fractional.L2::evict_{eviction_priority}.b64 $0, 1.0;"
    return emit_ptx(text, returns=[Int64], pure=True)[0]


def _emit_bulk(opcode: str, operands: str, inputs: Sequence[Any], policy: Any, predicate: Any = None) -> None:
    if policy is not None:
        opcode, operands, inputs = f"{opcode}.L2::cache_hint", f"{operands}, ${len(inputs)}", [*inputs, Int64(policy)]
    emit_ptx(f"cp.async.bulk.{opcode} {operands};", *inputs, predicate=predicate)


def bulk_load(destination: Int32, source: Int64, size: Any, mbarrier: Int32, policy: Any = None) -> None:
    """Start copying `size` bytes to shared memory, and count them on `mbarrier`.

    In all bulk copies, addresses and sizes are multiples of 16 and `policy` is an optional L2 cache policy.
    """
    opcode = "shared::cluster.global.mbarrier::complete_tx::bytes"
    _emit_bulk(opcode, "[$0], [$1], $2, [$3]", [destination, source, size, mbarrier], policy)


def bulk_store(destination: Int64, source: Int32, size: Any, predicate: Any = None, policy: Any = None) -> None:
    """Start copying `size` bytes to global memory, as part of the next bulk group."""
    _emit_bulk("global.shared::cta.bulk_group", "[$0], [$1], $2", [destination, source, size], policy, predicate)


def bulk_prefetch(source: Int64, size: Any, predicate: Any = None, policy: Any = None) -> None:
    """Prefetch `size` bytes into L2."""
    _emit_bulk("prefetch.L2.global", "[$0], $1", [source, size], policy, predicate)


def bulk_commit_group() -> None:
    emit_ptx("cp.async.bulk.commit_group;")


def bulk_wait_group() -> None:
    """Wait until all of this thread's bulk groups are complete."""
    emit_ptx("cp.async.bulk.wait_group 0;")


def bulk_wait_group_read() -> None:
    """Wait until all of this thread's bulk groups have read their shared memory."""
    emit_ptx("cp.async.bulk.wait_group.read 0;")
