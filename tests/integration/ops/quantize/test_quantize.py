"""`quantize_activation_nvfp4` matches its reference bit for bit."""

import pytest
import torch

import dsv4
from dsv4.formats import nvfp4

all_dtypes = pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])


def assert_bitwise_match(x, global_scale=None):
    """Compare with the reference, and return the number of clipped blocks."""
    clipped_counts = torch.zeros(2, dtype=torch.int64, device=x.device)
    actual = dsv4.quantize_activation_nvfp4(x, global_scale, clipped_counts[0])
    expected = dsv4.reference.quantize_activation_nvfp4(x, global_scale, clipped_counts[1])
    assert torch.equal(actual.global_scale, expected.global_scale)
    assert torch.equal(actual.scales.view(torch.uint8), expected.scales.view(torch.uint8))
    assert torch.equal(actual.codes, expected.codes)
    assert clipped_counts[0] == clipped_counts[1]
    return int(clipped_counts[0])


@all_dtypes
@pytest.mark.parametrize("shape", [(16,), (2, 3, 1040), (1, 8208), (0, 32)])
def test_same_bits_as_the_reference(device, dtype, shape):
    generator = torch.Generator().manual_seed(0)
    x = torch.randn(shape, generator=generator) * (torch.randn(shape, generator=generator) * 3).exp2()
    assert assert_bitwise_match(x.clamp(-6e4, 6e4).to(device, dtype)) == 0


@all_dtypes
@pytest.mark.parametrize("global_scale", [None, 1.0, 0.37, 1e-42, 1e30])
def test_finite_values_from_the_whole_range(device, dtype, global_scale):
    values = torch.arange(-(1 << 15), 1 << 15).short().view(dtype)
    values = values[values.isfinite()]
    values = values[:: 1 if device == "cuda" else 7]
    assert_bitwise_match(values[: len(values) // 512 * 512].view(-1, 512).to(device), global_scale)


def test_ties_under_every_scale(device):
    ties = torch.tensor([0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5, 6])
    scales = torch.arange(127, dtype=torch.uint8).view(torch.float8_e4m3fn).float()
    x = (scales[:, None] * torch.cat([ties, -ties])).flatten().to(device, torch.bfloat16)
    codes = nvfp4.unpack_codes(dsv4.quantize_activation_nvfp4(x, 1.0).codes).view(127, 16)
    assert codes[1:].unique(dim=0).tolist() == [[0, 2, 2, 4, 4, 6, 6, 7, 8, 10, 10, 12, 12, 14, 14, 15]]


def test_a_static_scale_counts_clipped_blocks(device):
    x = torch.ones(3, 64, dtype=torch.bfloat16, device=device)
    x[0, 5] = x[0, 6] = x[2, 40] = 2
    assert assert_bitwise_match(x, torch.tensor([1 / 2688], device=device)) == 2


@pytest.mark.parametrize("global_scale", [None, 1.0])
def test_nan_propagates(device, global_scale):
    x = torch.ones(2, 32, dtype=torch.bfloat16, device=device)
    x[0, 3] = torch.nan
    values = nvfp4.dequantize(*dsv4.quantize_activation_nvfp4(x, global_scale))
    assert values.isnan().any(-1).tolist() == [True, False]


@pytest.mark.parametrize("arch", ["sm_80", "sm_100a"])
def test_other_architectures_emulated(arch):
    if not dsv4.runtime.toolchain.get_compiler_version():
        pytest.skip("needs the compiler")
    with dsv4.emulator.emulate(arch):
        assert_bitwise_match(torch.randn(2, 64, generator=torch.Generator().manual_seed(0)).bfloat16())


@pytest.mark.gpu
@all_dtypes
def test_a_prefill_batch(dtype):
    assert_bitwise_match(torch.randn(66000, 1024, device="cuda", dtype=dtype))
