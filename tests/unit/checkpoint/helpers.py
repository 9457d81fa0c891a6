import json

import torch
import typer
from safetensors.torch import save_file
from typer.testing import CliRunner

from dsv4.cli.inspect import inspect

SUFFIXES = {
    "modelopt": ("weight", "weight_scale_2", "input_scale"),
    "compressed-tensors": ("weight_packed", "weight_global_scale", "input_global_scale"),
}
INDEX_NAME = "model.safetensors.index.json"


def make_unit_layer(prefix, rows=48, scale=1.0, convention="modelopt", input_scale=None, k=64):
    """Every quantized value and block scale is 1."""
    codes, global_scale, input_name = SUFFIXES[convention]
    power = 1 if convention == "modelopt" else -1
    tensors = {
        codes: torch.full((rows, k // 2), 0x22, dtype=torch.uint8),
        "weight_scale": torch.ones(rows, k // 16).to(torch.float8_e4m3fn),
        global_scale: torch.tensor(scale**power),
        **({input_name: torch.tensor(input_scale**power)} if input_scale else {}),
    }
    return {f"{prefix}.{name}": tensor for name, tensor in tensors.items()}


def make_attention_layer(prefix="layers.0.attn", kv_norm_name="kv_norm"):
    tensors = {"wo_a.weight": torch.ones(16, 512), "attn_sink": torch.zeros(1)}
    tensors |= {"q_norm.weight": torch.ones(64), f"{kv_norm_name}.weight": torch.full((512,), 2.0)}
    for name, (rows, k) in {"wq_a": (64, 64), "wkv": (512, 64), "wq_b": (512, 64), "wo_b": (64, 16)}.items():
        tensors |= make_unit_layer(name, rows, k=k)
    return {f"{prefix}.{name}": tensor for name, tensor in tensors.items()}


def get_shard_name(number, shard_count):
    return f"model-{number:05}-of-{shard_count:05}.safetensors"


def save_shards(directory, *shards):
    """Write one model.safetensors, or several numbered shards and their index."""
    if len(shards) == 1:
        save_file(shards[0], directory / "model.safetensors")
        return directory
    files = {get_shard_name(number, len(shards)): shard for number, shard in enumerate(shards, 1)}
    for file_name, shard in files.items():
        save_file(shard, directory / file_name)
    weight_map = {name: file_name for file_name, shard in files.items() for name in shard}
    (directory / INDEX_NAME).write_text(json.dumps({"weight_map": weight_map}))
    return directory


def run_inspect(*arguments):
    app = typer.Typer()
    app.command()(inspect)
    return CliRunner().invoke(app, list(map(str, arguments)))
