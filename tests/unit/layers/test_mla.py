import pytest
import torch

import dsv4

BLOCK_TABLE = torch.tensor([[3, -1], [-1, 99]], dtype=torch.int32)


def test_missing_block_is_rejected_only_if_a_request_uses_it():
    assert dsv4.MlaBatch(BLOCK_TABLE, 4, seq_lens=[4, 8], query_lens=[1, 0]).last_block == 3
    with pytest.raises(ValueError, match=r"block_table has -1 at \[0, 1\]"):
        dsv4.MlaBatch(BLOCK_TABLE, 4, seq_lens=[5, 0], query_lens=[1, 0])


def test_out_of_range_block_is_rejected_before_any_computation():
    zeros = torch.zeros(3, 4, 576, dtype=torch.bfloat16)
    layer = dsv4.MlaLayer(*[pytest.fail] * 3, zeros.new_zeros(256, 512), pytest.fail, 1.0, None)
    with pytest.raises(ValueError, match="batch uses block 3, but latent_cache has only 3"):
        layer(zeros[0, :1], *zeros.split(512, -1), dsv4.MlaBatch(BLOCK_TABLE, 4, [4, 0], [1, 0]))
