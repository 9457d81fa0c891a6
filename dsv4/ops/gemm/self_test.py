"""The self-tests of the sm80 and sm100 GEMMs, which `runtime/self_test.py` runs before their first use.

The inputs are small multiples of powers of two. FP32 sums them exactly in any order, so the output must be bit-exact.
"""

from collections.abc import Callable, Iterator
from functools import partial

import torch

from dsv4.formats import nvfp4, weight_packing, weight_packing_sm100
from dsv4.formats.weight_format import WEIGHT_BLOCK
from dsv4.kernels.common.config import TORCH_DTYPES
from dsv4.kernels.gemm.config import HEADER_BYTES, TileShape
from dsv4.kernels.gemm.sm80.config import GemmSm80Config
from dsv4.kernels.gemm.sm100.config import GemmSm100Config
from dsv4.ops.gemm.heuristics import plan_launch
from dsv4.runtime.executor import Kernel

Results = Iterator[tuple[torch.Tensor, torch.Tensor]]
"""The actual and the expected output of each launch."""


class _ExactProblem:
    """CPU operands that extend slightly past one tile, and their exact result."""

    def __init__(self, tile: TileShape, k: int, dtype: str, device: torch.device) -> None:
        self.m, self.n, self.device = tile.m + 3, tile.n + 8, device
        self._randint: Callable[..., torch.Tensor] = partial(torch.randint, generator=torch.Generator().manual_seed(0))
        self.x, self.weights = self._make_operand(self.m, k), self._make_operand(self.n, k)
        token_scales = self._randint(-3, 0, (self.m,)).float().exp2()
        scale_bias = self._randint(1, 4, (self.n + -self.n % WEIGHT_BLOCK, 2)).float()
        x, weights = (nvfp4.dequantize(*operand, 1.0, torch.float64) for operand in (self.x, self.weights))
        exact = x @ weights.T * token_scales[:, None] * scale_bias[: self.n, 0] + scale_bias[: self.n, 1]
        self.expected = exact.float().to(TORCH_DTYPES[dtype])
        self.epilogue_tensors = scale_bias.view(torch.int32).flatten().to(device), token_scales.to(device)

    def _make_operand(self, row_count: int, k: int) -> tuple[torch.Tensor, torch.Tensor]:
        scales = self._randint(-1, 1, (row_count, k // nvfp4.NVFP4_BLOCK)).float().exp2().to(torch.float8_e4m3fn)
        return self._randint(256, (row_count, k // 2)).byte(), scales

    def make_output(self) -> torch.Tensor:
        """The copy to the GPU completes all earlier writes, as a kernel that reads before its PDL wait requires."""
        return torch.full_like(self.expected, torch.nan).to(self.device)


def _run_sm80(config: GemmSm80Config, kernel: Kernel, device: torch.device) -> Results:
    problem = _ExactProblem(config.tile_shape, config.num_stages * config.stage_k + WEIGHT_BLOCK, config.dtype, device)
    x = nvfp4.dequantize(*problem.x, 1.0, TORCH_DTYPES[config.dtype]).to(device)
    weights = weight_packing.pack_weights(*problem.weights).to(device)
    kernel(x, weights, *problem.epilogue_tensors, out := problem.make_output(), 1)
    yield out, problem.expected


def _run_sm100(config: GemmSm100Config, kernel: Kernel, device: torch.device) -> Results:
    """One CTA wraps around both pipelines. Then split-K runs with its partials in the stages, and outside them."""
    problem = _ExactProblem(config.cluster_tile_shape, k := 5 * config.stage_k, config.dtype, device)
    x_tiles = [part.flatten(0, 1).to(device) for part in weight_packing_sm100.pack_tiles(*problem.x, config.tile_m)]
    weights = weight_packing_sm100.pack_weights(*problem.weights).to(device)
    unsplit, two_way, four_way = (plan_launch(config, problem.m, problem.n, k, size, sm_count=1) for size in (1, 2, 4))
    split_launches = [two_way._replace(stages_offset=HEADER_BYTES), four_way] if config.cta_group == 1 else []
    for launch in unsplit._replace(num_stages=2), *split_launches:
        kernel(*x_tiles, weights, *problem.epilogue_tensors, out := problem.make_output(), launch)
        yield out, problem.expected


def run_self_test(config: GemmSm80Config | GemmSm100Config, kernel: Kernel, device: torch.device) -> bool:
    is_sm80 = isinstance(config, GemmSm80Config)
    run_launches: Callable[..., Results] = _run_sm80 if is_sm80 else _run_sm100
    with torch.device("cpu"):  # Inference engines make the GPU the default device while they load a model.
        return all(torch.equal(out.cpu(), expected) for out, expected in run_launches(config, kernel, device))
