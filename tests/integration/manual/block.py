from pathlib import Path

import torch
from safetensors.torch import save_file

from dsv4.formats import nvfp4

folder = Path()
tensors = {"q_a_norm.weight": torch.ones(64), "kv_norm.weight": torch.ones(512), "sinks": torch.zeros(8)}
tensors["o_a_proj.weight"] = torch.randn(32, 4096).bfloat16()
for name, shape in {"q_a": (64, 64), "kv": (512, 64), "q_b": (4096, 64), "o_b": (64, 32)}.items():
    names = (f"{name}_proj.weight{end}" for end in ("", "_scale", "_scale_2"))
    tensors |= dict(zip(names, nvfp4.quantize(torch.randn(shape)), strict=True))
save_file({f"model.layers.0.self_attn.{name}": value for name, value in tensors.items()}, folder / "model.safetensors")
(folder / "config.json").write_text('{"max_position_embeddings": 4096}')
