"""Finds the tensors and settings of one attention layer, under transformers' names or DeepSeek's."""

from collections.abc import Iterator
from dataclasses import dataclass

import torch

from dsv4.checkpoint.files import CheckpointError
from dsv4.checkpoint.nvfp4 import StoredLinear, detect_format, read_fused_linear
from dsv4.checkpoint.reader import Checkpoint
from dsv4.formats import nvfp4

_DEQUANT_CHUNK_ROWS = 2048
_FP8_SCALE_SUFFIXES = ("scale", "weight_scale_inv", "weight_scale")
_ATTENTION_PREFIXES = ("model.layers.{}.self_attn", "layers.{}.attn", "model.layers.{}.attn", "layers.{}.self_attn")
_PREFIXES = {
    "embedding": ("model.embed_tokens", "embed", "model.embed", "embed_tokens"),
    "input_norm": ("{layer}.input_layernorm", "{layer}.attn_norm"),
    "q_a": ("{attention}.q_a_proj", "{attention}.wq_a"),
    "q_norm": ("{attention}.q_a_norm", "{attention}.q_norm"),
    "q_b": ("{attention}.q_b_proj", "{attention}.wq_b"),
    "kv": ("{attention}.kv_proj", "{attention}.wkv"),
    "kv_norm": ("{attention}.kv_norm", "{attention}.kv_norm", "{attention}.norm"),
    "sink": ("{attention}.sinks", "{attention}.attn_sink"),
    "o_a": ("{attention}.o_a_proj", "{attention}.wo_a"),
    "o_b": ("{attention}.o_b_proj", "{attention}.wo_b"),
    "final_norm": ("model.norm", "norm"),
    "head": ("lm_head", "head", "model.head"),
}
"""For each role: transformers' name, DeepSeek's, then any others. `save_pretrained` mixes the conventions."""


def check_finite(values: torch.Tensor, label: str) -> torch.Tensor:
    if not values.isfinite().all():
        raise CheckpointError(f"{label} holds NaN or infinity")
    return values


