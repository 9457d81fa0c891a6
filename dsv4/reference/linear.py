"""NVFP4 linears in plain PyTorch, on any device."""

import torch

from dsv4.checkpoint.nvfp4 import CheckpointMixin
from dsv4.formats import nvfp4
from dsv4.formats.fixed_dtype import FixedDtypeModule
from dsv4.validation.nvfp4 import check_activation_format


def quantize_activation_nvfp4(
    x: torch.Tensor, global_scale: torch.Tensor | float | None = None, clipped: torch.Tensor | None = None
) -> nvfp4.Nvfp4Tensor:
    """`dsv4.quantize_activation_nvfp4` on any device, bit for bit."""
    if global_scale is None:
        token_scales = nvfp4.compute_global_scale(x.abs().amax(-1))
    else:
        token_scales = torch.as_tensor(global_scale, dtype=torch.float32, device=x.device).reshape(())
        token_scales = token_scales.expand(x.shape[:-1]).clone()
    quantized = nvfp4.quantize(x, token_scales)
    if clipped is not None:
        clipped += (nvfp4.compute_unclamped_scales(x, token_scales) > nvfp4.CLIPPING_SCALE).sum()
    return quantized


class Nvfp4Linear(CheckpointMixin, FixedDtypeModule):
    """Holds the exactly dequantized weights and computes in float64."""

    weight: torch.Tensor
    bias: torch.Tensor | None

    def __init__(
        self,
        weight: torch.Tensor,
        weight_scale: torch.Tensor,
        global_scale: torch.Tensor | float,
        bias: torch.Tensor | None = None,
        activations: str = "bf16",
        input_scale: torch.Tensor | float | None = None,
        batch_invariant: bool = False,
        backend: str | None = None,
    ) -> None:
        super().__init__()
        check_activation_format(activations)
        global_scale = torch.as_tensor(global_scale, dtype=torch.float32).flatten()
        dequantized = nvfp4.dequantize(
            weight.view(torch.uint8), weight_scale.to(weight.device), global_scale, torch.float64
        )
        self.register_buffer("weight", dequantized)
        self.register_buffer("bias", None if bias is None else bias.to(self.weight))
        self.out_features, self.in_features = dequantized.shape
        self.activations, self.input_scale = activations, input_scale

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        if self.activations == "nvfp4":
            x = nvfp4.dequantize(*quantize_activation_nvfp4(x, self.input_scale), dtype=torch.float64)
        return torch.nn.functional.linear(x.double(), self.weight, self.bias)
