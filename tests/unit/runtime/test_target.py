"""Architecture names and the support query."""

import pytest

import dsv4
from dsv4 import registry
from dsv4.emulator import emulate


def test_support_query():
    assert dsv4.supports("sm_90a") and dsv4.supports("sm_90") and dsv4.supports((9, 0))
    assert not dsv4.supports((7, 5))
    with pytest.raises(dsv4.UnsupportedGpuError, match=r"no kernels for sm_75; use one of .*sm_90a"):
        registry.list_configs("sm_75")
    with pytest.raises(ValueError, match="operation is 'conv'"):
        dsv4.supports((9, 0), "conv")


@pytest.mark.parametrize("spelling", ["sm_90a", "sm_90", "SM_90A", "sm90", "90", "90a", "9.0", " sm_90a\n", 90])
def test_architecture_spellings(spelling):
    with emulate(spelling) as emulation:
        assert emulation.target.arch == "sm_90a"
