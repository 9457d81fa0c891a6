"""The KV caches. A row is 512 values: 448 noPE channels in E4M3, then 64 RoPE channels in BF16."""

import torch

from dsv4.formats.checks import check_tensor

HEAD_DIM = 512
NOPE_DIM = 448
ROPE_DIM = 64
KV_SCALE_BLOCK = 64
"""Channels that share a scale in a V4 cache."""
VALUE_BYTES = NOPE_DIM + 2 * ROPE_DIM
SCALE_BYTES = 8
ENTRY_BYTES = VALUE_BYTES + SCALE_BYTES
E4M3_MAX = 448.0

BYTE_TYPES = (torch.uint8, torch.int8, torch.float8_e4m3fn)
Parts = dict[str, torch.Tensor]
"""The constructor arguments of a cache, by name."""


def encode_e4m3(values: torch.Tensor) -> torch.Tensor:
    return values.clamp(-E4M3_MAX, E4M3_MAX).to(torch.float8_e4m3fn).view(torch.uint8)


def decode_e4m3(quantized: torch.Tensor) -> torch.Tensor:
    return quantized.view(torch.float8_e4m3fn).double()


class PagedCache:
    """Rows in `pages`, [pages, P, ...]. Slot s is row `s % P` of page `s // P`."""

    __slots__ = ("pages",)
    pages: torch.Tensor

    def __len__(self) -> int:
        return self.pages.shape[0] * self.page_size

    @property
    def page_size(self) -> int:
        return self.pages.shape[1]

    @property
    def parts(self) -> Parts:
        return {"pages": self.pages}

    @property
    def tensors(self) -> tuple[torch.Tensor, ...]:
        """The values of `parts`."""
        return (self.pages,)

    def split_slot_index(self, slots: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """Return the page index and the row index of each slot."""
        return slots.long() // self.page_size, slots.long() % self.page_size


class V4Cache(PagedCache):
    """vLLM's `fp8_ds_mla` pages, uint8 [pages, P, 584] with any `stride(0)`, used in place.

    The row stride of 584 is nominal. A page holds P rows of 576 value bytes, then P rows of 8 scale bytes: seven
    UE8M0 exponents, one for each 64 noPE channels, and a zero.
    """

    __slots__ = ()
    key_dim = HEAD_DIM

    def __init__(self, pages: torch.Tensor) -> None:
        # Fast path for the common layout: engines construct a cache for each call.
        if type(pages) is torch.Tensor and pages.dtype is torch.uint8 and pages.stride()[1:] == (ENTRY_BYTES, 1):
            _, page_size, entry_bytes = pages.shape
            if page_size and entry_bytes == ENTRY_BYTES:
                self.pages = pages
                return
        if isinstance(pages, torch.Tensor) and pages.ndim == 4 and pages.shape[2] == 1:
            pages = pages[:, :, 0]
        _, page_size, _ = check_tensor("pages", pages, BYTE_TYPES, ("pages", "P", ENTRY_BYTES))
        strides = pages.stride()
        if page_size == 0 or strides[2] != 1 or (strides[1] != ENTRY_BYTES and page_size > 1):
            raise ValueError(
                f"pages has shape {tuple(pages.shape)} and strides {strides}, "
                f"but each page must be {ENTRY_BYTES} x P contiguous bytes, with P at least 1"
            )
        self.pages = pages if pages.dtype is torch.uint8 else pages.view(torch.uint8)

    def __setstate__(self, state: tuple[None, Parts]) -> None:
        """Pickles from 0.1.0 also store the alignment."""
        self.pages = state[1]["pages"]

    @property
    def alignment(self) -> int:
        return 8 if self.pages.stride(0) % 16 or self.pages.data_ptr() % 16 else 16

    @classmethod
    def empty(cls, slots: int, page_size: int = 64, device: torch.device | str = "cpu") -> "V4Cache":
        """Zeroed pages for at least `slots` rows, each padded to a multiple of 576 bytes as vLLM pads them."""
        page_bytes = page_size * ENTRY_BYTES
        padded = torch.zeros(
            -(-slots // page_size), page_bytes + -page_bytes % VALUE_BYTES, dtype=torch.uint8, device=device
        )
        return cls(padded[:, :page_bytes].unflatten(1, (page_size, ENTRY_BYTES)))

    @classmethod
    def from_rows(cls, rows: torch.Tensor, page_size: int = 64) -> "V4Cache":
        """A new cache whose slot i holds `rows[i]`, quantized."""
        cache = cls.empty(len(rows), page_size, rows.device)
        cache.write(torch.arange(len(rows), device=rows.device), rows)
        return cache

    def split_regions(self) -> tuple[torch.Tensor, torch.Tensor]:
        """Views of the value bytes [pages, P, 576] and the scale bytes [pages, P, 8]."""
        page_size = self.page_size
        values, scales = self.pages.flatten(1).split([page_size * VALUE_BYTES, page_size * SCALE_BYTES], dim=1)
        return values.unflatten(1, (page_size, VALUE_BYTES)), scales.unflatten(1, (page_size, SCALE_BYTES))

    def write(self, slots: torch.Tensor, rows: torch.Tensor) -> None:
        """Quantize `rows` [N, 512] into `slots` [N] as vLLM does. A negative slot is skipped."""
        (row_count,) = check_tensor("slots", slots, (torch.int32, torch.int64), ("N",))
        check_tensor("rows", rows, None, (row_count, HEAD_DIM))
        if len(self.pages) > 1 and self.pages.stride(0) < self.page_size * ENTRY_BYTES:
            raise ValueError(f"pages has strides {self.pages.stride()}, but pages that are written must not overlap")
        if row_count and slots.max() >= len(self):
            raise ValueError(f"slots holds {int(slots.max())}, but the cache has only {len(self)} slots")
        nope, rope = rows[slots >= 0].bfloat16().split([NOPE_DIM, ROPE_DIM], dim=1)
        blocks = nope.double().unflatten(1, (-1, KV_SCALE_BLOCK))
        mantissa, exponents = blocks.abs().amax(-1).clamp(min=1e-4).frexp()
        exponents = (exponents - 9 + (mantissa > E4M3_MAX / 2**9)).double()  # GPU log2 is inexact at powers of two.
        quantized = encode_e4m3(blocks / exponents.exp2()[..., None]).flatten(1)
        values, scales = self.split_regions()
        index = self.split_slot_index(slots[slots >= 0])
        values[index] = torch.cat([quantized, rope.contiguous().view(torch.uint8)], dim=1)
        scales[index] = torch.nn.functional.pad(exponents + 127, (0, 1)).to(torch.uint8)

    def read(self, slots: torch.Tensor) -> torch.Tensor:
        """The exact float64 rows [..., 512] of `slots`."""
        values, scales = (region[self.split_slot_index(slots)] for region in self.split_regions())
        exponents = scales[..., : NOPE_DIM // KV_SCALE_BLOCK].double()
        scale = (
            (exponents - 127).exp2().masked_fill(exponents == 0xFF, torch.nan).repeat_interleave(KV_SCALE_BLOCK, dim=-1)
        )
        rope = values[..., NOPE_DIM:].contiguous().view(torch.bfloat16)
        return torch.cat([decode_e4m3(values[..., :NOPE_DIM]) * scale, rope.double()], dim=-1)


class SplitFp8Cache:
    """Three tensors: quantized noPE, E4M3 or uint8 [N, 448]; its per-row scale, FP32 [N]; RoPE, BF16 [N, 64]."""

    __slots__ = ("nope", "rope", "scale")
    key_dim, page_size = HEAD_DIM, 1

    def __init__(self, nope: torch.Tensor, scale: torch.Tensor, rope: torch.Tensor) -> None:
        row_count, _ = check_tensor("nope", nope, BYTE_TYPES, ("N", NOPE_DIM))
        check_tensor("scale", scale, (torch.float32,), (row_count,))
        check_tensor("rope", rope, (torch.bfloat16,), (row_count, ROPE_DIM))
        self.nope = nope if nope.dtype is torch.uint8 else nope.view(torch.uint8)
        self.scale = scale
        self.rope = rope

    def __len__(self) -> int:
        return self.nope.shape[0]

    @property
    def parts(self) -> Parts:
        return {"nope": self.nope, "scale": self.scale, "rope": self.rope}

    @property
    def tensors(self) -> tuple[torch.Tensor, ...]:
        """The values of `parts`."""
        return self.nope, self.scale, self.rope

    @classmethod
    def from_rows(cls, rows: torch.Tensor) -> "SplitFp8Cache":
        """Quantize `rows` [N, 512], scaling each row's maximum noPE magnitude to 448."""
        check_tensor("rows", rows, None, ("N", HEAD_DIM))
        nope, rope = rows.float().split([NOPE_DIM, ROPE_DIM], dim=1)
        scale = nope.abs().amax(-1).clamp(min=1e-12) / E4M3_MAX
        return cls(encode_e4m3(nope / scale[:, None]), scale, rope.bfloat16())

    def read(self, slots: torch.Tensor) -> torch.Tensor:
        """The exact float64 rows [..., 512] of `slots`."""
        nope = decode_e4m3(self.nope[slots]) * self.scale[slots].double()[..., None]
        return torch.cat([nope, self.rope[slots].double()], dim=-1)
