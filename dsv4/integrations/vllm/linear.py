"""NVFP4 linears for ModelOpt and compressed-tensors checkpoints, with each fused shard's own global scale."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from vllm import envs
from vllm.config import VllmConfig, get_current_vllm_config_or_none
from vllm.model_executor.kernels.linear import _get_linear_backend
from vllm.model_executor.kernels.linear.base import LinearKernelOracle
from vllm.model_executor.kernels.linear.nvfp4.base import NvFp4LinearKernel, NvFp4LinearLayerConfig
from vllm.model_executor.utils import is_weights_pre_processed, replace_parameter, retire_parameter

from dsv4 import registry
from dsv4.formats.nvfp4 import FP4_CAPABILITIES, MIN_GLOBAL_SCALE, NVFP4_BLOCK
from dsv4.integrations.vllm.activation import activate_feature, check_feature, get_capability, log_opt_in
from dsv4.integrations.vllm.features import ENABLE_VARIABLE, get_max_tokens
from dsv4.kernels.common.config import DTYPE_NAMES
from dsv4.layers.linear import Nvfp4Linear
from dsv4.runtime.config import KernelConfig
from dsv4.runtime.target import get_arch

_PARAMETERS = {"_weights": "weight", "_scale_bias": "dsv4_affine"}
"""The parameter of vLLM's layer that holds each buffer of an `Nvfp4Linear`."""
_served_layers: set[str] = set()


def select_kernel(stock: Callable[..., Any], use_a16: bool = False, act_dtype: torch.dtype | None = None) -> Any:
    """Wraps `init_nvfp4_linear_kernel`."""
    config = get_current_vllm_config_or_none()
    if config is None or config.model_config is None or LinearKernelOracle.maybe_skip_for_requantization_source():
        return stock(use_a16, act_dtype)
    dtype, offload = config.model_config.dtype, config.offload_config
    backend = _get_linear_backend(quantization="nvfp4_w4a16" if use_a16 else "nvfp4_w4a4")
    unsupported = {
        f"the linear backend is set to {backend}": backend != "auto",
        f"the model is {dtype}, not BF16 or FP16": dtype not in DTYPE_NAMES,
        "Flint's own kernels read the layers' weights": "FlintForCausalLM" in config.model_config.architectures,
        "weights are offloaded": offload.uva.cpu_offload_gb > 0 or offload.prefetch.offload_group_size > 0,
    }
    if not check_feature("linear", unsupported):
        return stock(use_a16, act_dtype)
    if get_max_tokens("linear", get_arch(get_capability())):
        return _create_kernel(config, use_a16, "all") or stock(use_a16, act_dtype)
    log_opt_in("linear", "where fused shards have equal global scales")
    kernel = stock(use_a16, act_dtype)
    kernel.dsv4_deferred = _DeferredChoice(config, use_a16)
    return kernel


def _create_kernel(config: VllmConfig, use_a16: bool, layer_name: str) -> "Dsv4NvFp4LinearKernel | None":
    """Return None if the kernels cannot be loaded. `layer_name` is "all" if every layer gets such a kernel."""
    quantizes = not use_a16 and (get_capability() in FP4_CAPABILITIES or envs.VLLM_STRICT_QUANT_SCHEME)
    description = f"{'NVFP4' if quantizes else '16-bit'} activations, and each fused shard keeps its own global scale"
    if layer_name != "all":
        description += ", in the layers where those scales differ"
    if not activate_feature("linear", config, partial(_list_configs, config.model_config.dtype), description):
        return None
    # vLLM reuses a compiled graph, unchecked, whenever its config and this table are the same.
    _served_layers.add(layer_name)
    envs.environment_variables["DSV4_VLLM_SERVES_LINEAR"] = partial(sorted, _served_layers)
    return Dsv4NvFp4LinearKernel(quantizes, has_dummy_weights=config.load_config.load_format == "dummy")


def _list_configs(dtype: torch.dtype, arch: str) -> list[KernelConfig]:
    configs: list[Any] = registry.list_configs(arch, ["Nvfp4Linear"])
    return [config for config in configs if config.dtype == DTYPE_NAMES[dtype]]


@dataclass
class _DeferredChoice:
    """Kept on vLLM's kernel where that is the default. It applies one global scale, so it needs equal shard scales."""

    config: VllmConfig
    use_a16: bool
    is_loaded: bool = False

    def select_replacement(self, layer: Any, scale_name: str) -> "Dsv4NvFp4LinearKernel | None":
        """Return dsv4's kernel if vLLM's would be wrong for the weights that `layer` has just loaded."""
        is_reload, self.is_loaded = self.is_loaded, True
        if is_weights_pre_processed():
            is_needed = hasattr(layer, _PARAMETERS["_scale_bias"])
        else:
            is_dummy = self.config.load_config.load_format == "dummy" and not is_reload
            is_needed = not is_dummy and len(getattr(layer, scale_name).unique()) > 1
        if is_needed and is_reload:
            raise ValueError(
                f"{_get_layer_name(layer)}: the reloaded shards have unequal global scales, {scale_name}="
                f"{getattr(layer, scale_name).tolist()}, which vLLM's kernel for this layer cannot apply. "
                f"Restart with {ENABLE_VARIABLE}=linear."
            )
        return _create_kernel(self.config, self.use_a16, _get_layer_name(layer)) if is_needed else None


