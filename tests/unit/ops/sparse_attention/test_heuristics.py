import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from dsv4.kernels.attention.sparse.m64.config import SparseM64Config
from dsv4.kernels.attention.sparse.sm80.config import Sm80SmemLayout, SparseSm80Config
from dsv4.kernels.attention.sparse.swap_ab.config import SwapAbConfig
from dsv4.kernels.kv_formats.config import BF16, BF16_LATENT, KV_FORMATS, V4_OR_SPLIT_FP8, V32_FP8
from dsv4.ops.sparse_attention.heuristics import Shape, count_resident_clusters, list_configs, select_config
from dsv4.runtime.target import Target

H100, B200, A100 = Target("sm_90a", 132), Target("sm_100a", 148), Target("sm_80", 108)
targets = st.sampled_from([Target("sm_90a", 78), Target("sm_90a", 114), H100, B200, Target("sm_103a", 160), A100])
shapes = st.builds(
    Shape,
    tokens=st.integers(1, 200) | st.integers(1, 10**5),
    heads=st.integers(1, 128),
    tiles=st.integers(0, 20) | st.integers(0, 2**25),
    kv_format=st.sampled_from(KV_FORMATS),
    num_splits=st.none() | st.integers(1, 8),
    batch_invariant=st.booleans(),
    backend=st.sampled_from([None, "sm80"]),
)
seeded_settings = settings(derandomize=True, max_examples=300, deadline=None)


@seeded_settings
@given(targets, shapes)
def test_selected_config_is_built_by_warmup_and_has_bounded_workspace(target, shape):
    launch = select_config(target, shape)
    assert launch.config in list_configs(target.arch)
    assert launch.splits == (shape.num_splits or launch.splits)
    if launch.config.backend == "sm80":
        assert bool(launch.workspace_bytes) == (launch.splits > 1)
        assert launch.workspace_bytes <= 283e3 * target.sm_count
        return
    assert launch.config.clustered == (launch.splits > 1)
    assert launch.workspace_bytes <= 137e3 * target.sm_count
    if launch.workspace_bytes:  # Its CTAs wait for each other, so they must be co-resident.
        assert launch.num_cta_sets * -(-shape.heads // launch.config.heads) <= target.sm_count


@seeded_settings
@given(targets, shapes, st.integers(1, 10**4), st.integers(0, 200))
def test_batch_invariant_selection_ignores_token_and_tile_counts(target, shape, token_count, tile_count):
    shape = shape._replace(batch_invariant=True)
    launch, other_launch = (
        select_config(target, shape),
        select_config(target, shape._replace(tokens=token_count, tiles=tile_count)),
    )
    assert (launch.config, launch.splits) == (other_launch.config, other_launch.splits)
    assert (
        launch.config.backend == "sm80" or launch.workspace_bytes == other_launch.workspace_bytes == 0
    )  # No stream-K.


@pytest.mark.parametrize(
    ("arch", "smem_kib"), [("sm_80", 163), ("sm_86", 99), ("sm_89", 99), ("sm_120", 99), ("sm_121", 99)]
)
def test_sm80_configs_fit_the_shared_memory_limit(arch, smem_kib):
    assert max(Sm80SmemLayout(config).size for config in list_configs(arch)) <= smem_kib * 1024


@pytest.mark.parametrize(
    ("changes", "config_type"),
    [
        ({}, SparseSm80Config),
        ({"tokens": 512}, SwapAbConfig),
        ({"heads": 32}, SwapAbConfig),
        ({"batch_invariant": True}, SwapAbConfig),
        ({"backend": "sm90"}, SwapAbConfig),
        ({"heads": 64}, SparseM64Config),
        ({"heads": 64, "tokens": 512}, SwapAbConfig),
        ({"heads": 64, "kv_format": V4_OR_SPLIT_FP8}, SwapAbConfig),
        ({"heads": 64, "kv_format": V32_FP8}, SparseSm80Config),
        ({"kv_format": BF16}, SparseSm80Config),
        ({"kv_format": BF16, "backend": "sm90"}, SparseM64Config),
        ({"kv_format": BF16_LATENT, "heads": 32}, SparseM64Config),
        ({"kv_format": BF16_LATENT, "heads": 32, "tokens": 8}, SparseSm80Config),
    ],
    ids=str,
)
def test_kernel_selection_on_hopper(changes, config_type):
    assert type(select_config(H100, Shape(4096, 16, 18)._replace(**changes)).config) is config_type


def test_blackwell_prefill_uses_tcgen05():
    assert {select_config(B200, Shape(4096, head_count, 18)).config.backend for head_count in (16, 128)} == {"sm100"}
    assert select_config(B200, Shape(4096, 128, 18, BF16)).config == SparseM64Config(
        kv_formats=(BF16, BF16), backend="sm100"
    )


def test_cluster_capacity_allows_for_uneven_gpcs():
    assert [count_resident_clusters(132, size) for size in (2, 4, 8, 16)] == [66, 29, 13, 5]
    with pytest.raises(ValueError, match="num_splits is 16"):
        select_config(Target("sm_90a", 78), Shape(1, 16, 18, num_splits=16))
