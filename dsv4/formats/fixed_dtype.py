"""Modules whose own tensors keep their dtypes when a whole model is cast."""

from collections.abc import Callable
from typing import Self

import torch


class FixedDtypeModule(torch.nn.Module):
    """`type`, `half`, `to` and the like move this module's own tensors but do not cast them. Submodules are cast."""

    def _apply(self, fn: Callable[[torch.Tensor], torch.Tensor], recurse: bool = True) -> Self:
        def apply_without_cast(tensor: torch.Tensor) -> torch.Tensor:
            converted = fn(tensor)
            return converted if converted.dtype == tensor.dtype else tensor.to(converted.device)

        for child in self.children() if recurse else ():
            child._apply(fn)
        return super()._apply(apply_without_cast, recurse=False)
