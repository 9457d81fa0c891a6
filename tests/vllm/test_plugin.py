"""The plugin registers itself on installation, and its variables and version check disable it."""

import subprocess
import sys

import pytest
from vllm.model_executor.layers.quantization import modelopt
from vllm.models.deepseek_v4.nvidia import model
from vllm.ray.ray_env import get_env_vars_to_copy

from dsv4.integrations import vllm as plugin
from tests.vllm import engine


@pytest.mark.parametrize(
    ("value", "served"),
    [("", {"attention", "linear"}), ("linear", {"attention"}), ("attention", {"linear"}), ("attention,linear", set())],
)
def test_disabling_a_feature_overrides_enabling_it(value, served, monkeypatch, log):
    monkeypatch.setenv("DSV4_VLLM_DISABLE", value)
    monkeypatch.setenv("DSV4_VLLM_ENABLE", "all")
    config = engine.make_config()
    with engine.enter_loading_context(config):
        classes = {
            "attention": model._select_dsv4_attn_cls(config),
            "linear": type(modelopt.init_nvfp4_linear_kernel()),
        }
    assert {
        feature for feature, selected_class in classes.items() if selected_class.__module__.startswith("dsv4")
    } == served
    assert log.text.count("DSV4_VLLM_DISABLE turns it off") == 2 * ("attention" in value) + ("linear" in value)


def test_the_variables_reach_ray_workers():
    assert {"DSV4_VLLM_DISABLE", "DSV4_VLLM_ENABLE"} <= set(get_env_vars_to_copy())


@pytest.mark.parametrize("variable", ["DSV4_VLLM_DISABLE", "DSV4_VLLM_ENABLE"])
def test_an_invalid_variable_raises_at_startup(variable, monkeypatch):
    monkeypatch.setenv(variable, "linears")
    with pytest.raises(ValueError, match=f"{variable} is 'linears', but must be .* decode, prefill, linear, attention"):
        plugin.register.__wrapped__()


def test_registering_again_wraps_nothing_twice():
    plugin.register()
    assert not hasattr(model._select_dsv4_attn_cls.__wrapped__, "__wrapped__")


@pytest.mark.parametrize(("version", "supported"), [("0.36.0+cu130", True), ("0.36.1", False), ("0.36.0rc1", False)])
def test_other_versions_of_vllm_are_left_untouched(version, supported, monkeypatch, log):
    hooks = []
    monkeypatch.setattr(plugin, "version", lambda _: version)
    monkeypatch.setattr(plugin.wrapt, "register_post_import_hook", lambda *hook: hooks.append(hook))
    plugin.register.__wrapped__()
    assert bool(hooks) == supported
    assert (f"dsv4 leaves vLLM as it is: this is vLLM {version}" in log.text) != supported


def test_loading_the_plugin_imports_neither_models_nor_the_compiler():
    script = """
import sys
from vllm.plugins import load_general_plugins
load_general_plugins()
assert "dsv4.integrations.vllm" in sys.modules
assert not [name for name in sys.modules if name.startswith(("cutlass", "vllm.models"))]
"""
    subprocess.run([sys.executable, "-c", script], check=True)
