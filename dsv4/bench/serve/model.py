"""One tensor-parallel-8 rank of DeepSeek-V4, in the public checkpoints' formats, with seeded weights."""

import math
import zlib
from typing import Any, NamedTuple

import torch

TENSOR_PARALLEL_SIZE = 8
LOAD_FORMAT = "dsv4_seeded"
_E2M1_RMS = 2.93
_LOGIT_SPREAD = 2.0
"""Queries have unit RMS, so the weight of the KV norms is the standard deviation of the attention logits."""


class Shape(NamedTuple):
    """The whole model's sizes."""

    layer_count: int
    hidden_size: int
    head_count: int
    q_lora_rank: int
    index_topk: int
    expert_count: int
    expert_width: int
    routed_scaling_factor: float
    first_compress_ratio: int
    """Of layers 0 and 1. The others alternate between 4 and 128."""


SHAPES = {
    "flash": Shape(43, 4096, 64, 1024, 512, 256, 2048, 1.5, 0),
    "pro": Shape(61, 7168, 128, 1536, 1024, 384, 3072, 2.5, 128),
}


def create_config(name: str, layer_count: int) -> dict[str, Any]:
    """Return the config.json of a model that has the sizes of one rank: block-FP8 linears and MXFP4 experts."""
    shape = SHAPES[name]
    head_count = shape.head_count // TENSOR_PARALLEL_SIZE
    ratios = [shape.first_compress_ratio] * 2 + [4, 128] * layer_count
    return {
        "architectures": ["DeepseekV4ForCausalLM"],
        "model_type": "deepseek_v4",
        "dtype": "bfloat16",
        "vocab_size": 129280 // TENSOR_PARALLEL_SIZE,
        "hidden_size": shape.hidden_size,
        "num_hidden_layers": layer_count,
        "compress_ratios": [*ratios[:layer_count], 0],  # The last is the MTP layer's.
        "num_attention_heads": head_count,
        "o_groups": head_count // 8,
        "q_lora_rank": shape.q_lora_rank,
        "index_topk": shape.index_topk,
        "rope_scaling": {
            "type": "yarn",
            "factor": 16,
            "original_max_position_embeddings": 65536,
            "beta_fast": 32,
            "beta_slow": 1,
        },
        "n_routed_experts": shape.expert_count,
        "moe_intermediate_size": shape.expert_width // TENSOR_PARALLEL_SIZE,
        "routed_scaling_factor": shape.routed_scaling_factor,
        "num_hash_layers": 3,
        "topk_method": "noaux_tc",
        "expert_dtype": "fp4",
        "quantization_config": {
            "quant_method": "fp8",
            "fmt": "e4m3",
            "scale_fmt": "ue8m0",
            "weight_block_size": [128, 128],
            "activation_scheme": "dynamic",
        },
    }


def fill_weights(model: torch.nn.Module, layer_count: int, expert_count: int) -> None:
    """Fill the parameters of vLLM's model, each from a seed of its name.

    Linears preserve the variance, and the residual branches shrink with depth, as in a trained model. With vLLM's own
    dummy weights, the logits hardly depend on attention and every token picks the same experts.
    """
    for name, parameter in model.named_parameters():
        module_name, _, parameter_name = name.rpartition(".")
        module, tensor = model.get_submodule(module_name), parameter.data
        generator = torch.Generator(tensor.device).manual_seed(zlib.crc32(name.encode()))
        if parameter_name == "attn_sink":  # vLLM pads it with -inf, to a size that depends on the backend.
            tensor[: getattr(module, "n_local_heads", None)].normal_(generator=generator)
        elif parameter_name == "tid2eid":
            scores = tensor.new_empty(len(tensor), expert_count, dtype=torch.float32).uniform_(generator=generator)
            tensor.copy_(scores.argsort(dim=1)[:, : tensor.shape[1]])
        elif "weight_scale" in parameter_name:
            weight = getattr(module, parameter_name.partition("_scale")[0])
            _fill_block_scales(tensor, weight, _get_branch_gain(name, layer_count))
        else:
            _fill_parameter(name, tensor, generator)


def _get_branch_gain(name: str, layer_count: int) -> float:
    if ".wo_b." in name:
        return 2 / math.sqrt(layer_count)
    return 0.5 / math.sqrt(layer_count) if ".w2_" in name or ".down_proj." in name else 1


def _fill_block_scales(scales: torch.Tensor, weight: torch.Tensor, gain: float) -> None:
    """Set every scale to the power of two that makes the layer multiply the RMS of its input by about `gain`."""
    is_fp4 = weight.dtype is torch.uint8
    row_norm = math.sqrt(2 * weight.shape[-1]) * _E2M1_RMS if is_fp4 else math.sqrt(weight.shape[-1])
    exponent = round(math.log2(gain / row_norm))
    if scales.element_size() == 1:
        scales.view(torch.uint8).fill_(exponent + 127)
    else:
        scales.fill_(2.0**exponent)


def _fill_parameter(name: str, tensor: torch.Tensor, generator: torch.Generator) -> None:
    if tensor.dtype is torch.uint8:
        tensor.random_(256, generator=generator)
    elif tensor.ndim > 1:
        has_unit_variance = tensor.element_size() == 1 or name.endswith((".embed_tokens.weight", ".ape"))
        deviation = 1 if has_unit_variance else tensor.shape[-1] ** -0.5
        tensor.copy_(torch.empty_like(tensor, dtype=torch.float32).normal_(std=deviation, generator=generator))
    elif name.endswith((".kv_norm.weight", "attn.compressor.norm.weight")):
        tensor.fill_(_LOGIT_SPREAD)
    else:
        tensor.fill_(1 if "norm" in name or name.endswith("_scale") else 0)
