"""The interface that an operation implements to support diagnosis."""

from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

from dsv4.numerics.cases.call import Implementation
from dsv4.numerics.cases.case import Case, Result
from dsv4.numerics.errors import Errors


class Fault(NamedTuple):
    """A known kernel fault, with its free parameters fixed."""

    name: str
    detail: str
    predict: Callable[[Any], Result]
    """Returns the result of a kernel with this fault, without rounding, for a case."""


class Probe(NamedTuple):
    """A variation of a case. Probes that share a name form a sweep, whose steps have labels."""

    name: str
    case: Case
    label: str = ""
    expects_same_result: bool = False
    """Compare with the kernel's own result on the original case, not with the reference."""


class FormatError(NamedTuple):
    """The error that quantization causes, independent of the kernel."""

    errors: Errors
    description: str


class DiagnosisHooks(NamedTuple):
    fault_names: tuple[str, ...]
    generate_candidates: Callable[[Any, Result, Implementation | None], Iterable[Fault]]
    """Yields faults that may explain a case's result. Those that need extra kernel runs require an implementation."""
    generate_probes: Callable[[Any, Implementation], Iterable[Probe]]
    list_coverage_gaps: Callable[[Any], Iterable[str]]
    measure_format_error: Callable[[Any], FormatError | None]
