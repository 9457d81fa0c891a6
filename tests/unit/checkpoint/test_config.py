"""Every supported spelling in config.json gives the same block, and anything else raises."""

import json
from pathlib import Path

import pytest
import torch

import dsv4
from dsv4 import Rope
from tests.unit.checkpoint.helpers import make_attention_layer, run_inspect, save_shards

THETAS = {"rope_theta": 500, "compress_rope_theta": 900}
YARN = {"factor": 4, "original_max_position_embeddings": 99, "beta_fast": 8, "beta_slow": 2}
DEEPSEEK = THETAS | {"rope_factor": 4, "original_seq_len": 99, "beta_fast": 8, "beta_slow": 2, "rope_head_dim": 64}
FLAT = THETAS | {"rope_scaling": YARN | {"type": "yarn"}}
SECTIONS = {
    "main": {"rope_type": "default", "rope_theta": 500, "partial_rotary_factor": 0.125},
    "compress": YARN | {"rope_type": "yarn", "rope_theta": 900, "attention_factor": 1.0},
}
SCALED, UNSCALED, V4 = [Rope(500), Rope(900, 4, 99, 8, 2)], [Rope(500), Rope(900)], [Rope(10000), Rope(160000, 16)]


@pytest.fixture
def config_path(tmp_path):
    tensors = make_attention_layer() | make_attention_layer("layers.1.attn")
    return save_shards(tmp_path, tensors | {"layers.1.attn.compressor.ape": torch.ones(1)}) / "config.json"


def load_block(config_path, layer_index=1):
    return dsv4.AttentionBlock.from_checkpoint(config_path.parent, layer_index, max_positions=8)


@pytest.mark.parametrize(
    ("config", "expected"),
    [
        (None, V4),
        ({"model_type": "deepseek_ref", "hc_eps": 1, "properties": 1, "vision_config": {"rope_theta": 7}}, V4),
        ({"compress_ratios": [4, 128]}, [V4[1], V4[1]]),
        (DEEPSEEK, SCALED),
        (FLAT, SCALED),
        (FLAT | DEEPSEEK, SCALED),
        ({"text_config": FLAT}, SCALED),
        ({"rope_parameters": SECTIONS}, SCALED),
        (THETAS | {"rope_scaling": None, "rope_parameters": SECTIONS | {"rope_type": "default"}}, SCALED),
        ({"compress_rope_theta": 900, "rope_parameters": YARN | {"rope_type": "yarn", "rope_theta": 500}}, SCALED),
        (THETAS | {"rope_parameters": YARN | {"rope_type": "deepseek_yarn", "rope_theta": 900, "mscale": 0}}, SCALED),
        (THETAS, UNSCALED),
        (DEEPSEEK | {"original_seq_len": 0}, UNSCALED),
    ],
)
def test_rope_follows_the_config(config_path, config, expected):
    if config is not None:
        config_path.write_text(json.dumps(config))
    blocks = [load_block(config_path, layer_index) for layer_index in range(2)]
    assert [block.rope for block in blocks] == expected
    assert [block.has_compressor for block in blocks] == [expected[0] == V4[1], True]


@pytest.mark.parametrize(("eps_key", "window_key"), [("rms_norm_eps", "sliding_window"), ("norm_eps", "window_size")])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be"])
def test_keys_and_encodings_give_the_same_block(config_path, eps_key, window_key, encoding):
    text = json.dumps(DEEPSEEK | {eps_key: 1e-3, window_key: 6}, indent=2)
    config_path.write_text(text, encoding=encoding, newline="\r\n")
    block = load_block(config_path)
    assert (block.rope, block.eps, block.window_size) == (SCALED[1], 1e-3, 6)


