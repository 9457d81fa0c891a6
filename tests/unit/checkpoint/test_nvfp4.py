import json

import pytest
import torch
from safetensors.torch import save_file

from dsv4 import Checkpoint, CheckpointError, Nvfp4Linear, reference
from dsv4.formats import nvfp4
from tests.unit.checkpoint.helpers import SUFFIXES, get_shard_name, make_unit_layer, run_inspect, save_shards

conventions = pytest.mark.parametrize("convention", SUFFIXES)


@conventions
def test_fused_shards_keep_their_own_global_scales(tmp_path, device, convention):
    save_shards(tmp_path, make_unit_layer("a", 48, 1.0, convention), make_unit_layer("b", 16, 0.1, convention))
    layer = Nvfp4Linear.from_checkpoint(tmp_path, "a", "b", device=device)
    out = layer(torch.full((1, 64), 6, dtype=torch.bfloat16, device=device))
    assert torch.equal(out.cpu(), torch.tensor([[384] * 48 + [38.4] * 16]).bfloat16())
    exact = reference.Nvfp4Linear.from_checkpoint(tmp_path, "a", "b")(torch.full((64,), 6.0))
    assert exact[[0, -1]].tolist() == pytest.approx([384, 38.4])


@conventions
@pytest.mark.parametrize("shape", [(), (1,), (1, 1)])
@pytest.mark.parametrize("scale_type", [torch.uint8, torch.float8_e4m3fn])
def test_every_way_of_storing_scales_loads_alike(tmp_path, convention, shape, scale_type):
    tensors = make_unit_layer("a", scale=0.25, convention=convention, input_scale=0.5)
    tensors = {name: value if value.ndim else value.view(shape) for name, value in tensors.items()}
    tensors["a.weight_scale"] = tensors["a.weight_scale"].view(scale_type)
    layer = Nvfp4Linear.from_checkpoint(
        save_shards(tmp_path, tensors), "a", activations="nvfp4", static_input_scale=True
    )
    *weight, input_scale = layer.state_dict().values()
    assert torch.equal(nvfp4.dequantize(*weight), torch.full((48, 64), 0.25))
    assert input_scale == 0.5


@pytest.mark.parametrize("kind", [Nvfp4Linear, reference.Nvfp4Linear])
def test_fp4_tensor_cores_follow_the_checkpoint(tmp_path, monkeypatch, kind):
    save_shards(tmp_path, make_unit_layer("calibrated", input_scale=0.5) | make_unit_layer("plain"))
    assert kind.from_checkpoint(tmp_path, "calibrated").activations == "bf16"
    monkeypatch.setattr("dsv4.checkpoint.nvfp4._has_fp4_kernel", lambda device: True)
    layer = kind.from_checkpoint(tmp_path, "calibrated")
    assert (layer.activations, layer.input_scale) == ("nvfp4", None)
    assert kind.from_checkpoint(tmp_path, "plain").activations == "bf16"
    assert kind.from_checkpoint(tmp_path, "calibrated", backend="sm80").activations == "bf16"


def test_calibrated_scale_and_quantized_activations_are_opt_in(tmp_path):
    save_shards(
        tmp_path,
        make_unit_layer("a", input_scale=0.5) | make_unit_layer("b", input_scale=2.0) | make_unit_layer("plain"),
    )
    assert Nvfp4Linear.from_checkpoint(tmp_path, "plain").activations == "bf16"
    assert Nvfp4Linear.from_checkpoint(tmp_path, "a", activations="nvfp4").input_scale is None
    static = {"activations": "nvfp4", "static_input_scale": True}
    assert Nvfp4Linear.from_checkpoint(tmp_path, "a", "b", **static).input_scale == 2
    with pytest.raises(CheckpointError, match="no calibrated input scale"):
        Nvfp4Linear.from_checkpoint(tmp_path, "plain", **static)


def test_a_state_dict_is_a_checkpoint(tmp_path):
    save_shards(
        tmp_path, make_unit_layer("a") | make_unit_layer("b", 16, 0.1) | {"b.bias": torch.arange(16).bfloat16()}
    )
    saved = Nvfp4Linear.from_checkpoint(tmp_path, "a", "b").state_dict(prefix="fused.")
    save_file(saved, tmp_path / "again.safetensors")
    layer = Nvfp4Linear.from_checkpoint(tmp_path / "again.safetensors", "fused")
    assert torch.equal(layer.global_scale, torch.tensor([1.0] * 48 + [0.1] * 16))
    assert layer.bias.tolist() == [0] * 48 + list(range(16))


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_an_index_saved_by_an_editor_still_loads(tmp_path, encoding):
    index = save_shards(tmp_path, make_unit_layer("a"), make_unit_layer("b")) / "model.safetensors.index.json"
    index.write_text(index.read_text() + "\r\n", encoding=encoding)
    (tmp_path / "._model.safetensors.index.json").write_bytes(b"\0\5\26\7")
    assert Nvfp4Linear.from_checkpoint(tmp_path, "a", "b").out_features == 96


