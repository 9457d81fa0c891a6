import sys

import pytest
import torch

import dsv4
from dsv4.runtime import isolation

GPU = torch.device("cuda", 0)


@pytest.mark.parametrize(
    ("script", "message"),
    [
        ("import os; os.abort()", "failed: exit status -6"),
        ("print('an illegal instruction'); exit(1)", "failed: an illegal instruction"),
        ("import time; time.sleep(60)", "did not end in 2 s"),
    ],
)
def test_a_crash_or_hang_in_the_child_becomes_an_error(script, message, monkeypatch):
    monkeypatch.setattr(isolation, "_COMMAND", [sys.executable, "-c", script])
    monkeypatch.setattr(isolation, "TIMEOUT_SECONDS", 2)
    with pytest.raises(dsv4.KernelCheckError, match=message):
        isolation.run_isolated_self_tests([], "sm_100a", GPU)
    isolation.run_isolated_self_tests([], "sm_90a", GPU)


def test_the_child_reports_its_exception():
    with pytest.raises(dsv4.KernelCheckError, match=r"the self-tests on cuda:99 \(sm_100a\) failed: \w+Error: "):
        isolation.run_isolated_self_tests([], "sm_100a", torch.device("cuda", 99))


@pytest.mark.gpu
def test_working_kernels_pass():
    isolation.run_isolated_self_tests(dsv4.registry.list_configs("sm_90a", ["rope_and_insert"]), "sm_100a", GPU)