@pytest.mark.parametrize(
    ("config", "message"),
    [
        (FLAT | {"rope_factor": 5}, "conflicting.*factor = 4 and rope_factor = 5"),
        (FLAT | {"original_seq_len": 0}, "conflicting.*original_seq_len = 0"),
        (FLAT | {"rope_parameters": {"rope_type": "default"}}, "conflicting.*rope_type"),
        ({"rope_theta": 7, "rope_parameters": SECTIONS}, "conflicting.*rope_theta = 7"),
        ({"norm_eps": 1e-5, "rms_norm_eps": 1e-6}, "conflicting.*norm_eps"),
        ({"window_size": 64, "sliding_window": 128}, "conflicting.*window_size"),
        ({"compress_ratios": [0, 4], "layer_types": ["sliding_attention"] * 2}, "conflicting.*compress_ratios"),
        ({"compress_ratios": [0, 0]}, "window-only, but .*compressor has tensors"),
        ({"compress_ratios": [0]}, "an entry for layer 1"),
        ({"compress_ratios": [0, "0"]}, r"compress_ratios\[1\] = '0'"),
        ({"layer_types": ["sliding_attention", "Sliding_Attention"]}, r"layer_types\[1\]"),
        ({"rope_scale": 16}, "unknown.*rope_scale"),
        ({"yarn": {"factor": 16}}, r"unknown.*yarn\.factor"),
        ({"qk_norm_eps": 1e-3}, "unknown.*qk_norm_eps"),
        ({"rope_scaling": YARN | {"type": "yarn", "low_freq_factor": 1}}, "unknown.*low_freq_factor"),
        ({"rope_parameters": {"sliding_attention": SECTIONS["main"]}}, "unknown.*sliding_attention"),
        ({"rope_parameters": {"main": SECTIONS["main"]}}, "only one of the RoPE sections"),
        ({"rope_scaling": {"type": "llama3"}}, "only V4's plain YaRN"),
        ({"rope_scaling": "yarn"}, "expected a JSON object"),
        ({"rope_scaling": {"factor": 16}}, '"rope_type": "yarn"'),
        ({"rope_factor": 16}, "original_seq_len beside it"),
        ({"original_seq_len": 99}, "neither factor nor rope_factor"),
        ({"rope_scaling": YARN | {"type": "yarn", "attention_factor": 1.3}}, "attention_factor = 1.3"),
        ({"rope_head_dim": 32}, "rope_head_dim = 32; expected 64"),
        ({"rope_theta": 1}, "above 1"),
        ({"rms_norm_eps": True}, "rms_norm_eps = True"),
        ({"norm_eps": "small"}, "norm_eps = 'small'"),
        ({"model_type": "deepseek_v41"}, "model_type"),
        ({"kv_source_layers": [2]}, r"V4\.1"),
    ],
)
def test_an_invalid_setting_raises(config_path, config, message):
    config_path.write_text(json.dumps(config))
    with pytest.raises(dsv4.CheckpointError, match=message):
        load_block(config_path)


@pytest.mark.parametrize(
    ("create", "message"),
    [
        (lambda path: path.symlink_to("../blobs/missing"), "a dangling symlink"),
        (Path.mkdir, "a directory"),
        (Path.touch, "is empty"),
        (lambda path: path.write_text("version https://git-lfs.github.com/spec/v1\n"), "a Git LFS pointer"),
        (lambda path: path.write_text("[]"), "expected a JSON object"),
        (lambda path: path.write_text('{"rope_theta": 1'), "not valid JSON"),
        (lambda path: path.write_text('{"rope_theta": 5, "rope_theta": 6}'), "duplicate key 'rope_theta'"),
    ],
)
def test_an_unreadable_config_raises(config_path, create, message):
    create(config_path)
    with pytest.raises(dsv4.CheckpointError, match=message):
        load_block(config_path)
    with pytest.raises(dsv4.CheckpointError, match=message):
        dsv4.Nvfp4Linear.from_checkpoint(config_path.parent, "layers.0.attn.wkv")
    result = run_inspect(config_path.parent)
    assert result.exit_code == 1 and message in result.output


def test_a_permission_error_is_named(config_path, monkeypatch):
    def raise_permission_error(*_):
        raise PermissionError(13, "Permission denied")

    config_path.write_text("{}")
    checkpoint = dsv4.Checkpoint(config_path.parent)
    monkeypatch.setattr(Path, "open", raise_permission_error)
    with pytest.raises(dsv4.CheckpointError, match=r"config\.json is unreadable: Permission denied"):
        dsv4.AttentionBlock.from_checkpoint(checkpoint, 0)


@pytest.mark.parametrize(("model_type", "exit_code"), [("deepseek_v4", 1), ("llama", 0)])
def test_inspect_checks_rope_only_for_v4(config_path, model_type, exit_code):
    config_path.write_text(json.dumps({"model_type": model_type, "rope_scaling": {"type": "llama3"}}))
    assert run_inspect(config_path.parent).exit_code == exit_code