def test_an_index_is_parsed_once_until_it_changes(tmp_path, monkeypatch):
    parsed, loads = [], json.loads
    monkeypatch.setattr(json, "loads", lambda text, **options: parsed.append(text) or loads(text, **options))
    for first, second in "ab", "ba":
        save_shards(tmp_path, make_unit_layer(first), make_unit_layer(second))
        for _ in range(3):
            assert Checkpoint(tmp_path).files.pop(f"{first}.weight").name == get_shard_name(1, 2)
    assert len(parsed) == 2


def make_scales(byte):
    scales = torch.full((48, 4), 0x38, dtype=torch.uint8)
    scales[3, 1] = byte
    return scales


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"weight_scale": make_scales(0x7F)}, r"a\.weight_scale in .*model\.safetensors has 0x7f at \[3, 1\].*NaN"),
        (
            {"weight_scale": make_scales(0xB8)},
            r"a\.weight_scale in .*model\.safetensors has 0xb8 at \[3, 1\].*negative",
        ),
        ({"weight_scale": make_scales(1).T.contiguous()}, r"a\.weight_scale in .* is uint8 \[4, 48\].*\[48, 4\]"),
        ({"weight_scale_2": torch.tensor(0.0)}, r"a\.weight_scale_2 in .*model\.safetensors has 0\.0"),
        ({"weight_scale_2": torch.tensor(torch.nan)}, r"a\.weight_scale_2 in .* has nan"),
        ({"weight_scale_2": torch.ones(2)}, r"a\.weight_scale_2 in .* is float32 \[2\]"),
        ({"weight_scale_2": None}, r"a\.weight_scale_2 is missing.*model\.safetensors"),
        ({"weight_scale": None}, r"a\.weight_scale is missing.*model\.safetensors"),
        ({"weight": None}, r"a\.weight is missing.*model\.safetensors"),
        ({"input_scale": torch.tensor(-1.0)}, r"a\.input_scale in .* has -1"),
        ({"bias": torch.ones(3)}, r"a\.bias in .* is float32 \[3\]"),
        ({"pre_quant_scale": torch.ones(64)}, r"a\.pre_quant_scale in .* cannot apply"),
    ],
)
def test_a_bad_layer_is_rejected_and_reported(tmp_path, changes, message):
    tensors = make_unit_layer("a") | {f"a.{name}": value for name, value in changes.items()}
    save_shards(tmp_path, {name: value for name, value in tensors.items() if value is not None})
    with pytest.raises(CheckpointError, match=message) as error:
        Nvfp4Linear.from_checkpoint(tmp_path, "a")
    result = run_inspect(tmp_path)
    assert result.exit_code == 1
    assert str(error.value) in result.output


@pytest.mark.parametrize(
    ("tensors", "kind"),
    [
        ({"a.weight": torch.ones(4, 64).bfloat16()}, "unquantized"),
        ({"a.weight": torch.ones(4, 64).to(torch.float8_e4m3fn), "a.scale": torch.ones(1, 1)}, "FP8"),
        ({"a.weight": torch.ones(4, 32).char(), "a.scale": torch.ones(4, 2).to(torch.float8_e8m0fnu)}, "MXFP4"),
        ({"a.weight": torch.ones(4, 32).byte().view(torch.float4_e2m1fn_x2), "a.scale": torch.ones(4, 2)}, "MXFP4"),
        ({"a.weight_packed": torch.ones(4, 8).int(), "a.weight_scale": torch.ones(4, 1)}, "integer-quantized"),
    ],
)
def test_other_formats_are_named(tmp_path, tensors, kind):
    with pytest.raises(CheckpointError, match=f"a in .* is {kind} .*not NVFP4"):
        Nvfp4Linear.from_checkpoint(save_shards(tmp_path, tensors), "a")
    assert f"a  {kind}" in run_inspect(tmp_path).output


@pytest.mark.parametrize(
    ("corrupt", "message"),
    [
        (lambda data: data[:-5], r"truncated: it ends at byte \d+ of \d+, inside tensor a\.weight"),
        (lambda data: data[:30], "truncated: it ends at byte 30, inside its header"),
        (lambda data: b"", "truncated: it ends at byte 0"),
        (lambda data: b"version https://git-lfs.github.com/spec/v1\n", "a Git LFS pointer"),
        (lambda data: b"<html>Not found</html>", "not a safetensors file"),
    ],
)
def test_a_corrupt_file_is_named(tmp_path, corrupt, message):
    file = save_shards(tmp_path, make_unit_layer("a")) / "model.safetensors"
    file.write_bytes(corrupt(file.read_bytes()))
    with pytest.raises(CheckpointError, match=rf"model\.safetensors is {message}"):
        Nvfp4Linear.from_checkpoint(tmp_path, "a")
    assert run_inspect(tmp_path).exit_code == 1


