"""The parts of `dsv4 bench serve` that run inside vLLM."""

import pytest
import torch
from vllm import envs
from vllm.engine.arg_utils import EngineArgs
from vllm.model_executor.model_loader import get_model_loader
from vllm.model_executor.model_loader.utils import initialize_model

from dsv4.bench.serve import agreement, launch, worker, workloads
from dsv4.bench.serve.engine import start_engine
from dsv4.integrations.vllm.metadata import Dsv4PartialMetadataBuilder
from tests.vllm import engine
from tests.vllm.serving import Request, Server

SMALL_SIZES = {"hidden_size": 256, "vocab_size": 256, "n_routed_experts": 8, "max_position_embeddings": 2048}


def load_generated_model(tmp_path, shape):
    arguments = launch.create_arguments(tmp_path, 0) | launch.write_generated_model(tmp_path, shape, 4)
    arguments |= {"hf_overrides": SMALL_SIZES, "kernel_config": {"enable_jit_warmup": False}}
    config = EngineArgs(**arguments).create_engine_config()
    with engine.enter_loading_context(config):
        network = initialize_model(config)
        get_model_loader(config.load_config).load_weights(network, config.model_config)
    return network


@pytest.mark.parametrize(
    ("shape", "head_count", "ratios"), [("flash", 8, [1, 1, 4, 128]), ("pro", 16, [128, 128, 4, 128])]
)
def test_generated_model_has_the_public_formats(shape, head_count, ratios, tmp_path):
    layers = load_generated_model(tmp_path, shape).model.layers
    assert [(layer.attn.n_local_heads, layer.attn.compress_ratio) for layer in layers] == [
        (head_count, r) for r in ratios
    ]
    assert layers[0].attn.wq_b.weight.dtype is torch.float8_e4m3fn
    (experts,) = (module for module in layers[0].modules() if hasattr(module, "w13_weight_scale"))
    assert experts.w13_weight.dtype is torch.uint8
    assert experts.w13_weight.numel() == 16 * experts.w13_weight_scale.numel()
    assert layers[0].ffn.gate.tid2eid.sort().values.diff().gt(0).all(), "each token has distinct experts"


def test_seeded_weights_do_not_depend_on_the_plugin(tmp_path, monkeypatch):
    with_plugin = dict(load_generated_model(tmp_path, "flash").named_parameters())
    monkeypatch.setenv("DSV4_VLLM_DISABLE", "all")
    for name, parameter in load_generated_model(tmp_path, "flash").named_parameters():
        unpadded = parameter[: len(with_plugin[name])]
        assert torch.equal(unpadded.view(torch.uint8), with_plugin[name].view(torch.uint8)), name
        assert unpadded.float().isfinite().all() and parameter[len(unpadded) :].float().isneginf().all(), name


def test_the_injected_fault_hides_one_compressed_entry(monkeypatch):
    monkeypatch.setattr(Dsv4PartialMetadataBuilder, "build", Dsv4PartialMetadataBuilder.build)
    server, requests = Server().allocate_caches(), [Request(300, 1), Request(0, 1)]
    worker.WorkerExtension().dsv4_inject_off_by_one()
    metadata = server.build_metadata(requests)
    assert [metadata[layer.prefix].visible_entries.tolist() for layer in server.layers[1:]] == [[74, 0], [1, 0]]


@pytest.fixture
def driver(tmp_path, monkeypatch):
    monkeypatch.setenv("VLLM_ENABLE_V1_MULTIPROCESSING", "0")
    arguments = launch.create_arguments(tmp_path, 0) | launch.write_generated_model(tmp_path, "flash", 4)
    arguments["hf_overrides"] = SMALL_SIZES | {"max_position_embeddings": 65536}
    arguments |= {"kernel_config": {"enable_jit_warmup": False}, "worker_cls": "tests.vllm.mock_worker.MockWorker"}
    yield start_engine(arguments)
    envs.disable_envs_cache()  # A started engine freezes vLLM's environment variables.


def test_schedules_force_the_same_tokens_through_vllms_scheduler(driver):
    (steps,), logprobs, step_sizes = driver.engine.collective_rpc("get_steps"), [], {}
    for schedule in agreement.SCHEDULES:
        steps.clear()
        logprobs.append(driver.collect_logprobs(schedule))
        step_sizes[schedule] = [sizes for sizes in steps if sizes]
        assert (driver.cached_token_count > 0) == (schedule == "cached")
    assert [len(row) for row in logprobs[0]] == [workloads.FORCED_TOKEN_COUNT] * len(workloads.PROMPT_LENGTHS)
    assert all(other == logprobs[0] for other in logprobs)
    assert {len(sizes) for sizes in step_sizes["sequential"]} == {1}
    assert max(map(len, step_sizes["batched"])) == len(workloads.PROMPT_LENGTHS)
    assert sum(min(sizes) == 1 < max(sizes) for sizes in step_sizes["staggered"]) >= len(workloads.PROMPT_LENGTHS)
    aborted_tokens = sum(map(sum, step_sizes["staggered"])) - sum(map(sum, step_sizes["batched"]))
    assert workloads.CHUNK_TOKENS < aborted_tokens < 5 * workloads.CHUNK_TOKENS


def test_timed_steps_have_the_cases_size(driver):
    (steps,) = driver.engine.collective_rpc("get_steps")
    assert driver.time_case(workloads.Case("prefill", 1, 256)) > 0
    assert {tuple(sizes) for sizes in steps if sizes} == {(256,)}
    prefilled_tokens = []
    for _ in range(2):
        steps.clear()
        assert driver.time_case(workloads.Case("decode", 16, 4096)) > 0
        assert [sizes for sizes in steps if sizes][-100:] == [[1] * 16] * 100
        assert not driver.engine.has_unfinished_requests()
        prefilled_tokens.append(sum(size for sizes in steps for size in sizes if size > 1))
    assert prefilled_tokens[1] < prefilled_tokens[0] / 10, "a repeated case reuses the prefix cache"
