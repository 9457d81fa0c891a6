"""FlashMLA's functions: against float64 by FlashMLA's conventions, and on a GPU against FlashMLA itself."""

import math

import pytest
import torch

import dsv4
from dsv4.formats.latent_cache import V32Cache
from dsv4.integrations import flash_mla
from dsv4.numerics.errors import compute_row_errors
from dsv4.reference.inputs import Generator


def compute_attention(q, rows, is_attended, scale, sink=None):
    """Return the output, max logits and LSE of `q` [T, H, D] over `rows` [T, W, D], masked by `is_attended` [T, W]."""
    rows = rows.double().where(is_attended[..., None], 0)
    scores = (q.double() @ rows.mT * scale).masked_fill(~is_attended[:, None], -math.inf)
    lse = scores.logsumexp(-1)
    lse_with_sink = lse if sink is None else lse.logaddexp(sink.double())
    out = (scores - lse_with_sink[..., None]).exp().nan_to_num() @ rows[..., :512]
    return out, scores.amax(-1), lse.where(lse > -math.inf, math.inf)


def make_validity_mask(indices, lengths, slot_count):
    is_attended = (indices >= 0) & (indices < slot_count)
    columns = torch.arange(indices.shape[-1], device=indices.device)
    return is_attended if lengths is None else is_attended & (columns < lengths.view(-1, *[1] * (indices.ndim - 1)))


def assert_results_match(results, expected, row_error_limit=8e-3):
    (out, *statistics), (expected_out, *expected_statistics) = results, expected
    assert out.dtype == torch.bfloat16 and out.shape == expected_out.shape
    assert compute_row_errors(out, expected_out).max() < row_error_limit
    for statistic, expected_statistic in zip(statistics, expected_statistics, strict=True):
        assert statistic.dtype == torch.float32
        torch.testing.assert_close(statistic.double(), expected_statistic.double(), rtol=1e-5, atol=2e-3)


def make_random_indices(generator, slot_count, *shape):
    """Return indices with some -1 entries in every row, and only -1 in the last row."""
    indices = generator.sample_integers(slot_count, *shape)
    indices[..., 3::7] = -1
    indices.view(-1, shape[-1])[-1] = -1
    return indices


def make_random_sink(generator, head_count):
    sink = generator.sample_normal(head_count) * 4 + 8
    sink[1] = -math.inf
    return sink


def make_v32_cache(generator):
    """Return a cache whose scales are powers of two, as FlashMLA's quantizer produces them."""
    rows = generator.sample_normal(512, 576)
    rows[:, :512:128] = rows[:, :512:128].sign() * 7
    return V32Cache.from_rows(rows)


def make_sparse_decode_call(
    device, row_bytes=584, batch_size=2, s_q=1, head_count=8, topk=64, extra_topk=0, lengths=False, sink=False
):
    """Return the keyword arguments of a sparse decode call."""
    generator, width = Generator(device), 512 if row_bytes == 584 else 576
    cache = generator.make_cache(512) if row_bytes == 584 else make_v32_cache(generator)
    call = {
        "q": (generator.sample_normal(batch_size, s_q, head_count, width) * 3).bfloat16(),
        "k_cache": cache.pages[:, :, None],
        "block_table": None,
        "cache_seqlens": None,
        "head_dim_v": 512,
        "is_fp8_kvcache": True,
        "indices": make_random_indices(generator, 512, batch_size, s_q, topk),
        "topk_length": generator.sample_integers(topk, batch_size) + 1 if lengths else None,
        "attn_sink": make_random_sink(generator, head_count) if sink else None,
    }
    if extra_topk:
        call["extra_k_cache"] = generator.make_cache(512, page_size=2).pages[:, :, None]
        call["extra_indices_in_kvcache"] = make_random_indices(generator, 512, batch_size, s_q, extra_topk)
        call["extra_topk_length"] = generator.sample_integers(extra_topk + 1, batch_size) if lengths else None
    return call


def compute_sparse_decode(call):
    q, rows, is_attended = call["q"], [], []
    names = ("k_cache", "indices", "topk_length"), ("extra_k_cache", "extra_indices_in_kvcache", "extra_topk_length")
    for pages, indices, lengths in ([call.get(name) for name in name_group] for name_group in names):
        if pages is not None:
            cache = (dsv4.V4Cache if pages.shape[-1] == 584 else V32Cache)(pages)
            rows.append(cache.read(indices.clamp(min=0)))
            is_attended.append(make_validity_mask(indices, lengths, len(cache)))
    lists = (torch.cat(parts, dim=2).flatten(0, 1) for parts in (rows, is_attended))
    scale = call.get("softmax_scale") or q.shape[-1] ** -0.5
    out, _, lse = compute_attention(q.flatten(0, 1), *lists, scale, call["attn_sink"])
    return out.unflatten(0, q.shape[:2]), lse.unflatten(0, q.shape[:2]).mT


