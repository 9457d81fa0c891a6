"""A pytest plugin that counts outcomes. Pytest exits with 0 if all tests skip, and a script may ignore its status."""

import json
import os
from collections import Counter
from pathlib import Path
from typing import Any

# Tests that start a pytest of their own must not be counted twice.
_outcomes_path = os.environ.pop("DSV4_FIRE_OUTCOMES", None)
os.environ["PYTEST_PLUGINS"] = ",".join(
    name for name in os.environ.get("PYTEST_PLUGINS", "").split(",") if name not in ("", __name__)
)
_outcome_counts: Counter[str] = Counter()


def pytest_runtest_logreport(report: Any) -> None:
    if report.when == "call" or not report.passed:
        _outcome_counts[report.outcome] += 1


def pytest_unconfigure() -> None:
    if _outcomes_path:
        Path(_outcomes_path).write_text(json.dumps(_outcome_counts))


def pytest_collectreport(report: Any) -> None:
    if not report.passed:
        _outcome_counts[report.outcome] += 1
