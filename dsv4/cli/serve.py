"""`dsv4 bench serve`"""

import dataclasses
import json
import shutil
import tempfile
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path
from typing import Annotated, Any

import torch
import typer
from rich.console import Console

from dsv4 import __version__
from dsv4.bench.serve import launch, model, report
from dsv4.cli.bench_files import check_output_paths
from dsv4.cli.terminal import console, exit_with_error, progress_console
from dsv4.integrations.vllm import VERSIONS, is_supported_version
from dsv4.integrations.vllm.features import ENABLE_VARIABLE


def _parse_engine_arguments(text: str) -> dict[str, Any]:
    try:
        arguments = json.loads(text)
    except ValueError as error:
        exit_with_error(f"--engine-args is {text!r}, but must be a JSON object: {error}")
    if not isinstance(arguments, dict):
        exit_with_error(f"--engine-args is {text!r}, but must be a JSON object")
    return arguments


def _check_environment() -> None:
    if not find_spec("vllm"):
        exit_with_error(f"this benchmark runs vLLM, which is not installed: pip install vllm=={VERSIONS[-1]}")
    if not is_supported_version(version("vllm")):
        exit_with_error(f"this is vLLM {version('vllm')}, and the plugin needs {' or '.join(VERSIONS)}")
    if not torch.cuda.device_count():
        exit_with_error("this benchmark needs a GPU, and this machine has none")


def _run_engines(title: str, arguments: dict[str, Any], is_timed: bool, work_directory: Path) -> report.Results:
    versions = {"dsv4": __version__, **{name: version(name) for name in ("vllm", "torch")}}
    results = report.Results(title, versions, arguments, {}, [])
    for setting in launch.SETTINGS:
        if setting == "all" and not any(ENABLE_VARIABLE in line for line in results.engines["on"]["plugin_log"]):
            break
        progress_console.print(f"Running vLLM with the plugin {setting}. Logs are in {work_directory}.", markup=False)
        try:
            results.engines[setting] = launch.run_engine(setting, arguments, is_timed, work_directory)
        except launch.EngineError as error:
            if setting != "all":
                exit_with_error(error)
            results.engine_errors.append(str(error))
    if not results.engine_errors:
        shutil.rmtree(work_directory)
    return results


def _load_results(path: Path) -> report.Results:
    try:
        saved = json.loads(path.read_bytes())
        results = report.Results(*(saved[field.name] for field in dataclasses.fields(report.Results)))
        list(report.format_report(results))
        results.list_failures()
    except (ValueError, LookupError, TypeError, AttributeError, ZeroDivisionError) as error:
        exit_with_error(f"{path} is not what `dsv4 bench serve --json` writes: {error!r}")
    return results


def serve(
    model_directory: Annotated[
        Path | None,
        typer.Argument(exists=True, file_okay=False, help="A DeepSeek-V4 checkpoint. By default one is generated."),
    ] = None,
    shape: Annotated[str, typer.Option(help="Generate one of eight ranks of this model: flash or pro.")] = "flash",
    layers: Annotated[int | None, typer.Option(min=4, help="The generated model's layers. By default, all.")] = None,
    mtp: Annotated[int, typer.Option(min=0, help="Speculative tokens in each step.")] = 0,
    tensor_parallel_size: Annotated[
        int | None, typer.Option(min=1, help="GPUs for MODEL_DIRECTORY. By default, all that are visible.")
    ] = None,
    engine_args: Annotated[str, typer.Option(help="More arguments of vllm.LLM, as a JSON object.")] = "{}",
    timing: Annotated[bool, typer.Option(help="Time and profile steps, besides comparing logprobs.")] = True,
    json_path: Annotated[Path | None, typer.Option("--json", dir_okay=False, help="Write the results here.")] = None,
    plot: Annotated[Path | None, typer.Option(dir_okay=False, help="Draw the breakdown into this .svg file.")] = None,
    source: Annotated[
        Path | None,
        typer.Option("--from", exists=True, dir_okay=False, help="Run nothing, but read what --json wrote."),
    ] = None,
) -> None:
    """Run vLLM with the plugin off and on: compare logprobs, and time and profile steps. Exits 1 on disagreement."""
    check_output_paths(source is not None, json_path, plot)
    if plot and not timing:
        exit_with_error("--plot draws the steps, which --no-timing skips")
    if shape not in model.SHAPES:
        exit_with_error(f"--shape is {shape!r}, but must be {' or '.join(model.SHAPES)}")
    if model_directory and (layers or shape != "flash"):
        exit_with_error("--shape and --layers describe a generated model, so they cannot be given with MODEL_DIRECTORY")
    if tensor_parallel_size and not model_directory:
        exit_with_error("--tensor-parallel-size needs MODEL_DIRECTORY: a generated model is one rank")
    if model_directory and not (model_directory / "config.json").is_file():
        exit_with_error(f"{model_directory} has no config.json")
    overrides = _parse_engine_arguments(engine_args)
    if source:
        results = _load_results(source)
    else:
        _check_environment()
        work_directory = Path(tempfile.mkdtemp(prefix="dsv4-serve-"))
        arguments = launch.create_arguments(model_directory or work_directory, mtp)
        if model_directory:
            arguments["tensor_parallel_size"] = tensor_parallel_size or torch.cuda.device_count()
            title = f"{model_directory.resolve().name}, TP{arguments['tensor_parallel_size']}"
        else:
            layers = layers or model.SHAPES[shape].layer_count
            arguments |= launch.write_generated_model(work_directory, shape, layers)
            title = f"One TP{model.TENSOR_PARALLEL_SIZE} rank of V4-{shape.title()}, {layers} layers, seeded weights"
        results = _run_engines(title + ", MTP" * (mtp > 0), arguments | overrides, timing, work_directory)
        if json_path:
            json_path.write_text(json.dumps(results.compute_summary() | dataclasses.asdict(results)))
    for part in report.format_report(results):
        (console if isinstance(part, str) else Console(width=200, markup=False)).print(part)
    if plot and not results.cases:
        exit_with_error(f"{source} has no timed steps to draw")
    if plot:
        report.save_chart(results, plot)
    if failures := results.list_failures():
        exit_with_error("; ".join(failures))
