"""The attention block in float64. Only the cache is quantized."""

import torch

from dsv4.checkpoint.attention_block import BlockCheckpointMixin
from dsv4.formats.kv_cache import HEAD_DIM, V4Cache
from dsv4.formats.window import Window
from dsv4.reference.attention import sparse_attention
from dsv4.reference.block_base import AttentionBlockBase, Compressed
from dsv4.reference.cache import rms_norm, rope_and_insert
from dsv4.reference.linear import Nvfp4Linear


class AttentionBlock(BlockCheckpointMixin, AttentionBlockBase):
    linear = Nvfp4Linear
    o_a_dtype = torch.float32

    def _compute_output(self, x: torch.Tensor, window: Window, cache: V4Cache, compressed: Compressed) -> torch.Tensor:
        projected = self.q_a_kv(x)
        latent = rms_norm(projected[:, :-HEAD_DIM], self.q_norm, self.eps)
        q = self.q_b(latent).unflatten(1, (-1, HEAD_DIM))
        keys, angles = self._build_key_lists(window, cache, compressed, latent), (window.positions, self.cos_sin)
        rope_and_insert(q, projected[:, -HEAD_DIM:], cache, window.slots, *angles, self.eps, self.kv_norm, out=q)
        attention_out, _ = sparse_attention(q, keys, self.sink, inverse_rope=angles)
        attention_out = attention_out.view(len(x), len(self.o_a), self.o_a.shape[2])
        return self.o_b(torch.einsum("tgk,gnk->tgn", attention_out, self.o_a.double()).flatten(1))
