"""Invalid input raises an error that names the argument, and `out` is not written."""

import math

import pytest
import torch

from tests.integration.ops.mla.helpers import make_random_batch, run_attention

INVALID_TENSORS = [
    ("q_nope", lambda x: x[..., :448], "q_nope has shape"),
    ("q_nope", torch.Tensor.half, "q_nope has dtype torch.float16"),
    ("q_rope", lambda x: x[:, :4], "q_rope has shape"),
    ("q_rope", lambda x: x.repeat(1, 1, 2)[..., ::2], "q_rope has strides"),
    ("latent_cache", lambda x: x[:, :, None].expand(-1, -1, 2, -1), "latent_cache has shape"),
    ("latent_cache", lambda x: x.repeat(1, 1, 2)[..., 4:516], "latent_cache .* multiple of 16 bytes"),
    ("rope_cache", lambda x: x[1:], "rope_cache has shape"),
    ("rope_cache", lambda x: None, "rope_cache is a NoneType"),
    ("block_table", torch.Tensor.long, "block_table has dtype torch.int64"),
    ("seq_lens", lambda x: x[:1], "seq_lens has shape"),
    ("seq_lens", torch.Tensor.tolist, "seq_lens is a list"),
    ("query_start", lambda x: x[:-1], "query_start has shape"),
    ("query_start", lambda x: None, "3 tokens do not divide evenly among 2 requests"),
]
INVALID_OPTIONS = [
    ({"scale": None}, "scale is None"),
    ({"scale": math.nan}, "scale is nan"),
    ({"num_splits": 0}, "num_splits is 0"),
    ({"backend": "cuda"}, "backend is 'cuda'"),
]


@pytest.mark.parametrize("backend", [None, "sm80"])
def test_invalid_arguments_raise(device, backend):
    batch = make_random_batch(device, 8, [20, 30], [1, 2])
    out, _ = run_attention(batch, backend=backend)  # Its cached plan must not bypass validation.
    out.fill_(7)
    calls = [
        (batch._replace(**{name: transform(getattr(batch, name))}), {}, message)
        for name, transform, message in INVALID_TENSORS
    ]
    calls += [(batch, *pair) for pair in [*INVALID_OPTIONS, ({"out": out[:1].expand(3, -1, -1)}, "must not overlap")]]
    for tensors, options, message in calls:
        with pytest.raises((TypeError, ValueError), match=message):
            run_attention(tensors, **({"out": out, "backend": backend} | options))
    assert (out == 7).all()


def test_too_many_heads_are_rejected(device):
    with pytest.raises(ValueError, match="129 heads"):
        run_attention(make_random_batch(device, 129, [20]))


def test_error_for_cpu_tensors_names_the_emulator():
    with pytest.raises(ValueError, match=r"q_nope is on cpu.*emulate.*dsv4\.reference"):
        run_attention(make_random_batch("cpu", 8, [20]))
