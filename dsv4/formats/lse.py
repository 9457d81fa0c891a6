"""Other libraries' LSE conventions. dsv4's is natural log, without the sink, and -inf for a row with no keys."""

import math
from dataclasses import dataclass

import torch


@dataclass(frozen=True)
class LseConvention:
    """How another library reports an LSE. Heads are the last dimension here: transpose an [H, T] LSE first."""

    base: float = math.e
    empty: float = -math.inf
    """The LSE of a row with no keys: -inf or +inf."""
    includes_sink: bool = False

    def __post_init__(self) -> None:
        if not 1 < self.base < math.inf:
            raise ValueError(f"base is {self.base}, but must be a finite number above 1")
        if not math.isinf(self.empty):
            raise ValueError(f"empty is {self.empty}, but must be -inf or +inf")

    def to_dsv4(self, lse: torch.Tensor, sink: torch.Tensor | None = None) -> torch.Tensor:
        """Removing a sink loses precision to cancellation: all of it once the sink is 16 above the keys' LSE."""
        natural_lse = (lse.double() * math.log(self.base)).masked_fill(lse.isinf(), -math.inf)
        if self.includes_sink:
            sink_log_prob = self._validate_sink(sink) - natural_lse
            has_only_sink = lse.isinf() | (lse <= (self._validate_sink(sink) / math.log(self.base)).to(lse.dtype))
            natural_lse = (natural_lse + sink_log_prob.expm1().neg().log()).masked_fill(has_only_sink, -math.inf)
        return natural_lse.float()

    def from_dsv4(self, lse: torch.Tensor, sink: torch.Tensor | None = None) -> torch.Tensor:
        natural_lse = lse.double().logaddexp(self._validate_sink(sink)) if self.includes_sink else lse.double()
        return (natural_lse / math.log(self.base)).masked_fill(natural_lse == -math.inf, self.empty).float()

    @staticmethod
    def _validate_sink(sink: torch.Tensor | None) -> torch.Tensor:
        if sink is None:
            raise ValueError("sink is None, but this convention includes the sink, so it must be given")
        return sink.double()


def remove_sink(out: torch.Tensor, lse: torch.Tensor, sink: torch.Tensor) -> torch.Tensor:
    """Rescale `out` to its value without `sink`, so that it can be merged. `lse` is in dsv4's convention."""
    factor = 1 + (sink.double() - lse).exp()
    return (out * factor[..., None]).masked_fill(lse.isinf()[..., None] | (out == 0), 0).to(out.dtype)
