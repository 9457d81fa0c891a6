"""`dsv4 bench`: saving, loading and reporting results."""

import json
from xml.etree import ElementTree

import pytest
import torch
from typer.testing import CliRunner

from dsv4.bench.results import Results, Row
from dsv4.bench.suites import SUITES
from dsv4.bench.timing import Roofline
from dsv4.cli import app


def run_bench(*arguments):
    return CliRunner().invoke(app, ["bench", *map(str, arguments)])


def save_results(path, gpu="H100 <$x$>", **suites):
    """Each suite is a list of baseline times, one dictionary for each case. Case i has M = 64 + i."""
    rows = {
        name: [Row({"M": 64 + index}, 2.0, times_us, 1.0) for index, times_us in enumerate(cases)]
        for name, cases in suites.items()
    }
    Results(gpu, "interleaved", {}, rows).save_json(path)
    return path


def save_0_2_0_results(path):
    row = {"case": {"M": 1}, "dsv4_us": 2.0, "peer_us": {"A": 5.0}, "floor_us": 1.5, "extra": {"dsv4 alone": 3.5}}
    environment = {"card": "H100 <$x$>", "torch": "2.11.0", "bytes_per_us": 3.02e6, "flops_per_us": 8e8}
    path.write_text(json.dumps(environment | {"suites": {"decode": [row | {"speedup": 2.5}]}}))
    return path


def parse_tables(text):
    return [[cell.strip() for cell in line.strip("|").split("|")] for line in text.splitlines() if line.startswith("|")]


def test_a_chart_from_saved_results(tmp_path):
    pytest.importorskip("matplotlib")
    first = save_results(tmp_path / "a.json", decode=[{"A": 4.0, "B": 9.0}, {"A": 16.0}], merge=[{}])
    sources = "--from", first, "--from", save_results(tmp_path / "b.json", linear=[{"C": 3.0}])
    charts = tmp_path / "one.svg", tmp_path / "two.svg"
    assert [run_bench(*sources, "--plot", chart).exit_code for chart in charts] == [0, 0]
    texts = {text.strip() for text in ElementTree.parse(charts[0]).getroot().itertext()}
    assert {"4.00x", "1.50x", "vs A, B", "Speedup over the fastest baseline (interleaved), on H100 <$x$>"} <= texts
    assert "merge" not in texts and charts[0].read_bytes() == charts[1].read_bytes()


def test_the_page_summarizes_every_case(tmp_path):
    source = save_results(tmp_path / "a.json", linear=[{"A": 8.0, "B": 9.0}, {"A": 1.0}, {"A": 4.0}], merge=[{}])
    assert run_bench("--from", source, "--markdown", tmp_path / "page.md").exit_code == 0
    page = (tmp_path / "page.md").read_text()
    assert parse_tables(page)[2:5] == [
        ["linear", "all", "A, B", "3", "1.59x", "0.50x to 4.00x"],
        ["linear", "M up to 64", "A, B", "1", "4.00x", "4.00x to 4.00x"],
        ["linear", "M above 64", "A", "2", "1.00x", "0.50x to 2.00x"],
    ]
    assert ["64", "2.0", "8.0", "9.0", "1.0", "4.00"] in parse_tables(page)
    assert "## merge" in page and r"H100 \<$x$\>" in page


def test_results_of_0_2_0_load_as_back_to_back(tmp_path):
    result = run_bench("--from", save_0_2_0_results(tmp_path / "old.json"))
    assert result.exit_code == 0 and "interleaved" not in result.output
    assert "torch 2.11.0, 3.02 TB/s, 800 TFLOP/s in BF16. Times are back-to-back" in result.output
    assert parse_tables(result.output)[2] == ["1", "2.0", "5.0", "1.5", "2.50", "3.5"]


@pytest.fixture
def mocked_gpu(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda: "H100")
    monkeypatch.setattr(Roofline, "measure_gpu", lambda: Roofline(3e6, 8e8))


@pytest.mark.parametrize("error", [RuntimeError("out of memory"), KeyboardInterrupt()])
def test_a_failure_is_reported_and_other_results_are_saved(mocked_gpu, monkeypatch, tmp_path, error):
    row = Row({"M": 1}, 2.0, {"cuBLAS": 4.0}, 1.0, failures={"Humming": "PermissionError: compiler"})

    def run_failing_suite(roofline):
        yield row
        raise error

    monkeypatch.setitem(SUITES, "linear", lambda roofline: iter([row]))
    monkeypatch.setitem(SUITES, "block", run_failing_suite)
    monkeypatch.setitem(SUITES, "merge", lambda roofline: iter([Row({"parts": 2}, 2.0, {}, 1.0)]))
    result = run_bench("linear", "block", "merge", "--json", tmp_path / "a.json")
    assert result.exit_code != 0 and "linear: Humming FAILED in 1 of 1 cases" in result.stderr
    saved = Results.load_json(tmp_path / "a.json")
    assert saved.suites["linear"] == saved.suites["block"] == [row] and list(saved.errors) == ["block"]
    assert ("merge" in saved.suites) == isinstance(error, Exception)
    assert run_bench("--from", tmp_path / "a.json", "--markdown", tmp_path / "page.md").exit_code == 0
    page = (tmp_path / "page.md").read_text()
    assert "PermissionError: compiler" in page and "block is INCOMPLETE after 1 cases" in page


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--from", "a.json", "--from", "other.json"], "different GPUs"),
        (["--from", "a.json", "--from", "old.json"], "different timing methods"),
        (["--from", "a.json", "linear"], "no suite 'linear'"),
        (["--from", "broken.json"], "is not what `dsv4 bench --json` writes"),
        (["--from", "negative.json"], "not a positive number"),
        (["--from", "a.json", "--plot", "a.json"], "must name a .svg file"),
        (["--from", "a.json", "--markdown", "a.json"], "must name a .md file"),
        (["--from", "a.json", "--json", "a.json"], "no new results"),
        (["decoed"], "there is no suite 'decoed'"),
    ],
)
def test_validation_errors(tmp_path, monkeypatch, arguments, message):
    monkeypatch.chdir(tmp_path)
    original = save_results(tmp_path / "a.json", decode=[{"A": 4.0}]).read_bytes()
    save_results(tmp_path / "other.json", "B200")
    save_results(tmp_path / "negative.json", decode=[{"A": -4.0}])
    save_0_2_0_results(tmp_path / "old.json")
    (tmp_path / "broken.json").write_text("[]")
    result = run_bench(*arguments)
    assert result.exit_code == 1 and message in result.output and (tmp_path / "a.json").read_bytes() == original
