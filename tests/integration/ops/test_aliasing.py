"""An output that overlaps another argument raises before anything is written. Disjoint views of one buffer work."""

import contextlib
import random
from functools import partial

import pytest
import torch

import dsv4
from dsv4.kernels.attention.dense.config import FmhaConfig
from dsv4.runtime import bindings
from dsv4.runtime.executor import executor_for
from dsv4.validation.aliasing import check_overlap
from tests.assertions import assert_close, assert_equal
from tests.integration.ops.workloads import FACTORIES, TOLERANCES, compile_function, make_mla_layer_call, make_normal


def copy_into_buffer(buffer, offset, tensor):
    return buffer[offset : offset + tensor.nbytes].view(tensor.dtype).view(tensor.shape).copy_(tensor)


@pytest.mark.parametrize("operation", FACTORIES)
def test_every_output_against_every_other_argument(device, operation):
    workload = FACTORIES[operation](device)
    workload.run_kernel()
    for output_name in workload.outputs:
        for other_name in workload.tensors.keys() - {output_name}:
            output, other = workload.tensors[output_name], workload.tensors[other_name]
            allows_alias = (operation, {output_name, other_name}) == ("insert", {"out", "q"}) or other_name in (
                "first",
                "second",
            )
            for offset in {0, (output.nbytes - 1) // 16 * 16, -((other.nbytes - 1) // 16 * 16)}:
                if offset == 0 and allows_alias:
                    continue
                buffer = torch.zeros(1 << 17, dtype=torch.uint8, device=device)
                views = {output_name: copy_into_buffer(buffer, 1 << 16, output)}
                # DLPack gives the second view a storage object of its own.
                views[other_name] = torch.from_dlpack(copy_into_buffer(buffer, (1 << 16) + offset, other))
                before = buffer.clone()
                with pytest.raises(ValueError, match="overlaps"):
                    workload.run_kernel(**views)
                assert torch.equal(buffer, before)


@pytest.mark.parametrize("operation", FACTORIES)
def test_adjacent_views_of_one_buffer(device, operation):
    workload = FACTORIES[operation](device)
    buffer, offset, views = torch.zeros(1 << 17, dtype=torch.uint8, device=device), 0, {}
    for name, tensor in workload.tensors.items():
        views[name] = copy_into_buffer(buffer, offset, tensor)
        offset += tensor.nbytes + -tensor.nbytes % 16
    assert_equal(workload.run_kernel(**views), workload.run_kernel())


@pytest.mark.parametrize("dimension", [1, 2, 3])
def test_interleaved_views_of_one_tensor(device, dimension):
    workload, names = FACTORIES["dense"](device), ("q", "out", "k", "v")
    fused = torch.stack([workload.tensors[name] for name in names], dimension)
    views = dict(zip(names, fused.unbind(dimension), strict=True))
    assert_equal(workload.run_kernel(**views), workload.run_kernel())


def test_caches_that_share_their_blocks(device):
    workload = FACTORIES["insert"](device)
    blocks = torch.zeros(2, 2 * 584 + 1024, dtype=torch.uint8, device=device)
    pages, kv = blocks[:, : 2 * 584].unflatten(1, (2, 584)), blocks[:, 2 * 584 :].view(torch.bfloat16)
    assert_equal(workload.run_kernel(pages=pages, kv=kv.copy_(workload.tensors["kv"])), workload.run_kernel())
    assert torch.equal(pages, workload.tensors["pages"])


@pytest.mark.parametrize("is_compiled", [False, True])
@pytest.mark.parametrize(("operation", "input_name"), [("insert", "q"), ("merge", "second")])
def test_documented_in_place_calls(device, operation, input_name, is_compiled):
    workload = FACTORIES[operation](device)
    expected, function = workload.run_kernel(out=None), partial(workload.function, dsv4)
    arguments = workload.tensors | {"out": workload.tensors[input_name]}
    (compile_function(function) if is_compiled else function)(**arguments)
    assert torch.equal(workload.tensors[input_name], expected[0])


@pytest.mark.parametrize(("operation", "input_name"), [("sparse", "q"), ("dense", "q"), ("mla", "q_nope")])
def test_compiled_call_with_an_alias_is_correct(device, operation, input_name):
    workload = FACTORIES[operation](device)
    expected, arguments = workload.run_kernel(out=None), workload.tensors | {"out": workload.tensors[input_name]}
    assert_equal(compile_function(partial(workload.function, dsv4))(**arguments), expected)


def test_inductor_may_reuse_an_input_for_the_output(device):
    workload = FACTORIES["dense"](device)

    def run_attention(q):
        scaled = q * 2
        return workload.run_kernel(q=scaled, out=scaled.clone())

    assert_equal(
        torch.compile(run_attention, fullgraph=True)(workload.tensors["q"]), run_attention(workload.tensors["q"])
    )


def test_outputs_that_overlap_inside_a_compiled_function(device):
    workload = FACTORIES["sparse"](device)

    def run_attention(out, **tensors):
        max_logits = out.view(-1).view(torch.float32)[:16].view(2, 8)
        return workload.function(dsv4, **tensors | {"out": out, "max_logits": max_logits})

    with pytest.raises(RuntimeError, match="out overlaps max_logits"):
        compile_function(run_attention)(**workload.tensors)


@pytest.mark.parametrize(("operation", "name"), [("sparse", "max_logits"), ("insert", "pages"), ("merge", "out")])
def test_expanded_output(device, operation, name):
    workload = FACTORIES[operation](device)
    with pytest.raises(ValueError, match="must not overlap"):
        workload.run_kernel(**{name: workload.tensors[name][:1].expand_as(workload.tensors[name])})


def test_bound_addresses_are_still_checked(device, monkeypatch):
    monkeypatch.setattr(bindings, "MIN_CALLS_TO_BIND", 1)
    workload = FACTORIES["sparse"](device)
    for _ in range(2):
        workload.tensors["lengths"].sub_(1)
        assert_close(workload.run_kernel(), workload.run_reference(), **TOLERANCES)
    for _ in range(2):
        with pytest.raises(ValueError, match="out overlaps q"):
            workload.run_kernel(out=workload.tensors["q"].detach())


@pytest.mark.parametrize("is_compiled", [False, True])
def test_mla_layer_with_overlapping_caches(device, is_compiled):
    layer, (hidden, latent_cache, _, batch) = make_mla_layer_call(device)
    before = latent_cache.clone()
    with pytest.raises(ValueError, match="latent_cache overlaps rope_cache"):
        (compile_function(layer) if is_compiled else layer)(hidden, latent_cache, latent_cache[..., -64:], batch)
    assert torch.equal(latent_cache, before)


def test_fmha_kernel(device):
    fused = make_normal(device, 2, 8, 4, 64)
    q, k, v, out = (x.permute(1, 2, 0) for x in fused.unbind(2))
    kernel = executor_for(q.device, "q").kernel(FmhaConfig(64, 8))
    lse, before = torch.zeros(8, 1, 2, device=device), fused.clone()
    for overlapping in (q, v, fused.flatten(2)[..., 160:224].permute(1, 2, 0)):
        with pytest.raises((RuntimeError, dsv4.emulator.KernelFault)):
            kernel(q, k, v, overlapping, lse)
    assert torch.equal(fused, before)
    kernel(q, k, v, out, lse)
    expected, _ = dsv4.reference.attention(*before[:, :, :3].split(1, 2))
    assert_close([fused[:, :, 3:]], [expected], **TOLERANCES)


def test_overlap_is_exact_for_random_views():
    generator, buffer = random.Random(0), torch.zeros(256, dtype=torch.int16)

    def make_view():
        row_count, width = generator.randint(1, 5), generator.randint(1, 4)
        return buffer.as_strided((row_count, width), (width + generator.randint(0, 12), 1), generator.randint(0, 20))

    for _ in range(500):
        out, other = make_view(), make_view()
        buffer.zero_()
        out.fill_(1)
        with pytest.raises(ValueError, match="out overlaps other") if other.any() else contextlib.nullcontext():
            check_overlap({"out": out, "other": other}, outputs=["out"])
