"""Cached launch plans for eager calls: validating in Python would cost more than a small launch.

An operation validates its options and its tensors' metadata once, when it makes the plan for them, and keeps that in
a `PlanCache`. Each call then compares the metadata with the plan's and checks the addresses for overlap, and the
compiled entry point checks their alignment. If anything fails, `raise_validation_error` runs the full validation.
"""

from collections.abc import Callable, Collection, Hashable, Sequence
from functools import cache, partial
from operator import itemgetter
from typing import Any, Generic, NoReturn, TypeVar

import torch
from torch._C._dynamo.guards import TensorGuards

from dsv4.validation.aliasing import OverlapChecker

Plan = TypeVar("Plan")
Allocator = Callable[[], torch.Tensor]
Arguments = Sequence[Any]
"""An operation's tensor arguments in a fixed order, with None for those that were not given."""

MAX_PLANS = 4096
MAX_GUARDS_PER_KEY = 8


class ArgumentSpec:
    """Derived from the metadata of an operation's tensor arguments. The parameters are `OverlapChecker`'s."""

    def __init__(self, arguments: dict[str, Any], outputs: Collection[str], in_place: Collection[str] = ()) -> None:
        tensors = {name: tensor for name, tensor in arguments.items() if tensor is not None}
        self.overlap_checker = OverlapChecker(tensors, outputs, in_place)
        self.affects_autograd = any(
            tensor.requires_grad or (name in outputs and not tensor.is_inference()) for name, tensor in tensors.items()
        )
        """Whether a call has to end with `record_outputs`."""
        self.strided_vectors = [i for i, x in enumerate(arguments.values()) if _is_strided_vector(x)]

    def pack_vectors(self, arguments: Arguments) -> tuple[Any, ...]:
        """`arguments` with contiguous copies of the `strided_vectors`, which the kernels cannot index."""
        return tuple(x.contiguous() if i in self.strided_vectors else x for i, x in enumerate(arguments))


Match = tuple[Plan, ArgumentSpec, tuple[torch.Tensor, ...]]
"""A plan, and the arguments of the call that are not None."""


def _is_strided_vector(tensor: torch.Tensor | None) -> bool:
    return tensor is not None and tensor.ndim == 1 and not tensor.is_contiguous()


def _describe_tensor(x: torch.Tensor | None) -> Hashable:
    return None if x is None else (x.shape, x.stride(), x.dtype, x.device, x.requires_grad, x.is_inference())


def _make_guard(tensors: Sequence[torch.Tensor]) -> Callable[..., bool]:
    """A test of whether other tensors have the same `_describe_tensor`, at a fifth of the cost of calling that."""
    first_indices = [[id(x) for x in tensors].index(id(tensor)) for tensor in tensors]
    distinct = [tensor for i, tensor in enumerate(tensors) if first_indices[i] == i]
    sizes: list[Any] = [list(x.shape) for x in distinct]
    strides: list[Any] = [list(x.stride()) for x in distinct]
    check = TensorGuards(*distinct, dynamic_dims_sizes=sizes, dynamic_dims_strides=strides).check
    if len(distinct) == len(tensors):
        return check
    # `TensorGuards` rejects a tensor that is passed twice.
    repeats, distinct_indices = [(i, j) for i, j in enumerate(first_indices) if i != j], sorted(set(first_indices))

    def check_with_repeats(*others: torch.Tensor) -> bool:
        for i, j in repeats:
            if others[i] is not others[j]:
                return False
        return check(*[others[i] for i in distinct_indices])

    return check_with_repeats


class PlanCache(Generic[Plan]):
    """An operation's plans. Threads need no lock: entries are immutable, and a lost one is recomputed.

    A `key` holds everything that a plan depends on but the tensors' metadata, and tells which `arguments` are None.
    It should also hold a size that often changes, since the guards of one key are tried sequentially.
    """

    def __init__(self) -> None:
        self._plans: dict[Hashable, tuple[Plan, ArgumentSpec]] = {}
        self._guards: dict[Hashable, tuple[Any, ...]] = {}

    def find_plan(self, key: tuple[Any, ...], arguments: Arguments) -> Match[Plan] | None:
        """The plan of a recent call with the same metadata, if there is one."""
        for get_tensors, matches, plan, spec in self._guards.get(key, ()):
            tensors = get_tensors(arguments)
            if matches(*tensors):
                return plan, spec, tensors
        return None

    def add_plan(
        self,
        key: tuple[Any, ...],
        arguments: Arguments,
        make_plan: Callable[..., tuple[Plan, ArgumentSpec]],
        *call: Any,
    ) -> Match[Plan]:
        """Handle a miss of `find_plan`. `make_plan(*call)` validates the call, unless a cached plan matches."""
        full_key = key, *map(_describe_tensor, arguments)
        plan, spec = self._plans.get(full_key) or insert_bounded(self._plans, full_key, make_plan(*call))
        get_tensors = itemgetter(*(i for i, tensor in enumerate(arguments) if tensor is not None))
        tensors = get_tensors(arguments)
        guard = get_tensors, _make_guard(tensors), plan, spec
        insert_bounded(self._guards, key, (guard, *self._guards.get(key, ()))[:MAX_GUARDS_PER_KEY])
        return plan, spec, tensors

    def prepare_call(
        self,
        key: tuple[Any, ...],
        arguments: Arguments,
        make_plan: Callable[..., tuple[Plan, ArgumentSpec]],
        *call: Any,
    ) -> tuple[Plan, ArgumentSpec, Arguments]:
        """The plan, and `arguments` as the kernel takes them. Raises if an output overlaps another argument."""
        plan, spec, tensors = self.find_plan(key, arguments) or self.add_plan(key, arguments, make_plan, *call)
        if spec.overlap_checker.bounds:
            spec.overlap_checker.check_tensors(tensors)
        return plan, spec, spec.pack_vectors(arguments) if spec.strided_vectors else arguments


def insert_bounded(cache: dict[Any, Plan], key: Hashable, value: Plan) -> Plan:
    """Insert and return `value`, first clearing a `cache` that has `MAX_PLANS` entries."""
    if len(cache) >= MAX_PLANS:
        cache.clear()
    cache[key] = value
    return value


def make_allocator(device: torch.device, dtype: torch.dtype, *shape: int) -> Allocator:
    """Return a low-overhead function that allocates a tensor of `shape` and `dtype` on `device`.

    A plan must hold no device memory: torch.compile's CUDA graphs reject a call that leaves any allocated.
    """
    return partial(torch.empty(0, dtype=dtype, device=device).new_empty, *shape)


def raise_validation_error(failure: Exception, check: Callable[[], object]) -> NoReturn:
    """Raise what `check` raises, or else `failure`."""
    try:
        check()
    except Exception as validation_error:
        raise validation_error from None
    raise failure


@cache
def get_placeholder_tensor(dtype: torch.dtype, device: torch.device, *row_shape: int) -> Any:
    """Return the kernel argument for an unused tensor: shape [0, *row_shape], with no storage.

    For a GPU it is converted now, which saves each launch 0.15 us.
    """
    tensor = torch.empty(0, *row_shape, dtype=dtype, device=device)
    if tensor.is_cpu:
        return tensor
    import tvm_ffi

    return tvm_ffi.from_dlpack(tensor)
