"""The self-test of the activation quantizer."""

import torch

from dsv4 import reference
from dsv4.formats import nvfp4, weight_packing_sm100
from dsv4.kernels.common.config import TORCH_DTYPES
from dsv4.kernels.elementwise.config import QuantizeConfig
from dsv4.kernels.gemm.sm100.config import TileQuantizeConfig
from dsv4.ops.quantize.api import launch_quantizer, quantize_activation_nvfp4
from dsv4.reference.inputs import Generator
from dsv4.runtime.executor import Kernel
from dsv4.runtime.self_test import CaseResult, SelfTestCase


def run_self_test(config: QuantizeConfig, kernel: Kernel, device: torch.device) -> bool:
    """Return whether `kernel` gives the reference's bits."""
    with torch.device("cpu"):  # Inference engines make the GPU the default device while they load a model.
        x = torch.randn(140, 272, generator=torch.Generator().manual_seed(0)).to(TORCH_DTYPES[config.dtype])
        values, scales, token_scales = reference.quantize_activation_nvfp4(x)
        expected = [values, scales.view(torch.uint8)]
        if isinstance(config, TileQuantizeConfig):
            expected = [part.flatten(0, 1) for part in weight_packing_sm100.pack_tiles(values, scales, 136)]
        elif config.writes_dequantized:
            expected = [nvfp4.dequantize(values, scales, 1.0, x.dtype)]
        *outputs, out_scales = (torch.zeros_like(part, device=device) for part in (*expected, token_scales))
        launch_quantizer(kernel, x.to(device), None, outputs[0], outputs[-1], out_scales, None)
        pairs = zip((*outputs, out_scales), (*expected, token_scales), strict=True)
        return all(torch.equal(actual.cpu(), part) for actual, part in pairs)


def _run_random_case(device: torch.device) -> CaseResult:
    x = Generator(device).make_rows(9)
    results = quantize_activation_nvfp4(x), reference.quantize_activation_nvfp4(x)
    return CaseResult(*(nvfp4.dequantize(*result, torch.float64) for result in results))


CASES: dict[str, SelfTestCase] = {"quantizer, random": _run_random_case}
