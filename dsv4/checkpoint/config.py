"""Reads V4's attention settings from config.json, under transformers' keys or those of DeepSeek's inference code.

A setting may have several keys. All that are present must agree, and an unknown RoPE or epsilon key raises.
"""

import math
import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NoReturn

from dsv4.checkpoint.files import CheckpointError, parse_json_object, read_bytes
from dsv4.formats.kv_cache import HEAD_DIM, ROPE_DIM
from dsv4.formats.rope import DEFAULT_MAX_POSITIONS, Rope
from dsv4.formats.window import WINDOW

_MODEL_TYPES = ("deepseek_v4", "deepseek_ref", "deepseek_v4_text")
_V41_KEYS = ("kv_source_layer_ids", "kv_source_layers")
_LAYER_TYPES: dict[str, tuple[Any, ...]] = {
    "layer_types": ("sliding_attention", "compressed_sparse_attention", "heavily_compressed_attention"),
    "compress_ratios": (0, 4, 128),
}
"""Per-layer lists, and their values for a window-only, a CSA and an HCA layer."""

_EPS_KEYS = ("rms_norm_eps", "norm_eps", "rms_norm_epsilon", "norm_epsilon", "layer_norm_eps", "layer_norm_epsilon")
_ROPE_OBJECTS = ("rope_scaling", "rope_parameters")
_ROPE_SECTIONS = ("main", "compress")
_YARN_KEYS = {
    "factor": ("rope_factor",),
    "original_max_position_embeddings": ("original_seq_len", "original_max_position_embeddings"),
    "beta_fast": ("beta_fast",),
    "beta_slow": ("beta_slow",),
}
"""The keys of YaRN inside a RoPE object, and their top-level equivalents."""
_FIXED_SETTINGS: dict[str, tuple[Any, ...]] = {
    "head_dim": (HEAD_DIM,),
    **dict.fromkeys(("qk_rope_head_dim", "rope_head_dim", "rope_dim", "rotary_dim"), (ROPE_DIM,)),
    "partial_rotary_factor": (ROPE_DIM / HEAD_DIM,),
    **dict.fromkeys(("attention_factor", "attn_factor", "extrapolation_factor"), (1,)),
    **dict.fromkeys(("mscale", "mscale_all_dim"), (0, 1)),  # V4 never scales magnitudes; these values are no-ops.
    **dict.fromkeys(("truncate", "rope_interleave", "rope_traditional"), (True,)),
    **dict.fromkeys(("apply_yarn_scaling", "is_neox_style"), (False,)),
}
"""Settings that dsv4 implements only for these values, at the top level or inside a RoPE object."""
_THETA_KEYS = ("rope_theta", "compress_rope_theta")
_ROPE_OBJECT_KEYS = {"rope_type", "type", *_THETA_KEYS, *_YARN_KEYS, *_FIXED_SETTINGS}
_TOP_LEVEL_ROPE_KEYS = {*_ROPE_OBJECTS, *_THETA_KEYS, *(key for keys in _YARN_KEYS.values() for key in keys)}
_RELEVANT_KEY = re.compile(r"(?<![a-z])(rope|rotary|yarn|mscale|ntk)|norm_?eps|^(scaling_)?factor$", re.IGNORECASE)
_UNRELATED_KEY = re.compile(r"vision|quantization|compression_config")


