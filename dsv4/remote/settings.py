"""The settings of a run: the user's config file, overridden by flags."""

import os
import re
import tomllib
from dataclasses import dataclass, fields, replace
from pathlib import Path
from typing import Any

from dsv4.remote.host.job import Exit, Stop
from dsv4.runtime.target import parse_arch


@dataclass(frozen=True)
class Settings:
    host: str | None = None
    python: str = "python3"
    arch: str = "sm_100a"
    gpu: int | None = None
    folder: str = ".cache/dsv4-fire"
    ssh_config: str | None = None
    timeout: float = 1800


def get_config_path() -> Path:
    """Never a file of the project, which could otherwise choose where a checkout is sent."""
    return Path(os.environ.get("XDG_CONFIG_HOME") or "~/.config").expanduser() / "dsv4" / "remote.toml"


def _read_config(path: Path) -> dict[str, Any]:
    try:
        stored = tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except FileNotFoundError:
        return {}
    except (OSError, ValueError) as error:
        raise Stop(Exit.USAGE, f"{path} cannot be read as UTF-8 TOML: {error}") from None
    types: dict[str, Any] = {field.name: field.type for field in fields(Settings)} | {"timeout": int | float}
    for key, value in stored.items():
        if key not in types:
            raise Stop(Exit.USAGE, f"{path} sets {key!r}, but the settings are {', '.join(types)}")
        if isinstance(value, bool) or not isinstance(value, types[key]):
            expected = "a quoted string" if isinstance("", types[key]) else "a number"
            raise Stop(Exit.USAGE, f"{path} sets {key} to {value!r}, but it must be {expected}")
    return stored


def load(**flags: Any) -> Settings:
    """The config file's settings, overridden by those `flags` that are not None."""
    settings = Settings(
        **_read_config(get_config_path()) | {key: value for key, value in flags.items() if value is not None}
    )
    if settings.host is not None and not re.fullmatch(r"\w[\w.@-]*", settings.host):
        raise Stop(
            Exit.USAGE,
            f"the host is {settings.host!r}, but must be NAME or USER@NAME; other options go in your ssh config",
        )
    if not settings.timeout > 0:
        raise Stop(Exit.USAGE, f"the timeout is {settings.timeout}, but must be a positive number of seconds")
    try:
        return replace(settings, arch="any" if settings.arch.lower() == "any" else parse_arch(settings.arch))
    except ValueError as error:
        raise Stop(Exit.USAGE, f"{error}, or any") from None