def make_dense_decode_call(device, lengths, s_q=1, head_count=8, causal=False):
    """Return the keyword arguments of a dense decode call, with shuffled pages."""
    generator, batch_size, width = Generator(device), len(lengths), -(-max(lengths) // 64)
    return {
        "q": (generator.sample_normal(batch_size, s_q, head_count, 576) * 3).bfloat16(),
        "k_cache": generator.sample_normal(batch_size * width, 64, 1, 576).bfloat16(),
        "block_table": generator.sample_normal(batch_size * width).argsort().int().view(batch_size, width),
        "cache_seqlens": torch.tensor(lengths, dtype=torch.int32, device=device),
        "head_dim_v": 512,
        "causal": causal,
    }


def compute_dense_decode(call):
    q, rows = call["q"], call["k_cache"][call["block_table"]].flatten(1, 3)
    num_masked_keys = torch.arange(q.shape[1], device=q.device).flip(0) * call["causal"]
    is_attended = (
        torch.arange(rows.shape[1], device=q.device) < (call["cache_seqlens"][:, None] - num_masked_keys)[..., None]
    )
    out, _, lse = compute_attention(
        q.flatten(0, 1), rows.repeat_interleave(q.shape[1], 0), is_attended.flatten(0, 1), 576**-0.5
    )
    return out.unflatten(0, q.shape[:2]), lse.unflatten(0, q.shape[:2]).mT


def run_decode(call, library=flash_mla):
    metadata, num_splits = library.get_mla_metadata()
    return library.flash_mla_with_kvcache(**call, tile_scheduler_metadata=metadata, num_splits=num_splits)


def make_prefill_call(device, width=512, s_q=3, head_count=8, topk=128, lengths=False, sink=False):
    generator = Generator(device)
    return {
        "q": (generator.sample_normal(s_q, head_count, width) * 3).bfloat16(),
        "kv": generator.sample_normal(300, 1, width).bfloat16(),
        "indices": make_random_indices(generator, 330, s_q, 1, topk),
        "sm_scale": 0.05,
        "attn_sink": make_random_sink(generator, head_count) if sink else None,
        "topk_length": generator.sample_integers(topk, s_q) + 1 if lengths else None,
    }


def compute_prefill(call):
    indices, kv = call["indices"][:, 0], call["kv"][:, 0]
    is_attended = make_validity_mask(indices, call["topk_length"], len(kv))
    return compute_attention(call["q"], kv[indices * is_attended], is_attended, call["sm_scale"], call["attn_sink"])


@pytest.mark.parametrize(
    "case",
    [
        {},
        {"s_q": 3, "head_count": 5, "topk": 50, "extra_topk": 70, "lengths": True, "sink": True},
        {"row_bytes": 656, "s_q": 2},
    ],
    ids=str,
)
def test_sparse_decode(device, case):
    call = make_sparse_decode_call(device, **case)
    assert_results_match(run_decode(call), compute_sparse_decode(call))


def test_extra_topk_length_without_topk_length_and_with_out(device):
    call = make_sparse_decode_call(device, s_q=2, extra_topk=64, lengths=True) | {
        "topk_length": None,
        "softmax_scale": 0.03,
    }
    padded = torch.full((2, 2, 16, 512), math.nan, dtype=torch.bfloat16, device=device)
    out = padded[:, :, :8]
    results = run_decode(call | {"out": out})
    assert results[0] is out and padded[:, :, 8:].isnan().all()
    assert_results_match(results, compute_sparse_decode(call))


def test_infinite_sink_zeroes_the_output_but_not_the_lse(device):
    call = make_sparse_decode_call(device)
    out, lse = run_decode(call | {"attn_sink": torch.full((8,), math.inf, device=device)})
    assert out.eq(0).all() and torch.equal(lse, run_decode(call)[1])


def test_metadata_is_reusable_across_shapes_and_lengths(device):
    metadata, _ = flash_mla.get_mla_metadata("the", "old", arguments=True)
    for batch_size in (0, 1, 2):
        call = make_sparse_decode_call(device, batch_size=3, lengths=True)
        call |= {name: call[name][:batch_size] for name in ("q", "indices", "topk_length")}
        out, lse = flash_mla.flash_mla_with_kvcache(**call, tile_scheduler_metadata=metadata)
        assert out.shape == (batch_size, 1, 8, 512) and lse.shape == (batch_size, 8, 1)
    assert_results_match((out, lse), compute_sparse_decode(call))


def test_batch_invariance(device):
    call = make_sparse_decode_call(device, batch_size=3, topk=320) | {"enable_batch_invariant": True}
    single_request = call | {name: call[name][:1] for name in ("q", "indices")}
    assert torch.equal(run_decode(single_request)[0], run_decode(call)[0][:1])


@pytest.mark.quick_case(causal=True)
@pytest.mark.parametrize(("s_q", "causal"), [(1, False), (2, False), (2, True)])
def test_dense_decode(device, s_q, causal):
    call = make_dense_decode_call(device, [130, 0, 1], s_q, causal=causal)
    assert_results_match(run_decode(call), compute_dense_decode(call))


@pytest.mark.parametrize(
    "case", [{}, {"width": 576, "head_count": 5, "topk": 70, "lengths": True, "sink": True}], ids=str
)
def test_sparse_prefill(device, case):
    call = make_prefill_call(device, **case)
    assert_results_match(flash_mla.flash_mla_sparse_fwd(**call), compute_prefill(call))


def test_decode_compiles_into_one_graph(device):
    call = make_sparse_decode_call(device, s_q=2, extra_topk=64, lengths=True)
    assert_results_match(
        torch.compile(run_decode, fullgraph=True, backend="aot_eager")(call), compute_sparse_decode(call)
    )


def make_zeros_factory(*shape, dtype=torch.bfloat16):
    return lambda device: torch.zeros(shape, dtype=dtype, device=device)


def replace_arguments(call, changes, device):
    return call | {name: value(device) if callable(value) else value for name, value in changes.items()}


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        (
            {"k_cache": make_zeros_factory(8, 64, 1, 528, dtype=torch.uint8)},
            "k_cache has 528 bytes per token, which is V4.1's MXFP8",
        ),
        (
            {"extra_k_cache": make_zeros_factory(8, 64, 1, 288, dtype=torch.uint8)},
            "extra_k_cache has 288 bytes per token",
        ),
        ({"k_cache": make_zeros_factory(8, 64, 2, 584, dtype=torch.uint8)}, r"k_cache has shape \[8, 64, 2, 584\]"),
        ({"k_cache": make_zeros_factory(8, 64, 1, 512)}, "k_cache has dtype torch.bfloat16"),
        ({"q": make_zeros_factory(2, 3, 8, 512, dtype=torch.float16)}, "q has dtype torch.float16"),
        ({"q": make_zeros_factory(2, 3, 8, 576)}, r"q has shape \[2, 3, 8, 576\]"),
        (
            {"indices": make_zeros_factory(3, 2, 64, dtype=torch.int32)},
            r"indices has shape \[3, 2, 64\], but must be \[2, 3, topk\]",
        ),
        ({"extra_k_cache": None}, "extra_k_cache is a NoneType"),
        ({"topk_length": make_zeros_factory(6, dtype=torch.int32)}, r"topk_length has shape \[6\], but must be \[2\]"),
        ({"extra_topk_length": make_zeros_factory(2, dtype=torch.int16)}, "extra_topk_length has dtype torch.int16"),
        ({"attn_sink": make_zeros_factory(64, dtype=torch.float32)}, r"attn_sink has shape \[64\]"),
        ({"out": make_zeros_factory(3, 2, 8, 512)}, r"out has shape \[3, 2, 8, 512\]"),
        ({"out": lambda device: make_zeros_factory(3, 2, 8, 512)(device).transpose(0, 1)}, "out has strides"),
        ({"head_dim_v": 576}, "head_dim_v is 576"),
        ({"causal": True}, "causal is True"),
        ({"is_fp8_kvcache": False}, "is_fp8_kvcache is False"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_sparse_decode_error_names_the_argument(device, changes, message):
    with pytest.raises((TypeError, ValueError), match=message):
        run_decode(
            replace_arguments(make_sparse_decode_call(device, s_q=3, extra_topk=64, lengths=True), changes, device)
        )


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"kv": make_zeros_factory(300, 2, 512)}, r"kv has shape \[300, 2, 512\]"),
        ({"kv": make_zeros_factory(300, 1, 576)}, r"kv has shape \[300, 1, 576\], but must be \[s_kv, 1, 512\]"),
        ({"q": make_zeros_factory(3, 8, 128)}, "d_qk must be 512 or 576"),
        ({"indices": make_zeros_factory(3, 2, 128, dtype=torch.int32)}, r"indices has shape \[3, 2, 128\]"),
        ({"d_v": 448}, "d_v is 448"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_prefill_error_names_the_argument(device, changes, message):
    with pytest.raises((TypeError, ValueError), match=message):
        flash_mla.flash_mla_sparse_fwd(**replace_arguments(make_prefill_call(device), changes, device))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"q": make_zeros_factory(2, 2, 8, 576, dtype=torch.float16)}, "q has dtype torch.float16"),
        ({"q": make_zeros_factory(4, 1, 8, 576)}, r"block_table has shape \[2, 1\], but must be \[4, pages\]"),
        (
            {"k_cache": make_zeros_factory(2, 64, 1, 576, dtype=torch.float8_e4m3fn)},
            "k_cache has dtype torch.float8_e4m3fn",
        ),
        ({"k_cache": make_zeros_factory(2, 64, 2, 576)}, r"k_cache has shape \[2, 64, 2, 576\]"),
        ({"cache_seqlens": None}, "cache_seqlens is a NoneType"),
        ({"attn_sink": make_zeros_factory(8, dtype=torch.float32)}, "attn_sink is for sparse attention"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_dense_decode_error_names_the_argument(device, changes, message):
    with pytest.raises((TypeError, ValueError), match=message):
        run_decode(replace_arguments(make_dense_decode_call(device, [5, 9], s_q=2), changes, device))


PAIRWISE_ERROR_LIMIT = 1.6e-2
"""The row error between two kernels that are each within 8e-3 of the reference."""


@pytest.fixture
def upstream():
    return pytest.importorskip("flash_mla")


@pytest.mark.gpu
@pytest.mark.parametrize("s_q", [1, 2])
@pytest.mark.parametrize("head_count", [64, 128])
@pytest.mark.parametrize(
    "case",
    [{"topk": 128}, {"topk": 128, "extra_topk": 1024, "lengths": True, "sink": True}, {"row_bytes": 656, "topk": 2048}],
    ids=str,
)
def test_sparse_decode_matches_upstream(upstream, case, head_count, s_q):
    call = make_sparse_decode_call("cuda", batch_size=19, s_q=s_q, head_count=head_count, **case)
    results = run_decode(call)
    assert_results_match(results, compute_sparse_decode(call))
    assert_results_match(results, run_decode(call, upstream), PAIRWISE_ERROR_LIMIT)


@pytest.mark.gpu
@pytest.mark.parametrize("options", [False, True])
@pytest.mark.parametrize(("width", "head_count"), [(512, 64), (512, 128), (576, 64), (576, 128)])
def test_sparse_prefill_matches_upstream(upstream, width, head_count, options):
    call = make_prefill_call("cuda", width, s_q=150, head_count=head_count, topk=640, lengths=options, sink=options)
    results = flash_mla.flash_mla_sparse_fwd(**call)
    assert_results_match(results, compute_prefill(call))
    assert_results_match(results, upstream.flash_mla_sparse_fwd(**call), PAIRWISE_ERROR_LIMIT)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("s_q", "head_count", "causal"), [(1, 16, False), (1, 128, True), (2, 16, False), (3, 128, True)]
)
def test_dense_decode_matches_upstream(upstream, s_q, head_count, causal):
    if torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("FlashMLA's dense decode needs Hopper")
    call = make_dense_decode_call("cuda", [4000, 3, 64, 65, 1234], s_q, head_count, causal)
    results = run_decode(call)
    assert_results_match(results, compute_dense_decode(call))
    assert_results_match(results, run_decode(call, upstream), PAIRWISE_ERROR_LIMIT)


@pytest.mark.gpu
def test_graph_replay_reads_current_lengths():
    call = make_sparse_decode_call("cuda", batch_size=5, s_q=2, topk=128, extra_topk=512, lengths=True)
    run_decode(call)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        results = run_decode(call)
    call["extra_topk_length"].copy_(512 - call["extra_topk_length"])
    graph.replay()
    assert_results_match(results, compute_sparse_decode(call))