def _flatten_object(values: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Yield each key that is neither null nor an empty object, with dots between the levels."""
    for key, value in values.items():
        if isinstance(value, dict):
            yield from _flatten_object(value, f"{prefix}{key}.")
        elif value is not None:
            yield prefix + key, value


class ModelConfig:
    """A missing file gives V4's settings. One that exists, even as a dangling symlink, must be readable."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._values = parse_json_object(path, read_bytes(path)) if os.path.lexists(path) else {}
        self._settings = dict(_flatten_object(self._values))

    def _raise_invalid(self, key: str, expected: str) -> NoReturn:
        raise CheckpointError(f"{self.path} has {key} = {self._settings[key]!r:.80}; expected {expected}")

    def _find_settings(self, keys: Sequence[str]) -> dict[str, Any]:
        """Return those of `keys` that are set. A multimodal config has them under text_config."""
        candidates = (prefix + key for key in keys for prefix in ("", "text_config."))
        return {key: self._settings[key] for key in candidates if key in self._settings}

    def _check_agreement(self, values: dict[str, Any]) -> None:
        """`values` has what each key implies for one setting."""
        if len(set(values.values())) > 1:
            conflict = " and ".join(f"{key} = {self._settings[key]!r:.60}" for key in values)
            raise CheckpointError(f"{self.path} has conflicting settings: {conflict}")

    def _get_number(self, keys: Sequence[str], default: float | None, minimum: float = 0) -> Any:
        """Return the common value of `keys`, which must be above `minimum`."""
        values = self._find_settings(keys)
        for key, value in values.items():
            if type(value) not in (int, float) or not minimum < value < math.inf:
                self._raise_invalid(key, f"a finite number above {minimum}")
        self._check_agreement(values)
        return next(iter(values.values()), default)

    def _get_count(self, keys: Sequence[str], default: int) -> int:
        if (value := self._get_number(keys, default)) % 1:
            self._raise_invalid(next(iter(self._find_settings(keys))), "an integer")
        return int(value)

    @property
    def eps(self) -> float:
        return self._get_number(_EPS_KEYS, 1e-6)

    @property
    def max_positions(self) -> int:
        return self._get_count(["max_position_embeddings"], DEFAULT_MAX_POSITIONS)

    @property
    def window_size(self) -> int:
        return self._get_count(["sliding_window", "window_size"], WINDOW)

    @property
    def is_v4(self) -> bool:
        """Whether the config identifies the model as V4. DeepSeek's inference config has no model_type."""
        if "model_type" in self._settings:
            return self._settings["model_type"] in _MODEL_TYPES
        return bool(
            self._find_settings(["compress_ratios", "compress_rope_theta"]) and not self._find_settings(_V41_KEYS)
        )

    def check_no_transform(self) -> None:
        """Weights that were rotated offline are correct only for inputs that are rotated likewise."""
        for key in ("quantization_config", "compression_config"):
            if isinstance(settings := self._values.get(key), dict) and settings.get("transform_config"):
                raise CheckpointError(f"{self.path} has a transform_config, which dsv4 cannot apply to layer inputs")

    def check_attention_settings(self) -> None:
        """Raise unless dsv4 implements every setting that affects attention."""
        for key, model_type in self._find_settings(["model_type"]).items():
            if model_type not in _MODEL_TYPES:
                self._raise_invalid(key, f"one of {_MODEL_TYPES}")
        for key in self._find_settings(_V41_KEYS):
            raise CheckpointError(f"{self.path} has {key}, so it is for V4.1, whose attention differs from V4's")
        for key in self._settings:
            self._check_key(key)
        self._list_layer_types()
        _ = self.eps, self.max_positions, self.window_size, self.get_rope(False), self.get_rope(True)

    def _check_key(self, key: str) -> None:
        root, *children = key.removeprefix("text_config.").split(".")
        name = children[-1] if children else root
        if root in _ROPE_OBJECTS:
            if not children:
                self._raise_invalid(key, "a JSON object")
            is_known = name in _ROPE_OBJECT_KEYS and ".".join(children[:-1]) in ("", *_ROPE_SECTIONS)
        else:
            is_known = not children and name in (*_TOP_LEVEL_ROPE_KEYS, *_EPS_KEYS, *_FIXED_SETTINGS)
            if not is_known and (_UNRELATED_KEY.search(root) or not _RELEVANT_KEY.search(key)):
                return
        if not is_known:
            raise CheckpointError(
                f"{self.path} has the unknown RoPE or epsilon setting {key} = {self._settings[key]!r:.80}; "
                "ignoring it could change the result"
            )
        if name in _FIXED_SETTINGS and self._settings[key] not in _FIXED_SETTINGS[name]:
            self._raise_invalid(key, f"{' or '.join(map(repr, _FIXED_SETTINGS[name]))}, as in V4")

    def _list_layer_types(self) -> dict[str, list[int]]:
        """Return each per-layer list of the config, with 0 for window-only, 1 for CSA and 2 for HCA."""
        layer_types = {}
        for name, known_values in _LAYER_TYPES.items():
            for key, values in self._find_settings([name]).items():
                if not isinstance(values, list):
                    self._raise_invalid(key, "a list")
                for index, value in enumerate(values):
                    if value not in known_values:
                        raise CheckpointError(
                            f"{self.path} has {key}[{index}] = {value!r}; expected one of {known_values}"
                        )
                layer_types[key] = [known_values.index(value) for value in values]
        return layer_types

    def has_compressor(self, layer_index: int) -> bool | None:
        """Return None if the config lists no layer types."""
        lists = self._list_layer_types()
        layer_types = {key: types[layer_index] for key, types in lists.items() if layer_index < len(types)}
        if lists and not layer_types:
            self._raise_invalid(next(iter(lists)), f"an entry for layer {layer_index}")
        self._check_agreement(layer_types)
        return any(layer_types.values()) if lists else None

    def _list_rope_keys(self, section: str, *names: str) -> list[str]:
        """Return the keys of `names` in the RoPE objects. Outside the sections, they apply to compressor layers."""
        prefixes = (f"{section}.", "") if section == "compress" else (f"{section}.",)
        return [f"{root}.{prefix}{name}" for root in _ROPE_OBJECTS for prefix in prefixes for name in names]

    def _has_section(self, section: str) -> bool:
        return bool(
            self._find_settings([f"{root}.{section}.{key}" for root in _ROPE_OBJECTS for key in _ROPE_OBJECT_KEYS])
        )

    def _get_theta(self, section: str) -> float:
        keys = [f"{root}.{section}.rope_theta" for root in _ROPE_OBJECTS]
        if section == "compress":
            keys += ["compress_rope_theta", *self._list_rope_keys(section, "compress_rope_theta")]
            return self._get_number(keys, Rope.v4(compressed=True).theta, minimum=1)
        # transformers copies the top-level rope_theta into a flat RoPE object, and vLLM the compressor layers' value.
        flat_keys = [f"{root}.rope_theta" for root in _ROPE_OBJECTS]
        keys += [key for key in flat_keys if self._get_number([key], None) != self._get_theta("compress")]
        return self._get_number(["rope_theta", *keys], Rope.v4(compressed=False).theta, minimum=1)

    def _is_yarn_enabled(self, section: str) -> bool:
        is_enabled = {}
        for key, rope_type in self._find_settings(self._list_rope_keys(section, "rope_type", "type")).items():
            if rope_type not in ("default", "yarn", "deepseek_yarn"):
                self._raise_invalid(key, "'default' or 'yarn': dsv4 has only V4's plain YaRN")
            # transformers may leave a flat rope_type of "default" beside the sections.
            if rope_type != "default" or f".{section}." in key or not self._has_section(section):
                is_enabled[key] = rope_type != "default"
        if section == "compress":
            # DeepSeek's inference code applies rope_factor if original_seq_len is positive.
            is_enabled |= {key: value != 0 for key, value in self._find_settings(["original_seq_len"]).items()}
        self._check_agreement(is_enabled)
        return any(is_enabled.values())

    def get_rope(self, has_compressor: bool) -> Rope:
        """Return the frequencies of layers with or without a compressor: V4's, if the config has no RoPE key."""
        keys = {*self._values, *(key.split(".")[1] for key in self._settings if key.startswith("text_config."))}
        if not keys & _TOP_LEVEL_ROPE_KEYS:
            return Rope.v4(has_compressor)
        if self._has_section("main") != self._has_section("compress"):
            raise CheckpointError(f"{self.path} has only one of the RoPE sections {_ROPE_SECTIONS}; expected both")
        section = "compress" if has_compressor else "main"
        factor_keys, length_keys, beta_fast_keys, beta_slow_keys = (
            [*self._list_rope_keys(section, name), *(aliases if has_compressor else ())]
            for name, aliases in _YARN_KEYS.items()
        )
        theta, factor = self._get_theta(section), self._get_number(factor_keys, None)
        if not self._is_yarn_enabled(section):
            is_disabled_by_length = has_compressor and self._find_settings(["original_seq_len"])
            for key, value in self._find_settings(factor_keys).items():
                if value != 1 and not (is_disabled_by_length and key.endswith("rope_factor")):
                    self._raise_invalid(key, '"rope_type": "yarn" or original_seq_len beside it')
            return Rope(theta)
        if factor is None:
            raise CheckpointError(f"{self.path} enables YaRN, but has neither factor nor rope_factor")
        original_length = self._get_number(length_keys, self.max_positions)
        beta_fast, beta_slow = self._get_number(beta_fast_keys, 32), self._get_number(beta_slow_keys, 1)
        return Rope(theta, factor, original_length, beta_fast, beta_slow)
