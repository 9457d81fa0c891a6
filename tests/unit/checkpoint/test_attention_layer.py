"""The tensor names and o_a formats that a block loads from."""

import pytest
import torch

import dsv4
from tests.unit.checkpoint.helpers import make_attention_layer, save_shards


def load_block(directory, tensors):
    return dsv4.AttentionBlock.from_checkpoint(save_shards(directory, tensors), 0, max_positions=8)


def test_names_of_save_pretrained(tmp_path):
    assert load_block(tmp_path, make_attention_layer("model.layers.0.attn", "norm")).kv_norm.unique().tolist() == [2]


@pytest.mark.parametrize("duplicate", [{"prefix": "model.layers.0.attn"}, {"kv_norm_name": "norm"}])
def test_a_module_under_two_names_raises(tmp_path, duplicate):
    with pytest.raises(dsv4.CheckpointError, match="same module under the names"):
        load_block(tmp_path, make_attention_layer() | make_attention_layer(**duplicate))


@pytest.mark.parametrize("suffix", ["scale", "weight_scale_inv", "weight_scale"])
@pytest.mark.parametrize("scale_shape", [(1, 4), (1, 16), (16, 1), (1, 1)])
def test_fp8_o_a_is_dequantized(tmp_path, suffix, scale_shape):
    scale = torch.arange(1.0, 1 + scale_shape[0] * scale_shape[1]).view(scale_shape).bfloat16()
    weight = torch.full((16, 512), 2.0).to(torch.float8_e4m3fn)
    tensors = make_attention_layer() | {"layers.0.attn.wo_a.weight": weight, f"layers.0.attn.wo_a.{suffix}": scale}
    expected = 2 * scale.repeat_interleave(16 // scale_shape[0], 0).repeat_interleave(512 // scale_shape[1], 1)
    assert torch.equal(load_block(tmp_path, tensors).o_a[0], expected)
