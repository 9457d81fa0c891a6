"""DeepSeek-V4's attention layer, on vLLM's own caches."""

import math
from collections.abc import Callable
from functools import cache, partial
from typing import Any

import torch
from vllm.config import VllmConfig
from vllm.forward_context import get_forward_context
from vllm.models.deepseek_v4.nvidia.flashmla import DeepseekV4FlashMLAAttention

from dsv4 import registry
from dsv4.formats.keys import Keys
from dsv4.formats.kv_cache import HEAD_DIM, ROPE_DIM, V4Cache
from dsv4.integrations.vllm.activation import activate_feature, check_feature, get_capability, log_opt_in
from dsv4.integrations.vllm.features import ENABLE_VARIABLE, get_max_tokens
from dsv4.integrations.vllm.metadata import Dsv4Backend, Dsv4PartialBackend
from dsv4.kernels.kv_formats.config import V4_FP8
from dsv4.ops.kv_insert.api import rope_and_insert
from dsv4.ops.sparse_attention.api import sparse_attention
from dsv4.ops.sparse_attention.plan import MAX_HEADS
from dsv4.runtime.config import KernelConfig
from dsv4.runtime.target import get_arch

INSERT_HEADS = (8, 16, 32, 64, 128)
"""The head counts that vLLM itself gives to its fused norm, RoPE and insert kernel."""


def select_class(stock: Callable[[VllmConfig], type], vllm_config: VllmConfig) -> type:
    """Wraps `_select_dsv4_attn_cls`, which builds the layers of the model and of its MTP and DSpark drafts."""
    stock_class = stock(vllm_config)
    decode_limit, prefill_limit = (_activate_phase(phase, vllm_config) for phase in ("decode", "prefill"))
    if decode_limit == prefill_limit == math.inf:
        return Dsv4Attention
    return _create_partial_class(decode_limit, prefill_limit) if decode_limit or prefill_limit else stock_class


def _activate_phase(phase: str, config: VllmConfig) -> float:
    """Return the most tokens of `phase` in one step that dsv4 serves, with its kernels loaded unless that is 0."""
    parallel, model, backend = config.parallel_config, config.model_config, config.attention_config.backend
    head_count = model.hf_config.num_attention_heads // parallel.tensor_parallel_size
    head_shape = model.hf_config.head_dim, model.hf_config.qk_rope_head_dim
    uses_dspark = config.speculative_config is not None and config.speculative_config.use_dspark()
    unsupported = {
        f"the attention backend is set to {backend and backend.name}": backend is not None,
        "the plugin serves it only on Hopper, B200 and B300": get_capability()[0] not in (9, 10),
        f"the model is {model.dtype}, not BF16": model.dtype != torch.bfloat16,
        f"heads are not {HEAD_DIM} wide with {ROPE_DIM} RoPE channels": head_shape != (HEAD_DIM, ROPE_DIM),
        f"a rank has more than {MAX_HEADS} heads": head_count > MAX_HEADS,
        "HiSparse keeps the cache on the host": config.attention_config.hisparse_config is not None,
        f"DSpark's cache writer takes no {head_count} heads per rank": uses_dspark and head_count not in INSERT_HEADS,
        "context parallelism is on": parallel.decode_context_parallel_size * parallel.prefill_context_parallel_size > 1,
    }
    if not check_feature(phase, unsupported):
        return 0
    max_tokens = get_max_tokens(phase, get_arch(get_capability()), head_count)
    if not max_tokens:
        log_opt_in(phase, f"with {head_count} heads per rank")
        return 0
    description = f"{head_count} heads per rank, from the FP8 pages"
    if max_tokens < math.inf:
        description += f", in steps of up to {max_tokens} tokens. {ENABLE_VARIABLE}={phase} lifts that limit"
    return max_tokens if activate_feature(phase, config, partial(_list_configs, head_count), description) else 0


def _list_configs(head_count: int, arch: str) -> list[KernelConfig]:
    """vLLM's pages are aligned, so they need only the plain variants."""
    configs: list[Any] = registry.list_configs(arch, ["sparse_attention"])
    attention = [config for config in configs if config.kv_format == V4_FP8]
    return attention if head_count in INSERT_HEADS else [*attention, *registry.list_configs(arch, ["rope_and_insert"])]


