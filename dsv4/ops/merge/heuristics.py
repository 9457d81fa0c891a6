"""Selects the config of the merge kernel."""

import torch

from dsv4.kernels.attention.merge.config import MAX_PARTS, MergeConfig
from dsv4.kernels.common.config import DTYPE_NAMES
from dsv4.runtime.target import BACKENDS_BY_ARCH

MERGE_DTYPE_NAMES = {**DTYPE_NAMES, torch.float32: "f32"}


def select_config(dtype: str, part_count: int) -> MergeConfig:
    return MergeConfig(dtype, 2 if part_count <= 2 and dtype != "f32" else MAX_PARTS)


def list_configs(arch: str) -> list[MergeConfig]:
    configs = (select_config(dtype, count) for dtype in MERGE_DTYPE_NAMES.values() for count in (2, MAX_PARTS))
    return list(dict.fromkeys(configs)) if arch in BACKENDS_BY_ARCH else []
