"""CuTe DSL kernels for DeepSeek-V4 inference."""

import importlib
import os
from types import ModuleType

from dsv4 import reference
from dsv4.checkpoint.files import CheckpointError
from dsv4.checkpoint.reader import Checkpoint
from dsv4.formats.keys import Keys
from dsv4.formats.kv_cache import SplitFp8Cache, V4Cache
from dsv4.formats.latent_cache import Bf16Cache, V32Cache
from dsv4.formats.lse import LseConvention, remove_sink
from dsv4.formats.rope import Rope
from dsv4.formats.window import Window
from dsv4.kernels.attention.fmha_mixed_fp8_op import fmha_mixed_fp8_decode_raw
from dsv4.layers.attention import AttentionBlock
from dsv4.layers.linear import Nvfp4Linear
from dsv4.layers.mla import MlaBatch, MlaLayer
from dsv4.ops.dense_attention.api import attention, attention_varlen
from dsv4.ops.kv_insert.api import rope_and_insert
from dsv4.ops.merge.api import merge_attention, merge_attention_across
from dsv4.ops.mla.api import mla_attention
from dsv4.ops.quantize.api import quantize_activation_nvfp4
from dsv4.ops.sparse_attention.api import sparse_attention
from dsv4.registry import supports, warmup
from dsv4.runtime.self_test import KernelCheckError
from dsv4.runtime.target import UnsupportedGpuError
from dsv4.runtime.toolchain import ToolchainError

__version__ = "0.3.0"

__all__ = [
    "AttentionBlock",
    "Bf16Cache",
    "Checkpoint",
    "CheckpointError",
    "KernelCheckError",
    "Keys",
    "LseConvention",
    "MlaBatch",
    "MlaLayer",
    "Nvfp4Linear",
    "Rope",
    "SplitFp8Cache",
    "ToolchainError",
    "UnsupportedGpuError",
    "V4Cache",
    "V32Cache",
    "Window",
    "attention",
    "attention_varlen",
    "fmha_mixed_fp8_decode_raw",
    "merge_attention",
    "merge_attention_across",
    "mla_attention",
    "quantize_activation_nvfp4",
    "reference",
    "remove_sink",
    "rope_and_insert",
    "sparse_attention",
    "supports",
    "warmup",
]


def __getattr__(name: str) -> ModuleType:
    if name in ("emulator", "numerics"):
        return importlib.import_module(f"dsv4.{name}")
    raise AttributeError(f"module 'dsv4' has no attribute {name!r}")


if _arch := os.environ.get("DSV4_EMULATE"):
    importlib.import_module("dsv4.emulator.script").install(_arch)
if os.environ.get("DSV4_CAPTURE"):
    importlib.import_module("dsv4.numerics.recording").capture_from_environment()
