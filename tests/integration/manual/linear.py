from pathlib import Path

import torch
from safetensors.torch import save_file

from dsv4.formats import nvfp4

folder = Path.cwd()
tensors = {
    f"layers.3.ffn.experts.0.{shard}.{name}": tensor
    for shard in ("w1", "w3")
    for name, tensor in zip(
        ("weight", "weight_scale", "weight_scale_2"), nvfp4.quantize(torch.randn(64, 64)), strict=True
    )
}
save_file(tensors, folder / "model.safetensors")