class Dsv4PartialAttention(DeepseekV4FlashMLAAttention):
    """Serves each phase up to its token limit, and leaves the rest to FlashMLA, for which the heads stay padded.

    The projections, the compressor and the indexer stay vLLM's.
    """

    backend_cls = Dsv4PartialBackend
    max_decode_tokens = max_prefill_tokens = math.inf

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._window_name = self.swa_cache_layer.prefix

    def forward_mqa(self, q: torch.Tensor, kv: torch.Tensor, positions: torch.Tensor, output: torch.Tensor) -> None:
        """One launch for the decode tokens, which come first, and one for the prefill tokens.

        Rows past both pad a piecewise graph. They stay unwritten, as vLLM leaves them.
        """
        metadata = get_forward_context().attn_metadata
        if metadata is None:
            self._run_profiling_step(q, kv, positions, output)
            return
        window, compressed = metadata[self._window_name], metadata.get(self.prefix)
        decode_count, prefill_count = window.num_decode_tokens, window.num_prefill_tokens
        is_window_only = self.compress_ratio <= 1
        if prefill_count > self.max_prefill_tokens:
            rows, pages = slice(decode_count, None), None if is_window_only else self.kv_cache
            window_pages = self.swa_cache_layer.kv_cache
            self._forward_prefill(q[rows], positions[rows], pages, window_pages, output[rows], compressed, window)
        elif prefill_count:
            rows = slice(decode_count, decode_count + prefill_count)
            self._attend_rows(q, output, rows, window.prefill_swa_indices, window.prefill_swa_lens, compressed)
        rows = slice(0, decode_count)
        if decode_count > self.max_decode_tokens:
            pages = None if is_window_only else self.kv_cache
            self._forward_decode(q[rows], pages, window, compressed, is_window_only, output[rows])
        elif decode_count:
            self._attend_rows(q, output, rows, window.decode_swa_indices, window.decode_swa_lens, compressed)

    def _run_profiling_step(self, *arguments: torch.Tensor) -> None:
        """There are no caches yet. FlashMLA's prefill reserves its workspace."""
        super().forward_mqa(*arguments)

    def _attend_rows(
        self,
        q: torch.Tensor,
        output: torch.Tensor,
        rows: slice,
        window_indices: torch.Tensor,
        window_lengths: torch.Tensor,
        compressed: Any,
    ) -> None:
        keys, sink = [Keys(V4Cache(self.swa_cache_layer.kv_cache), window_indices, window_lengths)], self.attn_sink
        if self.compress_ratio > 1:
            # CSA attends to the indexer's selection, and HCA to every complete entry.
            indices = self.topk_indices_buffer[rows] if self.compress_ratio == 4 else None
            lengths, requests = compressed.get_token_rows(rows.start, rows.stop)
            keys.append(Keys(V4Cache(self.kv_cache), indices, lengths, compressed.block_table, requests))
        if self.padded_heads > self.n_local_heads:
            heads = slice(self.n_local_heads)
            q, output, sink = q[rows, heads], output[rows, heads], sink[heads]
        elif rows.stop - rows.start < q.shape[0]:
            q, output = q[rows], output[rows]
        sparse_attention(q, keys, sink, self.scale, output, return_lse=False)


@cache
def _create_partial_class(max_decode_tokens: float, max_prefill_tokens: float) -> type:
    limits = {"max_decode_tokens": max_decode_tokens, "max_prefill_tokens": max_prefill_tokens}
    return type(Dsv4PartialAttention.__name__, (Dsv4PartialAttention,), limits | {"__module__": __name__})


class Dsv4Attention(Dsv4PartialAttention):
    """Serves every step, so it needs no head padding, no index lists for HCA and no prefill workspace."""

    backend_cls = Dsv4Backend

    @classmethod
    def get_padded_num_q_heads(cls, num_heads: int) -> int:
        return num_heads

    def _run_profiling_step(self, *arguments: torch.Tensor) -> None:
        arguments[-1].zero_()

    def _fused_qnorm_rope_kv_insert(
        self, q: torch.Tensor, kv: torch.Tensor, positions: torch.Tensor, attn_metadata: Any
    ) -> torch.Tensor:
        if self.n_local_heads in INSERT_HEADS or attn_metadata is None:
            return super()._fused_qnorm_rope_kv_insert(q, kv, positions, attn_metadata)
        slots, window_cache = attn_metadata[self._window_name].slot_mapping, V4Cache(self.swa_cache_layer.kv_cache)
        rows = slice(min(len(slots), len(q)))
        table = self.rotary_emb.cos_sin_cache
        rope_and_insert(q[rows], kv[rows], window_cache, slots[rows], positions[rows], table, self.eps, out=q[rows])
        return q
