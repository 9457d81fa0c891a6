"""DeepSeek-V4's attention block."""

from typing import Any

import torch

from dsv4.checkpoint.attention_block import BlockCheckpointMixin
from dsv4.formats.checks import check_tensor
from dsv4.formats.kv_cache import HEAD_DIM, V4Cache
from dsv4.formats.window import Window
from dsv4.kernels.elementwise.config import MAX_NORM_WIDTH
from dsv4.kernels.gemm.config import BATCHED_TILE_N, GROUP_HEADS
from dsv4.layers.linear import Nvfp4Linear
from dsv4.ops.batched_gemm.api import project_groups, supports_weight_shape
from dsv4.ops.kv_insert.api import rope_and_insert
from dsv4.ops.norm.api import rms_norm
from dsv4.ops.sparse_attention.api import sparse_attention
from dsv4.ops.sparse_attention.plan import MAX_HEADS
from dsv4.reference.block_base import AttentionBlockBase, Compressed


class AttentionBlock(BlockCheckpointMixin, AttentionBlockBase):
    """From a layer's normalized input to its attention output, both BF16, in seven launches.

    Args:
        q_a_kv: the linear from the hidden size to the query latent and then the 512 channels of kv.
        q_norm: the weight of the latent's RMS norm.
        kv_norm: the weight of kv's RMS norm, [512].
        q_b: the linear from the latent to H x 512.
        sink: [H].
        o_a: [groups, N, H x 512 / groups], kept in BF16. The block is built on its device.
        o_b: the linear from groups x N to the hidden size.
        rope: the layer's frequencies.
        eps: of every norm.
        max_positions: the length of the RoPE table. A token beyond it gets NaN.
        batch_invariant: make a token's bits independent of the rest of the batch, if the linears' are too.
        has_compressor: whether calls must pass compressed keys, or must omit them. By default True if `rope` has YaRN,
            False if it is V4's for window-only layers, and otherwise unchecked.
        window_size: the `size` to pass to `Window.of`.

    The linears are `Nvfp4Linear`s, or other modules with `in_features` and `out_features` that map BF16 to BF16.
    """

    linear = Nvfp4Linear
    o_a_dtype = torch.bfloat16

    def _check_supported_shapes(self) -> None:
        q_rank = len(self.q_norm)
        if q_rank % 8 or not 0 < q_rank <= MAX_NORM_WIDTH or not 0 < self.heads <= MAX_HEADS:
            raise ValueError(
                f"the latent has {q_rank} channels and there are {self.heads} heads, but the block takes "
                f"a multiple of 8 up to {MAX_NORM_WIDTH}, and up to {MAX_HEADS} heads"
            )

    def _check_batch_invariant(self) -> None:
        if not supports_weight_shape(self.o_a):
            raise ValueError(
                f"o_a has shape {list(self.o_a.shape)}, but batch_invariant needs groups of {GROUP_HEADS} heads "
                f"and a multiple of {BATCHED_TILE_N} outputs, as V4 has"
            )

    def _compute_output(self, x: torch.Tensor, window: Window, cache: V4Cache, compressed: Compressed) -> torch.Tensor:
        token_count, _ = check_tensor("x", x, (torch.bfloat16,), ("T", "hidden"))
        # Reading the dictionaries skips Module.__getattr__, which is slow.
        linears: dict[str, Any] = self._modules
        buffers: dict[str, Any] = self._buffers
        o_a, sink, eps, is_invariant = buffers["o_a"], buffers["sink"], self.eps, self.batch_invariant
        projected = linears["q_a_kv"](x)
        latent = rms_norm(projected[:, :-HEAD_DIM], buffers["q_norm"], eps)
        # q_b reads the latent before the caller's function receives it, which may modify it in place.
        q = linears["q_b"](latent).view(token_count, sink.shape[0], HEAD_DIM)
        keys = self._build_key_lists(window, cache, compressed, latent)
        angles = window.positions, self._cos_sin
        rope_and_insert(q, projected[:, -HEAD_DIM:], cache, window.slots, *angles, eps, buffers["kv_norm"], out=q)
        attention_out, _ = sparse_attention(q, keys, sink, batch_invariant=is_invariant, inverse_rope=angles)
        grouped = project_groups(attention_out.view(token_count, o_a.shape[0], o_a.shape[2]), o_a, is_invariant)
        return linears["o_b"](grouped.flatten(1))
