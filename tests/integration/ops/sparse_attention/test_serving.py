"""What an inference engine relies on: CUDA graphs, streams, torch.compile, and no compilation after warm-up."""

import math

import pytest
import torch

import dsv4
from dsv4 import Keys
from dsv4.reference.inputs import Generator, make_constant_cache
from dsv4.runtime import cache
from tests.assertions import assert_constant_rows, assert_equal
from tests.integration.ops.cuda_graphs import capture_graph
from tests.integration.ops.sparse_attention.helpers import (
    INF,
    make_int32,
    make_zero_queries,
    run_and_check,
    run_attention,
)
from tests.platforms import slow_if_emulated


def make_decode_batches(*shapes):
    generator = Generator("cuda")
    window, compressed = generator.make_cache(4096), generator.make_cache(65536)
    return [generator.make_decode_inputs(*shape, window, compressed, ragged=True) for shape in shapes]


@pytest.mark.gpu
@pytest.mark.parametrize("token_count", [1, 200])
def test_graph_replay_reads_current_lengths(token_count):
    keys = Keys(
        make_constant_cache([2, 4], "cuda"),
        make_int32([[0] * 128 + [1] * 128] * token_count, "cuda"),
        make_int32([1] * token_count, "cuda"),
    )
    q = make_zero_queries(token_count, 16, "cuda")
    graph, result = capture_graph(lambda: run_attention(q, [keys]))
    for length, out, lse in [(1, 2, 0), (256, 3, math.log(256)), (0, 0, -INF)]:
        keys.lengths.fill_(length)
        graph.replay()
        assert_constant_rows(result, out, lse)


@pytest.mark.gpu
@pytest.mark.parametrize("token_count", [1, 150])
def test_graph_owns_its_workspace(token_count):
    small, large = make_decode_batches((token_count, 64, 2048), (4096, 16, 512))
    graph, result = capture_graph(lambda: run_attention(*small))
    run_attention(*large)
    canaries = [torch.full((1 << size,), 0x5A, dtype=torch.uint8, device="cuda") for size in range(9, 27) for _ in "ab"]
    for _ in range(3):
        graph.replay()
    assert all((canary == 0x5A).all() for canary in canaries)
    assert_equal(result, run_and_check(*small))


@pytest.mark.gpu
def test_concurrent_graphs_and_eager_calls_on_several_streams():
    batches = make_decode_batches((150, 128, 2048), (140, 16, 4096), (3, 16, 1024), (150, 64, 2048))
    expected = [run_and_check(*batch) for batch in batches]
    graphs = [capture_graph(lambda batch=batch: run_attention(*batch)) for batch in batches]
    streams = [torch.cuda.Stream() for _ in batches]
    torch.cuda.synchronize()
    results = []
    for _ in range(20):
        for batch, (graph, _), stream, expected_result in zip(batches, graphs, streams, expected, strict=True):
            with torch.cuda.stream(stream):
                graph.replay()
                results.append((run_attention(*batch), expected_result))
    torch.cuda.synchronize()
    for result, expected_result in [*results, *zip((result for _, result in graphs), expected, strict=True)]:
        assert_equal(result, expected_result)


@pytest.mark.gpu
@pytest.mark.parametrize("shape", [(1, 16, 1024), (40, 8, 512), (150, 64, 512)])
def test_pdl_launch_reads_the_previous_result(shape):
    ((q, keys, sink),) = make_decode_batches(shape)

    def run_chain(after_launch):
        x = q
        for _ in range(30):
            x, lse = dsv4.sparse_attention(x, keys, sink)
            after_launch()
        return x, lse

    expected = run_chain(torch.cuda.synchronize)
    graph, result = capture_graph(lambda: run_chain(lambda: None))
    for _ in range(20):
        graph.replay()
        assert_equal(result, expected)


@pytest.mark.gpu
def test_no_host_synchronization():
    (batch,) = make_decode_batches((150, 16, 1024))
    torch.cuda.set_sync_debug_mode("error")
    try:
        result = dsv4.sparse_attention(*batch)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert_equal(result, run_and_check(*batch))


@slow_if_emulated
def test_nothing_compiles_or_loads_after_warmup(device, monkeypatch):
    dsv4.warmup("sparse_attention", device=device)
    monkeypatch.setattr(cache, "get", None)
    generator = Generator(device, seed=1)
    for token_count in [1, 7, 65, 4097] if device == "cuda" else [1, 7]:
        run_and_check(
            generator.make_queries(token_count, 11),
            [generator.make_keys(generator.make_cache(100 + token_count, 4), token_count, 40)],
        )


@pytest.mark.quick_case(page_size=64)
@pytest.mark.parametrize("page_size", [64, None])
def test_torch_compile_matches_eager_bitwise(device, page_size):
    generator = Generator(device)
    q, keys, sink = generator.make_decode_inputs(
        2, 16, 40, generator.make_cache(256), generator.make_cache(256, page_size)
    )

    def run_model(q):
        out, lse = dsv4.sparse_attention(q * 2, keys, sink)
        return -out, -lse

    assert_equal(torch.compile(run_model, fullgraph=True, backend="aot_eager")(q), run_model(q))


def test_parameters_are_accepted(device):
    generator = Generator(device)
    q, keys, sink = generator.make_decode_inputs(1, 8, 0, generator.make_cache(256), None)
    assert_equal(
        run_attention(q.clone().requires_grad_(), keys, torch.nn.Parameter(sink)), run_attention(q, keys, sink)
    )
