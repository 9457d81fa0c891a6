import pytest

from dsv4.kernels.attention.dense.config import UNBOUNDED
from dsv4.ops.dense_attention.heuristics import Shape, select_launch
from dsv4.runtime.target import Target


def select_for_shape(kv_head_count, gqa_ratio, query_count, key_count, sequence_count=None, num_splits=None):
    shape = Shape(
        "bf16", 128, 128, kv_head_count, gqa_ratio, query_count, key_count, UNBOUNDED, True, sequence_count, num_splits
    )
    return select_launch(Target("sm_90a", 132), shape)


@pytest.mark.parametrize(("query_count", "sequence_count"), [(1, None), (4, None), (2, 2), (8, 2)])
def test_decode_reads_each_kv_head_once_and_fills_the_gpu(query_count, sequence_count):
    launch = select_for_shape(2, 16, query_count, 60000, sequence_count)
    assert launch.num_batch_heads == 2 * launch.num_splits
    assert launch.num_batch_heads * (sequence_count or 1) >= 100


@pytest.mark.parametrize("sequence_count", [None, 3])
def test_long_prefill_uses_neither_packed_gqa_nor_split_kv(sequence_count):
    launch = select_for_shape(8, 4, 9000, 9000, sequence_count)
    assert (launch.pack_gqa_log2, launch.num_splits) == (0, 1)


@pytest.mark.parametrize("gqa_ratio", [1, 4, 8, 12, 128])
def test_gqa_packing_ignores_query_count_when_num_splits_is_given(gqa_ratio):
    assert (
        select_for_shape(2, gqa_ratio, 5, 9000, 5, num_splits=2).pack_gqa_log2
        == select_for_shape(2, gqa_ratio, 9000, 9000, 5, num_splits=2).pack_gqa_log2
    )
