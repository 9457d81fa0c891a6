"""`dsv4 check`."""

import pytest
import torch
from typer.testing import CliRunner

import dsv4
from dsv4 import registry
from dsv4.cli import app
from dsv4.runtime.self_test import CaseResult


def run_command(*arguments):
    return CliRunner().invoke(app, list(map(str, arguments)))


@pytest.mark.parametrize("name", registry.OPERATIONS)
def test_every_operation_has_self_test_cases_and_a_reference(name):
    operation = registry.OPERATIONS[name]
    assert operation.self_test_cases
    assert operation.reference is getattr(dsv4.reference, name) and name in dsv4.__all__


@pytest.mark.parametrize(
    "operations",
    [
        ["merge_attention", "rope_and_insert", "quantize_activation_nvfp4", "AttentionBlock"],
        pytest.param([], marks=pytest.mark.full),
    ],
)
def test_checks_pass(operations):
    result = run_command("check", *operations)
    assert result.exit_code == 0 and "checks passed" in result.output, result.output


def test_a_failed_check_does_not_stop_the_others(monkeypatch):
    def raise_check_error(device):
        raise dsv4.KernelCheckError("self-test failed")

    checks = {"raises": raise_check_error, "doubled": lambda device: CaseResult(2 * torch.ones(3), torch.ones(3))}
    monkeypatch.setitem(
        registry.OPERATIONS, "attention", registry.OPERATIONS["attention"]._replace(self_test_cases=checks)
    )
    result = run_command("check", "attention", "rope_and_insert")
    assert result.exit_code == 1 and "FAIL raises: self-test failed" in result.output and "2 of 3" in result.output
