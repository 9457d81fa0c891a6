"""A linear layer whose weights stay in NVFP4."""

from collections.abc import Callable
from types import ModuleType
from typing import Any, Self

import torch

from dsv4.checkpoint.nvfp4 import MODELOPT, SCALES, CheckpointMixin
from dsv4.formats import weight_packing, weight_packing_sm100
from dsv4.formats.checks import convert_scalar
from dsv4.formats.fixed_dtype import FixedDtypeModule
from dsv4.formats.weight_format import WEIGHT_BLOCK, PackedWeights
from dsv4.ops.gemm.api import run_gemm, run_quantized_gemm
from dsv4.ops.gemm.heuristics import check_backend, select_backend
from dsv4.ops.quantize.api import check_activations
from dsv4.runtime.executor import executor_for
from dsv4.runtime.observers import notify_observers, observers
from dsv4.validation import nvfp4 as checks

# The constructor's tensor arguments by their names in a state dict, which are those of a ModelOpt checkpoint.
_ARGUMENT_BY_KEY = {
    MODELOPT.codes: "weight",
    SCALES: "weight_scale",
    MODELOPT.global_scale: "global_scale",
    "bias": "bias",
    MODELOPT.input_scale: "input_scale",
}
_BUFFERS = ("_weights", "_scale_bias", "_input_scale", "clipped_blocks")
_READ_ONLY = frozenset({"in_features", "out_features", *_ARGUMENT_BY_KEY, *_ARGUMENT_BY_KEY.values()})
"""The kernels read the packed buffers, so assigning to these attributes would have no effect."""


def _check_options(activations: str, backend: str | None, has_input_scale: bool) -> None:
    checks.check_activation_format(activations)
    if has_input_scale and activations != "nvfp4":
        raise ValueError("input_scale applies to quantized activations, so it needs activations='nvfp4'")
    check_backend(backend, quantizes_activations=activations == "nvfp4")


