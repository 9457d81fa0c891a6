"""`rope_and_insert`: RMSNorm, RoPE, quantization and the write to the KV cache."""

import math

import pytest
import torch

import dsv4
from dsv4.numerics.errors import measure
from dsv4.ops.kv_insert.heuristics import select_config
from dsv4.ops.kv_insert.self_test import run_self_test
from dsv4.reference.inputs import Generator
from dsv4.runtime.executor import executor_for
from tests.assertions import assert_matches_reference
from tests.integration.ops.kv_insert.helpers import make_arguments, make_poisoned_cache
from tests.platforms import all_archs


def make_right_angle_table(device):
    """Return a cos/sin table in which position p rotates every pair by p * 90 degrees, which is exact."""
    return torch.tensor([[1.0, 0], [0, 1], [-1, 0]], device=device).repeat_interleave(32, 1)


@all_archs
def test_known_answer(device):
    q = torch.tensor([3.0, -3], device=device).repeat(1, 1, 256).bfloat16()
    kv = torch.tensor([1.0, 2], device=device).repeat(1, 256).bfloat16()
    cache, one = make_poisoned_cache(device), torch.ones(1, dtype=torch.int64, device=device)
    out = dsv4.rope_and_insert(q, kv, cache, 5 * one, one, make_right_angle_table(device))
    assert out.flatten().tolist() == [1, -1] * 224 + [1, 1] * 32
    assert cache.read(5 * one).flatten().tolist() == [1, 2] * 224 + [-2, 1] * 32
    assert cache.split_regions()[1][1, 1].tolist() == [120] * 7 + [0]
    assert (cache.pages._base != 0xFF).sum() == 584


@all_archs
@pytest.mark.parametrize(("tokens", "heads", "page_size"), [(1, 1, 1), (5, 3, 2), (2, 128, 64), (19, 16, 3)])
def test_random_rows(device, tokens, heads, page_size):
    actual, expected = (make_arguments(device, tokens, heads, page_size) for _ in range(2))
    out = dsv4.rope_and_insert(**actual, out=torch.full_like(actual["q"], math.nan))
    assert measure(out, dsv4.reference.rope_and_insert(**expected)).worst_row < 3e-3
    (values, scales), (expected_values, expected_scales) = (
        actual["cache"].split_regions(),
        expected["cache"].split_regions(),
    )
    assert torch.equal(values[..., :448], expected_values[..., :448]) and torch.equal(scales, expected_scales)
    torch.testing.assert_close(
        *(arguments["cache"].read(arguments["slots"]) for arguments in (actual, expected)), rtol=2**-7, atol=1e-6
    )


@all_archs
def test_every_bf16_value_is_quantized_as_by_from_rows(device):
    """Each finite value is in a scale block with adjacent values, and again with a 448 that sets the scale to 1."""
    finite = torch.arange(1 << 16, device=device).to(torch.int16).view(torch.bfloat16)
    finite = finite[finite.isfinite()]
    small = finite[(finite.abs() <= 448) & (finite.abs() >= 2**-12)]
    with_unit_scale = torch.nn.functional.pad(
        torch.nn.functional.pad(small, (0, -len(small) % 63)).view(-1, 63), (0, 1), value=448
    )
    values = torch.cat([finite.roll(33), finite.roll(31), with_unit_scale.flatten()])
    rows = torch.nn.functional.pad(values, (0, -len(values) % 448)).view(-1, 448)
    rows = torch.nn.functional.pad(rows, (0, 64), value=1)
    cache, slots = dsv4.V4Cache.empty(len(rows), 64, device), torch.arange(len(rows), device=device)
    dsv4.rope_and_insert(None, rows, cache, slots, slots * 0, make_right_angle_table(device))
    assert torch.equal(cache.pages.cpu(), dsv4.V4Cache.from_rows(rows.cpu()).pages)
    assert torch.equal(cache.pages, dsv4.V4Cache.from_rows(rows).pages)


@all_archs
def test_kv_norm_and_no_q_norm(device):
    options = {"kv_weight": Generator(device, 1).sample_normal(512), "q_norm": False, "eps": 0.5}
    actual, expected = make_arguments(device), make_arguments(device)
    assert_matches_reference(
        dsv4.rope_and_insert(**actual, **options), dsv4.reference.rope_and_insert(**expected, **options)
    )
    assert measure(*(arguments["cache"].read(arguments["slots"]) for arguments in (actual, expected))).worst_row < 1e-3


