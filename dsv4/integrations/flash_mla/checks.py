"""Argument checks with FlashMLA's parameter names. They run only after a call fails, so valid calls skip them."""

from typing import Any

import torch

from dsv4.formats.checks import check_tensor
from dsv4.formats.kv_cache import BYTE_TYPES, ENTRY_BYTES, HEAD_DIM
from dsv4.formats.latent_cache import LATENT_DIM, V32_ENTRY_BYTES

BF16, INT32 = (torch.bfloat16,), (torch.int32,)
_KEY_DIMS = {ENTRY_BYTES: HEAD_DIM, V32_ENTRY_BYTES: LATENT_DIM}
_OTHER_FORMATS = {528: "V4.1's MXFP8", 288: "V4.1's NVFP4", 352: "V3.2's NVFP4"}


def _check_optional(name: str, tensor: Any, dtypes: tuple[torch.dtype, ...], shape: tuple[int | str, ...]) -> None:
    if tensor is not None:
        check_tensor(name, tensor, dtypes, shape)


def check_value_width(name: str, width: int) -> None:
    if width != HEAD_DIM:
        raise ValueError(f"{name} is {width!r}, but must be {HEAD_DIM}")


def _check_index_list(q: torch.Tensor, names: tuple[str, str, str], cache: Any, indices: Any, lengths: Any) -> None:
    row_bytes = check_tensor(names[0], cache, BYTE_TYPES, ("pages", "P", 1, "bytes"))[-1]
    if row_bytes not in _KEY_DIMS:
        format_note = f", which is {_OTHER_FORMATS[row_bytes]} format" if row_bytes in _OTHER_FORMATS else ""
        raise ValueError(
            f"{names[0]} has {row_bytes} bytes per token{format_note}, but dsv4 reads only 584 (V4) and 656 (V3.2)"
        )
    check_tensor("q", q, BF16, ("b", "s_q", "h_q", _KEY_DIMS[row_bytes]))
    check_tensor(names[1], indices, INT32, (*q.shape[:2], "topk"))
    _check_optional(names[2], lengths, INT32, (len(q),))


def check_sparse_decode(q: Any, primary: tuple[Any, ...], extra: tuple[Any, ...], sink: Any, out: Any) -> None:
    """`primary` and `extra` are each a cache, its indices and their lengths."""
    _check_index_list(q, ("k_cache", "indices", "topk_length"), *primary)
    if any(argument is not None for argument in extra):
        _check_index_list(q, ("extra_k_cache", "extra_indices_in_kvcache", "extra_topk_length"), *extra)
    _check_optional("attn_sink", sink, (torch.float32,), (q.shape[2],))
    _check_decode_out(q, out)


def check_dense_decode(q: Any, cache: Any, block_table: Any, lengths: Any, out: Any) -> None:
    check_tensor("q", q, BF16, ("b", "s_q", "h_q", LATENT_DIM))
    check_tensor("k_cache", cache, BF16, ("pages", "P", 1, LATENT_DIM))
    check_tensor("block_table", block_table, INT32, (len(q), "pages"))
    check_tensor("cache_seqlens", lengths, INT32, (len(q),))
    _check_decode_out(q, out)


def _check_decode_out(q: torch.Tensor, out: Any) -> None:
    _check_optional("out", out, BF16, (*q.shape[:3], HEAD_DIM))
    if out is not None and min(out.shape[:2]) > 1 and out.stride(0) != out.shape[1] * out.stride(1):
        raise ValueError(f"out has strides {out.stride()}, but its first two dimensions must be viewable as one")


def check_prefill(q: Any, kv: Any, indices: Any, sink: Any, lengths: Any, out: Any) -> None:
    token_count, num_heads, width = check_tensor("q", q, BF16, ("s_q", "h_q", "d_qk"))
    if width not in (HEAD_DIM, LATENT_DIM):
        raise ValueError(f"q has shape {list(q.shape)}, but d_qk must be {HEAD_DIM} or {LATENT_DIM}")
    check_tensor("kv", kv, BF16, ("s_kv", 1, width))
    check_tensor("indices", indices, INT32, (token_count, 1, "topk"))
    _check_optional("attn_sink", sink, (torch.float32,), (num_heads,))
    _check_optional("topk_length", lengths, INT32, (token_count,))
    _check_optional("out", out, BF16, (token_count, num_heads, HEAD_DIM))
