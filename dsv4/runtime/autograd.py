"""The kernels have no derivatives, so a backward pass through their results raises instead of dropping a gradient."""

from collections.abc import Iterable
from functools import partial
from typing import Any, NoReturn

import torch
from torch._C._autograd import CreationMeta, _get_creation_meta


def raise_backward_error(operation: str, *_: Any) -> NoReturn:
    raise RuntimeError(
        f"dsv4's {operation} is for inference and has no backward pass. Detach its inputs or its results, "
        "or use dsv4.reference."
    )


class _ForwardOnly(torch.autograd.Function):
    """Records `output` as computed from `inputs`, without a launch."""

    @staticmethod
    def forward(ctx: Any, output: torch.Tensor, operation: str, *inputs: torch.Tensor) -> torch.Tensor:
        ctx.operation = operation
        ctx.mark_dirty(output)
        return output

    @staticmethod
    def backward(ctx: Any, *_: Any) -> NoReturn:
        raise_backward_error(ctx.operation)


def _accepts_in_place_history(tensor: torch.Tensor) -> bool:
    """Autograd rejects in-place updates of leaves that require a gradient, and of views from `split` or `no_grad`."""
    base = tensor if tensor._base is None else tensor._base
    if base.is_leaf and base.requires_grad:
        return False
    return base is tensor or _get_creation_meta(tensor) == CreationMeta.DEFAULT


def list_tensors(values: Iterable[Any]) -> list[torch.Tensor]:
    """The tensors in `values` and in any lists or tuples among them."""
    tensors: list[torch.Tensor] = []
    for value in values:
        if isinstance(value, (list, tuple)):
            tensors += list_tensors(value)
        elif value is not None and isinstance(value, torch.Tensor):
            tensors.append(value)
    return tensors


def list_gradient_sources(inputs: Iterable[Any]) -> list[torch.Tensor]:
    return [x for x in list_tensors(inputs) if x.requires_grad] if torch.is_grad_enabled() else []


def record_outputs(operation: str, outputs: Iterable[torch.Tensor | None], inputs: Iterable[Any]) -> None:
    """Tell autograd that an eager call has written `outputs`. `inputs` includes the outputs that the caller passed."""
    sources = list_gradient_sources(inputs)
    for output in outputs:
        if output is None or output.is_inference():
            continue
        if not sources or not output.is_floating_point():
            torch.autograd.graph.increment_version(output)
        elif _accepts_in_place_history(output):
            _ForwardOnly.apply(output, operation, *sources)
        else:
            base = output._base
            target = base if base is not None and base.requires_grad else output.requires_grad_()
            target.register_hook(partial(raise_backward_error, operation))


def fill_zeros(output: torch.Tensor) -> torch.Tensor:
    """Write zeros as a kernel would: bypassing autograd, which `record_outputs` updates."""
    output.data.zero_()
    return output
