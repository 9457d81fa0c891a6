"""The `device` fixture and the test tiers.

A test that takes `device` runs on the GPU, or else on an emulated sm_90a with 6 SMs. To run it on other platforms
(tests/platforms.py), parametrize `platform`. The test does not have to take that argument:

    @pytest.mark.parametrize("platform", [SM90, mark_slow(SM100._replace(sm_count=2))])
    def test_empty_rows(device): ...

For a whole module or directory, override the `platform` fixture, and never `device`:

    @pytest.fixture(params=[SM90, SM100, *list_reseeded_platforms(SM100)])
    def platform(request):
        return request.param

There are three tiers. `make test` runs the unmarked tests, which include a case of each behavior and each backend.
`make test-slow` runs those marked `slow`, and CI runs both. Only `make test-full` runs those marked `full`.
To keep only some cases of a parametrized test quick, give their parameter values. The other cases become `slow`:

    @pytest.mark.quick_case(head_count=8, num_splits=2)
    @pytest.mark.quick_case(head_count=64, platform=SM100)
"""

import pytest

from tests.platforms import GPU_ARCH, Platform, open_device

pytest.register_assert_rewrite("tests.assertions")


def is_quick_case(item):
    """Return whether `item` has all parameter values of one of its `quick_case` markers, or has no such marker."""
    cases = [marker.kwargs for marker in item.iter_markers("quick_case")]
    return not cases or any(all(item.callspec.params[name] == case[name] for name in case) for case in cases)


@pytest.hookimpl(tryfirst=True)  # Before `-m` deselects by marker.
def pytest_collection_modifyitems(items):
    if GPU_ARCH is None:
        for item in items:
            if item.get_closest_marker("gpu"):
                item.add_marker(pytest.mark.skip(reason="needs a CUDA GPU"))
            if not is_quick_case(item):
                item.add_marker(pytest.mark.slow)


def pytest_make_parametrize_id(val):
    return str(val) if isinstance(val, Platform) else None


@pytest.fixture
def platform():
    """The `Platform` that `device` opens."""
    return Platform()


@pytest.fixture
def device(platform):
    """The device to create tensors on: "cuda", or "cpu" while `platform` is emulated."""
    with open_device(platform) as device:
        yield device
