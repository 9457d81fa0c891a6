"""Inputs may require a gradient, but a backward pass through any operation raises."""

from functools import partial

import pytest
import torch

import dsv4
from dsv4.formats import nvfp4
from tests.assertions import assert_equal
from tests.integration.ops.workloads import FACTORIES, compile_function, make_mla_layer_call, make_normal

eager_and_compiled = pytest.mark.parametrize("wrap", [lambda f: f, compile_function], ids=["eager", "compiled"])


def assert_backward_raises(output, source):
    """With a residual connection, a dropped gradient would go unnoticed."""
    with pytest.raises(RuntimeError, match="no backward pass"):
        (output.float().sum() + source.float().sum()).backward(retain_graph=True)


@eager_and_compiled
@pytest.mark.parametrize("operation", FACTORIES)
def test_backward_through_results_and_outputs(device, operation, wrap):
    workload = FACTORIES[operation](device)
    expected = [x.clone() for x in workload.run_kernel()]
    source = next(iter(workload.tensors.values())).requires_grad_()
    results = wrap(partial(workload.function, dsv4))(**workload.tensors)
    assert_equal(results, expected)
    for output in (*results, *(workload.tensors[name] for name in workload.outputs)):
        if output.is_floating_point():
            assert_backward_raises(output, source)


@pytest.mark.parametrize("operation", ["sparse", "varlen", "merge"])
def test_backward_to_a_sink_parameter(device, operation):
    workload = FACTORIES[operation](device)
    sink = torch.nn.Parameter(workload.tensors["sink"])
    assert_backward_raises(workload.run_kernel(sink=sink, out=None)[0], sink)
    with torch.no_grad():
        assert not any(result.requires_grad for result in workload.run_kernel(sink=sink, out=None))


@pytest.mark.parametrize("make_q", [lambda x: x, lambda x: x * 1, lambda x: x.repeat(1, 2, 1).chunk(2, 1)[0]])
def test_in_place_on_a_leaf_an_intermediate_and_a_chunk(device, make_q):
    workload = FACTORIES["insert"](device)
    (expected,), source = workload.run_kernel(), workload.tensors["q"].requires_grad_()
    q = make_q(source)
    assert workload.run_kernel(q=q, out=q)[0] is q and torch.equal(q, expected)
    assert_backward_raises(q, source)


def test_compiled_in_place_on_a_leaf(device):
    workload = FACTORIES["insert"](device)
    (expected,), q = workload.run_kernel(), workload.tensors["q"].requires_grad_()
    (result,) = compile_function(partial(workload.function, dsv4))(**workload.tensors | {"out": q})
    assert torch.equal(result, expected)
    assert_backward_raises(result, q)


def test_overwriting_a_tensor_that_autograd_saved(device):
    workload, weight = FACTORIES["dense"](device), torch.ones((), device=device, requires_grad=True)
    loss = (weight * workload.tensors["out"]).sum()
    workload.run_kernel()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


@eager_and_compiled
@pytest.mark.parametrize("activations", ["bf16", "nvfp4"])
def test_linear(device, wrap, activations):
    layer = dsv4.Nvfp4Linear(*nvfp4.quantize(make_normal(device, 64, 64).float()), activations=activations)
    x = make_normal(device, 1, 2, 64)
    expected, out = layer(x), wrap(layer)(x.requires_grad_())
    assert torch.equal(out, expected)
    assert_backward_raises(out.add_(1), x)


@eager_and_compiled
def test_mla_layer(device, wrap):
    layer, arguments = make_mla_layer_call(device)
    expected = layer(*arguments)
    for source in (arguments[0], layer.q_proj.weight):
        source.requires_grad_()
        out = wrap(layer)(*arguments)
        assert torch.equal(out, expected)
        assert_backward_raises(out, source)
        source.requires_grad_(False)
