"""One call of each feature as a user writes it, at any size, with the bytes that it moves and the baseline's call."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch.nn.functional import scaled_dot_product_attention

import dsv4
from dsv4.bench import decode_peers
from dsv4.bench.timing import Call
from dsv4.formats.kv_cache import ENTRY_BYTES, HEAD_DIM, ROPE_DIM
from dsv4.formats.latent_cache import LATENT_DIM, V32_ROPE_OFFSET
from dsv4.formats.window import WINDOW
from dsv4.integrations import flash_mla
from dsv4.numerics.blocks import PRO, make_block_weights
from dsv4.reference.inputs import Generator

PAGE = 64
_DISTINCT_ROWS = 1 << 14


class Size(NamedTuple):
    batch: int
    context: int
    """A multiple of 128: the keys of a request, or a quarter of a linear's K."""
    heads: int

    @property
    def keys(self) -> int:
        return self.batch * self.context


class Workload(NamedTuple):
    call: partial[Any]
    moved_bytes: float
    flops: float = 0
    baseline: str = ""
    make_baseline_call: Callable[[], Call] | None = None


def _make_normal(generator: Generator, *shape: int) -> torch.Tensor:
    return generator.sample_normal(*shape).bfloat16()


def _repeat_pages(pages: torch.Tensor, count: int) -> torch.Tensor:
    """`count` pages with the same stride. Quantizing that many would take longer than the benchmark."""
    repeated = pages.new_empty_strided((count, *pages.shape[1:]), pages.stride())
    for part in repeated.split(len(pages)):
        part.copy_(pages[: len(part)])
    return repeated


def _make_v4_pages(generator: Generator, slots: int) -> torch.Tensor:
    return _repeat_pages(
        dsv4.V4Cache.from_rows(generator.make_rows(min(slots, _DISTINCT_ROWS)), PAGE).pages, slots // PAGE
    )


def _make_indices(generator: Generator, size: Size) -> torch.Tensor:
    return generator.sample_normal(size.keys).argsort().int().view(size.batch, size.context)


def _make_attention_workload(
    call: partial[Any], size: Size, row_bytes: int, make_call: Callable[[Any], Call] | None = None
) -> Workload:
    """`make_call` takes FlashMLA's module, and returns the baseline's call."""
    row_count = size.batch * size.heads
    workload = Workload(call, size.keys * row_bytes + 4 * row_count * HEAD_DIM, 4 * row_count * size.context * HEAD_DIM)
    if make_call is None or not decode_peers.has_flash_mla():
        return workload
    return workload._replace(baseline="FlashMLA", make_baseline_call=lambda: make_call(decode_peers.load_flash_mla()))


def _run_decode_step(q: torch.Tensor, pages: torch.Tensor, indices: torch.Tensor, sink: torch.Tensor) -> Any:
    return dsv4.sparse_attention(q, [dsv4.Keys(dsv4.V4Cache(pages), indices)], sink)


def make_sparse(generator: Generator, size: Size) -> Workload:
    """The cache and the list are wrapped in each call."""
    q, sink = generator.make_queries(size.batch, size.heads), generator.sample_normal(size.heads)
    call = partial(_run_decode_step, q, _make_v4_pages(generator, size.keys), _make_indices(generator, size), sink)
    return _make_attention_workload(call, size, ENTRY_BYTES)


def make_raw_decode(generator: Generator, size: Size) -> Workload:
    cache = dsv4.SplitFp8Cache.from_rows(generator.make_rows(size.context))
    q = generator.make_queries(size.batch, size.heads)[:, :, None]
    workload = _make_attention_workload(
        partial(dsv4.fmha_mixed_fp8_decode_raw, q, cache.nope, cache.scale, cache.rope), size, 0
    )
    return workload._replace(moved_bytes=workload.moved_bytes + size.context * ENTRY_BYTES)


