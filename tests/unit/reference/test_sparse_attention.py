import inspect
import math

import pytest
import torch

import dsv4
from dsv4.reference.inputs import Generator


@pytest.mark.parametrize("name", ["sparse_attention", "fmha_mixed_fp8_decode_raw"])
def test_signatures_match_the_kernels(name):
    assert inspect.signature(getattr(dsv4, name)) == inspect.signature(getattr(dsv4.reference, name))


def test_reference_is_a_softmax_with_the_sink_as_an_extra_logit():
    generator = Generator("cpu")
    q, keys, sink = generator.make_decode_inputs(
        3, 4, 50, generator.make_cache(200), generator.make_cache(200, None), ragged=True
    )
    out, lse = dsv4.reference.sparse_attention(q, keys, sink)
    for token in range(3):
        rows = torch.cat([k.cache.read(k.indices[token, : k.lengths[token]]) for k in keys])
        scores = q[token].double() @ rows.T / math.sqrt(512)
        torch.testing.assert_close(out[token], torch.cat([scores, sink[:, None]], dim=1).softmax(1)[:, :-1] @ rows)
        torch.testing.assert_close(lse[token], scores.logsumexp(1))