@dataclass(frozen=True)
class Projection:
    name: str
    format_name: str
    weight: torch.Tensor
    bias: torch.Tensor | None = None
    stored: StoredLinear | None = None
    """Set for NVFP4, the only format that dsv4 has a kernel for."""
    fp8_scale: torch.Tensor | None = None
    fp8_block: tuple[int, int] = (128, 128)

    @property
    def in_features(self) -> int:
        return self.weight.shape[1] * (1 if self.stored is None else 2)

    def dequantize_rows(self, rows: slice, device: torch.device) -> Iterator[torch.Tensor]:
        """Yield `rows` in BF16, in chunks: the model's head has 129280."""
        for start in range(rows.start, rows.stop, _DEQUANT_CHUNK_ROWS):
            chunk = slice(start, min(start + _DEQUANT_CHUNK_ROWS, rows.stop))
            values = self.weight[chunk].to(device)
            if self.stored is not None:
                scales = self.stored.weight_scale[chunk].to(device)
                values = nvfp4.dequantize(values, scales, self.stored.global_scale[chunk])
            elif self.fp8_scale is not None:
                block_rows, block_columns = self.fp8_block
                scales = self.fp8_scale[torch.arange(chunk.start, chunk.stop, device="cpu") // block_rows].to(device)
                values = values.float() * scales.repeat_interleave(block_columns, 1)[:, : self.in_features]
            values = values.bfloat16()
            yield values if values.is_meta else check_finite(values, self.name)


class AttentionLayer:
    def __init__(self, checkpoint: Checkpoint, index: int) -> None:
        self.checkpoint, self.index, self.config = checkpoint, index, checkpoint.config
        candidates = [template.format(index) for template in _ATTENTION_PREFIXES]
        prefixes = [prefix for prefix in candidates if checkpoint.has_prefix(f"{prefix}.")]
        if not prefixes:
            expected = " or ".join(candidates[:2])
            raise CheckpointError(f"{checkpoint.path} has no layer {index}: no tensor name starts with {expected}")
        self._prefix = self._select_unique(prefixes)
        self.config.check_attention_settings()
        self.has_compressor = self._detect_compressor()
        self.rope = self.config.get_rope(self.has_compressor)

    def _select_unique(self, prefixes: list[str]) -> str:
        if len(set(prefixes)) > 1:
            raise CheckpointError(
                f"{self.checkpoint.path} has the same module under the names {' and '.join(prefixes)}"
            )
        return prefixes[0]

    def _detect_compressor(self) -> bool:
        is_configured = self.config.has_compressor(self.index)
        has_tensors = self.checkpoint.has_prefix(f"{self._prefix}.compressor.")
        if has_tensors and is_configured is False:
            raise CheckpointError(
                f"{self.config.path} makes layer {self.index} window-only, but {self._prefix}.compressor has tensors"
            )
        return bool(is_configured or has_tensors)

    def get_prefix(self, role: str) -> str:
        """Return the stored name of `role`, or if it is missing, the name that the layer's convention would give it."""
        names = {"attention": self._prefix, "layer": self._prefix.rpartition(".")[0]}
        candidates = [template.format(**names) for template in _PREFIXES[role]]
        suffixes = ("", ".weight", ".weight_packed")
        stored = [x for x in candidates if any(self.checkpoint.has_tensor(x + suffix) for suffix in suffixes)]
        return self._select_unique(stored) if stored else candidates[self._prefix.endswith(".attn")]

    def read_norm(self, role: str, size: int) -> torch.Tensor:
        name = f"{self.get_prefix(role)}.weight"
        weight, label = self.checkpoint.read_tensor(name), self.checkpoint.describe_tensor(name)
        if weight.shape != (size,):
            raise CheckpointError(f"{label} has shape {list(weight.shape)}, but must be [{size}]")
        return check_finite(weight, label)

    def read_sink(self) -> torch.Tensor | None:
        name = self.get_prefix("sink")
        return self.checkpoint.read_tensor(name).float() if self.checkpoint.has_tensor(name) else None

    def read_embedding(self) -> torch.Tensor:
        return self.checkpoint.read_tensor(f"{self.get_prefix('embedding')}.weight")

    def read_projection(self, *roles: str) -> Projection:
        """Several roles are fused along N, and must be NVFP4."""
        checkpoint, prefixes = self.checkpoint, [self.get_prefix(role) for role in roles]
        name, prefix = " + ".join(prefix.rpartition(".")[2] for prefix in prefixes), prefixes[0]
        stored_format = detect_format(checkpoint, prefix)
        if not isinstance(stored_format, str):
            stored = read_fused_linear(checkpoint, prefixes)
            return Projection(name, "NVFP4", stored.weight, stored.bias, stored)
        if stored_format.startswith(("unquantized", "FP8")):
            weight = checkpoint.read_tensor(f"{prefix}.weight").flatten(0, -2)
            bias = checkpoint.read_tensor(f"{prefix}.bias") if checkpoint.has_tensor(f"{prefix}.bias") else None
            if not stored_format.startswith("FP8"):
                return Projection(name, checkpoint.read_header(f"{prefix}.weight").dtype, weight, bias)
            return Projection(name, "FP8", weight, bias, None, *self._read_fp8_scale(prefix, *weight.shape))
        raise CheckpointError(f"{prefix} is {stored_format}; expected NVFP4, FP8 or unquantized floats")

    def _read_fp8_scale(self, prefix: str, row_count: int, column_count: int) -> tuple[torch.Tensor, tuple[int, int]]:
        """Return the FP32 multipliers, and the shape of the block of weights that each applies to."""
        names = [name for suffix in _FP8_SCALE_SUFFIXES if self.checkpoint.has_tensor(name := f"{prefix}.{suffix}")]
        if len(names) != 1:
            raise CheckpointError(f"{prefix} is FP8 with the scales {names}; expected one of {_FP8_SCALE_SUFFIXES}")
        scale = self.checkpoint.read_tensor(names[0])
        scale = (scale.view(torch.float8_e8m0fnu) if scale.dtype is torch.uint8 else scale).float()
        scale = scale.reshape(-1, 1) if scale.ndim < 2 else scale
        for block in (128, 128), (32, 32), (1, column_count), (row_count, column_count):
            if scale.shape == (-(-row_count // block[0]), -(-column_count // block[1])):
                return scale, block
        raise CheckpointError(
            f"{self.checkpoint.describe_tensor(names[0])} has shape {list(scale.shape)}; expected a scale for each "
            f"128 x 128 or 32 x 32 block of the {row_count} x {column_count} weight, for each row, or for all of it"
        )
