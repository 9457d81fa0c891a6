"""GPU and host timing, and the roofline bound that times are compared with."""

import math
import statistics
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache, partial

import torch

Call = Callable[[], object]

COLD_BYTES = 200_000_000
"""Four times an H100's L2: reading this many bytes evicts everything else."""
COOLDOWN_SECONDS = 0.05
WARMUP_COUNT, SAMPLE_COUNT = 2, 7


def count_input_copies(bytes_per_call: float, max_count: int = 128) -> int:
    """The number of calls in a graph. Each needs its own inputs, or it would find them in L2."""
    return min(max_count, max(4, math.ceil(COLD_BYTES / bytes_per_call)))


@cache
def _make_l2_flush() -> Call:
    """It only reads: dirty lines would be written back during the timed replay."""
    return torch.zeros(COLD_BYTES // 4, device="cuda").sum


def measure_graph_us(calls: Sequence[Call], cooldown: bool = False) -> float:
    """Microseconds per call when `calls` run back to back in one CUDA graph: the median of replays from a cold L2.

    Large GEMMs reach the GPU's power limit. With `cooldown`, the previous measurement does not slow this one.
    """
    flush_l2, graph = _make_l2_flush(), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        for call in calls:
            call()
    if cooldown:
        time.sleep(COOLDOWN_SECONDS)
    samples_ms = []
    for _ in range(WARMUP_COUNT + SAMPLE_COUNT):
        start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
        flush_l2()
        start.record()
        graph.replay()
        end.record()
        end.synchronize()
        samples_ms.append(start.elapsed_time(end))
    return statistics.median(samples_ms[WARMUP_COUNT:]) * 1e3 / len(calls)


@cache
def _prepare_spacer() -> tuple[Call, float]:
    """A small PyTorch kernel, which takes no part in programmatic dependent launch, and its own time."""
    spacer = partial(torch.zeros(32, device="cuda").add_, 1)
    spacer()
    return spacer, measure_graph_us([spacer] * 512)


def measure_interleaved_us(calls: Sequence[Call], cooldown: bool = False) -> float:
    """Microseconds per call when each of `calls` follows a small PyTorch kernel, less that kernel's own time.

    A model never launches one kernel twice in a row, so overlap with a copy of itself must not count.
    """
    spacer, spacer_us = _prepare_spacer()
    calls[0]()  # Compilation and planning cannot be captured.
    pair_us = 2 * measure_graph_us([step for call in calls for step in (spacer, call)], cooldown)
    if pair_us <= spacer_us:
        raise RuntimeError(
            f"a call and the kernel before it took {pair_us:.2f} us, but that kernel by itself {spacer_us:.2f} us; "
            "is another process using the GPU?"
        )
    return pair_us - spacer_us


def measure_host_us(call: Call, batch_size: int = 50) -> float:
    """Microseconds of CPU time per eager call. `batch_size` calls must not fill the launch queue."""
    samples_seconds = []
    for _ in range(WARMUP_COUNT + SAMPLE_COUNT):
        torch.cuda.synchronize()
        start = time.perf_counter()
        for _ in range(batch_size):
            call()
        samples_seconds.append(time.perf_counter() - start)
    return statistics.median(samples_seconds[WARMUP_COUNT:]) * 1e6 / batch_size


@dataclass(frozen=True)
class Roofline:
    """What this GPU reaches on a large elementwise kernel and a large BF16 GEMM."""

    bytes_per_us: float
    flops_per_us: float

    @classmethod
    def measure_gpu(cls) -> "Roofline":
        source = torch.randn(1 << 29, device="cuda", dtype=torch.bfloat16)
        matrix = source[: 8192**2].view(8192, 8192)
        # A captured copy_() becomes a memcpy node, which is slower than a kernel.
        stream_us = measure_interleaved_us([partial(torch.neg, source, out=torch.empty_like(source))] * 3)
        gemm_us = measure_interleaved_us([partial(torch.mm, matrix, matrix.T)] * 3, cooldown=True)
        return cls(2 * source.nbytes / stream_us, 2 * 8192**3 / gemm_us)

    def compute_roofline_us(self, moved_bytes: float, flops: float = 0) -> float:
        return max(moved_bytes / self.bytes_per_us, flops / self.flops_per_us)
