"""Heat maps of a result's error."""

from pathlib import Path

import torch
from matplotlib.colors import LogNorm
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from dsv4.numerics.diagnosis.comparison import Comparison
from dsv4.numerics.errors import ROW_ERROR_LIMIT

_COLOR_RANGE = 100.0
_MAX_CELLS = 512


def _downsample_by_max(values: torch.Tensor) -> torch.Tensor:
    """Use max pooling, since image resampling would average out a single incorrect row."""
    size = [min(length, _MAX_CELLS) for length in values.shape]
    values = values.nan_to_num(_COLOR_RANGE).clamp(1 / _COLOR_RANGE, _COLOR_RANGE).float().cpu()
    return torch.nn.functional.adaptive_max_pool2d(values[None], (size[0], size[1]))[0]


def save_heat_map(comparison: Comparison, path: Path) -> None:
    out, expected = comparison.result.out.double(), comparison.case.expected.out
    absolute_error = (out - expected).abs()
    element_ratios = (absolute_error / expected.square().mean(-1, keepdim=True).sqrt() / ROW_ERROR_LIMIT).where(
        absolute_error != 0, 0
    )
    if out.ndim == 2:
        panels = [("Each element", "token", "output", element_ratios)]
    else:
        token = int(comparison.find_worst_tokens(1))
        panels = [
            ("Each row: output or LSE, whichever is worse", "token", "head", comparison.error_to_tolerance),
            (f"Each element of token {token}", "head", "channel (RoPE from 448)", element_ratios[token]),
        ]
    figure = Figure(figsize=(6.5 * len(panels), 4.5), layout="constrained")
    all_axes = figure.subplots(1, len(panels), squeeze=False)[0]
    for axes, (title, y_label, x_label, values) in zip(all_axes, panels, strict=True):
        extent = (-0.5, values.shape[1] - 0.5, values.shape[0] - 0.5, -0.5)
        norm = LogNorm(1 / _COLOR_RANGE, _COLOR_RANGE)
        image = axes.imshow(
            _downsample_by_max(values).numpy(), "RdBu_r", norm, aspect="auto", interpolation="nearest", extent=extent
        )
        axes.set(title=title, ylabel=y_label, xlabel=x_label)
        for axis in (axes.xaxis, axes.yaxis):
            axis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    figure.colorbar(image, ax=all_axes, label="error / limit (NaN at the top)")
    figure.suptitle(str(comparison.case), parse_math=False)
    figure.savefig(path, dpi=130)
