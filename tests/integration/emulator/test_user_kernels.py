"""A user's own DSL functions inside `emulate`. These also pin the private parts of the DSL that it uses."""

import cutlass
import cutlass.cute as cute
import pytest
import torch
from cutlass.cute.runtime import from_dlpack, make_ptr

from dsv4.emulator import BadAccess, InvalidLaunch, KernelFault, UninitialisedRead, Unsupported, emulate, tensor_map
from tests.integration.emulator.probes import Probe, TensorMapSpec


@cute.kernel
def scale_kernel(source: cute.Tensor, target: cute.Tensor, factor: cutlass.Float32):
    i = cute.arch.block_idx()[0] * 32 + cute.arch.thread_idx()[0]
    target[i] = source[i] * factor


@cute.jit
def launch_scale(source: cute.Tensor, target: cute.Tensor, factor: cutlass.Float32, blocks: cutlass.Constexpr = 2):
    scale_kernel(source, target, factor).launch(grid=(blocks, 1, 1), block=(32, 1, 1))


@pytest.mark.parametrize("arch", ["sm_80", "sm_90a", "sm_100a"])
def test_compiled_function_runs_on_cpu_tensors(arch):
    source, target = torch.arange(64.0), torch.zeros(64)
    with emulate(arch):
        compiled = cute.compile(launch_scale, from_dlpack(source), from_dlpack(target), 2.0)
        compiled(from_dlpack(source), from_dlpack(target), 3.0)
    assert f".target {arch}" in compiled.__ptx__
    assert torch.equal(target, 3 * source)
    with emulate(arch, seed=1):
        compiled(from_dlpack(source), from_dlpack(target), factor=4.0)
    assert torch.equal(target, 4 * source)
    with pytest.raises(RuntimeError, match=f"inside emulate\\('{arch}'\\)"):
        compiled(from_dlpack(source), from_dlpack(target), 3.0)


def test_function_runs_without_being_compiled_first():
    source, target = torch.arange(96.0), torch.zeros(96)
    with emulate("sm_90a"):
        launch_scale(from_dlpack(source), from_dlpack(target), 0.5, 3)
    assert torch.equal(target, source / 2)


def test_tvm_ffi_function_takes_torch_tensors_and_respects_their_bounds():
    source, target = torch.arange(64.0), torch.zeros(64)
    with emulate("sm_90a"):
        fakes = [from_dlpack(x, enable_tvm_ffi=True).mark_layout_dynamic() for x in (source, target)]
        compiled = cute.compile(launch_scale, *fakes, 2.0, options="--enable-tvm-ffi")
        compiled(source, target, 2.0)
        with pytest.raises(BadAccess, match=r"of argument 1 \(float32 \[63\]\)") as fault:
            compiled(source, target[:63], 5.0)
    assert target[63] == 126
    assert fault.value.ptx == compiled.__ptx__


@cute.jit
def launch_scale_on_pointers(source: cute.Pointer, target: cute.Pointer):
    launch_scale(cute.make_tensor(source, 64), cute.make_tensor(target, 64), 2.0)


def test_raw_addresses_reach_live_tensors_only():
    def make_pointer(address):
        return make_ptr(cutlass.Float32, address, cute.AddressSpace.gmem)

    source, target = torch.arange(64.0), torch.zeros(64)
    source_pointer = make_pointer(source.data_ptr())
    with emulate("sm_90a"):
        compiled = cute.compile(launch_scale_on_pointers, source_pointer, source_pointer)
        compiled(source_pointer, make_pointer(target.data_ptr()))
        assert torch.equal(target, 2 * source)
        for address in (lambda: target[:60].data_ptr(), lambda: 1 << 40):
            with pytest.raises(BadAccess, match="out of bounds"):
                compiled(source_pointer, make_pointer(address()))


@cute.kernel
def strided_store_kernel(pool: cute.Tensor):
    block = cutlass.Int64(cute.arch.block_idx()[0])
    pool[block * 4096] = cutlass.Uint8(block % 251 + 1)


@cute.jit
def launch_strided_store(pool: cute.Tensor):
    strided_store_kernel(pool).launch(grid=(2**21, 1, 1), block=(1, 1, 1))


