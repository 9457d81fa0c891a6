"""The shared-memory layout and the state that the warp roles of an m64 CTA share."""

from cutlass import Int32

from dsv4.kernels.attention.mainloop_m64.config import TILE_ROWS
from dsv4.kernels.attention.mainloop_m64.pipeline import M64SmemLayout
from dsv4.kernels.attention.sparse.cta_context import CtaContext
from dsv4.kernels.attention.sparse.m64.config import SparseM64Config
from dsv4.kernels.attention.sparse.params import SparseParams


class SparseM64SmemLayout(M64SmemLayout):
    def __init__(self, config: SparseM64Config) -> None:
        num_half_buffers = 4 if config.kv_format.is_quantized or config.use_tcgen05 else 5
        super().__init__(
            num_half_buffers, config.kv_format.key_dim // 64, q_chunks_in_regs=0 if config.use_tcgen05 else 4
        )
        self.quantized_rows = self._smem.allocate_bytes(
            TILE_ROWS * config.kv_format.value_bytes * config.kv_format.is_quantized
        )
        """A tile of quantized rows, before dequantization."""
        self.quantized_row_scales = self._smem.allocate_bytes(TILE_ROWS * config.kv_format.scale_bytes)
        self._allocate_tcgen05_state()


class M64CtaContext(CtaContext):
    config: SparseM64Config

    def __init__(self, config: SparseM64Config, params: SparseParams) -> None:
        """`warp` is the index within the warpgroup."""
        self.layout = SparseM64SmemLayout(config)
        super().__init__(config, params, Int32(0))
        self._warp &= 3
