"""Blocks read from checkpoints, against transformers' own DeepseekV4Attention."""

from typing import NamedTuple

import pytest
import torch
from safetensors.torch import load_file, save_file

import dsv4
from dsv4.formats import nvfp4
from dsv4.numerics.blocks import BLOCK_ERROR_LIMIT
from dsv4.numerics.errors import measure
from dsv4.reference.inputs import Generator
from tests.platforms import mark_slow

transformers = pytest.importorskip("transformers")

LAYER_TYPES = ["sliding_attention", "compressed_sparse_attention", "heavily_compressed_attention"]
YARN = {"rope_type": "yarn", "factor": 16.0, "original_max_position_embeddings": 65536}
WINDOW, PAGE, CHUNKS = 6, 4, [14, 1, 1, 1]
"""A prompt and three decode steps, the second of which completes an entry in both compressors."""


class Call(NamedTuple):
    x: torch.Tensor
    out: torch.Tensor
    entries: torch.Tensor | None = None
    visible: torch.Tensor | None = None


def build_small_model():
    config = transformers.DeepseekV4Config(
        **{"vocab_size": 16, "hidden_size": 64, "num_hidden_layers": 3, "layer_types": LAYER_TYPES, "q_lora_rank": 64},
        **{"num_attention_heads": 16, "o_groups": 2, "o_lora_rank": 32, "sliding_window": WINDOW, "rms_norm_eps": 1e-2},
        **{"index_n_heads": 2, "index_topk": 2, "n_routed_experts": 2, "num_experts_per_tok": 1},
        **{"moe_intermediate_size": 8, "mlp_layer_types": ["moe"] * 3, "max_position_embeddings": 1 << 20},
        compress_rates={LAYER_TYPES[1]: 4, LAYER_TYPES[2]: 8},
        rope_parameters=YARN,
    )
    torch.manual_seed(0)
    model, generator, tensors = transformers.DeepseekV4Model(config).eval(), Generator("cpu"), {}
    for name, weight in ((name, weight.data) for name, weight in model.named_parameters() if "self_attn" in name):
        values = generator.sample_normal(*weight.shape)
        weight.copy_(values / weight.shape[1] ** 0.5 if weight.ndim == 2 else 1.5 + values / 4)
        if name.split(".")[3] in ("q_a_proj", "kv_proj", "q_b_proj", "o_b_proj"):
            weight.copy_(nvfp4.dequantize(*(parts := nvfp4.quantize(weight)), torch.float32))
            tensors |= {f"model.{name}{end}": part for end, part in zip(("", "_scale", "_scale_2"), parts, strict=True)}
        else:
            weight.copy_(weight.bfloat16())
            tensors[f"model.{name}"] = weight.clone() if name.endswith("sinks") else weight.bfloat16()
    return model, tensors


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    """The checkpoint's directory, and the input and output of each call of each transformers layer."""
    (model, tensors), directory = build_small_model(), tmp_path_factory.mktemp("model")
    save_file(tensors, directory / "model.safetensors")
    model.config.save_pretrained(directory)
    calls, compressed = [[] for _ in LAYER_TYPES], []
    for layer, record in zip(model.layers, calls, strict=True):
        layer.input_layernorm.register_forward_hook(lambda _, __, x: x.bfloat16().float())
        if compressor := layer.self_attn.compressor:
            compressor.register_forward_hook(lambda _, __, out: compressed.extend([out[0][0, 0].clone(), out[1][0]]))

        def record_call(_, args, kwargs, out, record=record):
            x = args[0] if args else kwargs["hidden_states"]  # depends on the transformers version
            record.append(Call(x[0].bfloat16(), out[0][0], *compressed))
            compressed.clear()

        layer.self_attn.register_forward_hook(record_call, with_kwargs=True)
    cache = None
    with torch.no_grad():
        for part in Generator("cpu", 1).sample_normal(1, sum(CHUNKS), 64).split(CHUNKS, 1):
            cache = model(inputs_embeds=part, cache=cache, use_cache=True).cache
    return directory, calls


def run_steps(block, calls, device):
    """Run `calls` as one request with non-contiguous pages, and concatenate the outputs."""
    cache, table = dsv4.V4Cache.empty(8 * PAGE, PAGE, device), torch.tensor([[5, 0, 7, 2, 3]], device=device).int()
    cache.pages.fill_(0xFF)
    outs = []
    for call, positions in zip(calls, torch.arange(sum(CHUNKS), device=device).split(CHUNKS), strict=False):
        window, compressed = (
            dsv4.Window.of(positions, table, PAGE, torch.zeros_like(positions), block.window_size),
            None,
        )
        if call.entries is not None:
            indices = torch.arange(len(call.entries)).where(call.visible, -1).int().to(device)
            compressed = dsv4.Keys(dsv4.V4Cache.from_rows(call.entries.to(device), 2), indices)
        outs.append(block(call.x.to(device), window, cache, compressed).cpu())
    return torch.cat(outs)


