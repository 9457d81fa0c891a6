"""Invalid input raises an error that names the argument, and `out` is not written."""

import math

import pytest
import torch

import dsv4
from tests.integration.ops.dense_attention.helpers import make_random_qkv


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        (lambda q, k, v: {"q": q.float()}, TypeError, "q has dtype torch.float32"),
        (lambda q, k, v: {"v": v.half()}, TypeError, "v has dtype torch.float16"),
        (lambda q, k, v: {"q": q[..., :32], "k": k[..., :32]}, ValueError, "32/64, but must be one of 64/64"),
        (lambda q, k, v: {"v": v[:, :5]}, ValueError, r"v has shape \[1, 5, 2, 64\]"),
        (lambda q, k, v: {"q": q[:, :, :3]}, ValueError, "k has 2 heads, but that must divide the 3"),
        (lambda q, k, v: {"q": q[0]}, ValueError, "q has shape"),
        (lambda q, k, v: {"k": k.repeat(1, 1, 1, 2)[..., ::2]}, ValueError, "k has strides"),
        (lambda q, k, v: {"k": k.repeat(1, 1, 1, 2)[..., 1:65]}, ValueError, "multiple of 16 bytes"),
        (lambda q, k, v: {"sink": q.new_zeros(5).float()}, ValueError, r"sink has shape \[5\]"),
        (lambda q, k, v: {"out": q[:, :1].clone().expand_as(q)}, ValueError, "rows must not overlap"),
        (lambda q, k, v: {"window": 0}, ValueError, "window is 0"),
        (lambda q, k, v: {"scale": math.nan}, ValueError, "scale is nan"),
        (lambda q, k, v: {"num_splits": 65}, ValueError, "num_splits is 65"),
    ],
)
def test_invalid_arguments_raise(device, change, error, message):
    q, k, v = make_random_qkv(device, 8, 8, head_count=4, kv_head_count=2)
    arguments = {"q": q, "k": k, "v": v, "out": torch.zeros_like(q)}
    dsv4.attention(**arguments)  # Its cached plan must not bypass the validation of the next call.
    arguments["out"].zero_()
    with pytest.raises(error, match=message):
        dsv4.attention(**arguments | change(q, k, v))
    assert not arguments["out"].any()
