"""The vLLM plugin. vLLM calls `register` in each of its processes, through the `vllm.general_plugins` entry point.

vLLM has no hook that picks V4's attention class or a weight-only NVFP4 kernel, so the plugin wraps the private
functions that do. That ties it to the releases whose source it was checked against.
"""

import logging
import os
from collections.abc import Callable
from functools import cache, partial
from importlib import import_module
from importlib.metadata import version
from typing import Any

import wrapt

from dsv4.integrations.vllm.features import DISABLE_VARIABLE, ENABLE_VARIABLE, read_features

VERSIONS = ("0.36.0",)

_MODELOPT = "vllm.model_executor.layers.quantization.modelopt"
_COMPRESSED = "vllm.model_executor.layers.quantization.compressed_tensors.schemes.compressed_tensors_w4a4_nvfp4"
_WRAPPED = (
    ("vllm.models.deepseek_v4.nvidia.model", "_select_dsv4_attn_cls", "attention", "select_class"),
    (_MODELOPT, "init_nvfp4_linear_kernel", "linear", "select_kernel"),
    (_MODELOPT, "ModelOptLinearMethod.process_weights_after_loading", "linear", "process_modelopt"),
    (_COMPRESSED, "init_nvfp4_linear_kernel", "linear", "select_kernel"),
    (_COMPRESSED, "CompressedTensorsW4A4Fp4.process_weights_after_loading", "linear", "process_compressed_tensors"),
)
"""vLLM's module and function, then the module and function here that wrap it."""

# Only loggers under vLLM's own reach its log.
logger = logging.getLogger("vllm.dsv4")


def is_supported_version(vllm_version: str) -> bool:
    """A local suffix such as "+cu130" names a build, and is ignored."""
    return vllm_version.partition("+")[0] in VERSIONS


@cache
def register() -> None:
    """Arrange for vLLM to pick dsv4's kernels. This imports no model code and leaves CUDA uninitialized."""
    installed = version("vllm")
    if not is_supported_version(installed):
        supported = " or ".join(VERSIONS)
        logger.warning("dsv4 leaves vLLM as it is: this is vLLM %s, and dsv4 needs %s.", installed, supported)
        return
    for variable in (ENABLE_VARIABLE, DISABLE_VARIABLE):
        read_features(variable)
        # vLLM passes the variables in this table on to Ray workers.
        import_module("vllm.envs").environment_variables[variable] = partial(os.getenv, variable)
    for entry in _WRAPPED:
        _wrap_once_imported(*entry)


def _wrap_once_imported(module: str, function: str, wrapper_module: str, wrapper: str) -> None:
    def call_wrapper(stock: Callable[..., Any], _: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        return getattr(import_module(f"{__name__}.{wrapper_module}"), wrapper)(stock, *args, **kwargs)

    wrapt.register_post_import_hook(partial(wrapt.wrap_function_wrapper, name=function, wrapper=call_wrapper), module)
