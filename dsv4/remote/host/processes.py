"""Runs commands, logs their output, and terminates their processes on timeout or cancellation."""

from __future__ import annotations

import os
import signal
import subprocess
import threading
import time
import uuid
from contextlib import suppress
from pathlib import Path

from .job import Exit, Stop

_TAG_VARIABLE = "DSV4_FIRE_PROCESS"
_GRACE_SECONDS = 3
_POLL_SECONDS = 0.05


class Supervisor:
    """The client holds standard input open. EOF, from Ctrl-C or a lost connection, cancels the run."""

    def __init__(self, log_path: Path) -> None:
        self._log = log_path.open("ab", buffering=0)
        self._is_canceled = False
        for signal_number in (signal.SIGTERM, signal.SIGHUP):
            signal.signal(signal_number, self._cancel_run)
        threading.Thread(target=self._watch_client, daemon=True).start()

    def _cancel_run(self, *_: object) -> None:
        self._is_canceled = True

    def _watch_client(self) -> None:
        with suppress(OSError):
            while os.read(0, 4096):
                pass
        self._cancel_run()

    def _write_output(self, data: bytes) -> None:
        self._log.write(data)
        with suppress(OSError):
            while data:
                data = data[os.write(1, data) :]

    def _copy_output(self, pipe: int) -> None:
        while data := os.read(pipe, 1 << 16):
            self._write_output(data)

    def log_message(self, message: str) -> None:
        self._write_output(f"[fire] {message}\n".encode(errors="replace"))

    def wait_poll_interval(self) -> None:
        """Sleep for `_POLL_SECONDS`, then raise `Stop` if the run was canceled."""
        time.sleep(_POLL_SECONDS)
        if self._is_canceled:
            raise Stop(Exit.INTERRUPTED, "interrupted")

    def run_command(self, command: list[str], directory: Path, environment: dict[str, str], timeout: float) -> int:
        """Run `command` and return its exit status, after terminating all of its descendant processes."""
        tag = uuid.uuid4().hex
        process = subprocess.Popen(
            command,
            cwd=directory,
            env={**environment, _TAG_VARIABLE: tag},
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            start_new_session=True,
            preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
        )
        assert process.stdout
        output_thread = threading.Thread(target=self._copy_output, args=(process.stdout.fileno(),), daemon=True)
        output_thread.start()
        deadline = time.monotonic() + timeout
        try:
            while process.poll() is None:
                if time.monotonic() > deadline:
                    raise Stop(Exit.TIMEOUT, f"timed out after {timeout:g} s")
                self.wait_poll_interval()
            return process.returncode
        finally:
            _stop_processes(process, tag)
            output_thread.join(30)


def _find_tagged_pids(tag: str) -> list[int]:
    """Workers and daemons leave the process group, but inherit `tag` in their environment."""
    pids = []
    for file in Path("/proc").glob("[0-9]*/environ"):
        with suppress(OSError):
            if f"{_TAG_VARIABLE}={tag}".encode() in file.read_bytes().split(b"\0"):
                pids.append(int(file.parent.name))
    return pids


def _stop_processes(process: subprocess.Popen[bytes], tag: str) -> None:
    for signal_number in (signal.SIGTERM, signal.SIGKILL):
        for pid in (-process.pid, *_find_tagged_pids(tag)):
            with suppress(OSError):
                os.kill(pid, signal_number)
        deadline = time.monotonic() + _GRACE_SECONDS
        while (process.poll() is None or _find_tagged_pids(tag)) and time.monotonic() < deadline:
            time.sleep(_POLL_SECONDS)
