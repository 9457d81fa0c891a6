"""Dense attention on each backend."""

import math

import pytest
import torch

import dsv4
from dsv4.kernels.common.config import DTYPE_NAMES
from dsv4.ops.dense_attention.heuristics import select_config
from dsv4.ops.dense_attention.self_test import run_self_test
from dsv4.runtime.executor import executor_for
from tests.assertions import assert_equal, assert_matches_reference
from tests.integration.ops.dense_attention.helpers import (
    make_offsets,
    make_random_qkv,
    quick_on_all_backends,
    run_and_check,
)
from tests.platforms import slow_if_emulated

HEAD_DIMS = [64, 128, 192, 256, 512]
HEAD_DIMS_AND_DTYPES = [
    pytest.param(head_dim, dtype, marks=[pytest.mark.full] * (dtype == torch.float16 and head_dim != 64))
    for head_dim in HEAD_DIMS
    for dtype in (torch.bfloat16, torch.float16)
]


@pytest.mark.quick_case(head_dim=64, dtype=torch.bfloat16)
@quick_on_all_backends
@pytest.mark.parametrize(("head_dim", "dtype"), HEAD_DIMS_AND_DTYPES)
def test_every_config(device, head_dim, dtype):
    query_count, key_count = (270, 660) if head_dim < 256 else (130, 200)
    run_and_check(
        *make_random_qkv(device, query_count, key_count, head_dim=head_dim, dtype=dtype),
        causal=True,
        sink=torch.tensor([9.0, 14], device=device),
    )
    run_and_check(*make_random_qkv(device, 70, 33, head_dim=head_dim, batch_size=2, dtype=dtype))


@pytest.mark.quick_case(head_count=6)
@pytest.mark.parametrize(("head_count", "kv_head_count"), [(3, 3), (6, 2), (5, 1)])
def test_gqa(device, head_count, kv_head_count):
    run_and_check(*make_random_qkv(device, 9, 140, head_count, kv_head_count, batch_size=2), causal=True)


@pytest.mark.quick_case(query_count=400, key_count=130, window=128)
@quick_on_all_backends
@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("window", [None, 1, 128, 300])
@pytest.mark.parametrize(("query_count", "key_count"), [(400, 400), (20, 513), (400, 130)])
def test_masks(device, query_count, key_count, causal, window):
    run_and_check(*make_random_qkv(device, query_count, key_count, head_count=1), causal=causal, window=window)


def test_window_beyond_32_bits(device):
    run_and_check(*make_random_qkv(device, 20, 513, head_count=1), window=2**40)


@pytest.mark.quick_case(options={"window": 200, "causal": True})
@pytest.mark.parametrize("options", [{}, {"window": 200, "causal": True}, {"num_splits": 1}, {"num_splits": 19}])
@pytest.mark.parametrize("has_sink", [True, pytest.param(False, marks=pytest.mark.full)])
def test_decode(device, options, has_sink):
    sink = torch.arange(8.0, 16, device=device) if has_sink else None
    run_and_check(*make_random_qkv(device, 1, 1500, head_count=8, kv_head_count=2), sink=sink, **options)


@pytest.mark.quick_case(head_count=70)
@pytest.mark.parametrize(
    ("head_dim", "query_count", "head_count", "kv_head_count"),
    [
        (64, 5, 12, 2),
        (64, 2, 70, 1),
        (128, 7, 20, 1),
        *(pytest.param(*case, marks=pytest.mark.full) for case in [(192, 1, 130, 1), (256, 19, 8, 2), (512, 3, 6, 2)]),
    ],
)
def test_packed_gqa_with_few_queries(device, head_dim, query_count, head_count, kv_head_count):
    q, k, v = make_random_qkv(device, query_count, 140, head_count, kv_head_count, head_dim, batch_size=2)
    sink = torch.linspace(5, 15, head_count, device=device)
    run_and_check(
        q.transpose(1, 2).contiguous().transpose(1, 2), k, v, causal=True, window=131, sink=sink, num_splits=1
    )


@pytest.mark.quick_case(options={"window": 70, "causal": True})
@pytest.mark.parametrize("options", [{}, {"window": 70, "causal": True}, {"num_splits": 3, "causal": True}])
def test_varlen_decode_ignores_other_sequences(device, options):
    q, k, v = (x[0] for x in make_random_qkv(device, 9, 700, head_count=16, kv_head_count=2))
    offsets, sink = (
        (make_offsets(device, 1, 2, 2, 6, 7, 8), make_offsets(device, 3, 300, 310, 600, 600, 690)),
        q[0, :, 0].float(),
    )
    clean = run_and_check(q, k, v, *offsets, sink=sink, **options)
    q[:2] = q[6:] = 1e30
    k[:310] = v[:310] = k[600:] = v[600:] = torch.nan
    poisoned = dsv4.attention_varlen(q, k, v, *offsets, sink=sink, **options)
    assert_equal([x[2:6] for x in poisoned], [x[2:6] for x in clean])


