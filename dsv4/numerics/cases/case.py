"""The base class of all cases, and helpers for serializing them."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from functools import cached_property
from typing import Any, ClassVar, NamedTuple, Self

import torch

from dsv4.numerics.cases.call import Implementation, Settings, Tensors, import_implementation, invoke_implementation

UNQUANTIZED_KEY = "unquantised"
"""The name in case files of a tensor's values before quantization. The spelling is part of the file format."""


class CannotJudge(Exception):
    """No comparison is possible: the case is unreadable, or the kernel returned no valid result."""


class UnsupportedCallError(ValueError):
    """The case file format cannot represent this call."""


class Result(NamedTuple):
    out: torch.Tensor
    lse: torch.Tensor | None = None

    def to(self, device: torch.device | str) -> "Result":
        return Result(self.out.to(device), None if self.lse is None else self.lse.to(device))

    def select_tokens(self, indices: torch.Tensor) -> "Result":
        return Result(self.out[indices], None if self.lse is None else self.lse[indices])


def drop_none(tensors: dict[str, torch.Tensor | None]) -> Tensors:
    return {name: tensor for name, tensor in tensors.items() if tensor is not None}


def select_optional(tensor: torch.Tensor | None, indices: torch.Tensor) -> torch.Tensor | None:
    return None if tensor is None else tensor[indices]


def get_setting(settings: Settings, name: str, *types: type) -> object:
    """Return `settings[name]` after checking its type. A missing key is equivalent to null."""
    value = settings.get(name)
    if type(value) not in types:
        raise ValueError(
            f"{name} is {value!r:.40}, but must be {' or '.join(value_type.__name__ for value_type in types)}"
        )
    return value


def get_non_default_options(option_types: dict[str, type], arguments: Mapping[str, Any]) -> Settings:
    """Return the non-default options, converted to their serialized types: a call may pass 1 for True."""
    return {name: value_type(arguments[name]) for name, value_type in option_types.items() if arguments.get(name)}


def read_options(option_types: dict[str, type], settings: Settings) -> Settings:
    return {
        name: get_setting(settings, name, value_type) for name, value_type in option_types.items() if settings.get(name)
    }


def load_implementation(name: str) -> Implementation:
    try:
        return import_implementation(name)
    except (Exception, SystemExit) as error:
        raise CannotJudge(f"cannot load the implementation {name}: {type(error).__name__}: {error}") from error


class Case(ABC):
    """The inputs of one call. Cases are immutable: methods return new cases, which may share tensors."""

    operation: ClassVar[str]
    reference: ClassVar[str]

    @property
    def implementation(self) -> str:
        """The `module:name` of the dsv4 function or class that implements this call."""
        return f"dsv4:{self.operation}"

    @property
    def version(self) -> int:
        """The oldest file format version that can represent this case."""
        return 1

    @abstractmethod
    def serialize(self) -> tuple[Tensors, Settings]:
        """Return the tensors and settings of the case file."""

    @classmethod
    @abstractmethod
    def deserialize(cls, tensors: Tensors, settings: Settings) -> Self:
        """Invert `serialize`. Raises KeyError, TypeError or ValueError if the contents are inconsistent."""

    @abstractmethod
    def build_arguments(self) -> tuple[Tensors, Settings]:
        """Return the arguments of `invoke_implementation`. Tensors are copies, since a faulty kernel may write them."""

    @property
    @abstractmethod
    def out_shape(self) -> tuple[int, ...]: ...

    @property
    @abstractmethod
    def sizes(self) -> dict[str, int]:
        """The size of each axis along which the case can be minimized, tokens first."""

    @abstractmethod
    def select_indices(self, axis: str, indices: torch.Tensor) -> Self:
        """Return the case restricted to the ascending `indices` along `axis`, which is a key of `sizes`."""

    @abstractmethod
    def get_output_slices(self) -> dict[str, slice]:
        """Return the named slices of an output row whose errors are reported separately."""

    @abstractmethod
    def resample_values(self) -> Self:
        """Return a case with the same shapes and options, and new random values that are sensitive to faults."""

    def to(self, device: torch.device | str) -> Self:
        tensors, settings = self.serialize()
        return self.deserialize({name: tensor.to(device) for name, tensor in tensors.items()}, settings)

    def validate_result(self, result: Result) -> Result:
        for name, tensor, shape in (("output", result.out, self.out_shape), ("LSE", result.lse, self.out_shape[:-1])):
            if tensor is not None and tuple(tensor.shape) != shape:
                raise CannotJudge(f"the {name} has shape {list(tensor.shape)}, but must have {list(shape)}")
        return result

    def run_kernel(self, implementation: Implementation) -> Result:
        tensors, settings = self.build_arguments()
        device = next(iter(tensors.values())).device
        try:
            out, lse = invoke_implementation(implementation, tensors, settings)
            # Copy, since the implementation may reuse its buffers. Synchronize so that a failed launch raises here.
            result = Result(out.to(device, copy=True), None if lse is None else lse.to(device, copy=True))
            if device.type == "cuda":
                torch.cuda.synchronize(device)
        except (Exception, SystemExit) as error:
            raise CannotJudge(f"the implementation raised {type(error).__name__}: {error}") from error
        return self.validate_result(result)

    @cached_property
    def expected(self) -> Result:
        """The float64 reference result, computed from the same quantized bytes."""
        return self._compute_expected()

    def _compute_expected(self) -> Result:
        return Result(*invoke_implementation(import_implementation(self.reference), *self.build_arguments()))
