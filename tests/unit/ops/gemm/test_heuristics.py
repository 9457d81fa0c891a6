import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from dsv4.kernels.common.config import ceil_div
from dsv4.kernels.gemm.config import HEADER_BYTES, MAX_STAGES
from dsv4.ops.gemm import heuristics
from dsv4.runtime.target import UnsupportedGpuError


def sample_sizes(max_bits):
    return st.integers(0, max_bits).flatmap(lambda bits: st.integers(1, 1 << bits))


@settings(max_examples=150, deadline=None, derandomize=True)
@given(sample_sizes(24), sample_sizes(18), sample_sizes(11), st.sampled_from([1, 6, 78, 114, 132]))
def test_every_candidate_can_be_launched(m, n, block_count, sm_count):
    k = 16 * block_count
    for config, splits in heuristics.list_sm90_candidates(m, n, k, "bf16", sm_count):
        launch = heuristics.plan_launch(config, m, n, k, splits, sm_count)
        assert 2 <= launch.num_stages <= MAX_STAGES
        assert launch.stages_offset % 1024 == 0
        assert launch.stages_offset + launch.num_stages * config.stage_bytes <= launch.smem_bytes
        assert splits <= ceil_div(k, 64 * config.stage_k_blocks)
        assert launch.num_clusters <= 65535
        if (sources := splits * config.tile_shape.k_warpgroups) > 1:
            assert launch.num_clusters >= ceil_div(m, config.tile_m) * ceil_div(n, config.tile_n)
            end = (
                HEADER_BYTES + sources * ceil_div(config.tile_shape.num_chunks, splits) * config.tile_shape.chunk_bytes
            )
            assert end <= (launch.smem_bytes if launch.stages_offset == HEADER_BYTES else launch.stages_offset)
        else:
            assert HEADER_BYTES + config.staging_bytes <= launch.stages_offset


@settings(max_examples=50, deadline=None, derandomize=True)
@given(sample_sizes(16), sample_sizes(17), sample_sizes(10), st.sampled_from(["bf16", "f16"]), st.booleans())
def test_the_selected_config_is_prebuilt_and_batch_invariance_disables_split_k(m, n, block_count, dtype, invariant):
    config, launch = heuristics.select_sm90_config(m, n, 16 * block_count, dtype, 132, invariant)
    assert config in heuristics.list_configs("sm_90a")
    assert config.dtype == dtype
    assert not invariant or launch.num_splits * config.tile_shape.k_warpgroups == 1


def test_a_narrow_decode_shape_occupies_at_least_64_sms():
    _, launch = heuristics.select_sm90_config(8, 1024, 7168, "bf16", 132, False)
    assert 64 <= launch.num_splits * launch.num_clusters <= 132


@settings(max_examples=150, deadline=None, derandomize=True)
@given(sample_sizes(24), sample_sizes(18), sample_sizes(11), st.sampled_from([1, 6, 148, 160]), st.booleans())
def test_the_selected_sm100_config_can_be_launched(m, n, block_count, sm_count, invariant):
    config, launch = heuristics.select_sm100_config(m, n, 16 * block_count, "bf16", sm_count, invariant)
    assert config in heuristics.list_configs("sm_100a")
    assert 2 <= launch.num_stages <= MAX_STAGES
    assert launch.stages_offset % 1024 == 0
    assert launch.stages_offset + launch.num_stages * config.stage_bytes <= launch.smem_bytes
    assert launch.num_splits <= (1 if invariant else ceil_div(block_count, 16))
    if launch.num_splits > 1:
        assert launch.num_clusters == ceil_div(m, config.tile_m) * ceil_div(n, config.tile_n)
        end = (
            HEADER_BYTES
            + launch.num_splits
            * ceil_div(config.tile_shape.num_chunks, launch.num_splits)
            * config.tile_shape.chunk_bytes
        )
        assert end <= (launch.smem_bytes if launch.stages_offset == HEADER_BYTES else launch.stages_offset)


def test_sm80_configs_fit_in_smem_and_invariant_ones_share_a_reduction_order():
    assert all(config.num_stages * config.stage_bytes <= 99 * 1024 for config in heuristics.list_sm80_configs())
    configs = {heuristics.select_sm80_config(m, 4096, 7168, "bf16", 108, True) for m in (8, 64, 4096)}
    assert len(configs) > 1
    assert len({config.k_warps for config in configs}) == 1


@pytest.mark.parametrize(
    ("arch", "bf16_backend", "quantized_backend"),
    [("sm_90a", "sm90", "sm90"), ("sm_100a", "sm80", "sm100"), ("sm_103a", "sm80", "sm100")]
    + [(arch, "sm80", "sm80") for arch in ("sm_80", "sm_86", "sm_89", "sm_120", "sm_121")],
)
def test_the_default_backend(arch, bf16_backend, quantized_backend):
    assert [heuristics.select_backend(arch, None, quantizes) for quantizes in (False, True)] == [
        bf16_backend,
        quantized_backend,
    ]
    assert heuristics.select_backend(arch, "sm80", True) == "sm80"


def test_an_older_gpu_raises():
    with pytest.raises(UnsupportedGpuError, match=r"sm_75\. dsv4\.reference"):
        heuristics.select_backend("sm_75", None, False)
