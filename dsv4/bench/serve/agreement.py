"""Whether the plugin changes the logprobs by more than vLLM's own batching does."""

import itertools
import statistics
from collections.abc import Mapping
from typing import NamedTuple

import numpy

from dsv4.bench.serve.workloads import Logprobs

BATCHINGS = ("sequential", "staggered", "batched")
SCHEDULES = (*BATCHINGS, "cached")
CONTROL = "off-by-one"
"""The batched schedule, with a fault injected into the plugin."""
NOISE_FACTOR = 2


class Comparison(NamedTuple):
    mean_difference: float
    max_difference: float
    limit: float

    @property
    def agrees(self) -> bool:
        """False if any logprob is NaN."""
        return self.mean_difference <= self.limit


def _compute_differences(first: Logprobs, second: Logprobs) -> numpy.ndarray:
    return numpy.abs(numpy.subtract(first, second))


def compute_noise(stock: Mapping[str, Logprobs]) -> float:
    """Return the mean absolute difference between stock vLLM's logprobs under two batchings."""
    pairs = itertools.combinations(BATCHINGS, 2)
    return statistics.fmean(_compute_differences(stock[first], stock[second]).mean() for first, second in pairs)


def compare_logprobs(stock: Mapping[str, Logprobs], plugin: Mapping[str, Logprobs]) -> dict[str, Comparison]:
    """Compare each of the plugin's schedules, and its control, with the same schedule of stock vLLM."""
    limit, comparisons = NOISE_FACTOR * compute_noise(stock), {}
    for schedule, logprobs in plugin.items():
        differences = _compute_differences(stock["batched" if schedule == CONTROL else schedule], logprobs)
        comparisons[schedule] = Comparison(float(differences.mean()), float(differences.max()), limit)
    return comparisons
