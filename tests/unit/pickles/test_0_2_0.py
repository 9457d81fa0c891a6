"""Objects, state dicts and outputs that 0.2.0 wrote with torch.save. Never regenerate the file."""

import copy
import io
import lzma
from pathlib import Path

import pytest
import torch

import dsv4
from dsv4.numerics.blocks import BLOCK_ERROR_LIMIT
from dsv4.numerics.errors import measure


def load_released(device="cpu"):
    content = lzma.decompress(Path(__file__).with_name("pickles-0.2.0.pt.xz").read_bytes())
    return torch.load(io.BytesIO(content), map_location=device, weights_only=False)


@pytest.mark.parametrize("name", ["AttentionBlock", "reference.AttentionBlock", "Nvfp4Linear", "MlaLayer"])
def test_modules_and_state_dicts_give_the_stored_output(device, name):
    released = load_released(device)
    module, state_dict = released["modules"][name], released["state_dicts"][name]
    arguments = released["x"], released["window"], dsv4.V4Cache.empty(6, 2, device), released["keys"]
    if name == "Nvfp4Linear":
        arguments = arguments[:1]
    elif name == "MlaLayer":
        caches = torch.zeros(2, 64, 576, dtype=torch.bfloat16, device=device).split(512, -1)
        arguments = released["mla_x"], *caches, released["batch"]
    reloaded = copy.deepcopy(module).to_empty(device=device)
    reloaded.load_state_dict(state_dict)
    assert reloaded.state_dict().keys() == state_dict.keys()
    for key, tensor in reloaded.state_dict().items():
        assert torch.equal(tensor.float(), state_dict[key].float()), key
    assert measure(module(*arguments).detach(), released["outputs"][name]).worst_row < BLOCK_ERROR_LIMIT


def test_a_block_keeps_its_options():
    block = load_released()["modules"]["AttentionBlock"]
    assert (block.rope, block.eps, block.max_positions, block.heads) == (dsv4.Rope.v4(True), 1e-3, 8, 1)
    assert (block.has_compressor, block.window_size) == (True, 128)


@pytest.mark.parametrize("name", ["V4Cache", "SplitFp8Cache", "Bf16Cache", "V32Cache"])
def test_caches_keep_their_rows(name):
    cache = load_released()["caches"][name]
    assert type(cache) is getattr(dsv4, name)
    rows = cache.read(torch.arange(2)).float()
    torch.testing.assert_close(rows, torch.tensor([[2.0], [4.0]]).expand_as(rows))


def test_keys_window_rope_and_batch():
    released = load_released()
    out, _ = dsv4.reference.sparse_attention(torch.zeros(1, 1, 512), [released["keys"]])
    assert out.unique().tolist() == [3]
    assert isinstance(released["window"], dsv4.Window)
    assert [tensor.tolist() for tensor in released["window"]] == [[5], [5], [[5, 4, 1]], [3]]
    assert released["rope"] == dsv4.Rope(500, 4, 99, 16, 2)
    assert isinstance(released["batch"], dsv4.MlaBatch) and released["batch"].positions.tolist() == [0, 0, 1, 2]
