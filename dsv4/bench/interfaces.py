"""Every feature through every way of calling it, at random sizes. docs/interfaces.md explains the columns."""

import math
import random
from collections.abc import Iterator
from functools import partial

import torch
from torch.utils._pytree import tree_leaves

from dsv4.bench.comparison import AGREEMENT_LIMIT, Baseline, measure_case
from dsv4.bench.results import Row
from dsv4.bench.timing import COLD_BYTES, Call, Roofline, measure_host_us
from dsv4.bench.workloads import FEATURES, MIN_HEADS, Size, Workload
from dsv4.reference.inputs import Generator

CALLS_PER_GRAPH = 8
HOST_BATCH_SIZE = 16


def sample_sizes(feature: str, seed: int) -> dict[str, Size]:
    generator, min_heads = random.Random(f"{feature} {seed}"), MIN_HEADS.get(feature, 0)
    small, typical = (
        Size(
            generator.randint(*batches),
            128 * generator.randint(*contexts),
            max(generator.choice([16, 32, 64, 128]), min_heads),
        )
        for batches, contexts in [((1, 7), (2, 6)), ((33, 127), (7, 13))]
    )
    return {
        "small": small,
        "typical": typical,
        "10x context": typical._replace(context=10 * typical.context),
        "10x batch": typical._replace(batch=10 * typical.batch),
    }


def _measure_max_megabytes(call: Call) -> float:
    """The memory that a call allocates, its results included."""
    torch.cuda.reset_peak_memory_stats()
    allocated_bytes = torch.cuda.memory_allocated()
    call()
    return (torch.cuda.max_memory_allocated() - allocated_bytes) / 1e6


def _compile_call(workload: Workload) -> Call:
    torch.compiler.reset()
    eager_call = workload.call
    call = partial(
        torch.compile(eager_call.func, fullgraph=True, dynamic=False), *eager_call.args, **eager_call.keywords
    )
    pairs = zip(tree_leaves(call()), tree_leaves(eager_call()), strict=True)
    if not all(torch.equal(compiled.float(), eager.float()) for compiled, eager in pairs):
        raise ArithmeticError(f"{eager_call.func} gives different bits under torch.compile")
    return call


def measure_feature(roofline: Roofline, feature: str, size: Size, with_host_times: bool) -> Row:
    """Inputs repeat within the graph only after COLD_BYTES of others."""
    generator = Generator("cuda")
    first = FEATURES[feature](generator, size)
    copy_count = min(CALLS_PER_GRAPH, math.ceil(COLD_BYTES / first.moved_bytes))
    workloads = [first, *(FEATURES[feature](generator, size) for _ in range(copy_count - 1))]
    repeat_count = CALLS_PER_GRAPH // copy_count

    def make_baseline_calls() -> list[Call]:
        calls = [workload.make_baseline_call() for workload in workloads if workload.make_baseline_call]
        for call in calls:
            call()  # FlashMLA makes its split plan here, outside the graph.
        return calls * repeat_count

    error_limit = AGREEMENT_LIMIT if first.baseline == "FlashMLA" else None
    row = measure_case(
        {"feature": feature, **size._asdict()},
        [workload.call for workload in workloads] * repeat_count,
        {first.baseline: Baseline(make_baseline_calls, error_limit)} if first.baseline else {},
        roofline.compute_roofline_us(first.moved_bytes, first.flops),
    )
    row.extra["MB"] = _measure_max_megabytes(first.call)
    if with_host_times:
        row.extra["host"] = measure_host_us(first.call, HOST_BATCH_SIZE)
        if row.baseline_us:
            row.extra["baseline host"] = measure_host_us(make_baseline_calls()[0], HOST_BATCH_SIZE)
        compiled_call = _compile_call(first)
        row.extra["compiled host"] = measure_host_us(compiled_call, HOST_BATCH_SIZE)
        row.extra["compiled MB"] = _measure_max_megabytes(compiled_call)
    return row


def run_suite(roofline: Roofline, seed: int = 0) -> Iterator[Row]:
    for feature in FEATURES:
        for label, size in sample_sizes(feature, seed).items():
            yield measure_feature(roofline, feature, size, with_host_times=label == "typical")