def test_wrong_requests_are_rejected(tmp_path):
    with pytest.raises(CheckpointError, match=r"holds no \.safetensors"):
        Nvfp4Linear.from_checkpoint(tmp_path, "a")
    save_shards(tmp_path, make_unit_layer("attn.wq_a") | make_unit_layer("wide", k=128))
    with pytest.raises(CheckpointError, match=r"no tensor attn\.wqa\.weight.*closest layers are attn\.wq_a"):
        Nvfp4Linear.from_checkpoint(tmp_path, "attn.wqa")
    with pytest.raises(CheckpointError, match=r"attn\.wq_a has 64, wide has 128"):
        Nvfp4Linear.from_checkpoint(tmp_path, "attn.wq_a", "wide")
    save_file(make_unit_layer("wide"), tmp_path / "old.safetensors")
    with pytest.raises(CheckpointError, match="is in both"):
        Nvfp4Linear.from_checkpoint(tmp_path, "wide")


def test_rotated_weights_are_rejected(tmp_path):
    config = {"quantization_config": {"transform_config": {"config_groups": {"u": {"type": "hadamard"}}}}}
    (save_shards(tmp_path, make_unit_layer("a")) / "config.json").write_text(json.dumps(config))
    with pytest.raises(CheckpointError, match="transform_config"):
        Nvfp4Linear.from_checkpoint(tmp_path, "a")


def test_inspect_lists_layers_and_suspects(tmp_path):
    inverted = make_unit_layer("[red]\x1b[2J", scale=2688.0)
    inverted["[red]\x1b[2J.weight_scale"] = make_scales(0x7E)
    shards = (
        make_unit_layer("ffn.w1", input_scale=1.0),
        make_unit_layer("ffn.w3", 16, 0.5, "compressed-tensors"),
        inverted,
    )
    result = run_inspect(save_shards(tmp_path, *shards))
    assert result.exit_code == 0
    assert "NVFP4, ModelOpt, 48 x 64, calibrated input scale" in result.output
    assert "NVFP4, compressed-tensors, 16 x 64, weight-only" in result.output
    assert "suspect: ffn.w1: its global scale differs from w3's" in result.output
    assert r"suspect: [red]\x1b[2J: weights reach the thousands" in result.output


def test_inspect_groups_the_experts_of_a_large_model(tmp_path):
    save_shards(
        tmp_path, {name: value for i in range(301) for name, value in make_unit_layer(f"experts.{i}.w2").items()}
    )
    assert run_inspect(tmp_path).output.splitlines()[0].startswith("experts.*.w2 (301)  NVFP4")
    assert "experts.300.w2" in run_inspect(tmp_path, "--all").output


@pytest.mark.parametrize(("convention", "value"), [("modelopt", 0), ("compressed-tensors", torch.inf)])
def test_an_input_scale_from_amax_zero_means_uncalibrated(tmp_path, convention, value):
    tensors = make_unit_layer("a", convention=convention) | {f"a.{SUFFIXES[convention][2]}": torch.tensor(float(value))}
    layer = reference.Nvfp4Linear.from_checkpoint(save_shards(tmp_path, tensors), "a")
    assert layer(torch.ones(64)).unique().tolist() == [64] and "weight-only" in run_inspect(tmp_path).output
    with pytest.raises(CheckpointError, match="no calibrated input scale"):
        Nvfp4Linear.from_checkpoint(tmp_path, "a", activations="nvfp4", static_input_scale=True)


@pytest.mark.parametrize("scale_shape", [(), (3,), (3, 2), (3, 1, 1)])
def test_inspect_checks_each_stacked_expert(tmp_path, scale_shape):
    tensors = {name: torch.stack([value] * 3) for name, value in make_unit_layer("moe", input_scale=0.5).items()}
    tensors["moe.weight_scale_2"] = torch.ones(scale_shape)
    result = run_inspect(save_shards(tmp_path, tensors))
    assert result.exit_code == 0 and "moe  NVFP4, ModelOpt, 3 experts of 48 x 64, calibrated" in result.output
    tensors["moe.weight_scale"][2, 0, 0] = torch.nan
    result = run_inspect(save_shards(tmp_path, tensors))
    assert result.exit_code == 1 and "expert 2 of moe.weight_scale" in result.output
