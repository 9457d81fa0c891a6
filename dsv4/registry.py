"""One record for each public operation, and the queries over those records."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import torch

from dsv4 import reference
from dsv4.kernels.common.config import REFERENCE_FALLBACK_HINT
from dsv4.layers.self_test import LINEAR_CASES
from dsv4.ops.batched_gemm import heuristics as batched_gemm
from dsv4.ops.batched_gemm.self_test import CASES as BATCHED_GEMM_CASES
from dsv4.ops.dense_attention import heuristics as dense
from dsv4.ops.dense_attention.self_test import CASES as DENSE_CASES
from dsv4.ops.gemm import heuristics as linear
from dsv4.ops.kv_insert import heuristics as insert
from dsv4.ops.kv_insert.self_test import CASES as INSERT_CASES
from dsv4.ops.merge import heuristics as merge
from dsv4.ops.merge.self_test import CASES as MERGE_CASES
from dsv4.ops.mla import heuristics as mla
from dsv4.ops.mla.self_test import CASES as MLA_CASES
from dsv4.ops.norm import heuristics as norm
from dsv4.ops.norm.self_test import CASES as NORM_CASES
from dsv4.ops.quantize import heuristics as quantize
from dsv4.ops.quantize.self_test import CASES as QUANTIZE_CASES
from dsv4.ops.sparse_attention import heuristics as sparse
from dsv4.ops.sparse_attention.self_test import CASES as SPARSE_CASES
from dsv4.runtime.config import KernelConfig
from dsv4.runtime.executor import executor_for
from dsv4.runtime.self_test import SelfTestCase
from dsv4.runtime.target import BACKENDS_BY_ARCH, UnsupportedGpuError, get_arch


class Operation(NamedTuple):
    list_configs: Callable[[str], Sequence[KernelConfig]]
    """Lists every config that the operation can select on an architecture; none if it is unsupported."""
    self_test_cases: Mapping[str, SelfTestCase]
    """The cases that `dsv4 check` runs, by name."""
    reference: Callable[..., Any]
    """The float64 implementation, which accepts the same arguments."""


def _list_block_configs(arch: str) -> list[KernelConfig]:
    config_lists = [module.list_configs(arch) for module in (sparse, insert, linear, norm, batched_gemm)]
    return [config for configs in config_lists for config in configs] if all(config_lists) else []


OPERATIONS = {
    "sparse_attention": Operation(sparse.list_configs, SPARSE_CASES, reference.sparse_attention),
    "attention": Operation(dense.list_configs, DENSE_CASES, reference.attention),
    "mla_attention": Operation(mla.list_configs, MLA_CASES, reference.mla_attention),
    "merge_attention": Operation(merge.list_configs, MERGE_CASES, reference.merge_attention),
    "rope_and_insert": Operation(insert.list_configs, INSERT_CASES, reference.rope_and_insert),
    "Nvfp4Linear": Operation(linear.list_configs, LINEAR_CASES, reference.Nvfp4Linear),
    "quantize_activation_nvfp4": Operation(quantize.list_configs, QUANTIZE_CASES, reference.quantize_activation_nvfp4),
    "AttentionBlock": Operation(_list_block_configs, NORM_CASES | BATCHED_GEMM_CASES, reference.AttentionBlock),
}
"""Keyed by the operation's name in the `dsv4` namespace."""


def _get_operation(name: str) -> Operation:
    if name not in OPERATIONS:
        raise ValueError(f"operation is {name!r}, but must be one of {', '.join(OPERATIONS)}")
    return OPERATIONS[name]


def supports(gpu: str | tuple[int, int], operation: str = "sparse_attention") -> bool:
    """Whether `operation` has kernels for an architecture such as "sm_90a", or a compute capability such as (9, 0).

    Needs neither a GPU nor the compiler.
    """
    arch, record = get_arch(gpu) if isinstance(gpu, tuple) else gpu, _get_operation(operation)
    return bool(record.list_configs(arch) or record.list_configs(f"{arch}a"))


def list_configs(arch: str, operations: Iterable[str] | None = None) -> list[KernelConfig]:
    """List every config that `operations`, by default all, can select on `arch`."""
    records = [_get_operation(name) for name in operations or OPERATIONS]
    configs = list(dict.fromkeys(config for record in records for config in record.list_configs(arch)))
    if not configs:
        supported = [other for other in BACKENDS_BY_ARCH if any(record.list_configs(other) for record in records)]
        raise UnsupportedGpuError(
            f"dsv4 has no kernels for {arch}; use one of {', '.join(supported)}. {REFERENCE_FALLBACK_HINT}"
        )
    return configs


def warmup(*operations: str, device: torch.device | str = "cuda") -> None:
    """Load every kernel that `operations`, by default all, can use on `device`, compiling those not in the cache.

    Afterwards no call to them compiles, whatever its shapes. `dsv4 build` fills the cache faster, in parallel.
    """
    executor = executor_for(torch.empty(0, device=device).device, "device")
    for config in list_configs(executor.target.arch, operations):
        executor.kernel(config)