def test_selected_clusters_address_beyond_4_gib():
    pool, blocks = torch.empty(2**33, dtype=torch.uint8), [0, 2**19, 2**20 + 1, 2**21 - 1]
    with emulate("sm_90a", clusters=blocks) as emulation:
        launch_strided_store(from_dlpack(pool))
    assert [pool[4096 * block].item() for block in blocks] == [block % 251 + 1 for block in blocks]
    assert emulation.instructions < 200


@cute.kernel
def increment_kernel(source: cute.Tensor, target: cute.Tensor, waits_first: cutlass.Constexpr):
    if cutlass.const_expr(waits_first):
        cute.arch.griddepcontrol_wait()
    value = source[0]
    cute.arch.griddepcontrol_wait()
    target[0] = value + 1


@cute.jit
def increment_twice(a: cute.Tensor, b: cute.Tensor, c: cute.Tensor, waits_first: cutlass.Constexpr):
    increment_kernel(a, b, waits_first).launch(grid=(1, 1, 1), block=(1, 1, 1), use_pdl=True)
    increment_kernel(b, c, waits_first).launch(grid=(1, 1, 1), block=(1, 1, 1), use_pdl=True)


def test_pdl_launch_must_wait_before_reading_previous_output():
    tensors = [torch.ones(1) for _ in range(3)]
    with emulate("sm_90a") as emulation:
        increment_twice(*map(from_dlpack, tensors), True)
        assert tensors[2] == 3 and not emulation.read_early
        with pytest.raises(UninitialisedRead, match=r"before griddepcontrol\.wait"):
            increment_twice(*map(from_dlpack, tensors), False)


@cute.kernel
def printf_kernel(values: cute.Tensor):
    thread = cute.arch.thread_idx()[0]
    cute.printf("thread %d of 2 holds %.2f", thread, values[thread])
    cute.testing.assert_(values[thread] < 10, "too large")


@cute.jit
def launch_printf(values: cute.Tensor, threads: cutlass.Int32):
    printf_kernel(values).launch(grid=(1, 1, 1), block=(threads, 1, 1))


def test_printf_prints_and_assertions_fail(capsys):
    values = from_dlpack(torch.tensor([1.5, -2.0, 11.0]))
    with emulate("sm_90a"):
        compiled = cute.compile(launch_printf, values, 2, options="--enable-assertions")
        compiled(values, 2)
        assert capsys.readouterr().out == "thread 0 of 2 holds 1.50\nthread 1 of 2 holds -2.00\n"
        with pytest.raises(KernelFault, match="trapped"):
            compiled(values, 3)
        assert "too large" in capsys.readouterr().out
        with pytest.raises(InvalidLaunch, match="1 to 1024 threads"):
            compiled(values, 2048)


def test_library_kernels_may_use_only_validated_forms():
    def make_probe(load):
        allocate = "tcgen05.alloc.cta_group::1.sync.aligned.shared::cta.b32 [sm], 32; ld.shared.b32 x, [sm];"
        free = "tcgen05.wait::ld.sync.aligned; tcgen05.dealloc.cta_group::1.sync.aligned.b32 x, 32;"
        return Probe(
            (f"{allocate} tcgen05.ld.sync.aligned.{load}.x1.b32 {{y}}, [x]; {free}",), threads=32, shared_bytes=16
        )

    with emulate("sm_100a"):
        make_probe("32x32b").run("cpu")
        with pytest.raises(Unsupported, match=r"no third-party kernel .* tcgen05\.ld 16x64b"):
            make_probe("16x64b").run("cpu")


def test_tensor_map_decodes_to_its_specification():
    descriptor = TensorMapSpec("BFloat16", (70, 3, 2**20), (2**36 + 8, 72), (32, 2, 16), 64)
    with emulate("sm_90a") as emulation:
        Probe(("prefetch.tensormap [$3];",), maps=(descriptor,)).run("cpu")
    (parameter,) = (data for data in emulation.launches[0].parameters if len(data) == 128)
    decoded = tensor_map.decode_descriptor(parameter[: tensor_map.DESCRIPTOR_BYTES])
    assert decoded[1:] == ("bf16", 64, [70, 3, 2**20], [2**37 + 16, 144], [32, 2, 16])


@pytest.mark.parametrize(
    ("arguments", "message"),
    [({"arch": "sm_75"}, "sm_80, sm_90a, sm_100a"), ({"arch": "sm_80", "sm_count": 0}, "at least 1")],
)
def test_invalid_arguments_are_rejected(arguments, message):
    with pytest.raises(ValueError, match=message), emulate(**arguments):
        pass
