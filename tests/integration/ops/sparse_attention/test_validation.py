"""Invalid input raises an error that names the argument, and `out` is not written."""

import pytest
import torch

import dsv4
from dsv4 import Keys, SplitFp8Cache, V4Cache
from dsv4.reference.inputs import Generator


def make_strided(x):
    return x.repeat_interleave(2, dim=-1)[..., ::2]


def make_misaligned(x):
    return x.new_zeros(x.numel() + 1)[1:].view(x.shape)


def pad_rows(x):
    return x.new_zeros(*x.shape[:-1], x.shape[-1] + 4)[..., :-4]


def replace_key_fields(keys, **fields):
    return [Keys(**{name: getattr(keys[0], name) for name in ("cache", "indices", "lengths")} | fields), keys[1]]


def transform_split_cache(keys, **fields):
    cache = keys[1].cache
    parts = {name: fields.get(name, lambda x: x)(getattr(cache, name)) for name in SplitFp8Cache.__slots__}
    return [keys[0], Keys(SplitFp8Cache(**parts), keys[1].indices)]


INVALID_ARGUMENTS = {
    "q has dtype torch.float16": lambda call: {"q": call["q"].half()},
    r"q has shape \[2, 16, 576\]": lambda call: {"q": call["q"].new_zeros(2, 16, 576)},
    r"q has shape \[2, 1, 16, 512\]": lambda call: {"q": call["q"][:, None]},
    "q is a list": lambda call: {"q": [1.0]},
    "q has 129 heads": lambda call: {"q": call["q"].new_zeros(2, 129, 512), "sink": None},
    "q has 0 heads": lambda call: {"q": call["q"][:, :0], "sink": None},
    "q has strides .* contiguous": lambda call: {"q": make_strided(call["q"])},
    "q has .* multiple of 16 bytes": lambda call: {"q": make_misaligned(call["q"])},
    r"q has strides \(8256, 516, 1\)": lambda call: {"q": pad_rows(call["q"])},
    "keys has 0 entries": lambda call: {"keys": []},
    "keys has 4 entries": lambda call: {"keys": call["keys"] * 2},
    "keys is .* must be a list": lambda call: {"keys": call["keys"][0]},
    r"keys\[0\].indices has shape \[1, 128\]": lambda call: {
        "keys": [Keys(call["keys"][0].cache, call["keys"][0].indices[:1])]
    },
    "indices has dtype torch.int64": lambda call: {
        "keys": replace_key_fields(call["keys"], indices=call["keys"][0].indices.long())
    },
    r"keys\[0\].indices has strides": lambda call: {
        "keys": replace_key_fields(call["keys"], indices=make_strided(call["keys"][0].indices))
    },
    r"keys\[0\].indices is on meta": lambda call: {
        "keys": replace_key_fields(call["keys"], indices=call["keys"][0].indices.to("meta"))
    },
    "at most 1073741824": lambda call: {
        "keys": replace_key_fields(call["keys"], indices=call["keys"][0].indices[:, :1].expand(2, 2**31))
    },
    r"lengths has shape \[1\]": lambda call: {
        "keys": replace_key_fields(call["keys"], lengths=call["keys"][0].lengths[:1])
    },
    "cache is a Tensor": lambda call: {"keys": replace_key_fields(call["keys"], cache=call["keys"][0].cache.pages)},
    r"keys\[0\].cache.pages has .* multiple of 8": lambda call: {
        "keys": replace_key_fields(call["keys"], cache=V4Cache(make_misaligned(call["keys"][0].cache.pages)))
    },
    r"pages has shape \[2, 64, 656\]": lambda call: V4Cache(torch.zeros(2, 64, 656, dtype=torch.uint8)),
    "each page must be 584 x P contiguous": lambda call: V4Cache(call["keys"][0].cache.pages[:, ::2]),
    "scale has dtype torch.bfloat16": lambda call: {
        "keys": transform_split_cache(call["keys"], scale=torch.Tensor.bfloat16)
    },
    r"rope has shape \[5, 64\]": lambda call: {"keys": transform_split_cache(call["keys"], rope=lambda x: x[:5])},
    r"keys\[1\].cache.nope has .* multiple of 16": lambda call: {
        "keys": transform_split_cache(call["keys"], nope=pad_rows)
    },
    r"keys\[1\].cache.rope has .* multiple of 16": lambda call: {
        "keys": transform_split_cache(call["keys"], rope=make_misaligned)
    },
    r"sink has shape \[128\], but must be \[16\]": lambda call: {"sink": call["sink"].repeat(8)},
    "sink has dtype torch.bfloat16": lambda call: {"sink": call["sink"].bfloat16()},
    "out has dtype torch.float32": lambda call: {"out": call["out"].float()},
    r"out has shape \[1, 16, 512\]": lambda call: {"out": call["out"][:1]},
    "out has .* must not overlap": lambda call: {"out": call["out"][:1].expand(2, 16, 512)},
    "out has .* multiple of 16 bytes": lambda call: {"out": make_misaligned(call["out"])},
    "scale is nan": lambda call: {"scale": float("nan")},
    "scale is a Tensor": lambda call: {"scale": torch.tensor(1.0)},
    "num_splits is 0": lambda call: {"num_splits": 0},
    "num_splits is 17": lambda call: {"num_splits": 17},
    "backend is 'triton'": lambda call: {"backend": "triton"},
    "backend is 'mma', but must be None or one of .*'sm80'": lambda call: {"backend": "mma"},
}
"""Maps the pattern of an error message to a function from valid arguments to the replacements that cause it."""


def make_valid_arguments(device):
    generator = Generator(device)
    inputs = generator.make_decode_inputs(2, 16, 8, generator.make_cache(128), generator.make_cache(16, None))
    return inputs._asdict() | {"out": torch.full_like(inputs.q, 7)}


def test_invalid_arguments_raise_after_a_valid_call_with_the_same_shapes(device):
    arguments = make_valid_arguments(device)
    dsv4.sparse_attention(**arguments | {"out": torch.empty_like(arguments["q"])})
    for message, make_replacements in INVALID_ARGUMENTS.items():
        with pytest.raises((TypeError, ValueError), match=message):
            dsv4.sparse_attention(**arguments | make_replacements(arguments))
        assert (arguments["out"] == 7).all(), message


def test_error_for_cpu_tensors_names_the_emulator_and_the_reference():
    with pytest.raises(ValueError, match=r"q is on cpu.*emulate.*dsv4\.reference"):
        dsv4.sparse_attention(**make_valid_arguments("cpu"))


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["sink", "out", "keys"])
def test_mixed_devices_are_rejected(name):
    with pytest.raises(ValueError, match=f"{name}.* is on cpu"):
        dsv4.sparse_attention(**make_valid_arguments("cuda") | {name: make_valid_arguments("cpu")[name]})
