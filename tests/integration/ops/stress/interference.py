"""Kernels that interfere with dsv4's launches. They are PTX, which the driver loads without a compiler."""

import ctypes
from functools import cache

import torch

SM_SHARED_BYTES = 200 << 10
"""Leaves too little of a Hopper or Blackwell SM's shared memory for an attention or GEMM kernel."""

PTX = """
.version 8.0
.target sm_90
.address_size 64

.visible .entry copy_late(.param .u64 destination, .param .u64 source, .param .u64 size, .param .u64 cycles) {
    .reg .pred %p;
    .reg .b16 %byte;
    .reg .b32 %block, %thread, %blocks, %threads;
    .reg .b64 %to, %from, %size, %index, %stride, %start, %elapsed, %cycles, %address;

    griddepcontrol.launch_dependents;
    ld.param.u64 %cycles, [cycles];
    mov.u64 %start, %clock64;
WAIT:
    mov.u64 %elapsed, %clock64;
    sub.u64 %elapsed, %elapsed, %start;
    setp.lt.u64 %p, %elapsed, %cycles;
    @%p bra WAIT;

    ld.param.u64 %to, [destination];
    ld.param.u64 %from, [source];
    ld.param.u64 %size, [size];
    mov.u32 %block, %ctaid.x;
    mov.u32 %blocks, %nctaid.x;
    mov.u32 %thread, %tid.x;
    mov.u32 %threads, %ntid.x;
    cvt.u64.u32 %index, %thread;
    mad.wide.u32 %index, %block, %threads, %index;
    mul.wide.u32 %stride, %blocks, %threads;
NEXT_BYTE:
    setp.lt.u64 %p, %index, %size;
    @!%p ret;
    add.u64 %address, %from, %index;
    ld.global.u8 %byte, [%address];
    add.u64 %address, %to, %index;
    st.global.u8 [%address], %byte;
    add.u64 %index, %index, %stride;
    bra NEXT_BYTE;
}
"""


def _call_driver(name, *arguments):
    from cuda.bindings import driver

    status, *results = getattr(driver, name)(*arguments)
    assert status == driver.CUresult.CUDA_SUCCESS, f"{name} returned {status!r}"
    return results[0] if results else None


@cache
def _load_kernel():
    from cuda.bindings.driver import CUfunction_attribute as Attribute

    torch.cuda.synchronize()  # Makes the context current.
    kernel = _call_driver("cuModuleGetFunction", _call_driver("cuModuleLoadData", PTX.encode() + b"\0"), b"copy_late")
    attributes = {
        Attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES: SM_SHARED_BYTES,
        # An SM cannot change its carveout while it runs a CTA, which would keep the dependent launch out.
        Attribute.CU_FUNC_ATTRIBUTE_PREFERRED_SHARED_MEMORY_CARVEOUT: 100,
    }
    for attribute, value in attributes.items():
        _call_driver("cuFuncSetAttribute", kernel, attribute, value)
    return kernel


def _launch_kernel(cta_count, thread_count, shared_bytes, *arguments):
    from cuda.bindings.driver import CUstream

    stream = CUstream(torch.cuda.current_stream().cuda_stream)
    parameters = arguments, (ctypes.c_ulonglong,) * len(arguments)
    _call_driver(
        "cuLaunchKernel", _load_kernel(), cta_count, 1, 1, thread_count, 1, 1, shared_bytes, stream, parameters, 0
    )


def copy_after_pdl_trigger(destination, source, delay_cycles=400_000):
    """Allows the next launch to start, and only `delay_cycles` later writes the contiguous uint8 `destination`."""
    if destination.is_cpu:
        destination.copy_(source)
    else:
        _launch_kernel(48, 128, 0, destination.data_ptr(), source.data_ptr(), len(destination), delay_cycles)


def hold_sms(sm_count, cycles=40_000_000):
    _launch_kernel(sm_count, 32, SM_SHARED_BYTES, 0, 0, 0, cycles)
