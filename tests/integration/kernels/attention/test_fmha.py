"""`FmhaKernel`, compiled by its caller and ahead of time."""

import pytest
import torch

import dsv4
from dsv4.kernels.attention.dense.config import FmhaConfig
from dsv4.runtime.executor import executor_for
from tests.assertions import assert_matches_reference
from tests.integration.ops.dense_attention.helpers import SM90, SM100, make_random_qkv
from tests.platforms import emulate_on, list_reseeded_platforms, mark_slow, slow_if_emulated


def make_fmha_inputs(device, head_dim, key_count, query_count=128):
    """Return q, k and v, each of shape [rows, head_dim, 1]."""
    return [
        x[0, :, 0].unsqueeze(-1)
        for x in make_random_qkv(device, query_count, key_count, head_count=1, head_dim=head_dim)
    ]


def compute_expected(q, k, v, normalize=True):
    scores = q[..., 0].double() @ k[..., 0].double().T * q.shape[1] ** -0.5
    probs = scores.softmax(1) if normalize else (scores - scores.amax(1, keepdim=True)).exp()
    return probs @ v[..., 0].double(), scores.logsumexp(1)


def make_nan_outputs(q, v):
    return q.new_full((len(q), v.shape[1], 1), torch.nan), q.new_full((len(q), 1, 1), torch.nan, dtype=torch.float32)


class FmhaRunner:
    """Compiles on the first call, as a user's script does."""

    def __init__(self, **options):
        self.cute = pytest.importorskip("cutlass.cute")
        from dsv4.kernels.attention.fmha import FmhaKernel

        self.kernel, self.compiled = FmhaKernel(**options), None

    def __call__(self, q, k, v):
        import cuda.bindings.driver as cuda
        import cutlass.torch as ct

        out, lse = make_nan_outputs(q, v)
        *tensors, lse_tensor = (
            ct.from_dlpack(x).mark_layout_dynamic(leading_dim=ct.get_leading_dim(x)) for x in (q, k, v, out, lse)
        )
        arguments = *tensors, cuda.CUstream(0), lse_tensor
        self.compiled = self.compiled or self.cute.compile(self.kernel, *arguments)
        self.compiled(*arguments)
        return out[..., 0], lse.flatten()


def assert_matches_with_tight_lse(result, expected):
    assert_matches_reference(result, expected)
    assert (result[1] - expected[1]).abs().max() < 1e-4


@pytest.mark.quick_case(head_dim=64)
@emulate_on(SM90, mark_slow(SM100), *list_reseeded_platforms(SM100))
@pytest.mark.parametrize(("head_dim", "use_smem_p", "segment_counts"), [(64, False, (1, 2, 4)), (128, True, (1,))])
def test_unnormalized_segments_merge(device, head_dim, use_smem_p, segment_counts):
    run_fmha = FmhaRunner(head_dim=head_dim, s_k=128, use_smem_p=use_smem_p, normalize=False)
    for segment_count in segment_counts:
        (q, k, v), outs, lses = make_fmha_inputs(device, head_dim, 128 * segment_count), [], []
        for k_segment, v_segment in zip(k.split(128), v.split(128), strict=True):
            out, lse = run_fmha(q, k_segment, v_segment)
            assert_matches_with_tight_lse((out, lse), compute_expected(q, k_segment, v_segment, normalize=False))
            outs.append(out / compute_expected(q, k_segment, torch.ones_like(v_segment), normalize=False)[0])
            lses.append(lse)
        assert_matches_with_tight_lse(dsv4.reference.merge_attention(outs, lses), compute_expected(q, k, v))


@slow_if_emulated
@emulate_on(SM90, mark_slow(SM100), *list_reseeded_platforms(SM100))
def test_normalized_by_default_with_tiled_values(device):
    run_fmha, (q, k, v) = FmhaRunner(head_dim=512, s_k=100), make_fmha_inputs(device, 512, 100, query_count=150)
    tiles = [run_fmha(q, k, tile) for tile in v.split(run_fmha.kernel.pv_n_tile, dim=1)]
    assert len(tiles) == run_fmha.kernel.n_pv_tiles == 2
    assert_matches_with_tight_lse((torch.cat([out for out, _ in tiles], 1), tiles[0][1]), compute_expected(q, k, v))


@emulate_on(SM90, mark_slow(SM100), *list_reseeded_platforms(SM100))
@pytest.mark.parametrize(
    "config", [FmhaConfig(64, 700, normalize=False), pytest.param(FmhaConfig(128, 128), marks=pytest.mark.full)]
)
def test_compiled_ahead_of_time(device, config):
    q, k, v = make_fmha_inputs(device, config.head_dim, config.s_k, query_count=300)
    kernel, (out, lse) = executor_for(q.device, "q").kernel(config), make_nan_outputs(q, v)
    for invalid_k in (k[:5], k.repeat(1, 2, 1)[:, 1 : config.head_dim + 1]):
        with pytest.raises((RuntimeError, dsv4.emulator.KernelFault)):
            kernel(q, invalid_k, v, out, lse)
    assert out.isnan().all()
    kernel(q, k, v, out, lse)
    assert_matches_with_tight_lse((out[..., 0], lse.flatten()), compute_expected(q, k, v, config.normalize))


def test_unsupported_head_dim_is_rejected():
    with pytest.raises(ValueError, match="head_dim is 96, but must be one of 64, 128, 256, 512"):
        FmhaRunner(head_dim=96, s_k=128)
