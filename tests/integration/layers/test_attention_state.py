"""The block as a torch module: layer types, assignment, casts, the meta device, autograd and autocast."""

import numpy as np
import pytest
import torch

import dsv4
from tests.integration.layers.block_helpers import SMALL, both_sizes, build_block, make_arguments, replace_linears

both_classes = pytest.mark.parametrize("block_class", [dsv4.AttentionBlock, dsv4.reference.AttentionBlock])


def copy_block(block, **changes):
    """Call the constructor with the block's attributes and `changes`."""
    names = "q_a_kv", "q_norm", "kv_norm", "q_b", "sink", "o_a", "o_b", "rope", "eps", "max_positions"
    return type(block)(**{name: getattr(block, name) for name in names} | changes)


@both_classes
@pytest.mark.parametrize("is_compressed", [True, False])
def test_compressed_keys_must_match_the_layer_type(device, block_class, is_compressed):
    block = copy_block(build_block(device, block_class), rope=dsv4.Rope.v4(is_compressed))
    x, window, cache, compressed = make_arguments(device, 1)
    pages_before = cache.pages.clone()
    with pytest.raises(ValueError, match="CSA or HCA layer" if is_compressed else "window-only layer"):
        block(x, window, cache, None if is_compressed else compressed)
    assert torch.equal(cache.pages, pages_before)


@both_classes
def test_zero_compressed_entries_give_attention_to_the_window(device, block_class):
    block, (*arguments, compressed) = build_block(device, block_class), make_arguments(device, 1)
    empty = dsv4.Keys(compressed.cache, compressed.indices[:, :0])
    assert torch.equal(copy_block(block)(*arguments, empty), block(*arguments))


def test_the_default_window_raises_for_another_window_size(device):
    block, (x, window, *arguments) = copy_block(build_block(device), window_size=8), make_arguments(device, 1)
    with pytest.raises(ValueError, match="window_size=8"):
        block(x, dsv4.Window.of(window.positions, window.indices), *arguments)


@both_classes
@both_sizes
def test_assigned_attributes_take_effect(device, block_class, sizes):
    block, arguments = build_block(device, block_class, sizes), make_arguments(device, 1)
    original = block(*arguments)
    changes = {
        "rope": dsv4.Rope(np.float32(500), np.int64(4)),
        "eps": np.float32(0.25),
        "max_positions": np.int64(5000),
    }
    changes |= {"sink": torch.nn.Parameter(block.sink.half() - 3), "o_a": (2 * block.o_a.double()).mT.contiguous().mT}
    expected = copy_block(block, **changes | {"rope": dsv4.Rope(500, 4), "eps": 0.25, "max_positions": 5000})
    for name, value in changes.items():
        setattr(block, name, value)
    assert block.cos_sin is expected.cos_sin
    assert torch.equal(out := block(*arguments), expected(*arguments)) and not torch.equal(out, original)


def test_invalid_assignments_raise():
    block = build_block("cpu", sizes=SMALL)
    for name, value in {"sink": torch.zeros(3), "eps": -1, "rope": 500, "max_positions": 0, "window_size": 0.5}.items():
        with pytest.raises((TypeError, ValueError), match=name.removeprefix("max_")):
            setattr(block, name, value)
    with pytest.raises(AttributeError, match="assign to those"):
        block.cos_sin = torch.zeros(8, 64)
    block.batch_invariant = np.True_
    assert block.batch_invariant is block.q_b.batch_invariant is True


@both_classes
@pytest.mark.parametrize("assign", [True, False])
def test_loading_from_the_meta_device(device, block_class, assign):
    source, arguments = build_block(device, block_class), make_arguments(device, 1)
    block = build_block(device, block_class).to("meta")
    (block if assign else block.to_empty(device=device)).load_state_dict(source.state_dict(), assign=assign)
    assert torch.equal(block(*arguments), source(*arguments))


@pytest.mark.parametrize(
    "cast", [torch.nn.Module.half, torch.nn.Module.double, lambda x: x.to(torch.bfloat16), lambda x: x.type(torch.half)]
)
@both_classes
def test_casts_change_no_buffer(block_class, cast):
    block = build_block("cpu", block_class)
    expected = {name: buffer.clone() for name, buffer in block.named_buffers()} | {"cos_sin": block.cos_sin}
    actual = dict(cast(block).named_buffers()) | {"cos_sin": block.cos_sin}
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


@pytest.mark.parametrize("block_class", [dsv4.AttentionBlock, dsv4.reference.AttentionBlock, "compiled"])
def test_backward_raises(device, block_class):
    block = build_block(device, dsv4.AttentionBlock if block_class == "compiled" else block_class)
    x, *arguments = make_arguments(device, 1)
    expected = block(x, *arguments)
    if block_class == "compiled":
        block = torch.compile(block, fullgraph=True, backend="aot_eager")
    out = block(x.requires_grad_(), *arguments)
    assert torch.equal(out, expected)
    with pytest.raises(RuntimeError, match="backward"):
        out.add_(x).sum().backward()


def test_backward_to_the_parameters_of_other_linears_raises(device):
    with pytest.raises(RuntimeError, match="backward"):
        replace_linears(build_block(device))(*make_arguments(device, 1)).sum().backward()


def test_autocast_changes_nothing(device):
    block, arguments = replace_linears(build_block(device)), make_arguments(device, 1)
    expected = block(*arguments)
    with torch.autocast(device, torch.float16):
        assert torch.equal(block(*arguments), expected)


@both_classes
def test_the_block_aliases_no_argument(device, block_class):
    source, (x, window, cache, compressed) = build_block(device, block_class), make_arguments(device, 1)
    block, x_before = copy_block(source), x.clone()
    expected = block(x, window, cache, compressed)

    def select_keys(latent):
        latent.zero_()
        return compressed

    for buffer in source.buffers(recurse=False):
        buffer.zero_()
    out = block(x, window, cache, select_keys)
    assert torch.equal(out, expected) and out.data_ptr() != expected.data_ptr() and torch.equal(x, x_before)
