"""Every operation under load. The shards are meant for `pytest -n 8`, whose processes also compete for the GPU."""

import random

import pytest
import torch

from dsv4 import registry
from tests.integration.ops.stress.calls import FACTORIES, OPERATION_CYCLE, make_random_call
from tests.integration.ops.stress.helpers import ErrorLog, capture_graph, launch_all, run_and_check

SHARDS = 8
CALLS = REPLAYS = 10_000
LENGTH_FACTORS = [1, 0.83, 0.3, 0]
"""Of the sampled lengths."""

sharded = pytest.mark.parametrize("shard", range(SHARDS))


def check_calls(seeds, device):
    errors = ErrorLog()
    for seed in seeds:
        try:
            call = make_random_call(seed, device)
            errors.check_result(call, call.run_poisoned())
        except Exception as error:
            error.add_note(f"at seed {seed}")
            raise
    errors.assert_passed()


def test_every_operation_is_sampled():
    assert set(registry.OPERATIONS) <= set(FACTORIES)


@pytest.mark.slow
def test_a_few_calls_of_each_operation(device):
    check_calls(range(3 * len(OPERATION_CYCLE)), device)


@pytest.mark.gpu
@sharded
def test_random_calls(shard):
    check_calls(range(shard * CALLS // SHARDS, (shard + 1) * CALLS // SHARDS), "cuda")


@pytest.mark.gpu
@sharded
def test_graph_replays_with_changing_lengths(shard, graphs=10):
    errors, generator = ErrorLog(), random.Random(shard)
    for graph_idx in range(shard * graphs, (shard + 1) * graphs):
        calls = [make_random_call(CALLS + 4 * graph_idx + i, "cuda") for i in range(4)]
        generator.shuffle(calls)
        lengths = [tensor for call in calls for tensor in call.lengths]
        states = [[(tensor * fraction).to(tensor.dtype) for tensor in lengths] for fraction in LENGTH_FACTORS]

        def set_lengths(state, lengths=lengths):
            for tensor, values in zip(lengths, state, strict=True):
                tensor.copy_(values)

        expected = [set_lengths(state) or run_and_check(calls, errors) for state in states]
        (graph, results), name = capture_graph(calls), ", ".join(call.name for call in calls)
        for _ in range(REPLAYS // SHARDS // graphs):
            set_lengths(states[state_index := generator.randrange(len(states))])
            graph.replay()
            errors.compare_bits(name, results, expected[state_index])
    errors.assert_passed()


@pytest.mark.gpu
@sharded
def test_two_concurrent_streams(shard):
    errors, streams = ErrorLog(), [torch.cuda.Stream(), torch.cuda.Stream()]
    sides = [
        [
            make_random_call(2 * CALLS + (2 * shard + side) * len(OPERATION_CYCLE) + i, "cuda")
            for i in range(len(OPERATION_CYCLE))
        ]
        for side in range(2)
    ]
    random.Random(shard).shuffle(sides[1])
    expected, graphs = [run_and_check(calls, errors) for calls in sides], [capture_graph(calls) for calls in sides]
    torch.cuda.synchronize()
    for _ in range(10):
        # Both streams are held until the host has queued their work, so that it really runs concurrently.
        torch.cuda._sleep(10_000_000)
        for stream, calls, (graph, results), side_expected in zip(streams, sides, graphs, expected, strict=True):
            stream.wait_stream(torch.cuda.default_stream())
            with torch.cuda.stream(stream):
                graph.replay()
                eager = launch_all(calls)
                errors.compare_bits(f"the graph from {calls[0].name}", results, side_expected)
                errors.compare_bits(f"the calls from {calls[0].name}", eager, side_expected)
        torch.cuda.synchronize()
    errors.assert_passed()
