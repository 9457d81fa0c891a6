"""What an inference engine relies on: CUDA graphs, streams, torch.compile and caches beyond 32-bit offsets."""

import pytest
import torch

from dsv4.ops.mla.api import mla_attention
from tests.assertions import assert_equal
from tests.integration.ops.cuda_graphs import capture_graph
from tests.integration.ops.mla.helpers import SCALE, make_random_batch, run_and_check, run_attention


@pytest.mark.gpu
def test_graph_replay_reads_current_lengths():
    batch = make_random_batch("cuda", 16, [9000] * 5)
    graph, result = capture_graph(lambda: run_attention(batch))
    for lengths in ([9000] * 5, [1, 0, 8999, 64, 700], [3] * 5):
        batch.seq_lens.copy_(torch.tensor(lengths))
        graph.replay()
        assert_equal(result, run_and_check(batch))


@pytest.mark.gpu
def test_concurrent_graphs_and_eager_calls_on_several_streams():
    shapes = [(16, [40_000]), (128, [3000, 17, 9000]), (64, list(range(0, 3000, 20))), (16, [1000] * 3)]
    batches = [make_random_batch("cuda", *shape) for shape in shapes]
    expected = [run_and_check(x) for x in batches]
    graphs = [capture_graph(lambda x=x: run_attention(x)) for x in batches]
    streams, results = [torch.cuda.Stream() for _ in batches], []
    torch.cuda.synchronize()
    for stream in streams:
        with torch.cuda.stream(stream):
            torch.cuda._sleep(20_000_000)  # The launches queue behind this, and then compete for SMs.
    for _ in range(20):
        for batch, (graph, _), stream, expected_result in zip(batches, graphs, streams, expected, strict=True):
            with torch.cuda.stream(stream):
                graph.replay()
                results.append((run_attention(batch), expected_result))
    torch.cuda.synchronize()
    for result, expected_result in [*results, *zip((result for _, result in graphs), expected, strict=True)]:
        assert_equal(result, expected_result)


@pytest.mark.gpu
@pytest.mark.parametrize("seq_lens", [[1000], [300] * 150])
def test_pdl_launch_reads_the_previous_result(seq_lens):
    batch = make_random_batch("cuda", 16, seq_lens)

    def run_chain(after_launch):
        x = batch.q_nope
        for _ in range(30):
            x, lse = mla_attention(x, *batch[1:], scale=SCALE)
            after_launch()
        return x, lse

    expected = run_chain(torch.cuda.synchronize)
    graph, result = capture_graph(lambda: run_chain(lambda: None))
    for _ in range(20):
        graph.replay()
        assert_equal(result, expected)


@pytest.mark.gpu
@pytest.mark.parametrize("backend", [None, "sm80"])
def test_no_host_synchronization(backend):
    batch = make_random_batch("cuda", 16, [500, 70], [1, 3])
    expected = run_and_check(batch, backend=backend)
    torch.cuda.set_sync_debug_mode("error")
    try:
        result = run_attention(batch, backend=backend)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert_equal(result, expected)


def test_pages_beyond_32_bit_offsets(device):
    batch = make_random_batch(device, 8, [100], page_size=64)
    cache = torch.empty(70_000, 64, 576, dtype=torch.bfloat16, device=device)
    cache[-2:] = torch.cat(batch[2:4], -1)
    large_batch = batch._replace(latent_cache=cache[..., :512], rope_cache=cache[..., 512:])
    assert_equal(
        run_attention(large_batch._replace(block_table=batch.block_table + len(cache) - 2)), run_attention(batch)
    )


def test_torch_compile(device):
    batch = make_random_batch(device, 8, [70, 20], [1, 2])
    compiled = torch.compile(lambda *x: mla_attention(*x, scale=SCALE), fullgraph=True, backend="aot_eager")
    assert_equal(compiled(*batch), run_attention(batch))
