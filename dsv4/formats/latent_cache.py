"""Caches whose 512 latent channels share one dtype. 64 more RoPE channels make 576-wide keys, as in V2 and V3."""

import torch

from dsv4.formats.checks import check_tensor
from dsv4.formats.kv_cache import BYTE_TYPES, E4M3_MAX, HEAD_DIM, ROPE_DIM, PagedCache, Parts, decode_e4m3, encode_e4m3

LATENT_DIM = HEAD_DIM + ROPE_DIM
V32_SCALE_BLOCK = 128
"""Channels that share a scale in a V3.2 cache."""
V32_ROPE_OFFSET = HEAD_DIM + 4 * HEAD_DIM // V32_SCALE_BLOCK
V32_ENTRY_BYTES = V32_ROPE_OFFSET + 2 * ROPE_DIM


def _view_as_pages(name: str, tensor: torch.Tensor, dtypes: tuple[torch.dtype, ...], width: int) -> torch.Tensor:
    """View [N, width] or [pages, P, 1, width] as [pages, P, width]."""
    ndim = getattr(tensor, "ndim", 0)
    if ndim == 2:
        tensor = tensor.unsqueeze(1)
    elif ndim == 4 and tensor.shape[2] == 1:
        tensor = tensor.squeeze(2)
    if check_tensor(name, tensor, dtypes, ("pages", "P", width))[1] == 0:
        raise ValueError(f"{name} has shape {list(tensor.shape)}, but a page must hold at least one row")
    return tensor


class Bf16Cache(PagedCache):
    """Unquantized rows, BF16 [N, 512] or [pages, P, 512], used in place with any page and row strides.

    `rope`, with the same leading dimensions and 64 channels, extends the keys to 576. The values are always `rows`.
    """

    __slots__ = ("rope",)

    def __init__(self, rows: torch.Tensor, rope: torch.Tensor | None = None) -> None:
        self.pages = _view_as_pages("rows", rows, (torch.bfloat16,), HEAD_DIM)
        self.rope = None if rope is None else _view_as_pages("rope", rope, (torch.bfloat16,), ROPE_DIM)
        if self.rope is not None:
            check_tensor("rope", self.rope, None, (*self.pages.shape[:2], ROPE_DIM))

    def __setstate__(self, state: tuple[None, Parts]) -> None:
        """Pickles from 0.2.0 also store `key_dim`."""
        self.pages, self.rope = state[1]["pages"], state[1]["rope"]

    @property
    def key_dim(self) -> int:
        return HEAD_DIM if self.rope is None else LATENT_DIM

    @property
    def tensors(self) -> tuple[torch.Tensor, ...]:
        return (self.pages,) if self.rope is None else (self.pages, self.rope)

    @property
    def parts(self) -> Parts:
        return {"rows": self.pages} if self.rope is None else {"rows": self.pages, "rope": self.rope}

    def read(self, slots: torch.Tensor) -> torch.Tensor:
        """The float64 keys [..., 512 or 576] of `slots`."""
        return torch.cat([part[self.split_slot_index(slots)] for part in self.parts.values()], dim=-1).double()


class V32Cache(PagedCache):
    """DeepSeek-V3.2's FP8 pages, uint8 [pages, P, 656], used in place with any page and row strides.

    A row is 512 E4M3 values, an FP32 scale for each 128 of them, and 64 RoPE channels in BF16.
    """

    __slots__ = ()
    key_dim = LATENT_DIM

    def __init__(self, pages: torch.Tensor) -> None:
        pages = _view_as_pages("pages", pages, BYTE_TYPES, V32_ENTRY_BYTES)
        self.pages = pages if pages.dtype is torch.uint8 else pages.view(torch.uint8)

    @classmethod
    def from_rows(cls, rows: torch.Tensor, page_size: int = 64) -> "V32Cache":
        """A new cache whose slot i holds `rows[i]`, of 576 channels, with each block's amax scaled to 448."""
        check_tensor("rows", rows, None, ("N", LATENT_DIM))
        latent, rope = torch.nn.functional.pad(rows, (0, 0, 0, -len(rows) % page_size)).split(HEAD_DIM, dim=1)
        blocks = latent.float().unflatten(1, (-1, V32_SCALE_BLOCK))
        scales = blocks.abs().amax(-1).clamp(min=1e-12) / E4M3_MAX
        parts = encode_e4m3(blocks / scales[..., None]).flatten(1), scales, rope.bfloat16().contiguous()
        return cls(torch.cat([part.view(torch.uint8) for part in parts], dim=1).unflatten(0, (-1, page_size)))

    def read(self, slots: torch.Tensor) -> torch.Tensor:
        """The exact float64 keys [..., 576] of `slots`."""
        rows = self.pages[self.split_slot_index(slots)]
        quantized, scales, rope = (part.contiguous() for part in rows.tensor_split([HEAD_DIM, V32_ROPE_OFFSET], dim=-1))
        latent = decode_e4m3(quantized) * scales.view(torch.float32).repeat_interleave(V32_SCALE_BLOCK, dim=-1)
        return torch.cat([latent, rope.view(torch.bfloat16).double()], dim=-1)
