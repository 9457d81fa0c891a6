"""Which of vLLM's kernels the plugin replaces on which GPU, and the two variables that override that."""

import math
import os
from typing import NamedTuple

ENABLE_VARIABLE, DISABLE_VARIABLE = "DSV4_VLLM_ENABLE", "DSV4_VLLM_DISABLE"


class Limits(NamedTuple):
    """The largest problems for which a feature replaces vLLM's kernel."""

    max_heads: float = math.inf
    """Query heads per rank."""
    max_tokens: float = math.inf
    """The feature's tokens in one step."""


class Feature(NamedTuple):
    title: str
    operation: str
    defaults: dict[str, Limits]
    """By architecture. On the others, and beyond the limits, the feature is opt-in."""


# An entry needs dsv4 to be measured faster than vLLM's kernel, or estimated at least 1.2x faster on a GPU that has not
# been timed. docs/vllm.md gives the evidence for each.
FEATURES = {
    "decode": Feature(
        "DeepSeek-V4 decode attention",
        "sparse_attention",
        {"sm_90a": Limits(), "sm_100a": Limits(max_tokens=32), "sm_103a": Limits(max_tokens=32)},
    ),
    "prefill": Feature("DeepSeek-V4 prefill attention", "sparse_attention", {"sm_90a": Limits(max_heads=16)}),
    "linear": Feature("NVFP4 linears", "Nvfp4Linear", {"sm_90a": Limits()}),
}
_NAMES = {name: {name} for name in FEATURES} | {"attention": {"decode", "prefill"}, "all": set(FEATURES)}


def read_features(variable: str) -> set[str]:
    """Return the features that the environment variable lists, separated by commas or spaces."""
    value = os.environ.get(variable, "")
    names = value.replace(",", " ").split()
    if not set(names) <= set(_NAMES):
        raise ValueError(f"{variable} is {value!r}, but must be a comma-separated list of {', '.join(_NAMES)}")
    return {feature for name in names for feature in _NAMES[name]}


def get_max_tokens(feature: str, arch: str, head_count: int = 0) -> float:
    """Return the most tokens in a step for which `feature` is on: 0 if it needs an opt-in that was not given."""
    if feature in read_features(ENABLE_VARIABLE):
        return math.inf
    limits = FEATURES[feature].defaults.get(arch)
    return limits.max_tokens if limits and head_count <= limits.max_heads else 0
