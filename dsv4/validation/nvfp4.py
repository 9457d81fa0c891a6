"""Checks of NVFP4 tensors from a caller or a checkpoint. `name` identifies the tensor in error messages."""

import torch

from dsv4.formats.checks import raise_if_any
from dsv4.formats.nvfp4 import NVFP4_BLOCK


def describe_value(value: object) -> str:
    """A value's type, and its shape if it is a tensor, for error messages."""
    if isinstance(value, torch.Tensor):
        return f"{str(value.dtype).removeprefix('torch.')} {list(value.shape)}"
    return f"a {type(value).__name__}"


def check_shapes(codes: torch.Tensor, scales: torch.Tensor, codes_name: str, scales_name: str) -> None:
    """Raise unless `codes` and `scales` describe one quantized matrix. Either may be stored as uint8."""
    value_dtypes, scale_dtypes = (torch.uint8, torch.float4_e2m1fn_x2), (torch.uint8, torch.float8_e4m3fn)
    is_matrix = isinstance(codes, torch.Tensor) and codes.ndim == 2 and codes.numel()
    if not is_matrix or codes.dtype not in value_dtypes or codes.shape[1] % (NVFP4_BLOCK // 2):
        raise ValueError(f"{codes_name} is {describe_value(codes)}; it must be uint8 [N, K/2], with K a multiple of 16")
    shape = [codes.shape[0], codes.shape[1] * 2 // NVFP4_BLOCK]
    if not isinstance(scales, torch.Tensor) or scales.dtype not in scale_dtypes or list(scales.shape) != shape:
        raise ValueError(
            f"{scales_name} is {describe_value(scales)}; for a quantized weight of {list(codes.shape)} it must be "
            f"float8_e4m3fn or uint8 {shape}, neither transposed nor swizzled"
        )


def check_scales(scales: torch.Tensor, name: str) -> None:
    scale_bytes = scales.view(torch.uint8)
    raise_if_any(
        scale_bytes >= 0x7F,
        scale_bytes,
        name,
        "an E4M3 scale byte must not be NaN (0x7f) or negative (0x80 and up)",
        "#04x",
    )


def validate_global_scale(value: torch.Tensor | float, name: str, rows: int = 1) -> torch.Tensor:
    """Return `value` as an FP32 scalar or [rows]. Raise unless it is positive and finite."""
    if isinstance(value, int | float):
        value = torch.tensor(float(value), dtype=torch.float32, device="cpu")
    is_float = isinstance(value, torch.Tensor) and value.is_floating_point()
    if not is_float or (value.numel() != 1 and value.shape not in ((rows,), (rows, 1))):
        alternative = f", or one for each of the {rows} output columns" * (rows > 1)
        raise ValueError(f"{name} is {describe_value(value)}; it must be one float{alternative}")
    value = value.detach().float().squeeze()
    raise_if_any(~((value > 0) & value.isfinite()), value, name, "a global scale must be positive and finite")
    return value


def validate_bias(bias: torch.Tensor, name: str, rows: int) -> torch.Tensor:
    if not isinstance(bias, torch.Tensor) or not bias.is_floating_point() or bias.shape != (rows,):
        raise ValueError(
            f"{name} is {describe_value(bias)}; it must be a float tensor of [{rows}], one for each output"
        )
    return bias.detach().float()


def check_activation_format(activations: str) -> None:
    if activations not in ("bf16", "nvfp4"):
        raise ValueError(f"activations is {activations!r}, but must be 'bf16' or 'nvfp4'")
