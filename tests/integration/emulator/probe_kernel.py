"""The device module of a probe: a kernel whose whole body is the probe's PTX."""

import cutlass
import cutlass.cute as cute
from cutlass import Int32, Int64
from cutlass._mlir import ir
from cutlass._mlir.dialects import cute_nvgpu, llvm
from cutlass.cute.nvgpu import cpasync
from cutlass.cute.runtime import make_fake_tensor


def make_tensor_map(tensor, descriptor):
    dtype = getattr(cutlass, descriptor.dtype)
    pointer = cute.recast_ptr(tensor.iterator, dtype=dtype)
    view = cute.make_tensor(pointer, cute.make_layout(descriptor.extents, stride=(1, *descriptor.strides)))
    swizzle = cute.make_swizzle({16: 0, 32: 1, 64: 2, 128: 3}[descriptor.swizzle_bytes], 4, 3)
    layout = cute.make_composed_layout(swizzle, 0, cute.make_layout(descriptor.box))
    return cpasync.make_tiled_tma_atom(cpasync.CopyBulkTensorTileG2SOp(), view, layout, descriptor.box)[0]


def emit_ptx(text, source, result, maps):
    pointer_type = ir.Type.parse("!cute.ptr<!cute_nvgpu.tma_descriptor_tiled, generic, align<128>>")
    pointers = [cute_nvgpu.get_tma_desc_addr(pointer_type, cute_nvgpu.atom_make_exec_tma(x._trait.value)) for x in maps]
    addresses = [Int64(x.toint()).ir_value() for x in (source.iterator, result.iterator, *pointers)]
    shared = Int32(cute.arch.get_dyn_smem(cutlass.Uint8, 1024).toint()).ir_value()
    llvm.inline_asm(None, [shared, *addresses], text, "r" + ",l" * len(addresses), has_side_effects=True)


class ProbeKernel:
    def __init__(self, probe):
        self.probe = probe

    @cute.jit
    def __call__(self, source: cute.Tensor, result: cute.Tensor, stream):
        probe = self.probe
        maps = tuple(
            [make_tensor_map(result if descriptor.writes else source, descriptor) for descriptor in probe.maps]
        )
        self.kernel(source, result, maps).launch(
            grid=(probe.ctas, 1, 1),
            block=(probe.threads, 1, 1),
            cluster=(probe.cluster, 1, 1),
            smem=probe.shared_bytes,
            stream=stream,
        )

    @cute.kernel
    def kernel(self, source: cute.Tensor, result: cute.Tensor, maps):
        emit_ptx(self.probe.text, source, result, maps)


def build(probe):
    return ProbeKernel(probe), [make_fake_tensor(Int32, (cute.sym_int(),), (1,), assumed_align=16) for _ in range(2)]
