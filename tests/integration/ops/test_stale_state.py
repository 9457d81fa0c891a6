"""A call sees what its arguments and layers hold now, and shares no workspace with another thread."""

import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import dsv4
from dsv4.formats import nvfp4
from dsv4.runtime import bindings
from dsv4.runtime.workspace import get_workspace
from tests.assertions import assert_close
from tests.integration.ops.workloads import TOLERANCES, make_integers, make_mla_layer_call, make_normal

CASTS = {
    "type": lambda module: module.type(torch.bfloat16),
    "half": torch.nn.Module.half,
    "double": torch.nn.Module.double,
    "to": lambda module: module.to(torch.bfloat16),
}


@pytest.fixture(autouse=True)
def bind_on_first_call(monkeypatch):
    monkeypatch.setattr(bindings, "MIN_CALLS_TO_BIND", 1)


def assert_current_result(keys):
    q = make_normal(keys.indices.device, 1, 8, keys.cache.key_dim)
    assert_close(dsv4.sparse_attention(q, [keys]), dsv4.reference.sparse_attention(q, [keys]), **TOLERANCES)


@pytest.mark.parametrize(
    ("make_cache", "attribute"),
    [(dsv4.V4Cache.from_rows, "pages"), (dsv4.SplitFp8Cache.from_rows, "nope"), (dsv4.Bf16Cache, "pages")],
)
def test_rebound_cache_attribute(device, make_cache, attribute):
    cache, other = (make_cache(make_normal(device, 4, 512, seed=seed)) for seed in range(2))
    keys = dsv4.Keys(cache, make_integers(device, [[0, 3]]))
    assert_current_result(keys)
    setattr(cache, attribute, getattr(other, attribute))
    assert_current_result(keys)
    setattr(cache, attribute, getattr(other, attribute)[..., :256])
    with pytest.raises(ValueError, match="has shape"):
        assert_current_result(keys)


def test_key_dim_follows_rope():
    cache = dsv4.Bf16Cache(*make_normal("cpu", 4, 576).split(512, -1))
    cache.rope = None
    assert cache.key_dim == 512


def test_tensors_changed_in_place(device):
    keys = dsv4.Keys(dsv4.V4Cache.from_rows(make_normal(device, 8, 512)), make_integers(device, [[0, 3, 5]]))
    assert_current_result(keys)
    keys.indices.resize_(1, 2)
    assert_current_result(keys)
    keys.indices.set_(make_integers(device, [[6, 7]]))
    assert_current_result(keys)
    keys.cache.pages.data = dsv4.V4Cache.from_rows(make_normal(device, 8, 512, seed=1)).pages
    assert_current_result(keys)


def test_bindings_keep_no_tensor_allocated(device):
    keys = dsv4.Keys(dsv4.V4Cache.from_rows(make_normal(device, 8, 512)), make_integers(device, [[0]]))
    assert_current_result(keys)
    storage = weakref.ref(keys.cache.pages.untyped_storage())
    del keys
    assert storage() is None


@pytest.mark.parametrize("cast", CASTS)
def test_cast_leaves_linear_unchanged(cast):
    weights = nvfp4.quantize(make_normal("cpu", 64, 64).float())
    layer = dsv4.Nvfp4Linear(*weights, torch.rand(64), activations="nvfp4", input_scale=0.013)
    before = layer.state_dict()
    CASTS[cast](torch.nn.Sequential(layer))
    assert all(x.dtype == before[key].dtype and torch.equal(x, before[key]) for key, x in layer.state_dict().items())
    assert layer.clipped_blocks.dtype == torch.int64


@pytest.mark.parametrize("cast", CASTS)
def test_cast_leaves_mla_buffers_unchanged(cast):
    layer, _ = make_mla_layer_call("cpu")
    before = {name: x.clone() for name, x in layer.named_buffers()}
    CASTS[cast](layer)
    assert all(x.dtype == before[name].dtype and torch.equal(x, before[name]) for name, x in layer.named_buffers())


def test_rebound_linear_attributes(device):
    weights, x = nvfp4.quantize(make_normal(device, 64, 64).float()), make_normal(device, 2, 64)
    layer = dsv4.Nvfp4Linear(*weights, activations="nvfp4")
    for name in ("weight", "weight_scale", "bias", "in_features", "out_features"):
        with pytest.raises(AttributeError, match=f"{name} cannot be rebound"):
            setattr(layer, name, None)
    with pytest.raises(ValueError, match="activations"):
        layer.activations = "fp8"
    layer.activations = "bf16"
    assert torch.equal(layer(x), dsv4.Nvfp4Linear(*weights)(x))


def test_rebound_mla_attributes():
    layer, (*tensors, batch) = make_mla_layer_call("cpu")
    with pytest.raises(AttributeError, match="positions cannot be rebound"):
        batch.positions = batch.positions + 1
    layer.kv_b_weight = layer.kv_b_weight.repeat(2, 1)
    assert layer.heads == 2
    layer.cos_sin = layer.cos_sin[:, :2]
    with pytest.raises(ValueError, match="cos_sin has shape"):
        layer(*tensors, batch)


def test_threads_on_one_stream_have_separate_workspaces(monkeypatch):
    monkeypatch.setattr(torch._C, "_cuda_getCurrentRawStream", lambda _: 0, raising=False)

    def get_workspace_twice():
        return [get_workspace(torch.empty(0), 0, 64, keep=True) for _ in range(2)]

    with ThreadPoolExecutor(1) as first_thread, ThreadPoolExecutor(1) as second_thread:
        first, second = (thread.submit(get_workspace_twice).result() for thread in (first_thread, second_thread))
    assert first[0] is first[1] and second[0] is second[1] and first[0] is not second[0]
