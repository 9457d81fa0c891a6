"""The compiled variants of the m64 sparse attention kernel."""

from dataclasses import dataclass

from dsv4.kernels.attention.sparse.config import SparseConfig
from dsv4.kernels.kv_formats.config import V4_FP8, KvFormat


@dataclass(frozen=True)
class SparseM64Config(SparseConfig):
    heads: int = 64
    kv_formats: tuple[KvFormat, KvFormat] = (V4_FP8, V4_FP8)
    backend: str = "sm90"

    @property
    def module_name(self) -> str:
        return self.backend
