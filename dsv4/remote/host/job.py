"""The protocol between the client and the agent: the job description and the exit codes."""

from __future__ import annotations

from dataclasses import dataclass
from enum import IntEnum

STATUS_FILE = "status.json"
LOG_FILE = "output.log"


class Exit(IntEnum):
    PASSED = 0
    FAILED = 1
    USAGE = 2
    NOT_READY = 3
    NOTHING_RAN = 5
    TIMEOUT = 124
    INTERRUPTED = 130
    CONNECTION = 255


class Stop(Exception):
    """Ends a run early, with a message for the user."""

    def __init__(self, code: Exit, message: str) -> None:
        super().__init__(message)
        self.code = code


@dataclass
class Job:
    """Sent as JSON on standard input, so no shell parses it. Relative paths start at the run directory."""

    arguments: list[str]
    """The interpreter's command-line arguments."""
    tree: str
    directory: str
    """The working directory, relative to `tree`."""
    results: str
    environment: dict[str, str]
    timeout: float
    arch: str | None
    """The architecture to require, "any", or None for a run that uses no GPU."""
    gpu: int | None
    sanitizer: str | None
    environments: str
    """The directory of reusable virtual environments."""
    requirements: list[str] | None = None
    """If not None, the requirements to install in the virtual environment."""
    kernels: str | None = None
    base_directory: str | None = None
    """For a remote run, the directory that `tree` and `kernels` move to, as the base of the next transfer."""
