"""A chart of speedups: a bar for each suite, and a dot for each case."""

import statistics
from collections.abc import Mapping
from pathlib import Path

import matplotlib
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from dsv4.bench.report import Speedups

_BAR_COLOR, _DOT_COLOR, _LABEL_COLOR = "#a8c8ec", "#174a8c", "#555555"


def save_chart(title: str, bars: Mapping[str, Speedups], path: Path) -> None:
    """`bars` is keyed by label. The same arguments give the same bytes."""
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "dsv4", "text.parse_math": False}):
        figure = Figure(figsize=(8, 1.2 + 0.45 * len(bars)), layout="constrained")
        axes = figure.subplots()
        for index, (_, speedups) in enumerate(bars.values()):
            mean = statistics.geometric_mean(speedups)
            axes.barh(index, mean, 0.62, color=_BAR_COLOR)
            heights = [index + (i * 3 % 7 - 3) / 15 for i in range(len(speedups))]
            axes.plot(speedups, heights, ".", color=_DOT_COLOR, markersize=4)
            axes.text(0.015, index, f"{mean:.2f}x", va="center", weight="bold", transform=axes.get_yaxis_transform())
        axes.set_yticks(range(len(bars)), list(bars))
        axes.axvline(1, color=_LABEL_COLOR, linewidth=1, linestyle="--")
        axes.invert_yaxis()
        axes.xaxis.set(major_locator=MaxNLocator(steps=[1, 5, 10]), major_formatter="{x:g}x")
        axes.tick_params("y", length=0, labelsize=9)
        axes.spines[["top", "right"]].set_visible(False)
        axes.set_xlabel("Bars are geometric means, and dots are cases.", color=_LABEL_COLOR)
        figure.suptitle(title)
        figure.savefig(path, format="svg", metadata={"Date": None, "Creator": None})
