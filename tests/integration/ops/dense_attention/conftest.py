import pytest

from tests.integration.ops.dense_attention.helpers import SM90, SM100
from tests.platforms import GPU_ARCH, Platform, list_reseeded_platforms, mark_slow


@pytest.fixture(params=[Platform()] if GPU_ARCH else [SM90, mark_slow(SM100), *list_reseeded_platforms(SM100)])
def platform(request):
    """Blackwell is in the slow tier, except for the tests that are decorated with `quick_on_all_backends`."""
    return request.param