@pytest.mark.quick_case(scale=0)
@pytest.mark.quick_case(scale=-0.1)
@pytest.mark.parametrize("scale", [0, -0.1, 30.0, 1e20])
def test_any_scale(device, scale):
    q, k, v = make_random_qkv(device, 20, 300)
    run_and_check(q.round(), k.round(), v, scale=scale, causal=True)


@pytest.mark.quick_case(base=0, jump=100)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("jump", [5, 10, 12, 16, 20, 100, 5000, -5000])
@pytest.mark.parametrize("base", [0, -30000])
def test_row_max_changes_after_the_first_tile(device, dtype, jump, base):
    q, k, v = make_random_qkv(device, 3, 512, head_count=1, dtype=dtype)
    q.zero_()[..., :2] = 1
    k.zero_()[..., 0] = base
    k[:, 130:133, :, 1] = jump
    run_and_check(q, k, v, scale=1.0)


@pytest.mark.quick_case(num_splits=2)
@pytest.mark.parametrize("num_splits", [1, 2, 7])
def test_sink_is_counted_once_across_splits(device, num_splits):
    q, k, v = make_random_qkv(device, 2, 1024, head_count=4)
    sink = torch.tensor([-math.inf, math.log(1024), 200, math.inf], device=device)
    out, lse = dsv4.attention(q.zero_(), k, v.fill_(4), sink=sink, num_splits=num_splits)
    assert out.eq(out.new_tensor([4, 2, 0, 0])[:, None]).all()
    assert (lse - math.log(1024)).abs().max() < 1e-5


@pytest.mark.parametrize(("query_count", "key_count", "batch_size"), [(0, 5, 1), (5, 0, 1), (5, 5, 0)])
def test_empty_inputs(device, query_count, key_count, batch_size):
    out, lse = dsv4.attention(*make_random_qkv(device, query_count, key_count, batch_size=batch_size))
    assert out.shape == (batch_size, query_count, 2, 64) and not out.any() and lse.eq(-math.inf).all()


def test_strided_views_write_nothing_outside_out(device):
    q, k, v = make_random_qkv(device, 50, 150, head_count=2, kv_head_count=2, batch_size=2)
    cache = k.new_full((2, 2, 200, 2, 64), torch.nan)
    cache[:, :, :150, 0], cache[:, :, :150, 1] = k.transpose(1, 2), v.transpose(1, 2)
    out_buffer = q.new_full((2, 52, 2, 80), 7)
    out = out_buffer[:, 1:51, :, 8:72]
    result = dsv4.attention(q, *cache[:, :, :150].transpose(1, 2).unbind(3), out=out)
    assert_equal(result, dsv4.attention(q, k, v))
    out.fill_(7)
    assert out_buffer.eq(7).all()
    run_and_check(q, k[:1, :, :1].expand_as(k), v[:1].expand_as(v))


@pytest.mark.quick_case(query_count=1, num_splits=1)
@pytest.mark.parametrize("num_splits", [1, 3])
@pytest.mark.parametrize(("query_count", "causal"), [(1, True), (40, True), (200, False)])
def test_keys_outside_every_window_and_past_the_end_change_no_bits(device, query_count, causal, num_splits):
    q, k, v = make_random_qkv(device, query_count, 400, head_count=4)
    options = {"causal": causal, "window": 50, "num_splits": num_splits}
    clean, window_start = run_and_check(q, k[:, :390], v[:, :390], **options), 390 - query_count - 49
    k[:, :window_start] = v[:, :window_start] = k[:, 390:] = v[:, 390:] = torch.nan
    assert_equal(dsv4.attention(q, k[:, :390], v[:, :390], **options), clean)


def test_padding_passed_as_separate_sequences_is_isolated(device):
    (q, k, v), lengths = make_random_qkv(device, 60, 60, batch_size=2), [(0, 37), (1, 5)]
    expected = [
        dsv4.reference.attention(q[i, None, :length], k[i, None, :length], v[i, None, :length], True)
        for i, length in lengths
    ]
    for i, length in lengths:
        q[i, length:] = k[i, length:] = v[i, length:] = torch.nan
    offsets = make_offsets(device, 0, 37, 60, 65)
    out, lse = dsv4.attention_varlen(*(x.flatten(0, 1) for x in (q, k, v)), offsets, offsets, True)
    for i, length in lengths:
        assert_matches_reference(
            (out[None, 60 * i : 60 * i + length], lse[None, 60 * i : 60 * i + length]),
            expected[i],
        )


@pytest.mark.quick_case(options={"causal": True})
@pytest.mark.parametrize("options", [{}, {"causal": True}, {"causal": True, "window": 70}, {"num_splits": 2}])
def test_varlen_with_padding(device, options):
    q, k, v = (x[0] for x in make_random_qkv(device, 500, 700))
    q[:2] = q[450:] = k[:1] = v[:1] = k[650:] = v[650:] = torch.nan
    offsets = make_offsets(device, 2, 3, 3, 300, 310, 450), make_offsets(device, 1, 200, 210, 600, 600, 650)
    out, lse = run_and_check(q, k, v, *offsets, sink=torch.tensor([3.0, 9], device=device), **options)
    assert not out[450:].any() and lse[:2].eq(-math.inf).all()


