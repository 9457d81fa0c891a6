"""A call to sparse attention."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Self

import torch

from dsv4.formats.checks import check_tensor
from dsv4.formats.keys import Angles, Keys
from dsv4.formats.kv_cache import HEAD_DIM, NOPE_DIM, ROPE_DIM
from dsv4.numerics.cases.call import Settings, Tensors
from dsv4.numerics.cases.case import (
    Case,
    Result,
    UnsupportedCallError,
    drop_none,
    get_non_default_options,
    get_setting,
    read_options,
    select_optional,
)
from dsv4.numerics.cases.key_list import KeyList
from dsv4.ops.sparse_attention.plan import MAX_HEADS
from dsv4.reference.cache import gather_cos_sin
from dsv4.reference.inputs import Generator

_OPTION_TYPES = {"num_splits": int, "batch_invariant": bool, "backend": str}


@dataclass(frozen=True, eq=False)
class AttentionCase(Case):
    q: torch.Tensor
    lists: tuple[KeyList, ...]
    sink: torch.Tensor | None = None
    scale: float = HEAD_DIM**-0.5
    options: Settings = field(default_factory=dict)
    """The options of `_OPTION_TYPES` that have non-default values."""
    raw: bool = False
    """The call came through `fmha_mixed_fp8_decode_raw`."""
    original_layout: bool = False
    """Replay with a full-sized cache that holds each row in its original slot."""
    poison: bool = True
    """Fill unused cache slots with NaN."""
    inverse_rope: torch.Tensor | None = None
    """FP32 [T, 64]: each token's row of the call's table."""

    operation = "sparse_attention"
    reference = "dsv4.reference:sparse_attention"

    @classmethod
    def from_call(
        cls,
        q: torch.Tensor,
        keys: Sequence[Keys],
        sink: torch.Tensor | None = None,
        scale: float | None = None,
        inverse_rope: Angles | None = None,
        **other_arguments: Any,
    ) -> Self:
        """Build a case from the arguments of `sparse_attention`."""
        lists, options = (
            tuple(KeyList.from_keys(source, len(q)) for source in keys),
            get_non_default_options(_OPTION_TYPES, other_arguments),
        )
        optional_arguments = sink, inverse_rope, lists[0].page_size, *keys[0].parts.values()
        raw = len(q) == len(keys) == 1 and not options and all(argument is None for argument in optional_arguments)
        if q.shape[1] > MAX_HEADS and not raw:
            raise UnsupportedCallError(f"calls with more than {MAX_HEADS} heads cannot be saved")
        angles = None if inverse_rope is None else torch.cat(gather_cos_sin(*inverse_rope), -1)[:, 0].float()
        return cls(q, lists, sink, cls.scale if scale is None else float(scale), options, raw, inverse_rope=angles)

    @property
    def version(self) -> int:
        return 1 if self.inverse_rope is None else 2

    @property
    def implementation(self) -> str:
        return "dsv4:fmha_mixed_fp8_decode_raw" if self.raw else super().implementation

    def __str__(self) -> str:
        lists = " + ".join(
            f"{keys.width} ({f'pages of {keys.page_size}' if keys.page_size else 'split cache'})" for keys in self.lists
        )
        options = "".join(f", {name}={value!r}" for name, value in self.options.items())
        sink = "no sink" if self.sink is None else "a sink"
        rope_suffix = "" if self.inverse_rope is None else ", inverse RoPE"
        return f"attention: tokens {len(self.q)}, heads {self.q.shape[1]}, keys {lists}, {sink}{rope_suffix}{options}"

    def _get_dense_tensors(self) -> Tensors:
        """Return the tensors that belong to no key list."""
        return drop_none({"q": self.q, "sink": self.sink, "inverse_rope": self.inverse_rope})

    def serialize(self) -> tuple[Tensors, Settings]:
        tensors = self._get_dense_tensors()
        lists = [keys.serialize() for keys in self.lists]
        for i, (parts, _) in enumerate(lists):
            tensors |= {f"keys.{i}.{name}": part for name, part in parts.items()}
        flags = {"raw": self.raw, "original_layout": self.original_layout}
        return tensors, {"scale": self.scale, "keys": [settings for _, settings in lists], **self.options, **flags}

    @classmethod
    def deserialize(cls, tensors: Tensors, settings: Settings) -> Self:
        token_count, head_count, _ = check_tensor("q", tensors["q"], (torch.bfloat16,), ("T", "H", HEAD_DIM))
        for name, shape in {"sink": (head_count,), "inverse_rope": (token_count, ROPE_DIM)}.items():
            if name in tensors:
                check_tensor(name, tensors[name], (torch.float32,), shape)
        scale: Any = get_setting(settings, "scale", float, int)
        cache_settings: Any = get_setting(settings, "keys", list)
        if not (token_count and head_count and math.isfinite(scale) and 1 <= len(cache_settings) <= 2):
            raise ValueError(
                f"q has shape {list(tensors['q'].shape)}, scale={scale} and len(keys)={len(cache_settings)}; "
                "expected a non-empty q, a finite scale and 1 or 2 key lists"
            )
        lists = []
        for i, cache in enumerate(cache_settings):
            prefix = f"keys.{i}."
            parts = {name.removeprefix(prefix): part for name, part in tensors.items() if name.startswith(prefix)}
            lists.append(KeyList.deserialize(parts, dict(cache), token_count))
        options, angles = read_options(_OPTION_TYPES, settings), tensors.get("inverse_rope")
        flags = (bool(settings.get("raw")), bool(settings.get("original_layout")))
        return cls(tensors["q"], tuple(lists), tensors.get("sink"), scale, options, *flags, inverse_rope=angles)

    @property
    def replay_lists(self) -> tuple[KeyList, ...]:
        """The key lists in the layout that the kernel receives: original or compacted."""
        return self.lists if self.original_layout else tuple(keys.compacted for keys in self.lists)

    def build_arguments(self) -> tuple[Tensors, Settings]:
        tensors = self._get_dense_tensors()
        for i, keys in enumerate(self.replay_lists):
            tensors |= drop_none({f"keys.{i}.indices": keys.indices, f"keys.{i}.lengths": keys.lengths})
        tensors = {name: tensor.clone(memory_format=torch.contiguous_format) for name, tensor in tensors.items()}
        for i, keys in enumerate(self.replay_lists):
            tensors |= {f"keys.{i}.{name}": part for name, part in keys.build_cache(self.poison)[1].items()}
        page_sizes = [keys.page_size for keys in self.lists]
        return tensors, {"scale": self.scale, "page_sizes": page_sizes, "options": self.options}

    def _compute_expected(self) -> Result:
        return replace(self, original_layout=False).expected if self.original_layout else super()._compute_expected()

    @property
    def out_shape(self) -> tuple[int, ...]:
        return tuple(self.q.shape)

    @property
    def sizes(self) -> dict[str, int]:
        return {"tokens": len(self.q), "heads": self.q.shape[1], "keys": sum(keys.width for keys in self.lists)}

    def select_indices(self, axis: str, indices: torch.Tensor) -> Self:
        indices = indices.to(self.q.device)
        if axis == "tokens":
            lists = [
                keys.replace_indices(keys.indices[indices], select_optional(keys.lengths, indices))
                for keys in self.lists
            ]
            return replace(
                self, q=self.q[indices], lists=tuple(lists), inverse_rope=select_optional(self.inverse_rope, indices)
            )
        if axis == "heads":
            return replace(self, q=self.q[:, indices], sink=select_optional(self.sink, indices))
        lists, column_offset = [], 0
        for keys in self.lists:
            columns = indices[(indices >= column_offset) & (indices < column_offset + keys.width)] - column_offset
            column_offset += keys.width
            lengths = None if keys.lengths is None else keys.in_length[:, columns].sum(1).int()
            if len(columns):
                lists.append(keys.replace_indices(keys.indices[:, columns], lengths))
        return replace(self, lists=tuple(lists))

    def get_output_slices(self) -> dict[str, slice]:
        return {"noPE": slice(NOPE_DIM), "RoPE": slice(NOPE_DIM, None)}

    def resample_values(self) -> Self:
        generator = Generator(self.q.device, seed=1)
        token_count, head_count, _ = self.q.shape
        lists = tuple(keys.replace_rows(generator.make_rows(len(keys.slots))) for keys in self.lists)
        return replace(self, q=generator.make_queries(token_count, head_count), lists=lists)