@all_archs
@pytest.mark.parametrize("function", [dsv4.rope_and_insert, dsv4.reference.rope_and_insert])
def test_out_of_range_slots_and_positions(device, function):
    arguments = make_arguments(device, tokens=6)
    arguments["slots"] = arguments["slots"].new_tensor([-1, 16, 2**32 + 1, -(2**63), 2**63 - 1, 15])
    arguments["positions"] = arguments["slots"].new_tensor([0, -1, 3000, 2**32, -(2**63), 2999])
    arguments["kv"][:5] = math.nan
    out = function(**arguments)
    assert out[..., :448].isfinite().all() and out[[0, 5]].isfinite().all() and out[1:5, :, 448:].isnan().all()
    assert arguments["cache"].read(arguments["slots"][5:]).isfinite().all()
    for region in arguments["cache"].split_regions():
        region[3, 3] = 0xFF
    assert arguments["cache"].pages._base.eq(0xFF).all()


@all_archs
def test_nan_stays_in_its_own_channel(device):
    arguments = make_arguments(device, tokens=1)
    arguments["kv"][0, 70] = math.nan
    dsv4.rope_and_insert(**arguments)
    assert arguments["cache"].read(arguments["slots"]).isnan().nonzero().tolist() == [[0, 70]]


def test_strided_in_place_and_kv_only_calls_give_the_same_bits(device):
    contiguous, strided, kv_only = (make_arguments(device, page_size=1) for _ in range(3))
    expected = dsv4.rope_and_insert(**contiguous)
    fused = torch.cat([strided["q"], strided["kv"][:, None]], 1).transpose(0, 1).contiguous().transpose(0, 1)
    pages = torch.full((13, 3, 584), 0xFF, dtype=torch.uint8, device=device)[:, 1:2]
    strided |= {"q": fused[:, :3], "kv": fused[:, 3], "cache": dsv4.V4Cache(pages)}
    assert dsv4.rope_and_insert(**strided, out=strided["q"]) is strided["q"] and torch.equal(strided["q"], expected)
    assert dsv4.rope_and_insert(**kv_only | {"q": None}) is None
    assert torch.equal(pages, contiguous["cache"].pages) and torch.equal(kv_only["cache"].pages, pages)


def test_positions_written_by_the_previous_launch(device):
    """With PDL, the kernel first reads `positions` before the previous launch ends. Here they alias its output."""
    first, arguments = make_arguments(device, 1, 1), make_arguments(device, 1, 1)
    out = torch.ones_like(first["q"])
    dsv4.rope_and_insert(**first | {"q": torch.zeros_like(out)}, out=out)
    rotated = dsv4.rope_and_insert(**arguments | {"positions": out.view(torch.int64)[0, 0, :1]}, q_norm=False)
    assert torch.equal(rotated, arguments["q"])


@pytest.mark.parametrize(("tokens", "heads"), [(0, 3), (2, 0)])
def test_zero_tokens_or_heads(device, tokens, heads):
    arguments = make_arguments(device, tokens, heads)
    assert dsv4.rope_and_insert(**arguments).shape == (tokens, heads, 512)
    assert arguments["cache"].read(arguments["slots"]).isfinite().all()


def test_torch_compile(device):
    eager, compiled = make_arguments(device), make_arguments(device)
    function = torch.compile(dsv4.rope_and_insert, fullgraph=True, backend="aot_eager")
    assert torch.equal(function(**compiled), dsv4.rope_and_insert(**eager))
    assert torch.equal(compiled["cache"].pages, eager["cache"].pages)


@all_archs
def test_self_test_detects_a_faulty_kernel(device):
    device = torch.empty(0, device=device).device
    executor = executor_for(device, "device")
    kernel = executor.kernel(config := select_config(executor.target.arch))
    assert run_self_test(config, kernel, device)
    assert not run_self_test(config, lambda *args: kernel(*args[:-2], 0, args[-1]), device)
    assert not run_self_test(config, lambda *args: kernel(*args[:4], args[4] + 1, *args[5:]), device)


@pytest.mark.gpu
def test_a_cache_beyond_4_gib():
    pages = torch.zeros(5, 1 << 30 | 1 << 20, dtype=torch.uint8, device="cuda")[:, : 2 * 584].unflatten(1, (2, 584))
    large, small = (
        make_arguments("cuda", page_size=2) | {"cache": dsv4.V4Cache(pages)},
        make_arguments("cuda", page_size=2),
    )
    for arguments in (large, small):
        arguments["slots"] = torch.arange(5, 10, device="cuda")
        dsv4.rope_and_insert(**arguments)
    assert torch.equal(*(arguments["cache"].read(arguments["slots"]) for arguments in (large, small)))
