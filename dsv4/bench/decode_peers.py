"""Other libraries' decode kernels, on the same rows. Each gets its best case: setup is not timed."""

import importlib
from collections.abc import Callable, Sequence
from functools import partial
from importlib.util import find_spec
from types import ModuleType
from typing import Any

import torch
from torch.nn.functional import pad

from dsv4.formats.kv_cache import HEAD_DIM, V4Cache
from dsv4.reference.inputs import WINDOW, SparseAttentionInputs

Adapter = Callable[[Sequence[SparseAttentionInputs]], list[Callable[[], torch.Tensor]]]
"""Converts steps that share their caches, shapes and lengths into calls that return the output."""

OTHERS: dict[str, Adapter] = {}
"""Add a kernel here to have it timed too."""

FLASH_MLA_MODULES = "vllm.third_party.flashmla.flash_mla_interface", "flash_mla"
"""vLLM's build comes first: upstream's newest has dropped V4."""


def _is_installed(name: str) -> bool:
    """Imports the parents of `name`, but not the module."""
    try:
        return find_spec(name) is not None
    except ModuleNotFoundError as error:
        return not f"{name}.".startswith(f"{error.name}.")
    except Exception:
        return True  # A parent fails to import, which the baseline's own import will report.


def has_flash_mla() -> bool:
    """Whether FlashMLA is installed and supports this GPU."""
    return torch.cuda.get_device_capability()[0] in (9, 10) and any(map(_is_installed, FLASH_MLA_MODULES))


def load_flash_mla() -> ModuleType:
    return importlib.import_module(next(filter(_is_installed, FLASH_MLA_MODULES)))


def find_adapters() -> dict[str, Adapter]:
    """The installed baselines that support this GPU."""
    adapters: dict[str, Adapter] = {}
    if has_flash_mla():
        adapters["FlashMLA"] = _make_flash_mla_calls
    if torch.cuda.get_device_capability()[0] == 10 and _is_installed("flashinfer"):
        adapters["FlashInfer BF16"] = _make_flashinfer_calls
    return adapters | OTHERS


def _make_flash_mla_calls(steps: Sequence[SparseAttentionInputs]) -> list[Callable[[], torch.Tensor]]:
    """Heads are padded to 64 or 128 beforehand, and the split plan is made once, by the first call."""
    flash_mla = load_flash_mla()
    schedule, _ = flash_mla.get_mla_metadata()
    heads = steps[0].q.shape[1]
    padding = -heads % 64
    sink = pad(steps[0].sink, (0, padding))

    def prepare_call(step: SparseAttentionInputs) -> Callable[[], torch.Tensor]:
        q = pad(step.q, (0, 0, 0, padding))[:, None]
        lists: dict[str, Any] = {}
        names = (
            ("k_cache", "indices", "topk_length"),
            ("extra_k_cache", "extra_indices_in_kvcache", "extra_topk_length"),
        )
        for keys, (cache, indices, lengths) in zip(step.keys, names, strict=False):
            assert isinstance(keys.cache, V4Cache)
            lists |= {cache: keys.cache.pages[:, :, None], indices: keys.indices[:, None], lengths: keys.lengths}
        fixed = {"block_table": None, "cache_seqlens": None, "head_dim_v": HEAD_DIM, "is_fp8_kvcache": True}
        call = partial(flash_mla.flash_mla_with_kvcache, q, tile_scheduler_metadata=schedule, attn_sink=sink)
        return lambda: call(**fixed, **lists)[0][:, 0, :heads]

    return [prepare_call(step) for step in steps]


def _make_flashinfer_calls(steps: Sequence[SparseAttentionInputs]) -> list[Callable[[], torch.Tensor]]:
    """Its B200 kernel reads plain rows, so it gets exact BF16 copies of the caches, and one joined list per token."""
    flashinfer, first = importlib.import_module("flashinfer.decode"), steps[0]
    tokens, heads, _ = first.q.shape
    padding, zeros = max(8, 1 << (heads - 1).bit_length()) - heads, partial(first.q.new_zeros, dtype=torch.uint8)
    pools = [_dequantize_cache(keys.cache, first.q.device) for keys in first.keys]
    shared = {
        "swa_kv_cache": pools[0],
        "compressed_kv_cache": pools[-1],
        "workspace_buffer": zeros(128 << 20),
        "multi_ctas_kv_counter_buffer": zeros(4 * max(tokens * (heads + padding), 1024)),
        "seq_lens": first.q.new_full((tokens,), WINDOW, dtype=torch.int32),
        "sinks": pad(first.sink, (0, padding)),
        "bmm1_scale": HEAD_DIM**-0.5,
    }

    def prepare_call(step: SparseAttentionInputs) -> Callable[[], torch.Tensor]:
        call = partial(
            flashinfer.trtllm_batch_decode_sparse_mla_dsv4,
            query=pad(step.q, (0, 0, 0, padding))[:, None],
            sparse_indices=torch.cat([keys.indices for keys in step.keys], dim=1),
            sparse_topk_lens=sum(keys.lengths for keys in step.keys),
            **shared,
        )
        return lambda: call()[:, 0, :heads]

    return [prepare_call(step) for step in steps]


def _dequantize_cache(cache: Any, device: torch.device) -> torch.Tensor:
    slots = torch.arange(len(cache), device=device)
    return torch.cat([cache.read(chunk).bfloat16() for chunk in slots.split(1 << 16)]).view(
        -1, cache.page_size, HEAD_DIM
    )
