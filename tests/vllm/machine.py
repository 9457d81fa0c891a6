"""Makes the CUDA build of vLLM run on a CPU. Only what needs a physical GPU is replaced. Import this before vLLM."""

import os
import sys
from types import ModuleType

os.environ.update(
    TRITON_INTERPRET="1",
    CUDA_VISIBLE_DEVICES="",
    VLLM_NO_USAGE_STATS="1",
    VLLM_HOST_IP="127.0.0.1",
    GLOO_SOCKET_IFNAME="lo",
    HF_HUB_OFFLINE="1",
)
for extension in ("_C_stable_libtorch", "vllm_flash_attn._vllm_fa2_C", "_flashmla_C", "_flashmla_extension_C"):
    sys.modules[f"vllm.{extension}"] = ModuleType(extension)

import torch  # noqa: E402
import vllm.platforms  # noqa: E402
from vllm.platforms.cuda import NonNvmlCudaPlatform  # noqa: E402
from vllm.platforms.interface import DeviceCapability  # noqa: E402


class Platform(NonNvmlCudaPlatform):
    device_type, dispatch_key, dist_backend = "cpu", "CPU", "gloo"
    capability = (9, 0)

    @classmethod
    def get_device_capability(cls, device_id=0):
        return DeviceCapability(*cls.capability)

    @classmethod
    def get_device_communicator_cls(cls):
        return "vllm.distributed.device_communicators.base_device_communicator.DeviceCommunicatorBase"

    @classmethod
    def is_arch_support_pdl(cls):
        return False


class Event:
    """Work on a CPU is finished when its call returns, so events and streams have nothing to order."""

    def __init__(self, *args, **kwargs):
        pass


vllm.platforms._current_platform = Platform()
torch.cuda.Event = torch.cuda.Stream = Event

operators = torch.library.Library("_C", "FRAGMENT")
for kind in ("fp8", "block_fp8", "fp4"):
    operators.define(f"cutlass_scaled_mm_supports_{kind}(int capability) -> bool")
    operators.impl(f"cutlass_scaled_mm_supports_{kind}", lambda _: False, "CompositeExplicitAutograd")
operators.define("silu_and_mul_with_clamp(Tensor! out, Tensor x, float limit) -> ()")

from vllm.model_executor.layers import sparse_attn_indexer  # noqa: E402

sparse_attn_indexer.has_deep_gemm = lambda: True
