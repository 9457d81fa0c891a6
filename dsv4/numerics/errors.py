"""Error metrics of a result relative to its float64 reference."""

from dataclasses import dataclass

import torch

ROW_ERROR_LIMIT = 8e-3
LSE_ABSOLUTE_LIMIT = 2e-3
LSE_RELATIVE_LIMIT = 1e-5


@dataclass(frozen=True)
class Errors:
    """`passed` depends on `worst_row` and the LSE. The rest is informational: a doubled output has cosine 1."""

    worst_row: float
    cosine: float
    wmape: float
    non_finite: int
    lse: float = 0.0
    lse_error_to_tolerance: float = 0.0
    """The maximum over rows of LSE error / tolerance."""

    @property
    def passed(self) -> bool:
        return self.worst_row <= ROW_ERROR_LIMIT and self.lse_error_to_tolerance <= 1

    def __str__(self) -> str:
        return (
            f"worst row {self.worst_row:.1e} (limit {ROW_ERROR_LIMIT:.0e}), LSE {self.lse:.1e}, "
            f"cosine {self.cosine:.6f}, wMAPE {self.wmape:.1e}, {self.non_finite} non-finite"
        )


def _divide_error(error: torch.Tensor, magnitude: torch.Tensor) -> torch.Tensor:
    """Return `error / magnitude`, with a zero error mapped to 0 and NaN to infinity."""
    return torch.where(error == 0, 0, error / magnitude).nan_to_num(nan=torch.inf, posinf=torch.inf)


def _get_max_or_zero(values: torch.Tensor) -> float:
    return values.max().item() if values.numel() else 0.0


def compute_row_errors(out: torch.Tensor, expected: torch.Tensor) -> torch.Tensor:
    """Return the relative L2 error |out - expected| / |expected| along the last dimension."""
    return _divide_error((out.double() - expected.double()).norm(dim=-1), expected.double().norm(dim=-1))


def _compute_lse_errors(lse: torch.Tensor, expected: torch.Tensor) -> torch.Tensor:
    return torch.where(lse == expected, 0, lse.double() - expected).abs()


def compute_lse_error_to_tolerance(lse: torch.Tensor, expected: torch.Tensor) -> torch.Tensor:
    """Return each row's LSE error divided by its tolerance."""
    return _divide_error(_compute_lse_errors(lse, expected), LSE_ABSOLUTE_LIMIT + LSE_RELATIVE_LIMIT * expected.abs())


def measure(
    out: torch.Tensor,
    expected: torch.Tensor,
    lse: torch.Tensor | None = None,
    expected_lse: torch.Tensor | None = None,
) -> Errors:
    """Compare rows along the last dimension, and their LSEs if given."""
    if out.shape != expected.shape:
        raise ValueError(f"out has shape {tuple(out.shape)}, but the reference has {tuple(expected.shape)}")
    flat_out, flat_expected = out.double().flatten(), expected.double().flatten()
    lse_error = lse_error_to_tolerance = 0.0
    if lse is not None and expected_lse is not None:
        lse_error = _get_max_or_zero(_compute_lse_errors(lse, expected_lse).nan_to_num(nan=torch.inf, posinf=torch.inf))
        lse_error_to_tolerance = _get_max_or_zero(compute_lse_error_to_tolerance(lse, expected_lse))
    return Errors(
        worst_row=_get_max_or_zero(compute_row_errors(out, expected)),
        cosine=1.0
        if torch.equal(flat_out, flat_expected)
        else (flat_out @ flat_expected / (flat_out.norm() * flat_expected.norm())).item(),
        wmape=_divide_error((flat_out - flat_expected).abs().sum(), flat_expected.abs().sum()).item(),
        non_finite=int((~flat_out.isfinite()).sum()),
        lse=lse_error,
        lse_error_to_tolerance=lse_error_to_tolerance,
    )
