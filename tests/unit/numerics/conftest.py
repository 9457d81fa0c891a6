import pytest
import torch
from typer.testing import CliRunner

from dsv4.cli import app


@pytest.fixture
def bisect(tmp_path, monkeypatch):
    """Runs `dsv4 bisect` in an empty directory."""
    monkeypatch.chdir(tmp_path)
    return lambda *arguments: CliRunner().invoke(app, ["bisect", *map(str, arguments)], catch_exceptions=False)


@pytest.fixture(autouse=True)
def single_thread():
    """Diagnosis runs thousands of small operations, and each is slower with intra-op threads on a busy CPU."""
    thread_count = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(thread_count)
