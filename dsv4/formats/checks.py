"""Argument checks whose messages name the argument, its value and what is accepted."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch


def convert_scalar(value: Any) -> Any:
    """The Python number that a NumPy scalar holds. Any other `value` is returned unchanged."""
    return value.item() if isinstance(value, np.generic) else value


def check_tensor(
    name: str, tensor: object, dtypes: Sequence[torch.dtype] | None, shape: Sequence[int | str]
) -> torch.Size:
    """Return the shape of `tensor`, which must match `shape`. A string in `shape` matches any size."""
    if not isinstance(tensor, torch.Tensor):
        raise TypeError(f"{name} is a {type(tensor).__name__}, but must be a torch.Tensor")
    if dtypes and tensor.dtype not in dtypes:
        raise TypeError(f"{name} has dtype {tensor.dtype}, but must be {' or '.join(map(str, dtypes))}")
    actual = tensor.shape
    if len(actual) == len(shape):
        for size, expected in zip(actual, shape, strict=True):
            if type(expected) is not str and size != expected:
                break
        else:
            return actual
    raise ValueError(f"{name} has shape {list(actual)}, but must be [{', '.join(map(str, shape))}]")


def check_layout(name: str, tensor: torch.Tensor, device: torch.device, alignment: int = 0) -> None:
    """Raise unless `tensor` is on `device` and its rows are contiguous and aligned to `alignment` bytes.

    A vector may have any stride, since the operations copy one that is not contiguous.
    """
    if tensor.device != device:
        raise ValueError(f"{name} is on {tensor.device}, but must be on {device} with the other tensors")
    if tensor.numel() == 0 or (tensor.ndim == 1 and not tensor.is_contiguous()):
        return
    *outer_strides, inner_stride = (
        stride if size > 1 else 0 for size, stride in zip(tensor.shape, tensor.stride(), strict=True)
    )
    if inner_stride != 1 and tensor.shape[-1] > 1:
        raise ValueError(f"{name} has strides {tensor.stride()}, but its last dimension must be contiguous")
    if alignment and any(
        x % alignment for x in (tensor.data_ptr(), *(x * tensor.element_size() for x in outer_strides))
    ):
        raise ValueError(
            f"{name} has strides {tensor.stride()} and starts at {tensor.data_ptr():#x}, "
            f"but each of its rows must start at a multiple of {alignment} bytes"
        )


def raise_if_any(mask: torch.Tensor, values: torch.Tensor, name: str, rule: str, format_spec: str = "") -> None:
    """Raise a ValueError that names the first index at which `mask` is true, if there is one."""
    if not mask.is_meta and mask.any():
        index = [int(i) for i in torch.unravel_index(mask.flatten().byte().argmax(), mask.shape)]
        others = f" and {int(mask.sum()) - 1} more like it" if mask.sum() > 1 else ""
        location = f" at {index}" if index else ""
        raise ValueError(f"{name} has {values[tuple(index)].item():{format_spec}}{location}{others}; {rule}")


def check_num_splits(num_splits: int | None, max_splits: int) -> None:
    if num_splits is not None and not (isinstance(convert_scalar(num_splits), int) and 1 <= num_splits <= max_splits):
        raise ValueError(f"num_splits is {num_splits!r}, but must be None or an integer from 1 to {max_splits}")
