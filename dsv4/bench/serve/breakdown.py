"""Divides a profile's GPU time among kernels, and kernels among the parts of the model."""

import re
from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import NamedTuple

GROUPS = ("attention", "indexer", "compressor", "linears", "experts", "mHC", "other")
_PATTERNS = (
    ("mHC", r"mhc_|hc_prenorm|hc_head"),
    ("attention", r"sparse_attention|flash_|sparse_attn|mla_|qnorm|InvRope|(Combine|Global|C128a)Topk|SWAIndices"),
    # Some of vLLM's CuTe DSL kernels are all named `device_kernel`, and differ in the type of their first argument.
    ("attention", r"device_kernel_tensorptrbf16"),
    ("indexer", r"mqa_logits|indexer|device_kernel_tensorptri64"),
    ("compressor", r"compress|PartialStates|device_kernel_tensorptrf32"),
    ("experts", r"moe|expert|softplus|LLBf16|humming"),
    ("indexer", r"top_?k"),
    ("linears", r"gemm|nvjet|cublas|cutlass|quant|act_and_mul"),
)
"""The first pattern that occurs in a kernel's name, in any case, gives its group."""


class KernelEvent(NamedTuple):
    start_ns: int
    end_ns: int
    stream: int
    name: str


def attribute_gpu_time(events: Iterable[KernelEvent]) -> dict[str, float]:
    """Return microseconds by kernel name, which add up to the time for which the GPU was busy.

    A kernel that PDL starts early counts from the end of its predecessor on the stream. Kernels that run concurrently
    on different streams share that interval equally.
    """
    boundaries, stream_ends = [], defaultdict[int, int](int)
    for start, end, stream, name in sorted(events):
        start = max(start, stream_ends[stream])
        if end > start:
            boundaries += [(start, True, name), (end, False, name)]
            stream_ends[stream] = end
    times, running, previous = defaultdict[str, float](float), list[str](), 0
    for timestamp, is_start, name in sorted(boundaries):
        for running_name in running:
            times[running_name] += (timestamp - previous) / 1e3 / len(running)
        (running.append if is_start else running.remove)(name)
        previous = timestamp
    return dict(times)


def classify_kernel(name: str) -> str:
    return next((group for group, pattern in _PATTERNS if re.search(pattern, name, re.IGNORECASE)), "other")


def sum_by_group(kernel_times: Mapping[str, float]) -> dict[str, float]:
    times = dict.fromkeys(GROUPS, 0.0)
    for name, time in kernel_times.items():
        times[classify_kernel(name)] += time
    return times
