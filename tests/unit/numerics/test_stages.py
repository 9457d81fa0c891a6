import json
import math

import pytest
import torch
from safetensors.torch import save_file

import dsv4
from dsv4.checkpoint.attention_layer import AttentionLayer
from dsv4.formats import nvfp4
from dsv4.numerics.errors import measure
from dsv4.numerics.stages.layer_comparison import LayerComparison
from dsv4.reference.inputs import Generator
from tests.unit.numerics import faulty_kernels

HIDDEN, RANK, HEADS, GROUPS, O_RANK, VOCAB_SIZE = 128, 64, 4, 2, 32, 50
ATTENTION = "model.layers.1.self_attn"
PROJECTIONS = {
    "q_a_proj": (RANK, HIDDEN),
    "kv_proj": (512, HIDDEN),
    "q_b_proj": (HEADS * 512, RANK),
    "o_b_proj": (HIDDEN, GROUPS * O_RANK),
}
TO_DEEPSEEK = {
    **{"model.": "", "embed_tokens": "embed", "lm_head": "head", "input_layernorm": "attn_norm", "self_attn": "attn"},
    **{"q_a_proj": "wq_a", "q_a_norm": "q_norm", "q_b_proj": "wq_b", "kv_proj": "wkv", "sinks": "attn_sink"},
    **{"o_a_proj": "wo_a", "o_b_proj": "wo_b"},
}


