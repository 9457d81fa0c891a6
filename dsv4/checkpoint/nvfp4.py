"""Reads NVFP4 linear layers as ModelOpt and compressed-tensors store them."""

import difflib
import math
import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Self

import torch

from dsv4.checkpoint.files import CheckpointError
from dsv4.checkpoint.reader import Checkpoint, open_checkpoint
from dsv4.formats.nvfp4 import FP4_CAPABILITIES
from dsv4.validation.nvfp4 import check_scales, check_shapes, validate_bias, validate_global_scale


@dataclass(frozen=True)
class Convention:
    """A quantization tool's tensor name suffixes, and whether its global scales are divisors."""

    name: str
    codes: str
    global_scale: str
    input_scale: str
    is_divisor: bool


MODELOPT = Convention("ModelOpt", "weight", "weight_scale_2", "input_scale", is_divisor=False)
COMPRESSED_TENSORS = Convention(
    "compressed-tensors", "weight_packed", "weight_global_scale", "input_global_scale", is_divisor=True
)
CONVENTIONS = (COMPRESSED_TENSORS, MODELOPT)
SCALES = "weight_scale"

# These tensors change what a layer computes, so ignoring one would give a silently wrong result.
_UNSUPPORTED = ("pre_quant_scale", "svdquant_lora_a", "svdquant_lora_b", "weight_g_idx", "weight_zero_point")


class StoredLinear(NamedTuple):
    """One layer's tensors, independent of the convention. Both global scales are multipliers."""

    weight: torch.Tensor
    weight_scale: torch.Tensor
    global_scale: torch.Tensor
    bias: torch.Tensor | None
    input_scale: torch.Tensor | None


def join_name(prefix: str, suffix: str) -> str:
    return f"{prefix}.{suffix}" if prefix else suffix


def list_layer_prefixes(checkpoint: Checkpoint) -> list[str]:
    """Return every prefix that has a weight, or a scale that needs one."""
    suffixes = {SCALES, *(suffix for c in CONVENTIONS for suffix in (c.codes, c.global_scale))}
    split_names = (name.rpartition(".") for name in checkpoint.files)
    return list(dict.fromkeys(prefix for prefix, _, suffix in split_names if suffix in suffixes))


def detect_format(checkpoint: Checkpoint, prefix: str) -> Convention | str:
    """Return a layer's NVFP4 convention, or the description of its other format. Reads headers only."""

    def has_suffix(suffix: str) -> bool:
        return checkpoint.has_tensor(join_name(prefix, suffix))

    convention = next((c for c in CONVENTIONS if has_suffix(c.codes)), None)
    if convention is None:
        if scale_convention := next((c for c in CONVENTIONS if has_suffix(c.global_scale)), None):
            return scale_convention
        matches = difflib.get_close_matches(prefix, list_layer_prefixes(checkpoint))
        hint = f"; the closest layers are {', '.join(matches)}" if matches else "; `dsv4 inspect` lists its layers"
        raise CheckpointError(f"{checkpoint.path} has no tensor {join_name(prefix, 'weight')} or weight_packed{hint}")
    dtype, shape = checkpoint.read_header(join_name(prefix, convention.codes))
    if dtype.startswith("F8"):
        return f"FP8 ({dtype})"
    if dtype in ("BF16", "F16", "F32", "F64"):
        return f"unquantized ({dtype})"
    if not has_suffix(convention.global_scale):
        scale_shapes = [checkpoint.read_header(join_name(prefix, x)).shape for x in (SCALES, "scale") if has_suffix(x)]
        # An F4 header counts values, and a byte holds two.
        elements_per_scale = {"U8": 16, "I8": 16, "F4": 32}.get(dtype)
        if elements_per_scale and shape and [*shape[:-1], shape[-1] / elements_per_scale] in scale_shapes:
            return "MXFP4 (a scale for each 32 values)"
        if dtype not in ("U8", "F4"):
            return f"integer-quantized ({dtype})"
    return convention


def _convert_to_multiplier(scale: torch.Tensor, label: str, convention: Convention, row_count: int = 1) -> torch.Tensor:
    scale = validate_global_scale(scale, label, row_count)
    return validate_global_scale(1 / scale, f"1 / {label}", row_count) if convention.is_divisor else scale


def _is_uncalibrated(input_scale: torch.Tensor, convention: Convention) -> bool:
    """An expert that calibration never routed to has amax 0, which gives a multiplier of 0 or a divisor of infinity."""
    return input_scale.numel() == 1 and input_scale.item() in ((0, math.inf) if convention.is_divisor else (0,))


def _validate_linear(tensors: dict[str, torch.Tensor], labels: dict[str, str], convention: Convention) -> StoredLinear:
    """`tensors` and their `labels` for error messages are keyed by suffix."""
    weight, weight_scale = tensors[convention.codes], tensors[SCALES]
    bias, input_scale = tensors.get("bias"), tensors.get(convention.input_scale)
    try:
        check_shapes(weight, weight_scale, labels[convention.codes], labels[SCALES])
        check_scales(weight_scale, labels[SCALES])
        suffix = convention.global_scale
        global_scale = _convert_to_multiplier(tensors[suffix], labels[suffix], convention, len(weight))
        if bias is not None:
            bias = validate_bias(bias, labels["bias"], len(weight))
        if input_scale is None or _is_uncalibrated(input_scale, convention):
            input_scale = None
        else:
            input_scale = _convert_to_multiplier(input_scale, labels[convention.input_scale], convention)
    except ValueError as error:
        raise CheckpointError(str(error)) from None
    return StoredLinear(
        weight.view(torch.uint8), weight_scale.view(torch.float8_e4m3fn), global_scale, bias, input_scale
    )


