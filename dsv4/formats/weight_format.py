"""Descriptors of the quantized weight formats.

A format is a descriptor here, a packer (`weight_packing.py` for NVFP4) and a module in `kernels/gemm/operands/`.
"""

from dataclasses import dataclass
from typing import NewType

import torch

from dsv4.formats.nvfp4 import NVFP4_BLOCK

WEIGHT_BLOCK = 64
"""The sm80 and sm90 GEMMs stream weights in square blocks of this size along N and K."""

PackedWeights = NewType("PackedWeights", torch.Tensor)
"""A packer's result: uint8 [..., N / tile, K / tile, tile bytes]. Each tile has its values, then their scales."""


@dataclass(frozen=True)
class WeightFormat:
    name: str
    value_bits: int
    scale_block: int
    """The number of consecutive values along K that share a one-byte scale."""
    dequant_scale: float
    """The epilogue's correction for the operand module's 16-bit fragments, which are too small by this factor."""

    def count_value_bytes(self, n: int, k: int) -> int:
        return n * k * self.value_bits // 8

    def count_scale_bytes(self, n: int, k: int) -> int:
        return n * k // self.scale_block

    def count_bytes(self, n: int, k: int) -> int:
        return self.count_value_bytes(n, k) + self.count_scale_bytes(n, k)

    @property
    def block_value_bytes(self) -> int:
        return self.count_value_bytes(WEIGHT_BLOCK, WEIGHT_BLOCK)

    @property
    def block_bytes(self) -> int:
        return self.count_bytes(WEIGHT_BLOCK, WEIGHT_BLOCK)


NVFP4 = WeightFormat("nvfp4", value_bits=4, scale_block=NVFP4_BLOCK, dequant_scale=2.0**7)
