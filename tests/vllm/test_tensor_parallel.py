"""Two ranks in separate processes, in vLLM's process group over loopback."""

from tests.vllm import machine

# isort: split
import subprocess
import sys

import torch
from vllm.model_executor.layers.linear import RowParallelLinear

import dsv4
from dsv4.formats import nvfp4
from dsv4.numerics.errors import compute_row_errors
from tests.vllm import engine
from tests.vllm.serving import Request, Server
from tests.vllm.test_linear import FusedLinear, make_quant_config

WORLD_SIZE = 2


def check_attention_sink_sharding(rank):
    requests = [Request(130, 1), Request(0, 2)]
    server = Server({"num_attention_heads": 16}, tensor_parallel_size=WORLD_SIZE).allocate_caches()
    server.fill_caches(requests)
    server.select_topk(requests)
    metadata, q, local_heads = (
        server.build_metadata(requests),
        torch.randn(3, 16, 512).bfloat16(),
        slice(8 * rank, 8 * rank + 8),
    )
    for layer in server.layers:
        out = server.run_attention(layer, q[:, local_heads].contiguous(), metadata)
        assert compute_row_errors(out, server.compute_expected(layer, q, requests)[:, local_heads]).max() < 8e-3


def check_column_parallel_global_scales(rank):
    fused = FusedLinear(tensor_parallel_size=WORLD_SIZE).load_weights()
    x = fused.make_input()
    for part, shard in zip(fused.layer(x).split([48, 16], dim=1), fused.shards, strict=True):
        assert (
            compute_row_errors(part, dsv4.reference.Nvfp4Linear(*shard)(x).chunk(WORLD_SIZE, dim=1)[rank]).max() < 8e-3
        )


def check_row_parallel_bias_is_added_once(rank):
    torch.manual_seed(0)
    tensors, x = (
        (*nvfp4.quantize(torch.randn(64, 160) / 10), torch.randn(64).bfloat16()),
        torch.randn(3, 160).bfloat16(),
    )
    with engine.enter_loading_context(engine.make_config(tensor_parallel_size=WORLD_SIZE)):
        layer = RowParallelLinear(160, 64, quant_config=make_quant_config("modelopt", True), reduce_results=True)
        for name, tensor in zip(("weight", "weight_scale", "weight_scale_2", "bias"), tensors, strict=True):
            getattr(layer, name).weight_loader(getattr(layer, name), tensor)
        layer.quant_method.process_weights_after_loading(layer)
    out, _ = layer(x.chunk(WORLD_SIZE, dim=1)[rank])
    assert compute_row_errors(out, dsv4.reference.Nvfp4Linear(*tensors)(x)).max() < 8e-3


def test_two_ranks(tmp_path):
    command = [sys.executable, "-m", "tests.vllm.test_tensor_parallel", tmp_path]
    ranks = [subprocess.Popen([*command, str(rank)]) for rank in range(WORLD_SIZE)]
    try:
        assert [rank.wait(timeout=600) for rank in ranks] == [0] * WORLD_SIZE
    finally:
        for rank in ranks:
            rank.kill()


if __name__ == "__main__":
    directory, rank = sys.argv[1], int(sys.argv[2])
    machine.Platform.device_count = classmethod(lambda _: WORLD_SIZE)
    engine.init_distributed(directory, rank, WORLD_SIZE)
    with engine.emulate_gpu("sm_90a"):
        check_attention_sink_sharding(rank)
        check_column_parallel_global_scales(rank)
        check_row_parallel_bias_is_added_once(rank)