def _get_layer_name(layer: Any) -> str:
    return str(getattr(layer, "prefix", type(layer).__name__))


def process_modelopt(stock: Any, layer: Any) -> None:
    """Wraps ModelOpt's `process_weights_after_loading`, after which the loaded global scales stay on the layer."""
    loaded = _process_weights(stock, layer, "weight_scale_2", "input_scale", are_divisors=False)
    if loaded is not None:
        layer.weight_scale_2.data.copy_(loaded)


def process_compressed_tensors(stock: Any, layer: Any) -> None:
    """Wraps compressed-tensors' `process_weights_after_loading`."""
    _process_weights(stock, layer, "weight_global_scale", "input_global_scale", are_divisors=True)


def _process_weights(
    stock: Any, layer: Any, weight_scale: str, input_scale: str, are_divisors: bool
) -> torch.Tensor | None:
    """Take the shards' global scales before vLLM reduces them to their largest, and return them."""
    method, loaded = stock.__self__, None
    deferred = getattr(method.kernel, "dsv4_deferred", None)
    if deferred and (replacement := deferred.select_replacement(layer, weight_scale)):
        method.kernel, layer.requires_unquantized_input = replacement, True
    kernel = method.kernel
    is_dsv4 = isinstance(kernel, Dsv4NvFp4LinearKernel)
    if is_dsv4 and not is_weights_pre_processed():
        loaded = getattr(layer, weight_scale).data.clone()
        kernel.shard_scales = 1 / loaded if are_divisors else loaded
        # vLLM would warn that unequal scales cost accuracy, which no longer holds.
        for scales in (getattr(layer, name).data for name in (weight_scale, input_scale) if hasattr(layer, name)):
            scales.fill_(scales.max())
    stock(layer)
    if is_dsv4:
        kernel.bind_parameters(layer)
    return loaded


class Dsv4NvFp4LinearKernel(NvFp4LinearKernel):
    """One layer's `Nvfp4Linear`, working on that layer's own parameters: vLLM reloads, shares and discards those."""

    shard_scales: torch.Tensor
    linear: Nvfp4Linear | None = None

    def __init__(self, quantizes: bool, has_dummy_weights: bool) -> None:
        super().__init__(NvFp4LinearLayerConfig())
        activations = "nvfp4" if quantizes else "bf16"
        self._build = partial(Nvfp4Linear, activations=activations, batch_invariant=envs.VLLM_BATCH_INVARIANT)
        self._has_dummy_weights = has_dummy_weights

    @classmethod
    def is_supported(cls, compute_capability: int | None = None) -> tuple[bool, str | None]:
        return True, None

    @classmethod
    def can_implement(cls, config: NvFp4LinearLayerConfig) -> tuple[bool, str | None]:
        return True, None

    @classmethod
    def supports_batch_invariance(cls) -> bool:
        return True

    def process_weights_after_loading(self, layer: Any) -> None:
        codes, scales, shards = layer.weight.data, layer.weight_scale.data.view(torch.uint8), self.shard_scales
        if self._has_dummy_weights and self.linear is None:  # vLLM draws these with either sign.
            scales, shards = scales & 0x7F, shards.abs()
        # A shard of zeros has a global scale of zero.
        shards = shards.masked_fill(shards == 0, MIN_GLOBAL_SCALE)
        rows = torch.cat([scale.expand(width) for scale, width in zip(shards, layer.logical_widths, strict=True)])
        try:
            packed = self._build(codes, scales, rows)
        except ValueError as error:
            raise ValueError(f"{_get_layer_name(layer)}: {error}") from error
        for buffer, parameter in _PARAMETERS.items():
            replace_parameter(layer, parameter, packed.get_buffer(buffer))
        # The packed weights include the block scales. A reload writes those behind the quantized values.
        scale_bytes = layer.weight.data.flatten()[codes.numel() :][: scales.numel()]
        layer.weight_scale.data = scale_bytes.view(layer.weight_scale.dtype).view(scales.shape)
        retire_parameter(layer, "weight_scale")
        if codes.is_cuda:  # The GEMM reads its weights without waiting for earlier launches.
            torch.cuda.current_stream(codes.device).synchronize()

    def bind_parameters(self, layer: Any) -> None:
        """Only the first load binds. A reload may work on temporaries, and always ends in the same memory."""
        if self.linear is not None:
            return
        n, k = layer.output_size_per_partition, layer.input_size_per_partition
        create_placeholder = partial(torch.empty, dtype=torch.uint8, device="meta")
        self.linear = self._build(create_placeholder(n, k // 2), create_placeholder(n, k // NVFP4_BLOCK), 1.0)
        for buffer, parameter in _PARAMETERS.items():
            setattr(self.linear, buffer, getattr(layer, parameter).data)

    def apply_weights(self, layer: Any, x: torch.Tensor, bias: torch.Tensor | None = None) -> torch.Tensor:
        assert self.linear is not None, "the layer's weights have not been loaded"
        out = self.linear.forward(x)
        return out if bias is None else out.add_(bias)
