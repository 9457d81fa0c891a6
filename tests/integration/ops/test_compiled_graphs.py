"""torch.compile's CUDA graphs raise if a call retains an allocation, as a newly created launch plan might."""

import pytest
import torch
from torch.utils._pytree import tree_leaves

from dsv4.bench.workloads import FEATURES, Size
from dsv4.reference.inputs import Generator


@pytest.mark.gpu
@pytest.mark.parametrize("feature", FEATURES)
def test_a_first_call_in_reduce_overhead_mode(feature):
    torch.compiler.reset()
    call = FEATURES[feature](Generator("cuda"), Size(batch=11, context=1664, heads=64)).call
    compiled = torch.compile(call.func, fullgraph=True, mode="reduce-overhead")
    for _ in range(3):
        results = compiled(*call.args, **call.keywords)
    for result, expected in zip(tree_leaves(results), tree_leaves(call()), strict=True):
        assert torch.equal(result.float(), expected.float())
