"""A call to an NVFP4 linear layer."""

from dataclasses import dataclass, field, replace
from itertools import pairwise
from typing import Any, Self

import torch

from dsv4.checkpoint.nvfp4 import MODELOPT, SCALES
from dsv4.formats.checks import check_tensor
from dsv4.formats.nvfp4 import NVFP4_BLOCK
from dsv4.layers.linear import Nvfp4Linear
from dsv4.numerics.cases.call import Settings, Tensors
from dsv4.numerics.cases.case import (
    UNQUANTIZED_KEY,
    Case,
    Result,
    drop_none,
    get_non_default_options,
    read_options,
    select_optional,
)
from dsv4.reference.inputs import Generator

_OPTION_TYPES = {"activations": str, "batch_invariant": bool, "backend": str}
_MAX_REPORTED_SHARDS = 8
_MAX_WEIGHTS_PER_CHUNK = 1 << 23


@dataclass(frozen=True, eq=False)
class LinearCase(Case):
    x: torch.Tensor
    weight: torch.Tensor
    weight_scale: torch.Tensor
    """E4M3, viewed as uint8."""
    global_scale: torch.Tensor
    """One for each output."""
    bias: torch.Tensor | None = None
    input_scale: torch.Tensor | None = None
    unquantized: torch.Tensor | None = None
    """The weights before quantization, if known."""
    options: Settings = field(default_factory=dict)
    """The options of `_OPTION_TYPES` that have non-default values."""

    operation = "Nvfp4Linear"
    reference = "dsv4.reference:Nvfp4Linear"

    @classmethod
    def from_call(cls, layer: Nvfp4Linear, x: torch.Tensor) -> Self:
        state = layer.state_dict()
        weights = (state[MODELOPT.codes], state[SCALES].view(torch.uint8), layer.global_scale.clone())
        options = get_non_default_options(
            _OPTION_TYPES, {"batch_invariant": layer.batch_invariant, "backend": layer.backend}
        )
        case = cls(x.reshape(-1, layer.in_features), *weights, state.get("bias"), options=options)
        return case.quantize_activations(layer.input_scale) if layer.activations == "nvfp4" else case

    def quantize_activations(self, input_scale: torch.Tensor | None = None) -> Self:
        """Return the case with NVFP4 activations, using `input_scale`, or per-token scales if it is None."""
        input_scale = None if input_scale is None else input_scale.float().reshape(()).to(self.x.device)
        return replace(self, input_scale=input_scale, options=self.options | {"activations": "nvfp4"})

    @property
    def has_nvfp4_activations(self) -> bool:
        return self.options.get("activations") == "nvfp4"

    @property
    def warm_up_input(self) -> torch.Tensor:
        """The input that the layer receives before `x`: one random token, as engines use for profiling."""
        return (Generator("cpu", seed=42).sample_normal(1, self.x.shape[1]) * 2).to(self.x)

    def __str__(self) -> str:
        activations = "NVFP4" if self.has_nvfp4_activations else "unquantized"
        calibrated = "" if self.input_scale is None else " under a calibrated scale"
        sizes = f"tokens {len(self.x)}, N {len(self.weight)}, K {self.x.shape[1]}"
        return f"linear: {sizes}, {activations} activations{calibrated}"

    def serialize(self) -> tuple[Tensors, Settings]:
        names = ("x", "weight", "weight_scale", "global_scale", "bias", "input_scale")
        tensors = {name: getattr(self, name) for name in names}
        return drop_none(tensors | {UNQUANTIZED_KEY: self.unquantized}), self.options

    @classmethod
    def deserialize(cls, tensors: Tensors, settings: Settings) -> Self:
        token_count, in_features = check_tensor("x", tensors["x"], (torch.bfloat16, torch.float16), ("T", "K"))
        out_features, _ = check_tensor("weight", tensors["weight"], (torch.uint8,), ("N", in_features // 2))
        if not (token_count and out_features and in_features) or in_features % NVFP4_BLOCK:
            raise ValueError(
                f"T={token_count}, N={out_features}, K={in_features}; "
                f"expected positive sizes, with K a multiple of {NVFP4_BLOCK}"
            )
        check_tensor(
            "weight_scale", tensors["weight_scale"], (torch.uint8,), (out_features, in_features // NVFP4_BLOCK)
        )
        check_tensor("global_scale", tensors["global_scale"], (torch.float32,), (out_features,))
        optional_shapes = {"bias": (out_features,), "input_scale": (), UNQUANTIZED_KEY: (out_features, in_features)}
        for name in optional_shapes.keys() & tensors.keys():
            check_tensor(name, tensors[name], (torch.float32, torch.bfloat16), optional_shapes[name])
        if settings.get("activations") not in (None, "bf16", "nvfp4"):
            raise ValueError(f"activations is {settings['activations']!r:.40}, but must be 'bf16' or 'nvfp4'")
        fields: Any = {
            name: tensors.get(name) for name in ("x", "weight", "weight_scale", "global_scale", *optional_shapes)
        }
        fields["unquantized"] = fields.pop(UNQUANTIZED_KEY)
        return cls(**fields, options=read_options(_OPTION_TYPES, settings))

    def build_arguments(self) -> tuple[Tensors, Settings]:
        tensors = {name: tensor for name, tensor in self.serialize()[0].items() if name != UNQUANTIZED_KEY}
        copies = {name: tensor.clone(memory_format=torch.contiguous_format) for name, tensor in tensors.items()}
        if len(self.get_shard_slices()) == 1:
            copies["global_scale"] = self.global_scale[0].clone()
        return copies | {"warm_up": self.warm_up_input}, {"options": self.options}

    def _compute_expected(self) -> Result:
        """Compute in chunks of outputs: in float64, V4-Pro's larger projections take gigabytes."""
        chunks = torch.arange(len(self.weight)).split(max(1, _MAX_WEIGHTS_PER_CHUNK // self.x.shape[1]))
        if len(chunks) == 1:
            return super()._compute_expected()
        return Result(torch.cat([self.select_indices("outputs", chunk).expected.out for chunk in chunks], 1))

    @property
    def out_shape(self) -> tuple[int, ...]:
        return len(self.x), len(self.weight)

    @property
    def sizes(self) -> dict[str, int]:
        return {"tokens": len(self.x), "outputs": len(self.weight), "blocks": self.weight_scale.shape[1]}

    def select_indices(self, axis: str, indices: torch.Tensor) -> Self:
        indices = indices.to(self.x.device)
        if axis == "tokens":
            return replace(self, x=self.x[indices])
        changes: dict[str, Any]
        if axis == "outputs":
            names = ("weight", "weight_scale", "global_scale", "bias", "unquantized")
            changes = {name: select_optional(getattr(self, name), indices) for name in names}
        else:
            matrices = drop_none({name: getattr(self, name) for name in ("x", "weight", "weight_scale", "unquantized")})
            block_count = self.sizes["blocks"]
            changes = {
                name: matrix.unflatten(1, (block_count, -1))[:, indices].flatten(1) for name, matrix in matrices.items()
            }
        return replace(self, **changes)

    def get_shard_slices(self) -> list[slice]:
        """Return the slices of consecutive outputs that share a global scale."""
        counts = self.global_scale.unique_consecutive(return_counts=True)[1]
        return [slice(*bounds) for bounds in pairwise([0, *counts.cumsum(0).tolist()])]

    def get_output_slices(self) -> dict[str, slice]:
        shards = self.get_shard_slices()
        return (
            {f"outputs {shard.start}-{shard.stop - 1}": shard for shard in shards}
            if 1 < len(shards) <= _MAX_REPORTED_SHARDS
            else {}
        )

    def resample_values(self) -> Self:
        x = Generator(self.x.device, seed=1).sample_normal(*self.x.shape)
        return replace(self, x=(x / x.abs().amax() * self.x.abs().amax()).to(self.x.dtype))