def test_varlen_sequence_between_nans_matches_unpacked_bitwise(device):
    q, k, v = (x[0] for x in make_random_qkv(device, 230, 333))
    unpacked = dsv4.attention(q[None, 7:220], k[None, 11:300], v[None, 11:300], causal=True, num_splits=1)
    q[:7] = q[220:] = k[:11] = v[:11] = k[300:] = v[300:] = torch.nan
    offsets = make_offsets(device, 0, 7, 220, 230), make_offsets(device, 0, 11, 300, 333)
    packed = dsv4.attention_varlen(q, k, v, *offsets, causal=True, num_splits=1)
    assert_equal([x[7:220] for x in packed], [x[0] for x in unpacked])


def test_out_of_range_offsets_are_clamped(device):
    q, k, v = (x[0] for x in make_random_qkv(device, 60, 90))
    run_and_check(
        q,
        k,
        v,
        make_offsets(device, -(2**31), 20, 2**31 - 1),
        make_offsets(device, -5, 2**31 - 1, -(2**31)),
        causal=True,
    )
    run_and_check(q, k, v, make_offsets(device, 0), make_offsets(device, 0))


def test_torch_compile_matches_eager_bitwise(device):
    inputs = make_random_qkv(device, 20, 70)

    def attend_and_merge(q, k, v):
        out, lse = dsv4.attention(q, k, v, causal=True, scale=0.1)
        return dsv4.merge_attention([out, out], [lse, lse])

    compiled = torch.compile(attend_and_merge, fullgraph=True, backend="aot_eager")
    assert_equal(compiled(*inputs), attend_and_merge(*inputs))


@pytest.mark.gpu
@pytest.mark.parametrize("head_dim", HEAD_DIMS)
def test_many_work_tiles_are_deterministic(head_dim):
    inputs = make_random_qkv("cuda", 1111, 1500, head_count=12, kv_head_count=4, head_dim=head_dim, batch_size=3)
    first_result = run_and_check(*inputs, causal=True)
    assert all(torch.equal(dsv4.attention(*inputs, causal=True)[0], first_result[0]) for _ in range(10))


@slow_if_emulated
@pytest.mark.parametrize(
    ("head_dim", "dtype"),
    [
        pytest.param(*x.values, marks=[pytest.mark.full] * (x.values != (64, torch.bfloat16)))
        for x in HEAD_DIMS_AND_DTYPES
    ],
)
def test_self_test_detects_a_faulty_kernel(device, head_dim, dtype):
    torch_device = torch.empty(0, device=device).device
    executor = executor_for(torch_device, "device")
    kernel = executor.kernel(config := select_config(executor.target.arch, DTYPE_NAMES[dtype], head_dim))
    assert run_self_test(config, kernel, torch_device)
    assert not run_self_test(config, lambda q, k, v, *arguments: kernel(q, k, v.roll(1, 1), *arguments), torch_device)


@pytest.mark.gpu
def test_graphs_on_two_streams_read_current_offsets():
    q, k, v = (x[0] for x in make_random_qkv("cuda", 3000, 3000, head_count=16))
    offsets = make_offsets("cuda", 0, 1, 2)
    dsv4.attention_varlen(q, k, v, offsets, offsets, True)
    graphs, results = [torch.cuda.CUDAGraph() for _ in range(2)], []
    for graph in graphs:
        with torch.cuda.graph(graph):
            results.append(dsv4.attention_varlen(q, k, v, offsets, offsets, True))
    offsets.copy_(make_offsets("cuda", 0, 700, 3000))
    streams = [torch.cuda.Stream() for _ in graphs]
    torch.cuda.synchronize()
    for graph, stream in list(zip(graphs, streams, strict=True)) * 5:
        with torch.cuda.stream(stream):
            graph.replay()
    torch.cuda.synchronize()
    for result in results:
        assert_matches_reference(result, dsv4.reference.attention_varlen(q, k, v, offsets, offsets, True))


@pytest.mark.gpu
def test_offsets_beyond_32_bits():
    buffer = torch.empty(300, 1 << 24, dtype=torch.bfloat16, device="cuda")
    q, k, v, out = buffer[None, :, :256].unflatten(2, (4, 1, 64)).unbind(2)
    for view, values in zip((q, k, v), make_random_qkv("cuda", 300, 300, head_count=1), strict=True):
        view.copy_(values)
    assert_matches_reference(dsv4.attention(q, k, v, out=out), dsv4.reference.attention(q, k, v))
    offsets = make_offsets("cuda", 0, 280, 300)
    run_and_check(q[0], k[0], v[0], offsets, offsets)
