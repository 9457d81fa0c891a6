import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from dsv4.formats import nvfp4, weight_packing

VALUES = [0, 0.5, 1, 1.5, 2, 3, 4, 6]


def test_ties_round_to_even():
    ties = torch.tensor([0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5])
    assert nvfp4.encode_e2m1(ties).tolist() == [0, 2, 2, 4, 4, 6, 6]
    assert nvfp4.encode_e2m1(-ties).tolist() == [8, 10, 10, 12, 12, 14, 14]
    assert nvfp4.encode_e2m1(ties.nextafter(ties + 1)).tolist() == [1, 2, 3, 4, 5, 6, 7]
    assert nvfp4.encode_e2m1(ties.nextafter(ties - 1)).tolist() == [0, 1, 2, 3, 4, 5, 6]
    assert nvfp4.encode_e2m1(torch.tensor([7, torch.inf, -torch.inf])).tolist() == [7, 7, 15]


def test_the_even_element_is_the_low_nibble():
    values = torch.tensor([[*VALUES, *(-float(value) for value in VALUES)]])
    codes, scales, global_scale = nvfp4.quantize(values * 3, global_scale=2.0)
    assert codes.tolist() == [[0x10, 0x32, 0x54, 0x76, 0x98, 0xBA, 0xDC, 0xFE]]
    assert scales.float().item() == 1.5
    assert torch.equal(nvfp4.dequantize(codes, scales, global_scale), values * 3)


@pytest.mark.parametrize("neighbor", [1e-3, 0.0, 1e-40, 3e38])
def test_zeros_stay_zero_and_scales_finite(neighbor):
    quantized = nvfp4.quantize(torch.tensor([[0.0] * 16 + [neighbor] * 16]))
    assert quantized.scales.float().isfinite().all()
    assert 0 < quantized.global_scale < torch.inf
    values = nvfp4.dequantize(*quantized)
    assert not values[0, :16].any()
    assert values[0, 16].item() == pytest.approx(neighbor, rel=1e-6, abs=2e-41)


def test_swizzled_scales_have_the_tcgen05_layout():
    scales = torch.randint(1, 127, (2, 150, 7), dtype=torch.uint8, generator=torch.Generator().manual_seed(0))
    m, c = torch.arange(150)[:, None], torch.arange(7)
    offsets = (m // 128 * 2 + c // 4) * 512 + m % 32 * 16 + m % 128 // 32 * 4 + c % 4
    swizzled = nvfp4.swizzle_scales(scales)
    assert swizzled.shape == (2, 256 * 8)
    assert torch.equal(swizzled[:, offsets], scales)
    assert swizzled.count_nonzero() == scales.numel()
    assert torch.equal(nvfp4.unswizzle_scales(swizzled, 150, 7), scales)


@settings(max_examples=20, deadline=None, derandomize=True)
@given(st.sampled_from([(), (3,)]), st.integers(1, 200), st.integers(1, 13))
def test_packing_round_trip(experts, rows, groups):
    generator = torch.Generator().manual_seed(rows)
    codes = torch.randint(256, (*experts, rows, groups * 8), dtype=torch.uint8, generator=generator)
    scales = torch.randint(127, (*experts, rows, groups), dtype=torch.uint8, generator=generator)
    packed = weight_packing.pack_weights(codes, scales)
    unpacked_codes, unpacked_scales = weight_packing.unpack_weights(packed, rows, groups * 16)
    assert torch.equal(unpacked_scales.view(torch.uint8), scales)
    assert torch.equal(unpacked_codes, codes * (scales != 0).repeat_interleave(8, -1))
    if experts:
        assert torch.equal(packed[2], weight_packing.pack_weights(codes[2], scales[2]))


@pytest.mark.parametrize("divisor", [64.0, 2.0**-3])
def test_same_bits_as_compressed_tensors(divisor):
    """The divisors are powers of two, so that multiplying by their inverse is the same arithmetic."""
    quantization = pytest.importorskip("compressed_tensors.quantization")
    from compressed_tensors.compressors import NVFP4PackedCompressor
    from compressed_tensors.quantization.utils import calculate_qparams

    generator = torch.Generator().manual_seed(0)
    spread = (torch.rand(256, 1, generator=generator) * 14 - 5).exp2() / divisor
    weight = (torch.randn(256, 1024, generator=generator) * spread).bfloat16().float()
    scheme = quantization.preset_name_to_scheme("NVFP4A16", ["Linear"])
    groups, stored = weight.view(256, -1, 16), torch.tensor([divisor])
    scales, _ = calculate_qparams(groups.amin(-1), groups.amax(-1), scheme.weights, stored)
    layer = {"weight": weight, "weight_scale": scales, "weight_global_scale": stored}
    expected = NVFP4PackedCompressor.compress(layer, scheme)

    actual = nvfp4.quantize(weight, 1 / divisor)
    assert torch.equal(actual.scales.view(torch.uint8), expected["weight_scale"].view(torch.uint8))
    assert torch.equal(actual.codes, expected["weight_packed"])
    decompressed = NVFP4PackedCompressor.decompress(expected, scheme)["weight"]
    assert torch.equal(nvfp4.dequantize(*actual, dtype=decompressed.dtype), decompressed)