def load_block(directory, layer, block_class=dsv4.AttentionBlock, **options):
    return block_class.from_checkpoint(directory, layer, max_positions=32, **options)


@pytest.mark.parametrize("layer", [mark_slow(0), 1, mark_slow(2)], ids=LAYER_TYPES)
def test_prefill_and_decode_differ_from_transformers_only_by_the_cache(checkpoint, device, layer, monkeypatch):
    (directory, calls), reference = checkpoint, load_block(checkpoint[0], layer, dsv4.reference.AttentionBlock)
    expected_out = torch.cat([call.out for call in calls[layer]])
    actual, quantized = (
        run_steps(load_block(directory, layer, device=device), calls[layer], device),
        run_steps(reference, calls[layer], "cpu"),
    )
    assert measure(actual, quantized).worst_row < BLOCK_ERROR_LIMIT
    assert measure(actual, expected_out).wmape < 1.1 * measure(quantized, expected_out).wmape < 0.05

    # With a cache that stores float64 rows, the only remaining error is the rounding of kv to BF16.
    rows = {}

    def write_rows(cache, slots, values):
        rows.setdefault(cache, torch.zeros(len(cache), 512, dtype=torch.float64))[slots] = values.double()

    monkeypatch.setattr(dsv4.V4Cache, "write", write_rows)
    monkeypatch.setattr(dsv4.V4Cache, "read", lambda cache, slots: rows[cache][slots])
    assert measure(run_steps(reference, calls[layer], "cpu"), expected_out).worst_row < 4e-3


def test_tensor_parallel_ranks_add_up(checkpoint, device):
    directory, calls = checkpoint
    block_class = dsv4.reference.AttentionBlock
    expected = run_steps(load_block(directory, 1, block_class), calls[1], "cpu")
    parts = [
        run_steps(load_block(directory, 1, block_class, rank=rank, world_size=2), calls[1], "cpu") for rank in range(2)
    ]
    torch.testing.assert_close(sum(parts), expected)
    last_rank = load_block(directory, 1, rank=1, world_size=2, device=device)
    assert (
        last_rank.heads == 8
        and measure(run_steps(last_rank, calls[1][:1], device), parts[1][: CHUNKS[0]]).worst_row < BLOCK_ERROR_LIMIT
    )


@pytest.mark.parametrize("compressed", [False, True])
def test_rope_table_matches_transformers_at_the_last_position(checkpoint, compressed):
    config = transformers.DeepseekV4Config.from_pretrained(checkpoint[0])
    embedding = transformers.models.deepseek_v4.modeling_deepseek_v4.DeepseekV4RotaryEmbedding(config)
    expected_out = embedding(torch.zeros(1), torch.tensor([[2**17 - 1]]), "compress" if compressed else "main")
    expected = torch.cat([part.flatten()[::2] for part in expected_out])
    torch.testing.assert_close(dsv4.Rope.v4(compressed).table(2**17)[-1], expected, atol=1e-4, rtol=0)


def rewrite_checkpoint(checkpoint, directory, change):
    tensors = load_file(checkpoint[0] / "model.safetensors")
    change(tensors)
    save_file(tensors, directory / "model.safetensors")
    return directory


ATTENTION = "model.layers.1.self_attn"


@pytest.mark.parametrize(
    ("change", "options", "message"),
    [
        (lambda t: t.pop(f"{ATTENTION}.sinks"), {}, "sinks must hold one number"),
        (lambda t: t.update({f"{ATTENTION}.q_b_proj.weight": torch.ones(8192, 64)}), {}, "not NVFP4"),
        (lambda t: t.update({f"{ATTENTION}.o_a_proj.weight": torch.ones(64, 3000)}), {}, "equal groups"),
        (lambda t: t.update({f"{ATTENTION}.o_a_proj.weight": torch.ones(32, 4096)}), {}, "o_b_proj has 64"),
        (lambda t: t.update({f"{ATTENTION}.kv_norm.weight": torch.ones(448)}), {}, r"must be \[512\]"),
        (len, {"world_size": 4}, "must divide the layer's 2 output groups"),
        (len, {"rank": 1}, "rank is 1"),
    ],
)
def test_invalid_tensors_and_options_raise(checkpoint, tmp_path, change, options, message):
    with pytest.raises(ValueError, match=message):
        load_block(rewrite_checkpoint(checkpoint, tmp_path, change), 1, **options)
