"""The requests that an engine is given: forced tokens to compare logprobs, and the steps to time."""

import itertools
import statistics
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy

CHUNK_TOKENS = 8192
PROMPT_LENGTHS = (1, 3, 14, 60, 120, 250, 500, 1000, 2040, 4090, 9000)
"""As they decode, these cross the boundaries of the window, of pages, of HCA entries and of the indexer's top-k."""
FORCED_TOKEN_COUNT = 32
MAX_DECODED_TOKENS = 2048
_TIMED_STEPS, _PROFILED_STEPS, _REPEATS = 20, 4, 5


class Case(NamedTuple):
    phase: str
    batch_size: int
    context_length: int

    def __str__(self) -> str:
        length = f"{self.context_length // 1024}K" if self.context_length >= 1024 else str(self.context_length)
        return f"decode {self.batch_size} x {length}" if self.phase == "decode" else f"prefill {length}"


CASES = (
    *(Case("prefill", 1, length) for length in (256, 8192, 131072)),
    *(Case("decode", batch_size, 1024) for batch_size in (1, 16, 64)),
    *(Case("decode", batch_size, length) for batch_size, length in ((1, 131072), (16, 32768), (64, 8192))),
)

Logprobs = list[list[float]]
"""Of each forced token after each prompt."""


class Driver:
    """Steps an `LLMEngine`. `create_parameters` is vLLM's `SamplingParams`."""

    def __init__(self, engine: Any, create_parameters: Callable[..., Any]) -> None:
        self.engine, self._create_parameters = engine, create_parameters
        self._request_ids = map(str, itertools.count())
        self._prefill_seeds = itertools.count(1 << 20)
        self.cached_token_count = 0
        """Prompt tokens that the last `collect_logprobs` found in the prefix cache."""

    def call_worker(self, method: str) -> Any:
        """Call a method of `WorkerExtension` on every rank, and return the first rank's result."""
        return self.engine.collective_rpc(f"dsv4_{method}")[0]

    def _draw_tokens(self, count: int, *seed: int) -> list[int]:
        vocabulary_size = self.engine.model_config.get_vocab_size()
        # Real vocabularies have special tokens at both ends.
        tokens = numpy.random.default_rng([count, *seed]).integers(16, vocabulary_size * 15 // 16, count)
        return list(tokens.tolist())

    def _add_request(self, prompt: list[int], max_tokens: int, **options: Any) -> str:
        request_id = next(self._request_ids)
        parameters = self._create_parameters(
            max_tokens=max_tokens, temperature=0, ignore_eos=True, detokenize=False, **options
        )
        self.engine.add_request(request_id, {"prompt_token_ids": prompt}, parameters)
        return request_id

    def _run_steps(self, step_count: int) -> list[Any]:
        return [output for _ in range(step_count) for output in self.engine.step()]

    def _run_until_idle(self) -> list[Any]:
        outputs = []
        while self.engine.has_unfinished_requests():
            outputs += self.engine.step()
        return outputs

    def collect_logprobs(self, schedule: str) -> Logprobs:
        """Decode the same forced tokens after each prompt, on one of these schedules:

        sequential  one request at a time
        staggered   a request every third step, so that prefill and decode share steps; two more are aborted
        batched     all at once, in more than one prefill chunk
        cached      all at once, with the prefix cache as the last call left it
        """
        if schedule != "cached":
            self._reset_prefix_cache()
        outputs, forced_tokens = [], {}
        for index, length in enumerate(PROMPT_LENGTHS):
            tokens = self._draw_tokens(FORCED_TOKEN_COUNT, length)
            request_id = self._add_request(
                self._draw_tokens(length), len(tokens), trace_decode_token_ids=tokens, logprobs=0
            )
            forced_tokens[request_id] = tokens
            if schedule == "sequential":
                outputs += self._run_until_idle()
            elif schedule == "staggered":
                outputs += self._run_steps(3)
                if index == len(PROMPT_LENGTHS) // 2:
                    outputs += self._run_aborted_requests()
        finished = {output.request_id: output for output in outputs + self._run_until_idle() if output.finished}
        self.cached_token_count = sum(finished[request_id].num_cached_tokens for request_id in forced_tokens)
        return [
            [
                entry[token].logprob
                for token, entry in zip(tokens, finished[request_id].outputs[0].logprobs, strict=True)
            ]
            for request_id, tokens in forced_tokens.items()
        ]

    def _reset_prefix_cache(self) -> None:
        self._run_steps(2)  # With asynchronous scheduling, finished requests hold their blocks for another step.
        if not self.engine.reset_prefix_cache():
            raise RuntimeError("vLLM could not reset its prefix cache")

    def _run_aborted_requests(self) -> list[Any]:
        """Abort one request as it decodes and one between its prefill chunks. Later requests reuse their pages."""
        request_ids = [self._add_request(self._draw_tokens(length), 100) for length in (300, 5 * CHUNK_TOKENS)]
        outputs = self._run_steps(3)
        self.engine.abort_request(request_ids)
        return outputs

    def time_case(self, case: Case) -> float:
        """Return the median milliseconds of a decode step, or of a prompt's time to its first token."""
        if case.phase == "prefill":
            repeats = 2 if case.context_length > CHUNK_TOKENS else 3 * _REPEATS
            times = [_time_call(self._prepare_prefill(case)) for _ in range(repeats)]
            return statistics.median_low(times)
        request_ids = self._start_decode(case)
        times = [_time_call(lambda: self._run_steps(_TIMED_STEPS)) / _TIMED_STEPS for _ in range(_REPEATS)]
        self._abort_requests(request_ids)
        return statistics.median(times)

    def profile_case(self, case: Case) -> dict[str, float]:
        """Return each kernel's GPU microseconds in a decode step, or in a whole prompt."""
        if case.phase == "prefill":
            return self._profile_call(self._prepare_prefill(case))
        request_ids = self._start_decode(case)
        times = self._profile_call(lambda: self._run_steps(_PROFILED_STEPS))
        self._abort_requests(request_ids)
        return {name: time / _PROFILED_STEPS for name, time in times.items()}

    def _profile_call(self, function: Callable[[], object]) -> dict[str, float]:
        self.call_worker("start_profile")
        function()
        return dict(self.call_worker("stop_profile"))

    def _prepare_prefill(self, case: Case) -> Callable[[], object]:
        """Each prompt is new, so none of it is in the prefix cache."""
        self._add_request(self._draw_tokens(case.context_length, next(self._prefill_seeds)), 1)
        return self._run_until_idle

    def _start_decode(self, case: Case) -> list[str]:
        """Return once every request decodes. A case's prompts are fixed, so its profile reuses the prefix cache."""
        prompts = (self._draw_tokens(case.context_length, case.batch_size, index) for index in range(case.batch_size))
        request_ids = [self._add_request(prompt, MAX_DECODED_TOKENS) for prompt in prompts]
        while len(outputs := self.engine.step()) < case.batch_size:
            if any(output.finished for output in outputs):
                raise RuntimeError(f"the KV cache is too small for {case}: a request ended before all had started")
        self._run_steps(10)
        return request_ids

    def _abort_requests(self, request_ids: list[str]) -> None:
        self.engine.abort_request(request_ids)
        self._run_steps(2)


def _time_call(function: Callable[[], object]) -> float:
    start = time.perf_counter()
    function()
    return (time.perf_counter() - start) * 1e3
