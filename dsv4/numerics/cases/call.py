"""Calls an implementation on plain tensors.

A bisection copies this file into each commit and runs it there as a script, so it may use only those public names of
dsv4 that every release has. It does not compare results.
"""

import importlib
import inspect
import json
import os
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import reduce
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from safetensors.torch import save_file

import dsv4

Implementation = Callable[..., Any]
Tensors = dict[str, torch.Tensor]
Settings = dict[str, Any]

EMULATED_ARCH = "sm_90a"
_EMULATED_SM_COUNT = 8


def import_implementation(name: str) -> Implementation:
    """Import `module:function` or `path.py:function`. The working directory is added to the module search path."""
    module, _, attribute = name.rpartition(":")
    if not module or not attribute:
        raise ValueError(f"name={name!r}; expected module:function or path.py:function")
    directory = Path.cwd()
    if module.endswith(".py"):
        directory, module = Path(module).absolute().parent, Path(module).stem
    if str(directory) not in sys.path:
        sys.path.insert(0, str(directory))
    implementation: Any = reduce(getattr, attribute.split("."), importlib.import_module(module))
    if not callable(implementation):
        raise TypeError(f"{name} has type {type(implementation).__name__}; expected a callable")
    return implementation


def has_raw_signature(implementation: Implementation) -> bool:
    """Return whether `implementation` has the signature of `fmha_mixed_fp8_decode_raw`."""
    return "k_nope_fp8" in inspect.signature(implementation).parameters


@contextmanager
def select_device(emulate: str | None) -> Iterator[tuple[str, str]]:
    """Yield the device and its description: the GPU if one exists and `emulate` is None, otherwise the emulator."""
    if emulate is None and torch.cuda.is_available():
        yield "cuda", torch.cuda.get_device_name()
        return
    arch = emulate or EMULATED_ARCH
    with importlib.import_module("dsv4.emulator").emulate(arch, sm_count=_EMULATED_SM_COUNT):
        yield "cpu", f"the CPU, with dsv4's kernels in an emulated {arch}"


def _build_keys(tensors: Tensors, prefix: str, page_size: int | None) -> Any:
    cache: Any
    if page_size is None:
        cache = dsv4.SplitFp8Cache(*(tensors[prefix + name] for name in ("nope", "scale", "rope")))
    else:
        cache = dsv4.V4Cache(tensors[prefix + "pages"][:, : page_size * 584].unflatten(1, (page_size, 584)))
    return dsv4.Keys(cache, tensors[prefix + "indices"], tensors.get(prefix + "lengths"))


def _call_raw_attention(implementation: Implementation, tensors: Tensors, settings: Settings) -> Any:
    """The raw signature has no indices, so each token is a separate call on its gathered rows."""
    if settings["page_sizes"] != [None] or "sink" in tensors or "inverse_rope" in tensors:
        raise TypeError("the signature of fmha_mixed_fp8_decode_raw takes one split cache, no sink and no inverse RoPE")
    outs, lses = [], []
    for token, q in enumerate(tensors["q"]):
        slots = tensors["keys.0.indices"][token].long()
        if "keys.0.lengths" in tensors:
            slots = slots[: max(0, int(tensors["keys.0.lengths"][token]))]
        slots = slots[(slots >= 0) & (slots < len(tensors["keys.0.nope"]))]
        rows = (tensors[f"keys.0.{name}"][slots] for name in ("nope", "scale", "rope"))
        out, lse = _unpack_result(implementation(q[None, :, None], *rows, settings["scale"]))
        outs.append(out.reshape(q.shape))
        lses.append(None if lse is None else lse.reshape(len(q)))
    return torch.stack(outs), None if lses[0] is None else torch.stack([lse for lse in lses if lse is not None])


