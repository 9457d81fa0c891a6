"""Shape checks of `mla_attention`, shared by the kernels and the reference."""

from typing import NamedTuple

import torch

from dsv4.formats.checks import check_tensor
from dsv4.formats.kv_cache import HEAD_DIM, ROPE_DIM
from dsv4.validation.dense_attention import check_dense_options


class PagedBatch(NamedTuple):
    """The tensors that `mla_attention` reads."""

    q_nope: torch.Tensor
    q_rope: torch.Tensor
    latent_cache: torch.Tensor
    rope_cache: torch.Tensor
    block_table: torch.Tensor
    seq_lens: torch.Tensor
    query_start: torch.Tensor | None

    def check(self, scale: float, dtypes: tuple[torch.dtype, ...] | None) -> None:
        token_count, num_heads, _ = check_tensor("q_nope", self.q_nope, dtypes, ("tokens", "heads", HEAD_DIM))
        check_tensor("q_rope", self.q_rope, dtypes, (token_count, num_heads, ROPE_DIM))
        head_axis = (1,) if getattr(self.latent_cache, "ndim", 0) == 4 else ()
        page_shape = check_tensor("latent_cache", self.latent_cache, dtypes, ("blocks", "block", *head_axis, HEAD_DIM))[
            :-1
        ]
        check_tensor("rope_cache", self.rope_cache, dtypes, (*page_shape, ROPE_DIM))
        if page_shape[1] == 0:
            raise ValueError(
                f"latent_cache has shape {[*page_shape, HEAD_DIM]}, but a block must hold at least one row"
            )
        request_count, _ = check_tensor("block_table", self.block_table, (torch.int32,), ("requests", "blocks"))
        check_tensor("seq_lens", self.seq_lens, (torch.int32,), (request_count,))
        if self.query_start is not None:
            check_tensor("query_start", self.query_start, (torch.int32,), (request_count + 1,))
        elif token_count % request_count if request_count else token_count:
            raise ValueError(
                f"query_start is None, but {token_count} tokens do not divide evenly among {request_count} requests"
            )
        if scale is None:
            raise TypeError(
                "scale is None, but must be given: 192 ** -0.5 for DeepSeek V2 and V3, before YaRN's factor"
            )
        check_dense_options(scale, None)
