"""The attention layer of DeepSeek V2 and V3, over paged latent caches."""

from collections.abc import Callable, Sequence
from itertools import accumulate
from typing import Any, NamedTuple

import torch

from dsv4.formats.checks import check_tensor, convert_scalar, raise_if_any
from dsv4.formats.fixed_dtype import FixedDtypeModule
from dsv4.formats.kv_cache import HEAD_DIM, ROPE_DIM
from dsv4.formats.latent_cache import LATENT_DIM, Bf16Cache
from dsv4.ops.dense_attention.api import attention_varlen
from dsv4.ops.mla.api import mla_attention
from dsv4.runtime.operators import forbid_backward, register_torch_op
from dsv4.validation.aliasing import check_overlap

Projection = Callable[[torch.Tensor], torch.Tensor]
CacheIndices = tuple[torch.Tensor, torch.Tensor]
"""Block indices into a paged cache, and row indices within those blocks."""

NOPE_HEAD_DIM = 128
"""The head dimension of the keys without RoPE, and of the values."""
MAX_ABSORBED_TOKENS = 128
"""Beyond about this many new tokens, expanding a request's keys takes fewer operations than attending to the latent."""
_MAX_EXPANDED_ROWS = 1 << 20
"""The number of keys times heads that are up-projected in one chunk: 900 MB."""


class Absorbed(NamedTuple):
    """The requests that use weight absorption and attend to the latent directly."""

    tokens: torch.Tensor | slice
    block_table: torch.Tensor
    seq_lens: torch.Tensor
    query_start: torch.Tensor


class Expanded(NamedTuple):
    """The requests whose keys and values are up-projected first."""

    tokens: torch.Tensor | slice
    keys: CacheIndices
    query_start: torch.Tensor
    key_start: torch.Tensor


