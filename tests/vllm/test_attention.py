"""vLLM's own V4 model, caches and metadata builders, with dsv4's attention in its layers."""

import math
from collections import Counter
from functools import partial
from itertools import product
from unittest.mock import Mock

import pytest
import torch
from vllm.models.deepseek_v4.common.ops import cache_utils
from vllm.models.deepseek_v4.nvidia import flashmla, model, mtp
from vllm.v1.worker.workspace import init_workspace_manager

import dsv4
from dsv4.integrations import flash_mla
from dsv4.integrations.vllm.attention import Dsv4Attention
from dsv4.integrations.vllm.features import FEATURES, Limits
from dsv4.numerics import capture, load_case
from dsv4.numerics.errors import compute_row_errors
from tests.vllm import engine, machine
from tests.vllm.serving import Request, Server

MIXED = [Request(700, 1), Request(0, 1), Request(253, 5), Request(0, 5)]
"""Two decodes, a prefill chunk that completes an HCA entry and crosses pages, and a fresh prefill."""


def check_layers(server, requests, metadata, padding=0):
    tokens = sum(request.new for request in requests)
    heads = server.layers[0].n_local_heads
    q = (torch.randn(tokens + padding, server.layers[0].padded_heads, 512) * 3).bfloat16()
    q[tokens:] = torch.nan
    server.select_topk(requests)
    outs = [server.run_attention(layer, q, metadata) for layer in server.layers]
    for layer, out in zip(server.layers, outs, strict=True):
        expected = server.compute_expected(layer, q[:, :heads], requests)
        assert compute_row_errors(out[:tokens, :heads], expected).max() < 8e-3, layer.compress_ratio
    return torch.stack(outs)[:, tokens:]


def start_server(requests, model=None, **arguments):
    server = Server(model, **arguments).allocate_caches()
    server.fill_caches(requests)
    return server


@pytest.mark.parametrize("gpu", ["sm_90a", "sm_100a"], indirect=True)
def test_a_mixed_batch_with_padding_on_every_layer_type(gpu, monkeypatch):
    monkeypatch.setenv("DSV4_VLLM_ENABLE", "attention")
    server = start_server(MIXED)
    assert [layer.compress_ratio for layer in server.layers] == [1, 4, 128]
    assert check_layers(server, MIXED, server.build_metadata(MIXED, padding=2), padding=2).eq(0).all()
    assert len(gpu.launches) == 2 * len(server.layers)


def test_captured_calls_replay_to_the_same_bits(gpu, tmp_path):
    requests = [Request(300, 1), Request(126, 3)]
    server = start_server(requests)
    with capture(tmp_path) as saved:
        check_layers(server, requests, server.build_metadata(requests))
    assert len(saved) == 2 * len(server.layers)
    for case, recorded, _ in map(load_case, saved):
        assert all(map(torch.equal, case.run_kernel(dsv4.sparse_attention), recorded))


def test_rows_that_pad_a_piecewise_graph_are_beyond_the_metadata():
    requests = [Request(130, 1), Request(126, 3)]
    server = start_server(requests)
    check_layers(server, requests, server.build_metadata(requests), padding=4)


def test_a_full_graph_replays_with_the_tensors_of_its_capture():
    """Capture sees a dummy batch. Later steps only run the builders, whose results nothing reads."""
    requests = [Request(1100, 1), Request(5, 1)]
    server = start_server(requests)
    captured = server.build_metadata([Request(0, 1)] * 3, max_seq_len=2048, for_cudagraph_capture=True)
    server.build_metadata(requests, padding=1)
    assert check_layers(server, requests, captured, padding=1).eq(0).all()


def test_speculative_tokens_decode_causally_and_the_mtp_layer_is_served_too(gpu):
    requests = [Request(126, 3), Request(300, 2)]
    server = start_server(requests, speculative_config={"method": "mtp", "num_speculative_tokens": 2})
    metadata = server.build_metadata(requests)
    assert metadata[server.layers[0].swa_cache_layer.prefix].num_decode_tokens == 5
    check_layers(server, requests, metadata)
    with engine.enter_loading_context(server.config):
        draft = mtp.DeepSeekV4MTP(vllm_config=server.config)
    assert [layer.compress_ratio for layer in draft.modules() if isinstance(layer, Dsv4Attention)] == [1]


