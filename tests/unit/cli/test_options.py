"""`dsv4 build --arch` and `dsv4 --version`."""

from unittest import mock

from typer.testing import CliRunner

import dsv4
from dsv4 import registry
from dsv4.cli import app


def test_build_accepts_architecture_spellings(monkeypatch):
    list_configs = mock.Mock(return_value=[])
    monkeypatch.setattr(registry, "list_configs", list_configs)
    assert CliRunner().invoke(app, ["build", "--arch", "SM_100"]).exit_code == 0
    list_configs.assert_called_once_with("sm_100a", None)
    result = CliRunner().invoke(app, ["build", "--arch", "b200"])
    assert (result.exit_code, "arch is 'b200'" in result.output) == (1, True)


def test_version_option():
    result = CliRunner().invoke(app, ["--version"])
    assert (result.exit_code, result.output) == (0, f"dsv4 {dsv4.__version__}\n")
