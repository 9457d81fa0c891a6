"""What a step's compressed layers share: how many entries each token sees."""

from dataclasses import dataclass, field
from typing import Any

import torch
from vllm.models.deepseek_v4.sparse_mla import (
    DeepseekV4FlashMLABackend,
    DeepseekV4FlashMLAMetadata,
    DeepseekV4FlashMLAMetadataBuilder,
)
from vllm.utils.math_utils import cdiv, next_power_of_2
from vllm.v1.attention.backend import CommonAttentionMetadata


@dataclass
class Dsv4Metadata(DeepseekV4FlashMLAMetadata):
    visible_entries: torch.Tensor | None = None
    """int32 [T]: the entries that are complete at each token's position. A padding token has none."""
    _views: dict[tuple[int, int], tuple[torch.Tensor, torch.Tensor]] = field(default_factory=dict)

    def get_token_rows(self, start: int, stop: int) -> tuple[torch.Tensor, torch.Tensor]:
        """Return `visible_entries` and the request indices of those tokens, sliced once for all layers."""
        if (start, stop) not in self._views:
            assert self.visible_entries is not None
            self._views[start, stop] = self.visible_entries[start:stop], self.req_id_per_token[start:stop]
        return self._views[start, stop]


class Dsv4PartialMetadataBuilder(DeepseekV4FlashMLAMetadataBuilder):
    """Adds to vLLM's metadata. Runs before each step and outside its graph, so what it writes has a fixed address."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._visible_entries = torch.zeros_like(self.req_id_per_token_buffer)

    def build(
        self, common_prefix_len: int, common_attn_metadata: CommonAttentionMetadata, fast_build: bool = False
    ) -> Dsv4Metadata:
        step, token_count = common_attn_metadata, common_attn_metadata.num_actual_tokens
        metadata = Dsv4Metadata(**vars(super().build(common_prefix_len, step, fast_build)))
        visible = metadata.visible_entries = self._visible_entries[:token_count]
        torch.add(step.positions[:token_count], 1, out=visible)
        visible.floor_divide_(self.compress_ratio).masked_fill_(step.slot_mapping[:token_count] < 0, 0)
        if self.compress_ratio == 128:
            # The table's width tells the kernel how much work to plan for. A capture is given the longest context.
            page_count = next_power_of_2(cdiv(step.max_seq_len, metadata.block_size))
            metadata.block_table = metadata.block_table[:, :page_count]
        return metadata


class Dsv4MetadataBuilder(Dsv4PartialMetadataBuilder):
    """Omits vLLM's lists of every HCA entry for every token. dsv4's kernels read the block table instead."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.c128a_global_decode_buffer = self.c128a_prefill_buffer = None

    def _build_c128a_metadata(self, *_: Any) -> dict[str, torch.Tensor | None]:
        return {}


class Dsv4PartialBackend(DeepseekV4FlashMLABackend):
    """Keeps FlashMLA's name and cache layout, so that vLLM's warm-up and KV transfer treat it alike."""

    @staticmethod
    def get_builder_cls() -> type[Dsv4PartialMetadataBuilder]:
        return Dsv4PartialMetadataBuilder


class Dsv4Backend(Dsv4PartialBackend):
    @staticmethod
    def get_builder_cls() -> type[Dsv4MetadataBuilder]:
        return Dsv4MetadataBuilder
