"""`dsv4 bench serve` without vLLM: its comparison, its breakdown and its command line."""

import json
import math
from xml.etree import ElementTree

import pytest
from typer.testing import CliRunner

from dsv4.bench.serve import agreement, launch
from dsv4.bench.serve.breakdown import KernelEvent, attribute_gpu_time
from dsv4.cli import app, serve


def test_gpu_time_is_counted_once():
    events = [
        KernelEvent(0, 10_000, 1, "first"),
        KernelEvent(4_000, 14_000, 1, "started early by PDL"),
        KernelEvent(8_000, 12_000, 2, "concurrent"),
        KernelEvent(20_000, 21_000, 1, "first"),
    ]
    assert attribute_gpu_time(events) == {"first": 10, "started early by PDL": 3, "concurrent": 2}


def make_engine_result(offsets, step_ms, plugin_log=()):
    return {
        "gpu": "Test GPU",
        "served": {"decode": None} if agreement.CONTROL in offsets else {},
        "logprobs": {schedule: [[-1 - offset, -2 - offset]] for schedule, offset in offsets.items()},
        "cached_tokens": 256,
        "graph_replays": {"full": 2, "piecewise": 1},
        "step_ms": {"decode 1 x 1K": step_ms},
        "kernel_us": {"decode 1 x 1K": {"mhc_post": 1000.0, "sparse_attention": 1000 * (step_ms - 1)}},
        "plugin_log": list(plugin_log),
    }


STOCK_OFFSETS = {"sequential": 0, "staggered": 0.125, "batched": 0.375, "cached": 0}
"""The pairs of batchings differ by 0.25 on average, so the limit is 0.5."""
PLUGIN_OFFSETS = STOCK_OFFSETS | {"cached": 0.5, agreement.CONTROL: 2}


@pytest.fixture
def run_command(monkeypatch, tmp_path):
    """Runs the command on engines that give `plugin_offsets`. `run_command.calls` has their arguments by setting."""
    monkeypatch.setattr(serve, "_check_environment", lambda: None)
    monkeypatch.setattr(serve, "version", lambda _: "1")
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    monkeypatch.chdir(tmp_path)

    def run(*words, plugin_offsets=PLUGIN_OFFSETS, plugin_log=(), failing_setting=None):
        def run_engine(setting, arguments, *_):
            if setting == failing_setting:
                raise launch.EngineError("an illegal instruction")
            run.calls[setting] = arguments
            is_stock = setting == "off"
            return make_engine_result(STOCK_OFFSETS if is_stock else plugin_offsets, 4 if is_stock else 2, plugin_log)

        run.calls = {}
        monkeypatch.setattr(launch, "run_engine", run_engine)
        return CliRunner().invoke(app, ["bench", "serve", *words])

    return run


def test_agreement_gives_tables_json_and_a_chart(run_command, tmp_path):
    result = run_command("--json", "serve.json", "--plot", "serve.svg", "--mtp", "2", "--engine-args", '{"seed": 7}')
    assert result.exit_code == 0, result.output
    assert list(run_command.calls) == ["off", "on"] and run_command.calls["on"]["seed"] == 7
    assert run_command.calls["on"]["speculative_config"]["num_speculative_tokens"] == 2
    assert "2.00x" in result.stdout and "75%" in result.stdout
    saved = json.loads((tmp_path / "serve.json").read_text())
    assert saved["failures"] == [] and saved["agreement"]["on"]["cached"]["limit"] == 0.5
    assert saved["group_us"]["off"]["decode 1 x 1K"]["attention"] == 3000
    assert "mHC" in "".join(ElementTree.parse(tmp_path / "serve.svg").getroot().itertext())
    assert run_command("--from", "serve.json").stdout == result.stdout


@pytest.mark.parametrize(
    ("plugin_offsets", "message"),
    [
        (PLUGIN_OFFSETS | {"cached": 0.51}, "the cached logprobs disagree"),
        (PLUGIN_OFFSETS | {"batched": math.nan}, "the batched logprobs disagree"),
        (PLUGIN_OFFSETS | {agreement.CONTROL: 0.4}, "missed an injected off-by-one"),
        (STOCK_OFFSETS, "the plugin served no attention"),
    ],
)
def test_a_failed_or_meaningless_comparison_exits_with_1(plugin_offsets, message, run_command, tmp_path):
    result = run_command("--json", "serve.json", plugin_offsets=plugin_offsets)
    assert result.exit_code == 1 and message in result.stderr
    assert message in json.loads((tmp_path / "serve.json").read_text())["failures"][0]


def test_opt_in_features_get_a_third_engine(run_command):
    assert run_command(plugin_log=["dsv4 leaves prefill to vLLM. DSV4_VLLM_ENABLE=prefill turns it on."]).exit_code == 0
    assert list(run_command.calls) == ["off", "on", "all"]


def test_a_failure_of_the_third_engine_keeps_the_other_results(run_command, tmp_path):
    result = run_command("--json", "serve.json", plugin_log=["DSV4_VLLM_ENABLE=prefill"], failing_setting="all")
    assert result.exit_code == 1 and "2.00x" in result.stdout and "an illegal instruction" in result.stderr
    assert list(json.loads((tmp_path / "serve.json").read_text())["engines"]) == ["off", "on"]


def test_a_checkpoint_is_loaded_and_not_generated(run_command, tmp_path):
    (tmp_path / "config.json").write_text("{}")
    assert run_command(str(tmp_path), "--tensor-parallel-size", "8").exit_code == 0
    arguments = run_command.calls["off"]
    assert (arguments["model"], arguments["tensor_parallel_size"]) == (str(tmp_path), 8)
    assert "load_format" not in arguments and (tmp_path / "config.json").read_text() == "{}"


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["--shape", "max"], "--shape is 'max', but must be flash or pro"),
        (["--engine-args", "[1]"], "must be a JSON object"),
        (["--engine-args", "{seed: 1}"], "must be a JSON object"),
        (["--json", "missing/serve.json"], "not a directory"),
        (["--plot", "serve.svg", "--no-timing"], "--no-timing skips"),
        (["--tensor-parallel-size", "2"], "needs MODEL_DIRECTORY"),
        ([".", "--layers", "4"], "describe a generated model"),
        (["."], "has no config.json"),
        (["--from", __file__], "is not what `dsv4 bench serve --json` writes"),
    ],
)
def test_bad_options_are_rejected_before_an_engine_starts(words, message, run_command):
    result = run_command(*words)
    assert result.exit_code == 1 and message in result.stderr and not run_command.calls


def test_a_failed_engine_shows_the_end_of_its_log(tmp_path):
    with pytest.raises(launch.EngineError, match=r"(?s)plugin off exited with status 1\. .*off\.log ends:.*Error"):
        launch.run_engine("off", {"no_such_argument": 1}, False, tmp_path)
