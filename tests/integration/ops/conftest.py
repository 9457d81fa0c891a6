import pytest

from dsv4.ops.sparse_attention import api, plan
from dsv4.runtime.plan_cache import PlanCache


@pytest.fixture
def force_launch(monkeypatch):
    """Return a function that makes sparse attention use its `launch` argument for all shapes."""

    def force_launch(launch):
        monkeypatch.setattr(api, "_plans", PlanCache())
        monkeypatch.setattr(plan, "select_config", lambda *_: launch)

    return force_launch
