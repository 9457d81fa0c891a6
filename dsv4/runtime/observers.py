"""Callbacks through which higher layers observe completed calls. With none, the overhead is one empty-list test."""

from collections.abc import Callable
from typing import Any

import torch

Observer = Callable[[str, dict[str, Any], Any], None]

observers: list[Observer] = []


def notify_observers(operation: str, arguments: dict[str, Any], result: Any) -> None:
    """Operations call this after a launch, behind `if observers:`. Traced calls have no values to report."""
    if not torch.compiler.is_compiling():
        for observer in tuple(observers):
            observer(operation, arguments, result)