def test_the_profiling_run_reserves_nothing(gpu, monkeypatch):
    monkeypatch.delattr(flashmla, "current_workspace_manager")
    server, q = Server(), torch.ones(4, 8, 512, dtype=torch.bfloat16)
    for layer in server.layers:
        assert layer._fused_qnorm_rope_kv_insert(q, None, None, None).shape == q.shape
        assert server.run_attention(layer, q, None).eq(0).all()
    assert not gpu.launches


def test_a_head_count_that_vllms_insert_kernel_lacks():
    requests = [Request(62, 3)]
    server = start_server(requests, {"num_attention_heads": 6})
    layer, metadata = server.layers[2], server.build_metadata(requests)
    q, kv, positions = torch.randn(4, 6, 512).bfloat16(), torch.randn(4, 512).bfloat16(), server.positions[:4]
    expected_cache, table = dsv4.V4Cache.empty(3), layer.rotary_emb.cos_sin_cache
    expected = dsv4.reference.rope_and_insert(q[:3], kv[:3], expected_cache, torch.arange(3), positions[:3], table)

    rotated = layer._fused_qnorm_rope_kv_insert(q, kv, positions, metadata)

    slots = server.get_slots(layer.swa_cache_layer.prefix, 0, positions[:3])
    assert rotated.shape == (4, 6, 512) and compute_row_errors(rotated[:3], expected).max() < 8e-3
    assert (
        compute_row_errors(
            dsv4.V4Cache(layer.swa_cache_layer.kv_cache).read(slots), expected_cache.read(torch.arange(3))
        ).max()
        < 1e-3
    )


@pytest.mark.parametrize("gpu", ["sm_90a", "sm_100a"], indirect=True)
def test_no_batch_needs_a_kernel_that_was_not_loaded_with_the_model(gpu):
    Server()
    selected, cache = set(), dsv4.V4Cache.empty(64)
    gpu.kernel = lambda config: selected.add(config) or (lambda *_: None)
    for tokens, heads, width in product((1, 3, 64, 500, 8192), (8, 16, 32, 64, 128), (128, 1152, 8320)):
        q = torch.empty(512, dtype=torch.bfloat16).expand(tokens, heads, 512)
        dsv4.sparse_attention(q, [dsv4.Keys(cache, torch.empty(width, dtype=torch.int32).expand(tokens, -1))])
    assert selected and selected <= gpu.loaded


@pytest.fixture
def stock_calls(gpu, monkeypatch):
    """Gives vLLM's own attention dsv4's FlashMLA functions, and counts their calls by phase."""
    calls = Counter()

    def run_phase(phase, function, *args, **kwargs):
        calls[phase] += 1
        return function(*args, **kwargs)

    monkeypatch.setattr(gpu, "kernel", lambda config: lambda *args: type(gpu).kernel(gpu, config)(*args))
    for phase, name in (("decode", "flash_mla_with_kvcache"), ("prefill", "flash_mla_sparse_fwd")):
        monkeypatch.setattr(flashmla, name, partial(run_phase, phase, getattr(flash_mla, name)))
    monkeypatch.setattr(cache_utils, "has_cutedsl", lambda: False)
    monkeypatch.setattr(torch.accelerator, "empty_cache", lambda: None)
    init_workspace_manager(torch.device("cpu"))
    return calls


def test_vllms_own_class_agrees_when_it_imports_dsv4s_flashmla_functions(stock_calls, monkeypatch):
    """Its padding, index mapping and gathering confirm that `Server.compute_expected` attends to what vLLM does."""
    monkeypatch.setenv("DSV4_VLLM_DISABLE", "attention")
    requests = [Request(140, 1), Request(126, 3)]
    server = start_server(requests)
    assert type(server.layers[0]) is flashmla.DeepseekV4FlashMLAAttention
    check_layers(server, requests, server.build_metadata(requests))


@pytest.mark.parametrize(("variable", "stock_phase"), [("", "prefill"), ("decode", "decode")])
def test_a_phase_that_is_left_to_vllm_shares_a_step_with_dsv4s(variable, stock_phase, stock_calls, monkeypatch):
    monkeypatch.setenv("DSV4_VLLM_DISABLE", variable)
    requests = [Request(140, 1), Request(126, 3)]
    server = start_server(requests, {"num_attention_heads": 8 if variable else 32})
    assert server.layers[0].padded_heads == 64
    check_layers(server, requests, server.build_metadata(requests), padding=1)
    assert stock_calls == {stock_phase: len(server.layers)}