def _call_attention(implementation: Implementation, tensors: Tensors, settings: Settings) -> Any:
    if has_raw_signature(implementation):
        return _call_raw_attention(implementation, tensors, settings)
    keys = [_build_keys(tensors, f"keys.{i}.", page_size) for i, page_size in enumerate(settings["page_sizes"])]
    q, options = tensors["q"], dict(settings["options"])
    if "inverse_rope" in tensors:
        options["inverse_rope"] = torch.arange(len(q), device=q.device), tensors["inverse_rope"]
    return implementation(q, keys, tensors.get("sink"), settings["scale"], **options)


def _call_linear(implementation: Implementation, tensors: Tensors, settings: Settings) -> Any:
    """Run a warm-up input before `x`, as a server does, to expose state that the first call leaves in the layer."""
    optional_tensors = {name: tensors[name] for name in ("bias", "input_scale") if name in tensors}
    scales = tensors["weight_scale"].view(torch.float8_e4m3fn)
    layer = implementation(
        tensors["weight"], scales, tensors["global_scale"], **optional_tensors, **settings["options"]
    )
    layer(tensors["warm_up"])
    return layer(tensors["x"])


def _unpack_result(result: Any) -> tuple[torch.Tensor, torch.Tensor | None]:
    return (result, None) if isinstance(result, torch.Tensor) else (result[0], result[1])


def invoke_implementation(
    implementation: Implementation, tensors: Tensors, settings: Settings
) -> tuple[torch.Tensor, torch.Tensor | None]:
    """Return the output and the LSE, which is None if `implementation` returns no LSE."""
    with torch.no_grad():
        return _unpack_result((_call_attention if "q" in tensors else _call_linear)(implementation, tensors, settings))


def _check_module_origin(name: str, tree: Path) -> None:
    """Exit if a module was imported from outside `tree`: an installed copy would be tested instead of the commit."""
    implementation = getattr(import_implementation(name), "__module__", None) or ""
    packages = {"dsv4", name.partition(":")[0].partition(".")[0], implementation.partition(".")[0]}
    is_in_tree_by_module = {
        key: Path(file).resolve().is_relative_to(tree)
        for key, module in list(sys.modules.items())
        if key.partition(".")[0] in packages and (file := getattr(module, "__file__", None))
    }
    external_modules = [
        key
        for key, is_in_tree in is_in_tree_by_module.items()
        if not is_in_tree and is_in_tree_by_module.get(key.partition(".")[0])
    ]
    if external_modules or not any(is_in_tree_by_module.values()):
        sys.exit(f"{', '.join(external_modules) or name} is not from this commit, but from another sys.path entry")


def _invoke_in_commit(implementation: Implementation, tensors: Tensors, settings: Settings) -> Any:
    """In 0.1.0, attention's "sm80" backend is named "mma", which its error message lists as the alternative."""
    try:
        return invoke_implementation(implementation, tensors, settings)
    except ValueError as error:
        if settings["options"].get("backend") != "sm80" or "'mma'" not in str(error):
            raise
    return invoke_implementation(
        implementation, tensors, settings | {"options": settings["options"] | {"backend": "mma"}}
    )


def main(emulate: str = "") -> None:
    """Run each call saved in this script's directory, and write its result to $DSV4_RESULTS."""
    script_directory = Path(__file__).resolve().parent
    with select_device(emulate or None) as (device, _):
        for path in sorted(script_directory.glob("*.safetensors")):
            with safe_open(path, "pt") as file:
                tensors = {name: file.get_tensor(name).to(device, copy=True) for name in file.keys()}  # noqa: SIM118
                name, settings = file.metadata()["implementation"], json.loads(file.metadata()["settings"])
            out, lse = _invoke_in_commit(import_implementation(name), tensors, settings)
            _check_module_origin(name, script_directory.parent)
            results = {"out": out} if lse is None else {"out": out, "lse": lse}
            results = {key: value.cpu().contiguous() for key, value in results.items()}
            save_file(results, Path(os.environ["DSV4_RESULTS"], path.name))


if __name__ == "__main__":
    main(*sys.argv[1:])
