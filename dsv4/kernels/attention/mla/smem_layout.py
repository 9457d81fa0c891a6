"""MLA's shared memory: the mainloop's stages, then the pipelines and records of the helper warps."""

from cutlass import Int32

from dsv4.kernels.attention.mainloop_m64.config import GROUPS_PER_TILE
from dsv4.kernels.attention.mainloop_m64.pipeline import NUM_STAGES, M64SmemLayout
from dsv4.kernels.attention.mla.config import MlaConfig
from dsv4.kernels.common.pipeline import Pipeline, PipelineLayout
from dsv4.kernels.common.ptx import sync

NUM_CHUNKS = 9
WORK_TILE_BYTES, COMBINE_TASK_BYTES = 48, 32


class MlaSmemLayout(M64SmemLayout):
    def __init__(self, config: MlaConfig) -> None:
        super().__init__(config.num_half_buffers, NUM_CHUNKS, config.q_chunks_in_regs)
        self.output_mbarriers = self._smem.allocate_bytes(32)
        """For even and odd work tiles, an mbarrier on which each PV warp arrives once its output is stored."""
        self.schedule_mbarrier = self._smem.allocate_bytes(32)
        """An mbarrier on which the scheduler warp arrives once it has loaded the sequence lengths."""
        self.combine_tasks = self._smem.allocate_bytes(2 * COMBINE_TASK_BYTES)
        self.work_tile_pipeline = self._allocate_pipeline(WORK_TILE_BYTES, consumer_count=2)
        self.step_pipeline = self._allocate_pipeline(16 * GROUPS_PER_TILE + 16, consumer_count=1)
        self._allocate_tcgen05_state()

    def _allocate_pipeline(self, stage_bytes: int, consumer_count: int) -> PipelineLayout:
        return PipelineLayout(
            self._smem.allocate_bytes(stage_bytes * NUM_STAGES),
            stage_bytes,
            NUM_STAGES,
            self._smem.allocate_bytes(16 * NUM_STAGES),
            consumer_count,
        )

    def init_mbarriers(self, index: Int32) -> None:
        """Initialize mbarrier `index` of three in each array, even if unused. One per lane would cost a fence each."""
        self.init_stage(index, producer_count=1)
        for pipeline_layout in (self.work_tile_pipeline, self.step_pipeline):
            for offset, count in ((0, 1), (8, pipeline_layout.consumer_count)):
                sync.mbarrier_init(pipeline_layout.mbarrier_offset + offset + 16 * index, count)
        sync.mbarrier_init(self.output_mbarriers + 8 * index, 8)
        for mbarriers in (self.schedule_mbarrier, self.mma_mbarriers):
            sync.mbarrier_init(mbarriers + 8 * index, 1)
        sync.fence_mbarrier_init()


def make_pipeline(pipeline_layout: PipelineLayout) -> Pipeline:
    return Pipeline(pipeline_layout, Int32(0))