def _make_kvcache_workload(
    generator: Generator, size: Size, pages: torch.Tensor, *lists: Any, **options: Any
) -> Workload:
    """FlashMLA's split plan is made once, by its first call."""
    q = generator.make_queries(size.batch, size.heads, HEAD_DIM if pages.shape[2] == ENTRY_BYTES else LATENT_DIM)[
        :, None
    ]

    def make_call(module: Any) -> partial[Any]:
        arguments = q, pages[:, :, None], *lists, HEAD_DIM, module.get_mla_metadata()[0]
        return partial(module.flash_mla_with_kvcache, *arguments, **options)

    return _make_attention_workload(make_call(flash_mla), size, pages[0, 0].nbytes, make_call)


def _make_flash_sparse(generator: Generator, size: Size, pages: torch.Tensor) -> Workload:
    return _make_kvcache_workload(
        generator, size, pages, None, None, is_fp8_kvcache=True, indices=_make_indices(generator, size)[:, None]
    )


def make_flash_v4(generator: Generator, size: Size) -> Workload:
    return _make_flash_sparse(generator, size, _make_v4_pages(generator, size.keys))


def make_flash_v32(generator: Generator, size: Size) -> Workload:
    """Scales are powers of two. With others FlashMLA is 3% off, as BF16 scales and products would be."""
    pages = dsv4.V32Cache.from_rows(generator.make_rows(_DISTINCT_ROWS, LATENT_DIM), PAGE).pages
    pages[..., HEAD_DIM:V32_ROPE_OFFSET].view(torch.float32).log2_().round_().exp2_()
    return _make_flash_sparse(generator, size, _repeat_pages(pages, size.keys // PAGE))


def _make_latent_batch(generator: Generator, size: Size) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    pages = _repeat_pages(generator.make_rows(_DISTINCT_ROWS, LATENT_DIM).view(-1, PAGE, LATENT_DIM), size.keys // PAGE)
    table = _make_indices(generator, size._replace(context=size.context // PAGE))
    return pages, table, table.new_full((size.batch,), size.context)


def make_flash_dense(generator: Generator, size: Size) -> Workload:
    return _make_kvcache_workload(generator, size, *_make_latent_batch(generator, size))


def make_flash_prefill(generator: Generator, size: Size) -> Workload:
    """Each request of the batch stands for eight tokens of one prompt."""
    size = size._replace(batch=8 * size.batch)
    q, rows = generator.make_queries(size.batch, size.heads), generator.make_rows(4 * size.context)[:, None]
    arguments = q, rows, generator.sample_integers(len(rows), size.batch, 1, size.context), HEAD_DIM**-0.5

    def make_call(module: Any) -> partial[Any]:
        return partial(module.flash_mla_sparse_fwd, *arguments)

    return _make_attention_workload(make_call(flash_mla), size, 4, make_call)


def make_latent(generator: Generator, size: Size) -> Workload:
    pages, *lists = _make_latent_batch(generator, size)
    q = generator.make_queries(size.batch, size.heads, LATENT_DIM)
    parts = (part for tensor in (q, pages) for part in tensor.split([HEAD_DIM, ROPE_DIM], -1))
    return _make_attention_workload(
        partial(dsv4.mla_attention, *parts, *lists, scale=LATENT_DIM**-0.5), size, 2 * LATENT_DIM
    )


def make_dense(generator: Generator, size: Size) -> Workload:
    """Four queries per request, on two key heads."""
    q = _make_normal(generator, size.batch, 4, size.heads, 128)
    k, v = (_repeat_pages(_make_normal(generator, 1, size.context, 2, 128), size.batch) for _ in range(2))
    baseline_call = partial(
        scaled_dot_product_attention, q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2), enable_gqa=True
    )
    moved_bytes, flops = 2 * (q.nbytes + k.nbytes), 4 * q.numel() * size.context
    return Workload(partial(dsv4.attention, q, k, v), moved_bytes, flops, "PyTorch", lambda: baseline_call)


def make_dense_packed(generator: Generator, size: Size) -> Workload:
    workload = make_dense(generator, size)
    steps = torch.arange(size.batch + 1, device=generator.device, dtype=torch.int32)
    q, k, v = (x.flatten(0, 1) for x in workload.call.args)
    return workload._replace(call=partial(dsv4.attention_varlen, q, k, v, 4 * steps, size.context * steps))


def make_merge(generator: Generator, size: Size) -> Workload:
    """A part for each 512 keys."""
    outs = _make_normal(generator, max(2, size.context // 512), size.batch, size.heads, HEAD_DIM)
    return Workload(
        partial(dsv4.merge_attention, outs, generator.sample_normal(*outs.shape[:3])), outs.nbytes + outs[0].nbytes
    )


def make_insert(generator: Generator, size: Size) -> Workload:
    """The context only makes the cache larger."""
    q, kv = generator.make_queries(size.batch, size.heads), generator.make_rows(size.batch)
    cache, slots = dsv4.V4Cache.empty(size.keys, PAGE, generator.device), _make_indices(generator, size)[:, 0].long()
    angles = slots % size.context, dsv4.Rope.v4(compressed=True).table(size.context, generator.device)
    return Workload(partial(dsv4.rope_and_insert, q, kv, cache, slots, *angles), 2 * (q.nbytes + kv.nbytes))


def make_linear(generator: Generator, size: Size, activations: str = "bf16") -> Workload:
    x, n, k = _make_normal(generator, size.batch, 4 * size.context), 2048 + 40 * size.heads, 4 * size.context
    scales = (generator.sample_integers(64, n, k // 16) + 8.0).to(torch.float8_e4m3fn)
    layer = dsv4.Nvfp4Linear(generator.sample_integers(256, n, k // 2).byte(), scales, 1e-3, activations=activations)
    baseline_call = partial(torch.nn.functional.linear, x, _make_normal(generator, n, k))
    moved_bytes = n * k * 9 / 16 + 2 * size.batch * (n + k)
    return Workload(partial(layer, x), moved_bytes, 2 * x.numel() * n, "PyTorch", lambda: baseline_call)


def make_quantize(generator: Generator, size: Size) -> Workload:
    x = _make_normal(generator, size.batch, 4 * size.context)
    return Workload(partial(dsv4.quantize_activation_nvfp4, x), x.numel() * (2 + 9 / 16))


def make_block(generator: Generator, size: Size) -> Workload:
    """V4-Pro, sharded so that a rank has `size.heads` heads."""
    sizes = PRO._replace(heads=size.heads, groups=size.heads // 8)
    slots = _make_indices(generator, size._replace(context=WINDOW))
    layer = make_block_weights(generator, sizes).build_block(dsv4.AttentionBlock, 1 << 16)
    x = _make_normal(generator, size.batch, sizes.hidden)
    positions, lengths = generator.sample_integers(1 << 16, size.batch).long(), slots.new_full((size.batch,), WINDOW)
    window = dsv4.Window(positions, slots[:, -1].long(), slots, lengths)
    cache = _make_v4_pages(generator, slots.numel())
    compressed = dsv4.Keys(dsv4.V4Cache(_make_v4_pages(generator, size.keys)), _make_indices(generator, size))
    workload = _make_attention_workload(partial(layer, x, window, dsv4.V4Cache(cache), compressed), size, ENTRY_BYTES)
    return Workload(
        workload.call, workload.moved_bytes + sizes.weight_bytes, workload.flops + 3 * len(x) * sizes.weight_bytes
    )


FEATURES: dict[str, Callable[[Generator, Size], Workload]] = {
    "sparse_attention": make_sparse,
    "fmha_mixed_fp8_decode_raw": make_raw_decode,
    "flash_mla, 584 bytes": make_flash_v4,
    "flash_mla, 656 bytes": make_flash_v32,
    "flash_mla, dense": make_flash_dense,
    "flash_mla, prefill": make_flash_prefill,
    "mla_attention": make_latent,
    "attention": make_dense,
    "attention_varlen": make_dense_packed,
    "merge_attention": make_merge,
    "rope_and_insert": make_insert,
    "Nvfp4Linear": make_linear,
    "Nvfp4Linear, nvfp4": partial(make_linear, activations="nvfp4"),
    "quantize_activation_nvfp4": make_quantize,
    "AttentionBlock": make_block,
}
MIN_HEADS = {"flash_mla, 584 bytes": 64, "flash_mla, 656 bytes": 64}
"""FlashMLA takes no fewer."""