class MlaBatch:
    """One step's requests, in any order, prepared once for all layers. `seq_lens` include the new tokens.

    A request with up to `most_absorbed` new tokens attends to the latent; one with more, to expanded keys.
    """

    def __init__(
        self,
        block_table: torch.Tensor,
        block_size: int,
        seq_lens: Sequence[int],
        query_lens: Sequence[int],
        most_absorbed: int = MAX_ABSORBED_TOKENS,
    ) -> None:
        request_count, blocks_per_request = check_tensor(
            "block_table", block_table, (torch.int32,), (len(seq_lens), "blocks")
        )
        if len(query_lens) != request_count:
            raise ValueError(
                f"query_lens has {len(query_lens)} entries, but must have {request_count}, as seq_lens does"
            )
        for i, (seq_len, query_len) in enumerate(zip(seq_lens, query_lens, strict=True)):
            if not 0 <= query_len <= seq_len <= blocks_per_request * block_size:
                raise ValueError(
                    f"request {i} has {query_len} new tokens of {seq_len}, but must have 0 <= new <= all <= "
                    f"{blocks_per_request * block_size}, which is what its row of block_table holds"
                )
        self.block_size, self.longest, self._table = int(block_size), int(max(seq_lens, default=0)), block_table
        key_counts, query_counts = (torch.tensor(x, dtype=torch.int64) for x in (seq_lens, query_lens))
        self.last_block = self._find_max_block(key_counts * (query_counts > 0))
        self.positions, self.slots = self._locate_keys(key_counts - query_counts, query_counts)
        absorbed = expanded = None
        if (selected := (query_counts > 0) & (query_counts <= most_absorbed)).any():
            metadata = (
                block_table[selected],
                block_table.new_tensor(key_counts[selected].tolist()),
                self._compute_offsets(query_counts[selected]),
            )
            absorbed = Absorbed(self._select_tokens(selected, query_counts), *metadata)
        if (selected := query_counts > most_absorbed).any():
            _, cache_indices = self._locate_keys(torch.zeros_like(key_counts), key_counts * selected)
            expanded = Expanded(
                self._select_tokens(selected, query_counts),
                cache_indices,
                *(self._compute_offsets(x[selected]) for x in (query_counts, key_counts)),
            )
        self.absorbed, self.expanded = absorbed, expanded

    def __setattr__(self, name: str, value: Any) -> None:
        if name in self.__dict__:
            raise AttributeError(
                f"MlaBatch.{name} cannot be rebound, since other attributes depend on it; make a new batch"
            )
        super().__setattr__(name, value)

    def _find_max_block(self, key_counts: torch.Tensor) -> int:
        """The largest block index in use, or -1. Raises on a negative one, which PyTorch would wrap around."""
        used = torch.arange(self._table.shape[1]) * self.block_size < key_counts[:, None]
        table = self._table.to(key_counts.device)
        raise_if_any(used & (table < 0), table, "block_table", "every block that a request uses must exist")
        return int(table[used].max()) if used.any() else -1

    def _compute_offsets(self, counts: torch.Tensor) -> torch.Tensor:
        return self._table.new_tensor([0, *accumulate(counts.tolist())])

    def _select_tokens(self, selected: torch.Tensor, counts: torch.Tensor) -> torch.Tensor | slice:
        token_mask = selected.repeat_interleave(counts)
        return slice(None) if token_mask.all() else token_mask.nonzero()[:, 0].to(self._table.device)

    def _locate_keys(self, first_positions: torch.Tensor, counts: torch.Tensor) -> tuple[torch.Tensor, CacheIndices]:
        """The positions and cache indices of `counts[r]` keys from `first_positions[r]`, for each request r."""
        request = torch.repeat_interleave(counts)
        position = torch.arange(len(request)) + (first_positions + counts - counts.cumsum(0))[request]
        request, position = (x.to(self._table.device) for x in (request, position))
        return position, (self._table[request, position // self.block_size].long(), position % self.block_size)


def _check_weights(kv_b_weight: torch.Tensor, cos_sin: torch.Tensor | None) -> None:
    rows, _ = check_tensor("kv_b_weight", kv_b_weight, (torch.bfloat16,), ("heads x 256", HEAD_DIM))
    if rows == 0 or rows % (2 * NOPE_HEAD_DIM):
        raise ValueError(f"kv_b_weight has {rows} rows, but must have {2 * NOPE_HEAD_DIM} for each head")
    if cos_sin is not None:
        check_tensor("cos_sin", cos_sin, None, ("positions", ROPE_DIM))


def _check_overlap(tensors: Sequence[torch.Tensor]) -> None:
    """`tensors` are the two caches, `hidden`, `kv_b_weight` and any `cos_sin`."""
    names = "latent_cache", "rope_cache", "hidden", "kv_b_weight", "cos_sin"
    check_overlap(dict(zip(names, tensors, strict=False)), outputs=names[:2])


@register_torch_op("check_mla_overlap", lambda _, block_indices: torch.empty_like(block_indices))
def _check_overlap_operator(tensors: Sequence[torch.Tensor], block_indices: torch.Tensor) -> torch.Tensor:
    """Returns a copy of `block_indices`. The cache writes use that, so torch.compile runs the check before them."""
    _check_overlap(tensors)
    return block_indices.clone()


class MlaLayer(FixedDtypeModule):
    """From hidden states to hidden states, in BF16. Projections are any modules, such as `Nvfp4Linear`.

    Args:
        q_proj: to H x 192 channels, RoPE's last in each head. With a query LoRA, a `Sequential` of its three modules.
        kv_a_proj: to 576 channels: the latent, then RoPE's.
        kv_norm: the latent's RMS norm.
        kv_b_weight: BF16 [H x 256, 512]: each head's key rows, then its value rows.
        o_proj: from H x 128 channels.
        scale: multiplies the scores: 192 ** -0.5, times YaRN's factor.
        cos_sin: [N, 64], 32 cosines then 32 sines for each position, or None for no RoPE. As in the checkpoints,
            channels 2i and 2i + 1 are a pair; the cache gets the first of each, then the second.
    """

    kv_b_weight: torch.Tensor
    cos_sin: torch.Tensor | None

    def __init__(
        self,
        q_proj: Projection,
        kv_a_proj: Projection,
        kv_norm: Projection,
        kv_b_weight: torch.Tensor,
        o_proj: Projection,
        scale: float,
        cos_sin: torch.Tensor | None,
    ) -> None:
        super().__init__()
        _check_weights(kv_b_weight, cos_sin)
        self.q_proj, self.kv_a_proj, self.kv_norm, self.o_proj = q_proj, kv_a_proj, kv_norm, o_proj
        self.scale = convert_scalar(scale)
        self.register_buffer("kv_b_weight", kv_b_weight.detach())
        self.register_buffer("cos_sin", cos_sin, persistent=False)

    @property
    def heads(self) -> int:
        return self.kv_b_weight.shape[0] // (2 * NOPE_HEAD_DIM)

    def forward(
        self,
        hidden: torch.Tensor,
        latent_cache: torch.Tensor,
        rope_cache: torch.Tensor,
        batch: MlaBatch,
        causal: bool = True,
    ) -> torch.Tensor:
        """Add the new tokens, `hidden` [T, width], to the caches, which are as for `mla_attention`, and attend."""
        with torch.no_grad():
            out = self._compute_output(hidden, latent_cache, rope_cache, batch, causal).detach()
        if torch.is_grad_enabled():
            forbid_backward("MlaLayer", [out], [hidden, latent_cache, rope_cache, *self.parameters()])
        return out

    def _compute_output(
        self, hidden: torch.Tensor, latent_cache: torch.Tensor, rope_cache: torch.Tensor, batch: MlaBatch, causal: bool
    ) -> torch.Tensor:
        _check_weights(self.kv_b_weight, self.cos_sin)
        token_count, _ = check_tensor("hidden", hidden, (torch.bfloat16,), (len(batch.positions), "width"))
        cache = Bf16Cache(latent_cache, rope_cache)
        if cache.page_size != batch.block_size:
            raise ValueError(f"latent_cache has blocks of {cache.page_size}, but batch was made for {batch.block_size}")
        if batch.last_block >= len(cache.pages):
            raise ValueError(f"batch uses block {batch.last_block}, but latent_cache has only {len(cache.pages)}")
        if self.cos_sin is not None and batch.longest > len(self.cos_sin):
            raise ValueError(
                f"a request has {batch.longest} tokens, but cos_sin has only {len(self.cos_sin)} positions"
            )
        caches, (block_indices, row_indices) = cache.tensors, batch.slots
        tensors = [x for x in (*caches, hidden, self.kv_b_weight, self.cos_sin) if x is not None]
        if torch.compiler.is_compiling():
            block_indices = _check_overlap_operator(tensors, block_indices)
        else:
            _check_overlap(tensors)
        q, kv = self.q_proj(hidden), self.kv_a_proj(hidden)
        check_tensor("q_proj's result", q, (torch.bfloat16,), (token_count, self.heads * (NOPE_HEAD_DIM + ROPE_DIM)))
        check_tensor("kv_a_proj's result", kv, (torch.bfloat16,), (token_count, LATENT_DIM))
        q_nope, q_rope = q.unflatten(1, (self.heads, -1)).split(NOPE_HEAD_DIM, -1)
        q_rope = self._apply_rope(q_rope, batch.positions)
        caches[0][block_indices, row_indices] = self.kv_norm(kv[:, :HEAD_DIM])
        caches[1][block_indices, row_indices] = self._apply_rope(kv[:, None, HEAD_DIM:], batch.positions)[:, 0]

        out = hidden.new_empty(token_count, self.heads, NOPE_HEAD_DIM)
        if absorbed := batch.absorbed:
            out[absorbed.tokens] = self._attend_absorbed(
                q_nope[absorbed.tokens], q_rope[absorbed.tokens], caches, absorbed, causal
            )
        if expanded := batch.expanded:
            queries = torch.cat([q_nope[expanded.tokens], q_rope[expanded.tokens]], -1)
            out[expanded.tokens] = self._attend_expanded(queries, caches, expanded, causal)
        return self.o_proj(out.flatten(1))

    def _apply_rope(self, x: torch.Tensor, positions: torch.Tensor) -> torch.Tensor:
        first, second = x[..., 0::2], x[..., 1::2]
        if self.cos_sin is not None:
            cos, sin = self.cos_sin[positions, None].float().chunk(2, -1)
            first, second = first * cos - second * sin, second * cos + first * sin
        return torch.cat([first, second], -1).to(x.dtype)

    def _attend_absorbed(
        self,
        q_nope: torch.Tensor,
        q_rope: torch.Tensor,
        caches: Sequence[torch.Tensor],
        requests: Absorbed,
        causal: bool,
    ) -> torch.Tensor:
        key_weight, value_weight = self.kv_b_weight.unflatten(0, (self.heads, 2, NOPE_HEAD_DIM)).unbind(1)
        q = (q_nope.transpose(0, 1) @ key_weight).transpose(0, 1)
        latent, _ = mla_attention(q, q_rope, caches[0], caches[1], *requests[1:], scale=self.scale, causal=causal)
        return (latent.transpose(0, 1) @ value_weight.mT).transpose(0, 1)

    def _attend_expanded(
        self, q: torch.Tensor, caches: Sequence[torch.Tensor], requests: Expanded, causal: bool
    ) -> torch.Tensor:
        (latent, rope), out = (cache[requests.keys] for cache in caches), q.new_empty(len(q), self.heads, NOPE_HEAD_DIM)
        heads_per_chunk = max(1, _MAX_EXPANDED_ROWS // len(latent))
        weights = self.kv_b_weight.split(heads_per_chunk * 2 * NOPE_HEAD_DIM)
        for q_chunk, weight, out_chunk in zip(
            q.split(heads_per_chunk, 1), weights, out.split(heads_per_chunk, 1), strict=True
        ):
            k, v = (latent @ weight.T).unflatten(1, (-1, 2, NOPE_HEAD_DIM)).unbind(2)
            k = torch.cat([k, rope[:, None].expand(-1, k.shape[1], -1)], -1)
            attention_varlen(q_chunk, k, v, requests.query_start, requests.key_start, causal, self.scale, out=out_chunk)
        return out
