"""Runs one engine and writes its measurements: `python -m dsv4.bench.serve.engine SETTINGS.json RESULT.json`."""

import json
import sys
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from vllm import LLM, SamplingParams
from vllm.logger import init_logger

from dsv4.bench.serve.agreement import CONTROL, SCHEDULES
from dsv4.bench.serve.workloads import CASES, MAX_DECODED_TOKENS, Driver

logger = init_logger("vllm.dsv4.bench")


def start_engine(arguments: dict[str, Any]) -> Driver:
    llm = LLM(**arguments, worker_extension_cls="dsv4.bench.serve.worker.WorkerExtension")
    return Driver(llm.llm_engine, SamplingParams)


def _measure_each(function: Callable[[Any], Any], items: Iterable[Any]) -> dict[str, Any]:
    results = {}
    for item in items:
        logger.info("%s: %s", function.__name__, item)
        results[str(item)] = function(item)
    return results


def measure_engine(driver: Driver, is_timed: bool) -> dict[str, Any]:
    result: dict[str, Any] = driver.call_worker("describe_worker")
    driver.call_worker("count_graph_replays")
    result["logprobs"] = _measure_each(driver.collect_logprobs, SCHEDULES)
    result["cached_tokens"] = driver.cached_token_count
    result["graph_replays"] = driver.call_worker("count_graph_replays")
    max_context = driver.engine.model_config.max_model_len - MAX_DECODED_TOKENS
    cases = [case for case in CASES if is_timed and case.context_length <= max_context]
    # Every time is taken before the first profile, because the profiler slows later launches too.
    result["step_ms"] = _measure_each(driver.time_case, cases)
    result["kernel_us"] = _measure_each(driver.profile_case, cases)
    if result["served"]:
        driver.call_worker("inject_off_by_one")
        result["logprobs"][CONTROL] = driver.collect_logprobs("batched")
    return result


def main() -> None:
    settings_path, result_path = map(Path, sys.argv[1:])
    settings = json.loads(settings_path.read_text())
    result_path.write_text(json.dumps(measure_engine(start_engine(settings["arguments"]), settings["is_timed"])))


if __name__ == "__main__":
    main()