def test_a_decode_step_beyond_the_token_limit_is_left_to_vllm(stock_calls, monkeypatch):
    monkeypatch.setitem(FEATURES["decode"].defaults, "sm_90a", Limits(max_tokens=1))
    requests = [Request(130, 1), Request(3, 1)]
    server = start_server(requests)
    for count, expected_calls in ((1, {}), (2, {"decode": len(server.layers)})):
        check_layers(server, requests[:count], server.build_metadata(requests[:count]))
        assert stock_calls == expected_calls


def test_vllms_prefill_workspace_is_reserved_when_it_may_be_needed(monkeypatch):
    server, manager = Server({"num_attention_heads": 32}), Mock()
    monkeypatch.setattr(flashmla, "current_workspace_manager", lambda: manager)
    assert server.run_attention(server.layers[1], torch.ones(4, 64, 512, dtype=torch.bfloat16), None).eq(0).all()
    manager.get_simultaneous.assert_called_once()


@pytest.mark.parametrize(
    ("gpu", "head_count", "enabled", "expected_limits"),
    [
        ("sm_90a", 16, "", (math.inf, math.inf)),
        ("sm_90a", 32, "", (math.inf, 0)),
        ("sm_90a", 128, "", (math.inf, 0)),
        ("sm_90a", 128, "prefill", (math.inf, math.inf)),
        ("sm_100a", 8, "", (32, 0)),
        ("sm_100a", 8, "decode", (math.inf, 0)),
        ("sm_100a", 8, "prefill", (32, math.inf)),
        ("sm_100a", 128, "all", (math.inf, math.inf)),
    ],
    indirect=["gpu"],
)
def test_defaults_cover_only_what_is_faster(gpu, head_count, enabled, expected_limits, log, monkeypatch):
    monkeypatch.setenv("DSV4_VLLM_ENABLE", enabled)
    config = engine.make_config({"num_attention_heads": head_count})
    with engine.enter_loading_context(config):
        layer_class = model._select_dsv4_attn_cls(config)
    assert (layer_class.max_decode_tokens, layer_class.max_prefill_tokens) == expected_limits
    for phase, limit in zip(("decode", "prefill"), expected_limits, strict=True):
        assert (f"DSV4_VLLM_ENABLE={phase}" in log.text) == (limit < math.inf)


@pytest.mark.parametrize("error", [RuntimeError("cannot load\nkernel.so"), ImportError("cannot load kernel.so")])
def test_any_failure_to_load_leaves_attention_to_vllm(error, gpu, log):
    gpu.kernel = Mock(side_effect=error)
    assert all(type(layer) is flashmla.DeepseekV4FlashMLAAttention for layer in Server().layers)
    assert [record.message for record in log.records if record.name == "vllm.dsv4"] == [
        f"dsv4 leaves DeepSeek-V4 {phase} attention to vLLM: {type(error).__name__}: cannot load kernel.so."
        for phase in ("decode", "prefill")
    ]


def test_one_log_line_per_phase_names_what_was_replaced(log):
    server = Server()
    assert all(type(layer) is Dsv4Attention and layer.padded_heads == 8 for layer in server.layers)
    assert [record.message for record in log.records if record.name == "vllm.dsv4"] == [
        f"dsv4 serves DeepSeek-V4 {phase} attention: 8 heads per rank, from the FP8 pages."
        for phase in ("decode", "prefill")
    ]


@pytest.mark.parametrize(
    ("capability", "shape", "arguments", "reason"),
    [
        ((8, 0), {}, {}, "the plugin serves it only on Hopper"),
        ((12, 0), {}, {}, "the plugin serves it only on Hopper"),
        ((9, 0), {}, {"attention_backend": "FLASHMLA_SPARSE_DSV4"}, "the attention backend is set to FLASHMLA"),
        ((9, 0), {}, {"dtype": "float16"}, "the model is torch.float16"),
        ((9, 0), {"head_dim": 256}, {}, "heads are not 512 wide"),
        ((9, 0), {"num_attention_heads": 256}, {}, "a rank has more than 128 heads"),
    ],
)
def test_other_setups_keep_vllms_class(capability, shape, arguments, reason, log, monkeypatch):
    monkeypatch.setattr(machine.Platform, "capability", capability)
    config = engine.make_config(shape, **arguments)
    assert model._select_dsv4_attn_cls(config) is model._select_dsv4_attn_cls.__wrapped__(config)
    assert f"dsv4 leaves DeepSeek-V4 decode attention to vLLM: {reason}" in log.text
