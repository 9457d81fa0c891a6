"""Starts an engine process for each setting of the plugin."""

import json
import os
import subprocess
import sys
from pathlib import Path
from typing import Any

from dsv4.bench.serve import model
from dsv4.bench.serve.workloads import CASES, CHUNK_TOKENS
from dsv4.integrations.vllm.features import DISABLE_VARIABLE, ENABLE_VARIABLE

SETTINGS = {"off": {DISABLE_VARIABLE: "all"}, "on": {}, "all": {ENABLE_VARIABLE: "all"}}
"""The environment of each engine: stock vLLM, the plugin as this environment has it, and with every opt-in feature."""
_ENVIRONMENT = {"VLLM_ENABLE_V1_MULTIPROCESSING": "0", "VLLM_NO_USAGE_STATS": "1"}
_LOG_TAIL_LINES = 30


class EngineError(RuntimeError):
    """An engine process failed."""


def create_arguments(model_directory: Path, draft_token_count: int) -> dict[str, Any]:
    """Return the arguments of `vllm.LLM`. Only the CUDA graphs that the workloads need are captured."""
    batch_sizes = sorted({4, 8, *(case.batch_size for case in CASES)})
    arguments = {
        "model": str(model_directory),
        "skip_tokenizer_init": True,
        "kv_cache_dtype": "fp8",
        "block_size": 256,
        "max_num_seqs": batch_sizes[-1],
        "max_num_batched_tokens": CHUNK_TOKENS,
        "enable_prefix_caching": True,
        "enable_trace_replay": True,
        "compilation_config": {
            "decode_cudagraph_capture_request_sizes": batch_sizes,
            "prefill_cudagraph_capture_token_sizes": [16, 256],
        },
    }
    if draft_token_count:
        arguments["speculative_config"] = {"method": "mtp", "num_speculative_tokens": draft_token_count}
    return arguments


def write_generated_model(directory: Path, name: str, layer_count: int) -> dict[str, Any]:
    """Write the model's config.json, and return the engine arguments that seed its weights."""
    (directory / "config.json").write_text(json.dumps(model.create_config(name, layer_count)))
    return {"load_format": model.LOAD_FORMAT}


def run_engine(setting: str, arguments: dict[str, Any], is_timed: bool, work_directory: Path) -> dict[str, Any]:
    """Return what `engine.measure_engine` measures with the plugin in `setting`."""
    settings_path, result_path, log_path = (work_directory / f"{setting}.{suffix}" for suffix in ("in", "out", "log"))
    settings_path.write_text(json.dumps({"arguments": arguments, "is_timed": is_timed}))
    with log_path.open("w") as log:
        command = [sys.executable, "-m", "dsv4.bench.serve.engine", str(settings_path), str(result_path)]
        environment = os.environ | _ENVIRONMENT | SETTINGS[setting]
        status = subprocess.run(command, env=environment, stdout=log, stderr=log).returncode
    lines = log_path.read_text(errors="replace").splitlines()
    if status:
        tail = "\n".join(lines[-_LOG_TAIL_LINES:])
        raise EngineError(f"the engine with the plugin {setting} exited with status {status}. {log_path} ends:\n{tail}")
    plugin_log = (
        line[line.index(" dsv4 ") + 1 :] for line in lines if " dsv4 serves " in line or " dsv4 leaves " in line
    )
    return {**json.loads(result_path.read_text()), "plugin_log": list(dict.fromkeys(plugin_log))}
