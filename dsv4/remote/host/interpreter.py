"""Selects the interpreter, builds the reusable environment, and reports their versions."""

from __future__ import annotations

import hashlib
import json
import os
import subprocess
import sys
from pathlib import Path

from .gpus import acquire_any_lock
from .job import Exit, Stop
from .processes import Supervisor

_SETUP_TIMEOUT_SECONDS = 3600
_VERSIONS_SCRIPT = """
import platform
from importlib import metadata
versions = ["Python " + platform.python_version()]
for name in ("torch", "nvidia-cutlass-dsl", "apache-tvm-ffi", "pytest"):
    try:
        versions.append(name + " " + metadata.version(name))
    except metadata.PackageNotFoundError:
        versions.append("no " + name)
print(", ".join(versions))
"""


def select_interpreter(environments: Path, requirements: list[str] | None, supervisor: Supervisor) -> str:
    """The interpreter of the virtual environment built from `sys.executable`, or else `sys.executable`."""
    directory = environments / hashlib.sha256(os.fsencode(sys.executable)).hexdigest()[:12]
    python, requirements_path = str(directory / "bin" / "python"), directory / "requirements.json"
    if requirements is not None:
        environments.mkdir(parents=True, exist_ok=True)
        _, lock = acquire_any_lock([f"{directory}.lock"], "the environment", supervisor)
        if not requirements_path.exists() or json.loads(requirements_path.read_text()) != requirements:
            supervisor.log_message(f"setting up {directory}")
            steps = [[python, "-m", "pip", "install", "--disable-pip-version-check", "--", *requirements]]
            if not requirements_path.exists():
                steps.insert(0, [sys.executable, "-m", "venv", "--system-site-packages", str(directory)])
            for step in steps:
                if supervisor.run_command(step, environments, dict(os.environ), _SETUP_TIMEOUT_SECONDS):
                    raise Stop(Exit.NOT_READY, f"--setup failed in `{' '.join(step[1:4])}`")
            requirements_path.write_text(json.dumps(requirements))
        os.close(lock)
    return python if requirements_path.exists() else sys.executable


def describe_versions(python: str) -> str:
    result = subprocess.run([python, "-c", _VERSIONS_SCRIPT], cwd="/", input="", capture_output=True, text=True)
    if result.returncode:
        raise Stop(Exit.NOT_READY, f"{python} does not work: {result.stderr.strip()}")
    return result.stdout.strip()
