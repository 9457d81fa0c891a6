"""Merging partial results: the kernel, the reference, and across processes."""

import math

import pytest
import torch
import torch.distributed as dist

import dsv4
from dsv4.ops.merge.heuristics import list_configs
from dsv4.ops.merge.self_test import run_self_test
from dsv4.reference.inputs import Generator
from dsv4.runtime.executor import executor_for
from tests.assertions import assert_equal, assert_matches_reference
from tests.integration.ops.dense_attention.helpers import SM90, SM100, make_random_qkv
from tests.platforms import GPU_ARCH, Platform, mark_slow

INF, NAN = math.inf, math.nan


@pytest.fixture(params=[Platform()] if GPU_ARCH else [SM90, mark_slow(SM100)])
def platform(request):
    """The merge kernel has no pipeline, so one schedule seed is enough."""
    return request.param


def make_partials(device, partial_count, shape, dtype=torch.bfloat16):
    generator = Generator(device)
    outs = [generator.sample_normal(*shape).to(dtype) for _ in range(partial_count)]
    return outs, [generator.sample_normal(*shape[:-1]) * 4 for _ in range(partial_count)]


@pytest.mark.parametrize("merge", [dsv4.merge_attention, dsv4.reference.merge_attention])
@pytest.mark.parametrize(
    ("partials", "sink", "expected"),
    [
        ([(0, -INF), (0, -INF)], -200, (0, -INF)),
        ([(NAN, -INF), (4, 0)], None, (4, 0)),
        ([(NAN, INF), (4, 0)], None, (4, 0)),
        ([(2, 1000), (4, 1000)], None, (3, 1000.6931)),
        ([(2, -3e38), (4, -3e38)], None, (3, -3e38)),
        ([(1, 0), (6, math.log(4))], None, (5, 1.609438)),
        ([(4, 0)], INF, (0, 0)),
        ([(1, 0)] * 7, math.log(7), (0.5, math.log(7))),
        ([(NAN, -INF)] * 16 + [(1, 0)] * 24, math.log(24), (0.5, math.log(24))),
    ],
)
def test_closed_form_results(device, merge, partials, sink, expected):
    outs = [torch.full((3, 2, 64), value, dtype=torch.bfloat16, device=device) for value, _ in partials]
    lses = [torch.full((3, 2), lse, dtype=torch.float32, device=device) for _, lse in partials]
    out, lse = merge(outs, lses, None if sink is None else torch.full((2,), float(sink), device=device))
    assert out.bfloat16().eq(expected[0]).all()
    assert lse.flatten().tolist() == pytest.approx([expected[1]] * 6, rel=1e-6, abs=1e-6)


@pytest.mark.quick_case(partial_count=2, dtype=torch.bfloat16)
@pytest.mark.quick_case(partial_count=16)
@pytest.mark.parametrize(
    ("partial_count", "shape", "dtype"),
    [
        (2, (37, 3, 192), torch.bfloat16),
        (2, (5, 8), torch.float16),
        (3, (2, 5, 3, 128), torch.float16),
        (16, (2, 2, 2056), torch.bfloat16),
        (32, (3, 5, 64), torch.bfloat16),
        (49, (3, 5, 36), torch.float32),
    ],
)
def test_random_partials(device, partial_count, shape, dtype):
    inputs = *make_partials(device, partial_count, shape, dtype), Generator(device).sample_normal(shape[-2]) * 4
    out = torch.full(shape, NAN, dtype=dtype, device=device)
    assert_matches_reference(dsv4.merge_attention(*inputs, out=out), dsv4.reference.merge_attention(*inputs))


def test_strided_partials_merge_in_place(device):
    outs, lses = make_partials(device, 2, (2, 5, 3, 64))
    expected = dsv4.merge_attention(outs, lses)
    assert_equal(dsv4.merge_attention(torch.stack(outs), torch.stack(lses)), expected)
    outs[0], lses[1] = outs[0].repeat(1, 1, 1, 2)[..., :64], lses[1].mT.contiguous().mT
    assert_equal(dsv4.merge_attention(outs, lses, out=outs[0]), expected)


def test_stack_with_zero_stride(device):
    stacks = [tensor.expand(3, *tensor.shape) for (tensor,) in make_partials(device, 1, (5, 3, 64))]
    assert_matches_reference(dsv4.merge_attention(*stacks), dsv4.reference.merge_attention(*stacks))


def test_no_rows(device):
    out, lse = dsv4.merge_attention(*make_partials(device, 2, (0, 3, 64)))
    assert out.shape == (0, 3, 64) and lse.shape == (0, 3)


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        (lambda outs, lses: ([], []), ValueError, "outs has 0 parts"),
        (lambda outs, lses: (outs, lses[:1]), ValueError, "outs has 2 parts and lses 1"),
        (lambda outs, lses: (outs, [lses[0], lses[1].T]), ValueError, r"lses\[1\] has shape \[3, 5\]"),
        (lambda outs, lses: ([outs[0], outs[1].half()], lses), TypeError, r"outs\[1\] has dtype"),
        (lambda outs, lses: ([outs[0], None], lses), TypeError, r"outs\[1\] is a NoneType"),
        (lambda outs, lses: ([x[..., :4] for x in outs], lses), ValueError, "multiple of 8"),
        (lambda outs, lses: ([x[..., 1:9] for x in outs], lses), ValueError, "multiple of 16 bytes"),
        (lambda outs, lses: (outs, lses, lses[0].new_zeros(128)), ValueError, r"sink has shape \[128\]"),
    ],
)
def test_invalid_arguments_raise(device, change, error, message):
    outs, lses = make_partials(device, 2, (5, 3, 64))
    dsv4.merge_attention([x[..., :8] for x in outs], lses)
    with pytest.raises(error, match=message):
        dsv4.merge_attention(*change(outs, lses))


def run_rank(rank, directory):
    q, k, v = make_random_qkv("cpu", 9, 200)
    dist.init_process_group("gloo", store=dist.FileStore(f"{directory}/store", 2), rank=rank, world_size=2)
    with dsv4.emulator.emulate("sm_90a"):
        partial_result = dsv4.attention(q, k[:, rank::2], v[:, rank::2])
        torch.save(dsv4.merge_attention_across(*partial_result, sink=torch.tensor([8.0, 12])), f"{directory}/{rank}.pt")
    dist.destroy_process_group()


@pytest.mark.slow
def test_merge_across_two_processes(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    torch.multiprocessing.spawn(run_rank, (str(tmp_path),), nprocs=2)
    first, second = (torch.load(tmp_path / f"{rank}.pt") for rank in range(2))
    assert_equal(first, second)
    assert_matches_reference(
        first, dsv4.reference.attention(*make_random_qkv("cpu", 9, 200), sink=torch.tensor([8.0, 12]))
    )


@pytest.mark.quick_case(config=list_configs("sm_90a")[0])
@pytest.mark.parametrize("config", list_configs("sm_90a"), ids=str)
def test_self_test_detects_a_faulty_kernel(device, config):
    torch_device = torch.empty(0, device=device).device
    kernel = executor_for(torch_device, "device").kernel(config)
    assert run_self_test(config, kernel, torch_device)

    def run_without_sink(*arguments):
        kernel(*arguments[:5], 0, 0, *arguments[7:])

    assert not run_self_test(config, run_without_sink, torch_device)
