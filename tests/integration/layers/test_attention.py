"""`AttentionBlock` against its reference."""

import copy
import io
import math

import pytest
import torch

import dsv4
from dsv4.numerics.blocks import BLOCK_ERROR_LIMIT, PRO, BlockSizes, make_block_weights
from dsv4.numerics.errors import measure
from dsv4.ops.batched_gemm import heuristics as gemm_heuristics
from dsv4.ops.batched_gemm import self_test as gemm_self_test
from dsv4.ops.norm import heuristics as norm_heuristics
from dsv4.ops.norm import self_test as norm_self_test
from dsv4.reference.inputs import Generator
from dsv4.runtime.executor import executor_for
from tests.assertions import assert_matches_reference
from tests.integration.layers.block_helpers import SMALL, both_sizes, build_block, make_arguments, replace_linears


@pytest.mark.parametrize(
    ("heuristics", "self_test"),
    [(norm_heuristics, norm_self_test), (gemm_heuristics, gemm_self_test)],
    ids=["norm", "gemm"],
)
def test_self_tests_detect_a_faulty_kernel(device, heuristics, self_test):
    executor = executor_for(torch_device := torch.empty(0, device=device).device, "device")
    for config in heuristics.list_configs(executor.target.arch):
        kernel = executor.kernel(config)
        assert self_test.run_self_test(config, kernel, torch_device)
        assert not self_test.run_self_test(
            config, lambda x, *rest, kernel=kernel: kernel(x.flip(0), *rest), torch_device
        )


@pytest.mark.parametrize(
    ("sizes", "tokens"),
    [
        (SMALL, 3),
        (BlockSizes(64, 48, 6, 3, 16), 2),
        (SMALL, 0),
        *(pytest.param(PRO._replace(heads=16, groups=2), tokens, marks=pytest.mark.gpu) for tokens in (1, 13, 300)),
    ],
)
def test_matches_reference(device, sizes, tokens):
    arguments, reference_arguments = make_arguments(device, tokens, sizes), make_arguments(device, tokens, sizes)
    out, expected = (
        build_block(device, sizes=sizes)(*arguments),
        build_block(device, dsv4.reference.AttentionBlock, sizes)(*reference_arguments),
    )
    assert measure(out, expected).worst_row < BLOCK_ERROR_LIMIT
    # kv is rounded to BF16 before quantization, so each FP8 value is within one ULP of the reference's.
    torch.testing.assert_close(
        *(side[2].read(side[1].slots) for side in (arguments, reference_arguments)), rtol=1 / 8, atol=1 / 32
    )


def test_a_padding_token_does_not_affect_other_tokens(device):
    block, (x, window, cache, compressed) = (
        build_block(device, sizes=SMALL, batch_invariant=True),
        make_arguments(device, 3),
    )
    expected, before = block(x, window, cache, compressed), cache.pages.clone()
    x[1], window.slots[1], window.lengths[1], compressed.lengths[1] = math.nan, -1, 0, 0
    out = block(x, window, cache, compressed)
    assert torch.equal(out[::2], expected[::2]) and not out[1].any() and torch.equal(cache.pages, before)
    last_token = (
        dsv4.Window(*(part[2:] for part in window)),
        cache,
        dsv4.Keys(compressed.cache, compressed.indices[2:], compressed.lengths[2:]),
    )
    assert torch.equal(block(x[2:], *last_token), expected[2:])


def test_an_indexer_gets_the_latent(device):
    *arguments, compressed = make_arguments(device, 1)
    latents = []
    for block_class in (dsv4.AttentionBlock, dsv4.reference.AttentionBlock):
        block = build_block(device, block_class)
        out = block(*arguments, lambda latent: latents.append(latent) or compressed)
        assert torch.equal(out, block(*arguments, compressed))
    assert_matches_reference(*latents)


def test_torch_linears_as_projections(device):
    arguments = make_arguments(device, 1)
    out = replace_linears(build_block(device))(*arguments).detach()
    expected = build_block(device, dsv4.reference.AttentionBlock)(*arguments)
    assert measure(out, expected).worst_row < BLOCK_ERROR_LIMIT


@pytest.mark.slow
@pytest.mark.skipif(torch.cuda.is_available(), reason="emulates other GPUs")
@pytest.mark.parametrize("arch", ["sm_80", "sm_100a"])
def test_other_architectures(arch):
    with dsv4.emulator.emulate(arch, sm_count=6, strict=True):
        test_matches_reference("cpu", SMALL, 2)


@both_sizes
def test_cast_copied_saved_and_compiled(device, sizes):
    block, arguments = build_block(device, sizes=sizes), make_arguments(device, 1)
    expected, file = block(*arguments), io.BytesIO()
    torch.save(block, file)
    file.seek(0)
    assert len(file.getvalue()) < block.cos_sin.nbytes
    loaded = make_block_weights(Generator(device, 5), sizes).build_block(dsv4.AttentionBlock, 4096)
    loaded.load_state_dict(block.state_dict())
    for other in (copy.deepcopy(block).half(), torch.load(file, weights_only=False), loaded):
        assert other.cos_sin is block.cos_sin and torch.equal(other(*arguments), expected)
    compiled_arguments = make_arguments(device, 1)
    assert torch.equal(torch.compile(block, fullgraph=True, backend="aot_eager")(*compiled_arguments), expected)
    assert torch.equal(compiled_arguments[2].pages, arguments[2].pages)


@pytest.mark.parametrize(
    ("index", "change", "error", "message"),
    [
        (0, lambda x: x.half(), TypeError, "x has dtype"),
        (0, lambda x: x[:, :64], ValueError, "last size must be 128"),
        (1, tuple, TypeError, "must be a dsv4.Window"),
        (1, lambda window: window._replace(indices=window.indices.long()), TypeError, "window.indices has dtype"),
        (1, lambda window: window._replace(slots=window.slots[:1]), ValueError, "slots has shape"),
        (2, lambda cache: cache.pages, TypeError, "must be a dsv4.V4Cache"),
        (3, lambda keys: keys.indices, TypeError, "compressed is a Tensor"),
        (3, lambda keys: dsv4.Keys(keys.cache, keys.indices[:1]), ValueError, "compressed.indices has shape"),
    ],
)
def test_invalid_arguments_leave_the_cache_unchanged(device, index, change, error, message):
    arguments = list(make_arguments(device, 2))
    pages, before = arguments[2].pages, arguments[2].pages.clone()
    arguments[index] = change(arguments[index])
    with pytest.raises(error, match=message):
        build_block(device)(*arguments)
    assert torch.equal(pages, before)
