"""Tables and a chart from the results of `dsv4 bench serve`."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from rich import box
from rich.table import Table

from dsv4.bench.serve.agreement import CONTROL, NOISE_FACTOR, Comparison, compare_logprobs, compute_noise
from dsv4.bench.serve.breakdown import GROUPS, sum_by_group

_COLORS = ("#d1495b", "#edae49", "#66a182", "#00798c", "#30638e", "#8d6a9f", "#b0b0b0")


@dataclass
class Results:
    """The fields of the JSON file."""

    model: str
    versions: dict[str, str]
    arguments: dict[str, Any]
    engines: dict[str, dict[str, Any]]
    """What `launch.run_engine` returned for each setting of the plugin. "off" is first."""
    engine_errors: list[str]
    """If the engine with the opt-in features fails, the other two are still reported."""

    @property
    def plugin_settings(self) -> list[str]:
        return [setting for setting in self.engines if setting != "off"]

    @property
    def cases(self) -> list[str]:
        return list(self.engines["off"]["step_ms"])

    def compare_with_stock(self, setting: str) -> dict[str, Comparison]:
        return compare_logprobs(self.engines["off"]["logprobs"], self.engines[setting]["logprobs"])

    def list_failures(self) -> list[str]:
        """Return each disagreement, and each reason why an agreement would mean nothing."""
        if not any(self.engines[setting]["served"] for setting in self.plugin_settings):
            return [*self.engine_errors, "the plugin served no attention, so there is nothing to compare"]
        failures = [*self.engine_errors]
        for setting in self.plugin_settings:
            for schedule, comparison in self.compare_with_stock(setting).items():
                if schedule == CONTROL and comparison.agrees:
                    failures.append(f"with the plugin {setting}, the comparison missed an injected {CONTROL} error")
                elif schedule != CONTROL and not comparison.agrees:
                    failures.append(f"with the plugin {setting}, the {schedule} logprobs disagree with stock vLLM's")
        return failures

    def compute_summary(self) -> dict[str, Any]:
        """Return what the tables show, for readers of the JSON file."""
        return {
            "failures": self.list_failures(),
            "agreement": {
                setting: {name: comparison._asdict() for name, comparison in self.compare_with_stock(setting).items()}
                for setting in self.plugin_settings
            },
            "group_us": {
                setting: {case: sum_by_group(times) for case, times in engine["kernel_us"].items()}
                for setting, engine in self.engines.items()
            },
        }


def _create_table(*columns: str, text_column_count: int = 1) -> Table:
    table = Table(box=box.MARKDOWN)
    for index, column in enumerate(columns):
        table.add_column(column, justify="left" if index < text_column_count else "right")
    return table


def format_report(results: Results) -> Iterator[str | Table]:
    versions = ", ".join(f"{name} {version}" for name, version in results.versions.items())
    yield f"{results.model} on {results.engines['off']['gpu']}, with {versions}"
    for setting in results.plugin_settings:
        engine = results.engines[setting]
        replays = " and ".join(f"{count} {kind}" for kind, count in engine["graph_replays"].items())
        yield from (f"\nPlugin {setting}:", *(f"  {line}" for line in engine["plugin_log"]))
        yield f"  The comparison ran {replays} graph replays, and hit {engine['cached_tokens']} cached prompt tokens."
    noise = compute_noise(results.engines["off"]["logprobs"])
    yield f"\nAbsolute differences from stock vLLM in the logprobs of forced tokens. The limit is {NOISE_FACTOR} times"
    yield f"{noise:.4f}, the mean difference between stock vLLM's own batchings. The injected {CONTROL} must exceed it."
    yield _tabulate_agreement(results)
    if results.cases:
        yield from ("Milliseconds for a decode step, or to a prompt's first token.", _tabulate_times(results))
        yield from ("Milliseconds for which the GPU is busy, and each group's share.", _tabulate_groups(results))


def _tabulate_agreement(results: Results) -> Table:
    table = _create_table("Plugin", "Schedule", "Mean", "Max", "Limit", "Agrees", text_column_count=2)
    for setting in results.plugin_settings:
        for schedule, comparison in results.compare_with_stock(setting).items():
            table.add_row(setting, schedule, *(f"{x:.4f}" for x in comparison), "yes" if comparison.agrees else "no")
    return table


def _tabulate_times(results: Results) -> Table:
    settings = results.plugin_settings
    speedup_columns = (f"Speedup, {setting}" for setting in settings)
    table = _create_table("Case", *(f"Plugin {setting}" for setting in results.engines), *speedup_columns)
    for case in results.cases:
        times = {setting: engine["step_ms"][case] for setting, engine in results.engines.items()}
        speedups = (f"{times['off'] / times[setting]:.2f}x" for setting in settings)
        table.add_row(case, *(f"{time:.2f}" for time in times.values()), *speedups)
    return table


def _iterate_group_times(results: Results) -> Iterator[tuple[str, str, dict[str, float]]]:
    for case in results.cases:
        for setting, engine in results.engines.items():
            yield case, setting, sum_by_group(engine["kernel_us"][case])


def _tabulate_groups(results: Results) -> Table:
    table = _create_table("Case", "Plugin", "Busy", *GROUPS, text_column_count=2)
    for case, setting, times in _iterate_group_times(results):
        busy_us = sum(times.values())
        shares = (f"{time / busy_us:.0%}" if busy_us else "" for time in times.values())
        table.add_row(case, setting, f"{busy_us / 1e3:.2f}", *shares)
    return table


def save_chart(results: Results, path: Path) -> None:
    """Draw each step as a bar of its groups' GPU time, relative to the GPU time of stock vLLM's step."""
    import matplotlib
    from matplotlib.figure import Figure
    from matplotlib.ticker import PercentFormatter

    rows, setting_count = list(_iterate_group_times(results)), len(results.engines)
    stock_us = {case: sum(times.values()) or 1 for case, setting, times in rows if setting == "off"}
    positions = [index + 0.6 * (index // setting_count) for index in range(len(rows))]
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "dsv4", "text.parse_math": False}):
        figure = Figure(figsize=(8.5, 1.3 + 0.27 * len(rows)), layout="constrained")
        axes, ends = figure.subplots(), [0.0] * len(rows)
        for group, color in zip(GROUPS, _COLORS, strict=True):
            widths = [times[group] / stock_us[case] for case, _, times in rows]
            bars = axes.barh(positions, widths, 0.9, ends, color=color, label=group)
            ends = [end + width for end, width in zip(ends, widths, strict=True)]
        step_times = [f"{results.engines[setting]['step_ms'][case]:.2f} ms" for case, setting, _ in rows]
        axes.bar_label(bars, step_times, padding=4, fontsize=8)
        axes.set_yticks(positions, [f"{case}, {setting}" for case, setting, _ in rows], fontsize=9)
        axes.set(xlim=(0, 1.15 * max(ends)), ylim=(positions[-1] + 0.8, -0.8))
        axes.set_xlabel("GPU time, relative to stock vLLM's. Labels are wall times.")
        axes.xaxis.set_major_formatter(PercentFormatter(1))
        axes.spines[["top", "right"]].set_visible(False)
        figure.legend(loc="outside lower center", ncols=len(GROUPS), frameon=False, fontsize=9, columnspacing=1)
        figure.suptitle(f"{results.model}\nwith the dsv4 plugin off and on, on {results.engines['off']['gpu']}")
        figure.savefig(path, format="svg", metadata={"Date": None, "Creator": None})
