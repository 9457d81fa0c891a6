"""Small calls of dsv4's kernels. Each returns the result and the float64 reference, on device-independent inputs."""

from functools import partial

import torch

import dsv4
from dsv4.reference.inputs import Generator


def run_attention(heads, top_k, splits, device):
    generator = Generator("cpu")
    q, keys, sink = generator.make_decode_inputs(2, heads, top_k, generator.make_cache(256), generator.make_cache(512))
    moved = [
        dsv4.Keys(dsv4.V4Cache(k.cache.pages.to(device)), k.indices.to(device), k.lengths.to(device)) for k in keys
    ]
    out, _ = dsv4.sparse_attention(q.to(device), moved, sink.to(device), num_splits=splits)
    return out, dsv4.reference.sparse_attention(q, keys, sink)[0]


def run_linear(tokens, k_size, device):
    generator = torch.Generator().manual_seed(0)
    codes = torch.randint(256, (128, k_size // 2), dtype=torch.uint8, generator=generator)
    scales = (torch.rand(128, k_size // 16, generator=generator) + 0.5).to(torch.float8_e4m3fn)
    x = torch.randn(tokens, k_size, generator=generator).bfloat16()
    values = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, 0, -0.5, -1, -1.5, -2, -3, -4, -6], dtype=torch.float64)
    weight = values[torch.stack([codes & 15, codes >> 4], -1).flatten(1).long()] * scales.double().repeat_interleave(
        16, 1
    )
    return dsv4.Nvfp4Linear(codes.to(device), scales.to(device), 1.0)(x.to(device)), x.double() @ weight.T


CASES = {
    "attention, 16 heads": partial(run_attention, 16, 384, 1),
    "attention, 16 heads, split": partial(run_attention, 16, 128, 2),
    "attention, 64 heads": partial(run_attention, 64, 256, 2),
    "linear, 3 tokens": partial(run_linear, 3, 8192),
    "linear, 70 tokens": partial(run_linear, 70, 2048),
}
