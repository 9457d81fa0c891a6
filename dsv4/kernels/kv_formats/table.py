"""The dequantizer of each KV format. A new format adds its descriptor to `config`, its module, and an entry here."""

from dsv4.kernels.kv_formats.bf16 import Bf16Dequantizer
from dsv4.kernels.kv_formats.config import (
    BF16,
    BF16_LATENT,
    V4_FP8,
    V4_OR_SPLIT_FP8,
    V4_OR_SPLIT_FP8_UNALIGNED,
    V32_FP8,
    KvFormat,
)
from dsv4.kernels.kv_formats.dequantizer import Dequantizer
from dsv4.kernels.kv_formats.split_fp8 import V4OrSplitFp8Dequantizer
from dsv4.kernels.kv_formats.v4_fp8 import V4Fp8Dequantizer
from dsv4.kernels.kv_formats.v32_fp8 import V32Fp8Dequantizer

DEQUANTIZERS: dict[KvFormat, type[Dequantizer]] = {
    V4_FP8: V4Fp8Dequantizer,
    V4_OR_SPLIT_FP8: V4OrSplitFp8Dequantizer,
    V4_OR_SPLIT_FP8_UNALIGNED: V4OrSplitFp8Dequantizer,
    BF16: Bf16Dequantizer,
    BF16_LATENT: Bf16Dequantizer,
    V32_FP8: V32Fp8Dequantizer,
}


def get_dequantizer(kv_format: KvFormat) -> Dequantizer:
    return DEQUANTIZERS[kv_format](kv_format)
