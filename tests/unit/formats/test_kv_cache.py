import struct

import pytest
import torch

from dsv4 import SplitFp8Cache, V4Cache
from dsv4.numerics.errors import compute_row_errors
from dsv4.reference.inputs import Generator


@pytest.mark.parametrize(("page_size", "stride"), [(64, 37440), (2, 1728)])
def test_pages_are_padded_as_in_vllm(page_size, stride):
    assert V4Cache.empty(200, page_size).pages.stride() == (stride, 584, 1)


def test_bytes_of_a_written_row():
    row = torch.zeros(512)
    row[0], row[1], row[64], row[128], row[448] = 448, -1, 450, 1.0625, 1.5
    cache = V4Cache.empty(8, page_size=4)
    cache.write(torch.tensor([-1, 6]), torch.stack([torch.ones(512), row]))
    page = bytes(cache.pages[1].flatten().tolist())
    values, scales = page[2 * 576 : 3 * 576], page[4 * 576 + 2 * 8 :][:8]
    assert list(scales) == [127, 128, 119, 105, 105, 105, 105, 0]
    assert (values[0], values[1], values[64]) == (0x7E, 0xB8, 0x76)  # 448, -1, and 225 rounded to 224
    assert values[128] == 0x78  # 272 is halfway between 256 and 288, and rounds to the even mantissa
    assert values[448:450] == struct.pack("<f", 1.5)[2:]
    assert not cache.pages[0].any()


def test_every_amax_gets_the_smallest_scale_that_avoids_overflow():
    amax = torch.arange(0x38D2, 0x7F80, dtype=torch.int16).view(torch.bfloat16)
    _, scales = V4Cache.from_rows(amax[:, None].expand(-1, 512), len(amax)).split_regions()
    max_representable = 448 * (scales[0, :, 0].double() - 127).exp2()
    assert ((max_representable / 2 < amax) & (amax <= max_representable)).all()


@pytest.mark.parametrize("cache_class", [V4Cache, SplitFp8Cache])
def test_round_trip(cache_class):
    rows = Generator("cpu").make_rows(100)
    dequantized = cache_class.from_rows(rows).read(torch.arange(100))
    assert torch.equal(dequantized[:, 448:], rows[:, 448:].double())
    assert compute_row_errors(dequantized, rows).max() < 2**-4


def test_flashmla_shaped_pages_are_viewed_in_place():
    pages = V4Cache.from_rows(Generator("cpu").make_rows(128)).pages
    viewed = V4Cache(pages[:, :, None].view(torch.float8_e4m3fn)).pages
    assert (viewed.data_ptr(), viewed.stride(), viewed.dtype) == (pages.data_ptr(), pages.stride(), torch.uint8)


def test_writing_past_the_end_writes_nothing():
    cache = V4Cache.empty(64)
    with pytest.raises(ValueError, match="slots holds 64"):
        cache.write(torch.tensor([0, 64]), torch.ones(2, 512))
    assert not cache.pages.any()
