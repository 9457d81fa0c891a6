"""NumPy scalars, strided vectors, zero-sized dimensions and foreign memory give the result of the plain input."""

import math
from functools import partial

import numpy as np
import pytest
import torch

import dsv4
from dsv4.formats import nvfp4
from dsv4.integrations.flash_mla import flash_mla_sparse_fwd, flash_mla_with_kvcache
from tests.assertions import assert_close, assert_equal
from tests.integration.ops.workloads import FACTORIES, TOLERANCES, compile_function, make_integers, make_normal

NUMPY_OPTIONS = {
    "sparse": {"scale": np.float32(0.125), "num_splits": np.int64(1), "empty_lse": np.float16(3)},
    "dense": {"scale": np.float16(0.25), "window": np.uint8(2), "num_splits": np.int32(1)},
    "mla": {"scale": np.float32(0.125), "num_splits": np.int64(1), "empty_lse": np.int64(3)},
    "mla_sm80": {"scale": np.float32(0.125), "num_splits": np.int64(1), "empty_lse": np.float32(3)},
    "insert": {"eps": np.float32(0.5)},
    "quantize": {"global_scale": np.float32(0.125)},
}


@pytest.mark.parametrize("operation", NUMPY_OPTIONS)
def test_numpy_scalars(device, operation):
    workload, options = FACTORIES[operation](device), NUMPY_OPTIONS[operation]
    results = [x.clone() for x in workload.run_kernel(**options)]
    assert_equal(results, workload.run_kernel(**{name: value.item() for name, value in options.items()}))
    assert_close(results, workload.run_reference(**options), **TOLERANCES)


@pytest.mark.parametrize("operation", NUMPY_OPTIONS)
def test_numpy_scalars_under_compile(device, operation):
    workload, options = FACTORIES[operation](device), NUMPY_OPTIONS[operation]
    expected = [x.clone() for x in workload.run_kernel(**options)]
    assert_equal(compile_function(partial(workload.function, dsv4))(**workload.tensors | options), expected)


def test_numpy_scales_of_a_linear():
    weight, weight_scale, _ = nvfp4.quantize(make_normal("cpu", 64, 64).float())
    layer = dsv4.Nvfp4Linear(weight, weight_scale, np.float32(0.5), activations="nvfp4", input_scale=np.float16(2))
    assert (layer.global_scale == 0.5).all() and layer.input_scale == 2


@pytest.mark.parametrize("operation", FACTORIES)
def test_strided_vectors(device, operation):
    workload = FACTORIES[operation](device)
    vectors = {name: x for name, x in workload.tensors.items() if x.ndim == 1}
    expected = [x.clone() for x in workload.run_kernel()]
    strided = {name: torch.stack([x, x + 1], 1)[:, 0] for name, x in vectors.items()}
    assert_equal(workload.run_kernel(**strided), expected)


@pytest.mark.parametrize("token_count", [1, 3])
@pytest.mark.parametrize("stride", [0, 2])
def test_strided_lengths_are_read_on_each_call(device, token_count, stride):
    storage, q = make_integers(device, [1, 0, 2, 0, 4]), make_normal(device, token_count, 8, 512)
    indices = torch.arange(4, dtype=torch.int32, device=device).expand(token_count, 4)
    lengths = storage.as_strided((token_count,), (stride,))
    keys = [dsv4.Keys(dsv4.V4Cache.from_rows(make_normal(device, 4, 512)), indices, lengths)]
    for _ in range(2):
        assert_close(dsv4.sparse_attention(q, keys), dsv4.reference.sparse_attention(q, keys), **TOLERANCES)
        storage[0] = 3


def test_dlpack_pages_at_8_modulo_16(device):
    workload = FACTORIES["sparse"](device)
    pages, expected = workload.tensors["pages"], workload.run_kernel(out=None)
    foreign = torch.from_dlpack(pages.new_zeros(8 + pages.numel())[8:].view(pages.shape)).copy_(pages)
    assert_close(workload.run_kernel(pages=foreign), expected, **TOLERANCES)


def test_without_lse(device):
    workload = FACTORIES["sparse"](device)
    out, lse = workload.run_kernel(return_lse=False)
    assert lse is None and torch.equal(out, workload.run_kernel(out=None)[0])


def assert_empty_result(out, lse, out_shape, lse_shape):
    assert out.shape == out_shape and not out.any()
    assert lse.shape == lse_shape and (lse == math.inf).all()


@pytest.mark.parametrize("zero_idx", range(5))
@pytest.mark.parametrize("entry_bytes", [584, 656, None])
def test_flash_mla_decode_with_a_zero_size(device, zero_idx, entry_bytes):
    batch, tokens, heads, pages, width = (0 if i == zero_idx else size for i, size in enumerate((2, 2, 8, 1, 4)))
    q = make_normal(device, batch, tokens, heads, 512 if entry_bytes == 584 else 576)
    make_zeros = partial(torch.zeros, dtype=torch.int32, device=device)
    lengths = make_zeros(batch) + 1
    if entry_bytes is None:
        cache = make_normal(device, pages, 64, 1, 576)
        results = flash_mla_with_kvcache(q, cache, make_zeros(batch, width), lengths, 512, None)
    else:
        cache = torch.ones(pages, 64, 1, entry_bytes, dtype=torch.uint8, device=device)
        options = {"is_fp8_kvcache": True, "indices": make_zeros(batch, tokens, width), "topk_length": lengths}
        results = flash_mla_with_kvcache(q, cache, None, None, 512, None, **options)
    assert_empty_result(*results, (batch, tokens, heads, 512), (batch, heads, tokens))


@pytest.mark.parametrize("zero_idx", range(4))
@pytest.mark.parametrize("key_dim", [512, 576])
def test_flash_mla_prefill_with_a_zero_size(device, zero_idx, key_dim):
    tokens, heads, rows, width = (0 if i == zero_idx else size for i, size in enumerate((2, 8, 4, 4)))
    q, kv = make_normal(device, tokens, heads, key_dim), make_normal(device, rows, 1, key_dim)
    indices = torch.zeros(tokens, 1, width, dtype=torch.int32, device=device)
    out, max_logits, lse = flash_mla_sparse_fwd(q, kv, indices, 0.1)
    assert_empty_result(out, lse, (tokens, heads, 512), (tokens, heads))
    assert max_logits.shape == lse.shape and (max_logits == -math.inf).all()
