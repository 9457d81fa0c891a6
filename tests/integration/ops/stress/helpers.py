"""Launching random calls, and collecting their errors."""

import torch

from tests.integration.ops.stress.calls import has_different_bits


class ErrorLog:
    """Error ratios stay on the device until the end, since synchronizing for each would dominate the time."""

    def __init__(self):
        self.names, self.ratios = [], []

    def check_result(self, call, result):
        self.names.append(call.name)
        self.ratios.append(call.check_result(*result).double())

    def compare_bits(self, name, results, expected):
        self.names.append(f"bits of {name}")
        self.ratios.append(has_different_bits(results, expected).double() * 2)

    def assert_passed(self):
        ratios = dict(zip(enumerate(self.names), torch.stack(self.ratios).tolist(), strict=True))
        failures = {name: f"{ratio:.3g}x the limit" for (_, name), ratio in ratios.items() if not ratio <= 1}
        assert not failures, f"{len(failures)} failed: {list(failures.items())[:20]}"


def launch_all(calls):
    """Back to back and unpoisoned, so that each launch overlaps the one before."""
    return [part for call in calls for part in call.launch()]


def run_and_check(calls, errors):
    copies = []
    for call in calls:
        errors.check_result(call, result := call.run_poisoned())
        copies += [part.clone() for part in result]
    return copies


def capture_graph(calls, warm_up=True):
    """`torch.cuda.graph` would empty the allocator's cache each time."""
    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    with torch.cuda.stream(stream):
        stream.wait_stream(torch.cuda.default_stream())
        if warm_up:
            launch_all(calls)
        graph.capture_begin()
        try:
            results = launch_all(calls)
        finally:
            graph.capture_end()
    torch.cuda.default_stream().wait_stream(stream)
    return graph, results
