import pytest

from dsv4.ops.mla import api
from dsv4.runtime.plan_cache import PlanCache


@pytest.fixture(autouse=True)
def empty_plan_cache(monkeypatch):
    """Some tests patch the heuristics, so no plan may be reused by another test."""
    monkeypatch.setattr(api, "_plans", PlanCache())