def make_layer_tensors():
    """Return a small layer with transformers' names: NVFP4 projections except o_a, and two outlier channels."""
    generator = Generator("cpu")
    tensors = {
        "model.embed_tokens.weight": generator.sample_normal(VOCAB_SIZE, HIDDEN),
        "model.layers.1.input_layernorm.weight": torch.ones(HIDDEN).index_fill(0, torch.tensor([3, 70]), 40),
        f"{ATTENTION}.q_a_norm.weight": 1 + generator.sample_normal(RANK) / 8,
        f"{ATTENTION}.kv_norm.weight": 1 + generator.sample_normal(512) / 8,
        f"{ATTENTION}.o_a_proj.weight": generator.sample_normal(GROUPS * O_RANK, HEADS * 512 // GROUPS) / 32,
        "model.norm.weight": torch.ones(HIDDEN),
        "lm_head.weight": generator.sample_normal(VOCAB_SIZE, HIDDEN) / 8,
    }
    tensors = {name: tensor.bfloat16() for name, tensor in tensors.items()} | {
        f"{ATTENTION}.sinks": generator.sample_normal(HEADS)
    }
    for i, (name, shape) in enumerate(PROJECTIONS.items()):
        parts = nvfp4.quantize(generator.sample_normal(*shape) * 0.05 * (1 + i))
        tensors |= {
            f"{ATTENTION}.{name}.weight{suffix}": part
            for suffix, part in zip(("", "_scale", "_scale_2"), parts, strict=True)
        }
    return tensors


def save_checkpoint(directory, tensors):
    save_file(tensors, directory / "model.safetensors")
    return directory


def compare_stages(directory, linear=faulty_kernels.Linear, attention=faulty_kernels.correct, **options):
    layer = AttentionLayer(dsv4.Checkpoint(directory), 1)
    return {
        stage.name: stage for stage in LayerComparison(layer, "cpu", linear, attention, **options).run_stages([1, 7, 9])
    }


@pytest.mark.parametrize(
    ("linear", "attention", "expected_failures"),
    [
        (faulty_kernels.Linear, faulty_kernels.correct, []),
        (faulty_kernels.OneScale, faulty_kernels.correct, ["q_a_proj + kv_proj"]),
        (faulty_kernels.Linear, faulty_kernels.doubled, ["attention"]),
    ],
)
def test_error_is_attributed_only_to_its_own_stage(tmp_path, linear, attention, expected_failures):
    stages = compare_stages(save_checkpoint(tmp_path, make_layer_tensors()), linear, attention)
    assert [name for name, stage in stages.items() if stage.failure] == expected_failures
    assert (stages["logits"].accumulated_error > 0.1) == (attention is faulty_kernels.doubled)


def test_warm_up_scale_clips_outlier_blocks(tmp_path):
    scalings = compare_stages(save_checkpoint(tmp_path, make_layer_tensors()))["q_a_proj"].scalings
    assert 0 < scalings["warm-up"].clipped_fraction <= 2 / (HIDDEN / 16)
    assert scalings["per call"].clipped_fraction == 0
    assert scalings["per call"].error < 0.2 < 0.5 < scalings["warm-up"].error


@pytest.mark.parametrize("layer_type", ["sliding_attention", "heavily_compressed_attention"])
def test_the_baseline_is_the_layer_that_transformers_computes(tmp_path, layer_type):
    modeling = pytest.importorskip("transformers.models.deepseek_v4.modeling_deepseek_v4")
    sizes = {"hidden_size": HIDDEN, "q_lora_rank": RANK, "num_attention_heads": HEADS, "o_lora_rank": O_RANK}
    yarn = {"type": "yarn", "factor": 16, "original_max_position_embeddings": 65536, "beta_fast": 32, "beta_slow": 1}
    config = modeling.DeepseekV4Config(
        **sizes, o_groups=GROUPS, num_hidden_layers=2, layer_types=[layer_type] * 2, rope_scaling=yarn
    )
    config._attn_implementation = "eager"
    block, tensors, token_count = modeling.DeepseekV4Attention(config, 1).float(), make_layer_tensors(), 40
    block.compressor = None
    if layer_type != "sliding_attention":
        tensors[f"{ATTENTION}.compressor.position_bias"] = torch.zeros(1)
    state = {name: tensors[f"{ATTENTION}.{name}"] for name in block.state_dict()}
    for name in PROJECTIONS:
        parts = (tensors[f"{ATTENTION}.{name}.weight{suffix}"] for suffix in ("", "_scale", "_scale_2"))
        state[f"{name}.weight"] = nvfp4.dequantize(*parts)
    block.load_state_dict(state)
    x = torch.nn.functional.rms_norm(
        tensors["model.embed_tokens.weight"][None, :token_count].float(), [HIDDEN], eps=1e-6
    )
    x, positions = x * tensors["model.layers.1.input_layernorm.weight"], torch.arange(token_count)[None]
    rope = {block.rope_layer_type: modeling.DeepseekV4RotaryEmbedding(config)(x, positions, block.rope_layer_type)}
    mask = {"sliding_attention": torch.full((1, 1, token_count, token_count), -math.inf).triu(1)}
    expected = block(x, rope, positions, mask)[0][0].detach()

    layer = AttentionLayer(dsv4.Checkpoint(save_checkpoint(tmp_path, tensors)), 1)
    *_, o_b, _ = LayerComparison(layer, "cpu", faulty_kernels.Linear, faulty_kernels.correct, "bf16").run_stages(
        range(token_count)
    )
    assert measure(o_b.output.baseline, expected).worst_row < 0.02


def test_deepseeks_own_names_and_block_fp8_give_the_same_layer(tmp_path):
    tensors, name = make_layer_tensors(), f"{ATTENTION}.o_a_proj"
    codes = (tensors[f"{name}.weight"].float() * 256).to(torch.float8_e4m3fn)
    scales = (torch.arange(8.0)[None] % 3 - 9).exp2()
    tensors[f"{name}.weight"] = (codes.float() * scales.repeat_interleave(128, 1)).bfloat16()
    expected = compare_stages(save_checkpoint(tmp_path, tensors))["logits"].output
    tensors |= {f"{name}.weight": codes, f"{name}.scale": scales.to(torch.float8_e8m0fnu)}
    for old, new in TO_DEEPSEEK.items():
        tensors = {key.replace(old, new): value for key, value in tensors.items()}
    (tmp_path / "native").mkdir()
    stages = compare_stages(save_checkpoint(tmp_path / "native", tensors))
    assert stages["wo_a"].format_name == "FP8"
    torch.testing.assert_close(stages["logits"].output, expected, rtol=0, atol=0)


def test_the_command_ends_with_the_first_stage_that_adds_error(bisect, tmp_path):
    save_checkpoint(tmp_path, make_layer_tensors())
    (tmp_path / "config.json").write_text(json.dumps({"rms_norm_eps": 1e-6}))
    run = bisect(
        "--checkpoint", ".", "--layer", 1, "--impl", f"{faulty_kernels.__file__}:FrozenAtWarmUp", "--tokens", "1, 7"
    )
    assert run.exit_code == 1, run.output
    assert "The MoE is skipped" in run.output
    assert "Cause: frozen activation scale." in run.output
    assert "A fixed warm-up scale would first add error at q_a_proj" in run.output
    assert run.output.endswith("First stage that adds error: q_a_proj, in its kernel.\n")


@pytest.mark.parametrize(
    ("changes", "arguments", "expected_message"),
    [
        ({}, ["--layer", 7], "has no layer 7"),
        ({}, ["--layer", 1, "--tokens", "50"], "each from 0 to 49"),
        ({"model.layers.1.input_layernorm.weight": torch.full((HIDDEN,), math.nan)}, ["--layer", 1], "holds NaN"),
        ({"model.layers.1.input_layernorm.weight": torch.ones(3)}, ["--layer", 1], "has shape [3], but must be [128]"),
    ],
)
def test_invalid_checkpoint_exits_with_a_message(bisect, tmp_path, changes, arguments, expected_message):
    run = bisect("--checkpoint", save_checkpoint(tmp_path, make_layer_tensors() | changes), *arguments)
    assert (run.exit_code, expected_message in run.output) == (125, True), run.output
