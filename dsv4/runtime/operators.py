"""Registers launches as torch operators, which is how torch.compile calls them.

`torch.library.custom_op` passes every call through Python layers for autograd and for version counters, which take
several times as long as a small launch. So each launch is registered without them, and only a call that requires a
gradient pays for making its backward pass raise.
"""

from collections.abc import Callable, Iterable, Sequence
from functools import partial
from itertools import combinations
from typing import Any

import numpy as np
import torch

from dsv4.runtime.autograd import list_gradient_sources, list_tensors, raise_backward_error, record_outputs
from dsv4.validation.aliasing import OverlapChecker, OverlapError, check_overlap

_library = torch.library.Library("dsv4", "FRAGMENT")


@torch.library.custom_op("dsv4::forbid_backward", mutates_args=())
def _forbid_backward(source: torch.Tensor, operation: str) -> torch.Tensor:
    """A scalar -0.0 that depends on `source`. Adding it changes no bits, and makes a backward pass raise."""
    return source.new_full((), -0.0)


@torch.library.custom_op("dsv4::raise_in_backward", mutates_args=())
def _raise_in_backward(gradient: torch.Tensor, operation: str) -> torch.Tensor:
    """An operator, because torch.compile traces the backward pass while it compiles the forward pass."""
    raise_backward_error(operation)


def _save_context(ctx: Any, inputs: tuple[torch.Tensor, str], output: torch.Tensor) -> None:
    ctx.shape, ctx.operation = inputs[0].shape, inputs[1]


_forbid_backward.register_fake(lambda source, _: source.new_empty(()))
_raise_in_backward.register_fake(lambda gradient, _: gradient.new_empty(()))
_forbid_backward.register_autograd(
    lambda ctx, gradient: (_raise_in_backward(gradient, ctx.operation).expand(ctx.shape), None),
    setup_context=_save_context,
)


def forbid_backward(operation: str, outputs: Iterable[Any], inputs: Iterable[Any]) -> None:
    """Make a backward pass from `outputs` to `inputs` raise, eagerly or under torch.compile."""
    if not (sources := list_gradient_sources(inputs)):
        return
    if not torch.compiler.is_compiling():
        record_outputs(operation, list_tensors(outputs), sources)
        return
    zeros = [_forbid_backward(source, operation) for source in sources]
    for output in list_tensors(outputs):
        if output.is_leaf and output.requires_grad:
            output.register_hook(partial(raise_backward_error, operation))
        elif output.is_floating_point():
            output.add_(sum(zeros[1:], zeros[0]))


def convert_traced_scalar(value: Any) -> Any:
    """torch.compile sees a NumPy scalar as an array, whose value is known only when the operator runs and checks it."""
    return value.item() if isinstance(value, (np.ndarray, np.generic)) else value


def _check_traced_outputs(outputs: dict[str, torch.Tensor]) -> None:
    """torch.compile may give an operator a copy of each output, and then their overlap is only visible in the trace."""
    for pair in combinations(outputs.items(), 2):
        (_, first), (_, second) = pair
        sizes = [size for x in (first, second) for size in (*x.shape, *x.stride(), x.storage_offset())]
        if first.untyped_storage() is second.untyped_storage() and all(type(size) is int for size in sizes):
            offsets = [int(x.storage_offset()) * x.element_size() for x in (first, second)]
            OverlapChecker(dict(pair), outputs).check_addresses(offsets)


def _launch_with_overlap(launch: Callable[..., Any], mutated_indices: dict[str, int], *arguments: Any) -> Any:
    """Inductor may reuse an input's memory for an output, as for `out=q.clone()`. Such a call writes to copies."""
    try:
        return launch(*arguments)
    except OverlapError:
        check_overlap({name: arguments[i] for name, i in mutated_indices.items()}, mutated_indices)
    copies = {i: arguments[i].clone() for i in mutated_indices.values() if arguments[i] is not None}
    result = launch(*(copies.get(i, argument) for i, argument in enumerate(arguments)))
    for i, copy in copies.items():
        arguments[i].copy_(copy)
    return result


def register_torch_op(
    name: str, fake: Callable[..., Any] = lambda *_: None, mutates: Sequence[str] = ()
) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """Decorates a launch as `dsv4::name`, whose schema its annotations give. `fake` allocates what it returns."""

    def register(launch: Callable[..., Any]) -> Callable[..., Any]:
        schema = torch.library.infer_schema(launch, mutates_args=mutates)
        _library.define(name + schema, tags=(torch.Tag.pt2_compliant_tag, torch.Tag.needs_exact_strides))
        overload = getattr(torch.ops.dsv4, name).default
        mutated_indices = {x.name: i for i, x in enumerate(overload._schema.arguments) if x.name in mutates}
        implementation = partial(_launch_with_overlap, launch, mutated_indices) if mutates else launch
        _library.impl(name, implementation, "CompositeExplicitAutograd")

        @torch.library.register_fake(f"dsv4::{name}", lib=_library)
        def run_fake(*arguments: Any) -> Any:
            _check_traced_outputs({key: arguments[i] for key, i in mutated_indices.items() if arguments[i] is not None})
            return fake(*arguments)

        def call_operator(*arguments: Any) -> Any:
            if not list_gradient_sources(arguments):
                return overload(*arguments)
            with torch.no_grad():
                result = overload(*arguments)
            # Autograd cannot attach a history to a view that was made in `no_grad`.
            result = result.detach() if isinstance(result, torch.Tensor) else result
            forbid_backward(name, [result, *(arguments[i] for i in mutated_indices.values())], arguments)
            return result

        return call_operator

    return register
