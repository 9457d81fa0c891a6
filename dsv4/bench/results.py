"""Benchmark results, and the JSON file that holds them."""

import dataclasses
import json
import math
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

INTERLEAVED, BACK_TO_BACK = "interleaved", "back-to-back"


@dataclass(frozen=True)
class Row:
    """One case. Times are in microseconds, all from one process on one GPU."""

    case: dict[str, Any]
    dsv4_us: float
    baseline_us: dict[str, float]
    roofline_us: float
    extra: dict[str, float] = field(default_factory=dict)
    """Further measurements, by column title."""
    secondary_us: dict[str, float] = field(default_factory=dict)
    """Baselines that do not count toward `speedup`."""
    failures: dict[str, str] = field(default_factory=dict)
    """The error of each installed baseline that could not be timed."""

    @property
    def speedup(self) -> float | None:
        """Over the fastest baseline."""
        return min(self.baseline_us.values()) / self.dsv4_us if self.baseline_us else None


@dataclass(frozen=True)
class Results:
    gpu: str
    method: str
    environment: dict[str, Any]
    """The torch version, and the fields of `Roofline`."""
    suites: dict[str, list[Row]] = field(default_factory=dict)
    errors: dict[str, str] = field(default_factory=dict)
    """Why a suite ended before its last case."""

    def save_json(self, path: Path) -> None:
        suites = {
            name: [dataclasses.asdict(row) | {"speedup": row.speedup} for row in rows]
            for name, rows in self.suites.items()
        }
        path.write_text(json.dumps(vars(self) | {"suites": suites}, indent=1))

    @classmethod
    def load_json(cls, path: Path) -> "Results":
        try:
            saved = json.loads(path.read_bytes())
            if "method" not in saved:
                saved = _convert_0_2_0(saved)
            suites = {name: [_parse_row(row) for row in rows] for name, rows in saved["suites"].items()}
            return cls(
                str(saved["gpu"]), str(saved["method"]), dict(saved["environment"]), suites, dict(saved["errors"])
            )
        except (ValueError, LookupError, TypeError, AttributeError) as error:
            raise ValueError(f"{path} is not what `dsv4 bench --json` writes: {error!r}") from error

    def merge_with(self, later: "Results") -> "Results":
        """A suite that both hold is taken from `later`."""
        if self.gpu != later.gpu:
            raise ValueError(f"the results are from different GPUs: {self.gpu} and {later.gpu}")
        if self.method != later.method:
            raise ValueError(f"the results are from different timing methods: {self.method} and {later.method}")
        errors = {name: error for name, error in self.errors.items() if name not in later.suites} | later.errors
        return dataclasses.replace(self, suites=self.suites | later.suites, errors=errors)


def _convert_0_2_0(saved: dict[str, Any]) -> dict[str, Any]:
    suites = {
        name: [row | {"baseline_us": row["peer_us"], "roofline_us": row["floor_us"]} for row in rows]
        for name, rows in saved["suites"].items()
    }
    environment = {key: value for key, value in saved.items() if key not in ("card", "suites")}
    return {"gpu": saved["card"], "method": BACK_TO_BACK, "environment": environment, "suites": suites, "errors": {}}


def _parse_row(saved: dict[str, Any]) -> Row:
    row = Row(
        dict(saved["case"]),
        saved["dsv4_us"],
        dict(saved["baseline_us"]),
        float(saved["roofline_us"]),
        {title: float(value) for title, value in saved.get("extra", {}).items()},
        dict(saved.get("secondary_us", {})),
        dict(saved.get("failures", {})),
    )
    times_us = row.dsv4_us, *row.baseline_us.values(), *row.secondary_us.values()
    if not all(isinstance(time_us, int | float) and 0 < time_us < math.inf for time_us in times_us):
        raise ValueError(f"{row.case} has a time that is not a positive number")
    return row