def _read_tensors(checkpoint: Checkpoint, prefix: str) -> tuple[dict[str, torch.Tensor], dict[str, str], Convention]:
    """Return the arguments of `_validate_linear`. The tensors are memory-mapped, not yet read."""
    convention = detect_format(checkpoint, prefix)
    if isinstance(convention, str):
        raise CheckpointError(f"{prefix} in {checkpoint.path} is {convention}, not NVFP4")
    required = convention.codes, SCALES, convention.global_scale
    names = {suffix: join_name(prefix, suffix) for suffix in (*required, "bias", convention.input_scale, *_UNSUPPORTED)}
    labels = {suffix: checkpoint.describe_tensor(name) for suffix, name in names.items() if checkpoint.has_tensor(name)}
    for suffix in required:
        if suffix not in labels:
            layer = f"the {convention.name} layer of {next(iter(labels.values()))}"
            raise CheckpointError(f"{names[suffix]} is missing; {layer} needs it")
    for suffix in _UNSUPPORTED:
        if suffix in labels:
            raise CheckpointError(f"{labels[suffix]} changes what the layer computes, and dsv4 cannot apply it")
    return {suffix: checkpoint.read_tensor(names[suffix]) for suffix in labels}, labels, convention


def read_stacked_linears(checkpoint: Checkpoint, prefix: str) -> list[StoredLinear]:
    """Return each expert of a weight [E, N, K/2], or the only layer of a weight [N, K/2]."""
    tensors, labels, convention = _read_tensors(checkpoint, prefix)
    weight = tensors[convention.codes]
    if weight.ndim != 3 or not len(weight):
        return [_validate_linear(tensors, labels, convention)]
    expert_count, row_count, _ = weight.shape
    for suffix, tensor in tensors.items():
        if tensor.numel() == 1:
            tensors[suffix] = tensor.reshape(1).expand(expert_count)
        elif tensor.shape[0] != expert_count:
            raise CheckpointError(f"{labels[suffix]} has shape {list(tensor.shape)}; expected {expert_count} experts")
        elif tensor.shape == (expert_count, 2) and suffix == convention.global_scale:  # Fused gate and up projections.
            tensors[suffix] = tensor.repeat_interleave(row_count // 2, 1)
        elif tensor.shape == (expert_count, 2) and suffix == convention.input_scale:
            tensors[suffix] = tensor.amin(1) if convention.is_divisor else tensor.amax(1)
    return [
        _validate_linear(
            {suffix: tensor[index] for suffix, tensor in tensors.items()},
            {suffix: f"expert {index} of {label}" for suffix, label in labels.items()},
            convention,
        )
        for index in range(expert_count)
    ]


def read_fused_linear(checkpoint: Checkpoint, prefixes: Sequence[str]) -> StoredLinear:
    """Concatenate layers along N. Each keeps its own global scale, and all use the largest input scale."""
    checkpoint.config.check_no_transform()
    layers = [_validate_linear(*_read_tensors(checkpoint, prefix.removesuffix("."))) for prefix in prefixes]
    input_sizes = [2 * layer.weight.shape[1] for layer in layers]
    if len(set(input_sizes)) > 1:
        sizes = ", ".join(f"{prefix} has {size}" for prefix, size in zip(prefixes, input_sizes, strict=True))
        raise CheckpointError(f"fused layers must have the same input size, but in {checkpoint.path} {sizes}")
    biases = [torch.zeros(len(layer.weight), device="cpu") if layer.bias is None else layer.bias for layer in layers]
    input_scales = [layer.input_scale for layer in layers if layer.input_scale is not None]
    return StoredLinear(
        torch.cat([layer.weight for layer in layers]),
        torch.cat([layer.weight_scale for layer in layers]),
        torch.cat([layer.global_scale.expand(len(layer.weight)) for layer in layers]),
        torch.cat(biases) if any(layer.bias is not None for layer in layers) else None,
        torch.stack(input_scales).max() if len(input_scales) == len(layers) else None,
    )


def _has_fp4_kernel(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.get_device_capability(device) in FP4_CAPABILITIES


class CheckpointMixin:
    """Provides `from_checkpoint` for `Nvfp4Linear` and its reference."""

    @classmethod
    def from_checkpoint(
        cls,
        folder: str | os.PathLike[str] | Checkpoint,
        *prefixes: str,
        activations: str | None = None,
        static_input_scale: bool = False,
        batch_invariant: bool = False,
        device: torch.device | str | None = None,
        backend: str | None = None,
    ) -> Self:
        """Read one layer of a ModelOpt or compressed-tensors checkpoint, or several to fuse along N.

        By default activations are quantized only if the checkpoint was calibrated for that and `device` has FP4 tensor
        cores. With `static_input_scale`, "nvfp4" uses the checkpoint's calibrated scale.
        To read many layers, open one `Checkpoint` and pass that as `folder`.
        """
        if not prefixes or not all(isinstance(prefix, str) for prefix in prefixes):
            raise TypeError(f"the prefixes are {prefixes}, but must be one or more strings such as 'layers.0.attn.wkv'")
        checkpoint = open_checkpoint(folder)
        stored = read_fused_linear(checkpoint, prefixes)
        if static_input_scale and stored.input_scale is None:
            raise CheckpointError(f"{checkpoint.path} has no calibrated input scale for {', '.join(prefixes)}")
        weight = stored.weight.to(torch.get_default_device() if device is None else device)
        input_scale = stored.input_scale if static_input_scale else None
        if activations is None:
            is_native = backend in (None, "sm100") and _has_fp4_kernel(weight.device)
            activations = "nvfp4" if is_native and stored.input_scale is not None else "bf16"
        construct: Callable[..., Self] = cls
        options = activations, input_scale, batch_invariant, backend
        return construct(weight, stored.weight_scale, stored.global_scale, stored.bias, *options)
