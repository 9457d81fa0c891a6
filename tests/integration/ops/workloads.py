"""One small call of each operation, with its tensors by name, for the tests that apply to all of them."""

from collections.abc import Callable
from typing import NamedTuple

import torch

import dsv4

TOLERANCES = {"rtol": 2e-2, "atol": 2e-2}
"""Elementwise, against the reference."""


class Workload(NamedTuple):
    function: Callable
    """Takes `dsv4` or `dsv4.reference`, the tensors and any options, and returns a tuple."""
    tensors: dict
    outputs: tuple = ("out",)

    def run_kernel(self, **changes):
        return self.function(dsv4, **self.tensors | changes)

    def run_reference(self, **changes):
        copies = {name: x.detach().clone() for name, x in self.tensors.items()}
        return self.function(dsv4.reference, **copies | changes)


def make_normal(device, *shape, dtype=torch.bfloat16, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed + sum(shape))).to(device, dtype)


def make_integers(device, values, dtype=torch.int32):
    return torch.tensor(values, dtype=dtype, device=device)


def make_sparse(device):
    def run_attention(library, q, pages, indices, lengths, table, requests, positions, cos_sin, **options):
        keys = dsv4.Keys(dsv4.V4Cache(pages), indices, lengths, table, requests)
        return library.sparse_attention(q, [keys], inverse_rope=(positions, cos_sin), **options)

    tensors = {
        "q": make_normal(device, 2, 8, 512),
        "pages": dsv4.V4Cache.from_rows(make_normal(device, 16, 512), page_size=8).pages.contiguous(),
        "indices": make_integers(device, [[0, 1, 2, 3], [4, 5, 6, 7]]),
        "lengths": make_integers(device, [4, 2]),
        "table": make_integers(device, [[0], [1]]),
        "requests": make_integers(device, [1, 0]),
        "positions": make_integers(device, [3, 1], torch.int64),
        "cos_sin": dsv4.Rope.v4(compressed=True).table(4, device).clone(),
        "sink": make_normal(device, 8, dtype=torch.float32),
        "out": make_normal(device, 2, 8, 512, seed=1),
        "max_logits": make_normal(device, 2, 8, dtype=torch.float32),
    }
    return Workload(run_attention, tensors, ("out", "max_logits"))


def make_dense(device):
    tensors = {name: make_normal(device, 1, 4, 2, 64, seed=i) for i, name in enumerate(("q", "k", "v", "out"))}
    tensors["sink"] = make_normal(device, 2, dtype=torch.float32)
    return Workload(lambda library, **arguments: library.attention(**arguments), tensors)


def make_varlen(device):
    tensors = {name: x[0].clone() if x.ndim == 4 else x for name, x in make_dense(device).tensors.items()}
    tensors |= {"query_start": make_integers(device, [0, 1, 4]), "key_start": make_integers(device, [0, 2, 4])}
    return Workload(lambda library, **arguments: library.attention_varlen(**arguments), tensors)


def make_mla(device, page_size=16):
    tensors = {
        "q_nope": make_normal(device, 2, 2, 512),
        "q_rope": make_normal(device, 2, 2, 64),
        "latent_cache": make_normal(device, 2, page_size, 512, seed=1),
        "rope_cache": make_normal(device, 2, page_size, 64, seed=1),
        "block_table": make_integers(device, [[1], [0]]),
        "seq_lens": make_integers(device, [3, 2]),
        "query_start": make_integers(device, [0, 1, 2]),
        "out": make_normal(device, 2, 2, 512, seed=2),
    }
    return Workload(lambda library, scale=0.1, **arguments: library.mla_attention(scale=scale, **arguments), tensors)


def make_merge(device):
    def run_merge(library, first, second, lses, **options):
        return library.merge_attention([first, second], lses, **options)

    tensors = {name: make_normal(device, 2, 4, 64, seed=i) for i, name in enumerate(("first", "second", "out"))}
    tensors["lses"] = make_normal(device, 2, 2, 4, dtype=torch.float32)
    return Workload(run_merge, tensors | {"sink": make_normal(device, 4, dtype=torch.float32)})


def make_insert(device):
    def run_insert(library, pages, **arguments):
        return (library.rope_and_insert(cache=dsv4.V4Cache(pages), **arguments),)

    tensors = {
        "q": make_normal(device, 2, 2, 512),
        "kv": make_normal(device, 2, 512),
        "pages": torch.zeros(2, 2, 584, dtype=torch.uint8, device=device),
        "slots": make_integers(device, [3, 0], torch.int64),
        "positions": make_integers(device, [3, 1], torch.int64),
        "cos_sin": dsv4.Rope.v4(compressed=True).table(4, device).clone(),
        "kv_weight": make_normal(device, 512, dtype=torch.float32),
        "out": make_normal(device, 2, 2, 512, seed=1),
    }
    return Workload(run_insert, tensors, ("out", "pages"))


def make_quantize(device):
    def run_quantizer(library, **arguments):
        return (library.quantize_activation_nvfp4(**arguments)[2],)

    tensors = {"x": make_normal(device, 2, 64), "global_scale": torch.full((1,), 0.01, device=device)}
    return Workload(run_quantizer, tensors | {"clipped": make_integers(device, [0], torch.int64)}, ("clipped",))


FACTORIES = {
    "sparse": make_sparse,
    "dense": make_dense,
    "varlen": make_varlen,
    "mla": make_mla,
    "mla_sm80": lambda device: make_mla(device, page_size=3),
    "merge": make_merge,
    "insert": make_insert,
    "quantize": make_quantize,
}


def make_mla_layer_call(device):
    """An `MlaLayer` and its arguments."""

    def make_linear(in_features, out_features):
        return torch.nn.Linear(in_features, out_features, device=device, dtype=torch.bfloat16).requires_grad_(False)

    kv_b_weight, cos_sin = make_normal(device, 256, 512) / 16, make_normal(device, 16, 64, dtype=torch.float32)
    projections = make_linear(64, 192), make_linear(64, 576), torch.nn.Identity(), kv_b_weight, make_linear(128, 64)
    batch = dsv4.MlaBatch(make_integers(device, [[0]]), 16, [2], [1])
    caches = make_normal(device, 1, 16, 576).split(512, -1)
    return dsv4.MlaLayer(*projections, 0.1, cos_sin), (make_normal(device, 1, 64), *caches, batch)


def compile_function(function):
    torch.compiler.reset()
    return torch.compile(function, fullgraph=True, backend="aot_eager")
