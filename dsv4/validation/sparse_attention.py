"""The argument checks of sparse attention."""

from collections.abc import Sequence

import torch

from dsv4.formats.checks import check_tensor
from dsv4.formats.keys import Angles, Keys, MixedCache
from dsv4.formats.kv_cache import ROPE_DIM


def check_attention_shapes(
    q: torch.Tensor, keys: Sequence[Keys], sink: torch.Tensor | None, q_dtypes: Sequence[torch.dtype] | None
) -> torch.Size:
    """Validate `q`, `keys` and `sink` against each other, and return the shape of `q`."""
    if not isinstance(keys, list | tuple) or not all(isinstance(key_list, Keys) for key_list in keys):
        raise TypeError(f"keys is {keys!r:.80}, but must be a list of one or two dsv4.Keys")
    if not 1 <= len(keys) <= 2:
        raise ValueError(f"keys has {len(keys)} entries, but must be a list of one or two dsv4.Keys")
    first, last = keys[0].cache, keys[-1].cache
    shape = check_tensor("q", q, q_dtypes, ("T", "H", getattr(first, "key_dim", "D")))
    for i, key_list in enumerate(keys):
        key_list.check(f"keys[{i}]", shape[0])
    is_same_format = type(first) is type(last) or (isinstance(first, MixedCache) and isinstance(last, MixedCache))
    if not is_same_format or first.key_dim != last.key_dim:
        formats = " and ".join(f"a {type(cache).__name__} with keys of {cache.key_dim}" for cache in (first, last))
        raise ValueError(f"keys has {formats}, but only a V4Cache and a SplitFp8Cache can be mixed")
    if sink is not None:
        check_tensor("sink", sink, (torch.float32,), (shape[1],))
    return shape


def check_rope(name: str, rope: Angles, token_count: int) -> None:
    if not isinstance(rope, tuple) or len(rope) != 2:
        raise TypeError(f"{name} is {rope!r:.80}, but must be a tuple (positions, cos_sin)")
    check_tensor(f"{name}[0]", rope[0], (torch.int64,), (token_count,))
    check_tensor(f"{name}[1]", rope[1], (torch.float32,), ("N", ROPE_DIM))