class Nvfp4Linear(CheckpointMixin, FixedDtypeModule):
    """`x @ W.T + bias` for BF16 or FP16 `x` [..., K], where W is E2M1 values x block scales x global scale.

    Args:
        weight: uint8 [N, K/2]. The layer is built on its device, and shares no memory with its arguments.
        weight_scale: E4M3 or uint8 [N, K/16], not swizzled.
        global_scale: a multiplier: one number, or one for each output.
        bias: floats [N].
        activations: "bf16" leaves `x` as it is. "nvfp4" quantizes it too, at about 10% error, with a global scale
            for each token that is computed on every call.
        input_scale: a calibrated global scale for "nvfp4" to use instead. `clipped_blocks` counts what it clips.
        batch_invariant: make a token's bits independent of the rest of the batch, at some cost for small batches.
        backend: "sm100" (FP4 tensor cores, for "nvfp4"), "sm90" or "sm80" (any GPU). By default, the fastest.
    """

    # FP32 values are held as int32, so that code that casts every floating-point buffer cannot round them.
    _weights: PackedWeights
    _scale_bias: torch.Tensor
    _input_scale: torch.Tensor | None
    clipped_blocks: torch.Tensor | None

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
        global_scale, input_scale = convert_scalar(global_scale), convert_scalar(input_scale)
        _check_options(activations, backend, has_input_scale=input_scale is not None)
        checks.check_shapes(weight, weight_scale, "weight", "weight_scale")
        checks.check_scales(weight_scale, "weight_scale")
        self.out_features, self.in_features = weight.shape[0], 2 * weight.shape[1]
        self.activations, self.batch_invariant, self._has_bias = activations, batch_invariant, bias is not None
        self.backend = backend

        n, device = self.out_features, weight.device
        scale_bias = torch.zeros(n + -n % WEIGHT_BLOCK, 2, dtype=torch.float32, device=device)
        scale_bias[:n, 0] = checks.validate_global_scale(global_scale, "global_scale", n)
        if bias is not None:
            scale_bias[:n, 1] = checks.validate_bias(bias, "bias", n)
        input_scale_bits = clipped = None
        if input_scale is not None:
            input_scale_bits = (
                checks.validate_global_scale(input_scale, "input_scale").to(device, copy=True).view(torch.int32)
            )
            clipped = torch.zeros((), dtype=torch.int64, device=device)
        weights = self._select_packer(device).pack_weights(weight.view(torch.uint8), weight_scale.to(device))
        buffers = (weights, scale_bias.view(torch.int32).flatten(), input_scale_bits, clipped)
        for name, buffer in zip(_BUFFERS, buffers, strict=True):
            self.register_buffer(name, buffer, persistent=False)
        self._synchronize_weights()

    def __setattr__(self, name: str, value: Any) -> None:
        is_built = "_weights" in self.__dict__.get("_buffers", ())
        if is_built and name in _READ_ONLY:
            raise AttributeError(f"Nvfp4Linear.{name} cannot be rebound; use load_state_dict, or make a new layer")
        if not is_built or name not in ("activations", "backend"):
            super().__setattr__(name, value)
            return
        options = {"activations": self.activations, "backend": self.backend, name: value}
        _check_options(**options, has_input_scale=self._input_scale is not None)
        super().__setattr__(name, value)
        self._repack_weights()
        self._synchronize_weights()

    @property
    def global_scale(self) -> torch.Tensor:
        """FP32 [N], a view of the kernel's buffer."""
        return self._scale_bias.view(torch.float32)[: 2 * self.out_features : 2]

    @property
    def bias(self) -> torch.Tensor | None:
        """FP32 [N], a view of the kernel's buffer."""
        return self._scale_bias.view(torch.float32)[1 : 2 * self.out_features : 2] if self._has_bias else None

    @property
    def input_scale(self) -> torch.Tensor | None:
        bits = self._buffers["_input_scale"]
        return None if bits is None else bits.view(torch.float32)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        # Reading the dictionary skips Module.__getattr__, which takes a tenth as long as the whole launch.
        buffers: dict[str, Any] = self._buffers
        weights, scale_bias, n = buffers["_weights"], buffers["_scale_bias"], self.out_features
        check_activations(x, self.in_features)
        if x.device != weights.device:
            raise ValueError(f"x is on {x.device}, but the layer is on {weights.device}; move one of them with .to()")
        if self.activations == "nvfp4":
            if weights.is_cpu and not torch.compiler.is_compiling():
                # An emulated GPU can appear or disappear without the layer being moved.
                weights = self._repack_weights()
            quantizer_arguments = self.input_scale, buffers["clipped_blocks"]
            out = run_quantized_gemm(
                x, weights, scale_bias, n, self.batch_invariant, self.backend, *quantizer_arguments
            )
        else:
            out = run_gemm(x, weights, scale_bias, n, self.batch_invariant, self.backend)
        if observers:
            notify_observers("Nvfp4Linear", {"layer": self, "x": x}, out)
        return out

    def extra_repr(self) -> str:
        sizes = f"in_features={self.in_features}, out_features={self.out_features}"
        return f"{sizes}, bias={self._has_bias}, activations={self.activations!r}"

    def _select_packer(self, device: torch.device) -> ModuleType:
        """Return the packer that `device` needs. The sm100 backend has its own weight layout."""
        if self.activations != "nvfp4":
            return weight_packing
        try:
            arch = executor_for(device, "weight").target.arch
        except ValueError:  # No executor runs kernels on `device`.
            return weight_packing
        backend = select_backend(arch, self.backend, quantizes_activations=True)
        return weight_packing_sm100 if backend == "sm100" else weight_packing

    def _get_current_packer(self) -> ModuleType:
        return weight_packing_sm100 if weight_packing_sm100.has_sm100_layout(self._weights) else weight_packing

    def _unpack_weights(self) -> tuple[torch.Tensor, torch.Tensor]:
        values, scales = self._get_current_packer().unpack_weights(self._weights, self.out_features, self.in_features)
        return values, scales

    def _repack_weights(self) -> PackedWeights:
        """Convert the weights to the layout that their device needs, and return them."""
        packer = self._select_packer(self._weights.device)
        if packer is not self._get_current_packer():
            self._weights = packer.pack_weights(*self._unpack_weights())
        return self._weights

    def _synchronize_weights(self) -> None:
        """Wait for pending writes: the kernel reads the weights before its PDL wait."""
        if self._weights.is_cuda:
            torch.cuda.current_stream(self._weights.device).synchronize()

    def _apply(self, fn: Callable[[torch.Tensor], torch.Tensor], recurse: bool = True) -> Self:
        previous_weights = self._weights
        super()._apply(fn, recurse)
        if self._weights is not previous_weights:
            self._repack_weights()
            self._synchronize_weights()
        return self

    def _export_tensors(self) -> dict[str, torch.Tensor]:
        """Return copies of the layer's tensors, in the checkpoint layout."""
        scale = self.global_scale
        scale = scale[0] if not scale.is_meta and (scale == scale[0]).all() else scale
        matrices = self._unpack_weights()
        vectors = (None if vector is None else vector.clone() for vector in (scale, self.bias, self.input_scale))
        return {
            key: value for key, value in zip(_ARGUMENT_BY_KEY, (*matrices, *vectors), strict=True) if value is not None
        }

    def _build_from_tensors(self, tensors: dict[str, torch.Tensor]) -> "Nvfp4Linear":
        arguments: dict[str, Any] = {_ARGUMENT_BY_KEY[key]: value for key, value in tensors.items()}
        return Nvfp4Linear(**arguments, activations=self.activations, backend=self.backend)

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        destination.update({prefix + key: value for key, value in self._export_tensors().items()})

    def _load_from_state_dict(
        self,
        state_dict: dict[str, Any],
        prefix: str,
        local_metadata: dict[str, Any],
        strict: bool,
        missing_keys: list[str],
        unexpected_keys: list[str],
        error_msgs: list[str],
    ) -> None:
        """Change nothing unless everything provided is valid. Buffers keep their addresses, for captured graphs."""
        is_absent = {"bias": not self._has_bias, MODELOPT.input_scale: self._input_scale is None}
        keys = [key for key in _ARGUMENT_BY_KEY if not is_absent.get(key)]
        provided = {key.removeprefix(prefix): value for key, value in state_dict.items() if key.startswith(prefix)}
        # A calibrated input scale is opt-in, so a layer without one ignores it.
        unexpected_keys += [prefix + key for key in provided if key not in (*keys, MODELOPT.input_scale)]
        missing_keys += [prefix + key for key in keys if key not in provided]
        tensors = {key: provided[key] for key in keys if key in provided}
        if not tensors:
            return
        try:
            if len(tensors) < len(keys):
                raise ValueError(
                    f"{', '.join(keys)} must be loaded together, but state_dict has only {', '.join(tensors)}"
                )
            loaded = self._build_from_tensors(tensors)
            if (loaded.out_features, loaded.in_features) != (self.out_features, self.in_features):
                raise ValueError(f"the weight is for {loaded.extra_repr()}, but the layer has {self.extra_repr()}")
        except ValueError as error:
            error_msgs.append(f"{prefix.removesuffix('.') or 'Nvfp4Linear'}: {error}")
            return
        if local_metadata.get("assign_to_params_buffers"):
            self._buffers.update(loaded._buffers)
        else:
            for name, buffer in loaded.to(self._repack_weights().device).named_buffers():
                self.get_buffer(name).copy_(buffer)
        self._synchronize_weights()

    def __getstate__(self) -> dict[str, Any]:
        """Pickles hold the checkpoint layout too, so that they stay valid when the packed layout changes."""
        private = {"_buffers": {"clipped_blocks": self.clipped_blocks}, "_non_persistent_buffers_set": set()}
        return {**super().__getstate__(), **private, "stored": self._export_tensors()}

    def __setstate__(self, state: dict[str, Any]) -> None:
        if state.get("backend") == "mma":  # Up to 0.2.0, this former name of "sm80" could be assigned to `backend`.
            state = state | {"backend": "sm80"}
        super().__setstate__({key: value for key, value in state.items() if key != "stored"})
        self._buffers = self._build_from_tensors(state["stored"])._buffers | self._buffers
        self._non_persistent_buffers_set = set(self._buffers)
