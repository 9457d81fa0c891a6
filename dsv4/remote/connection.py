"""The ssh and rsync commands that reach the host. FOLDER is the `folder` setting.

    FOLDER/PROJECT/runs/RUN/     host/, tree/, kernels/ and results/; removed once the results are fetched
    FOLDER/PROJECT/last/         the last run's tree and kernels, so that only changes cross the network
    FOLDER/PROJECT/environments/

Each run gets a new directory, so runs are isolated and rsync never has to delete. Remote paths reach the
host quoted in a `cd`, never as rsync arguments, whose quoting differs between versions.
"""

import hashlib
import os
import re
import subprocess
from collections.abc import Iterable
from pathlib import Path, PurePosixPath
from shlex import join, quote

from dsv4.remote import tree
from dsv4.remote.host.job import Exit, Stop
from dsv4.remote.settings import Settings, get_config_path

BASE_DIRECTORY = "../../last"
ENVIRONMENTS_DIRECTORY = "../../environments"
SSH_FAILURE_STATUS = 255
_HASH_LENGTH = 8
# $1 is FOLDER, which may also hold the user's own files, and $2 is a glob of PROJECT. An active run holds the lock.
_REMOVE_PROJECTS_SCRIPT = (
    'status=0; for project in "$1"/$2; do '
    'if [ -d "$project/runs" ] && [ -d "$project/last" ] && [ ! -L "$project" ]; then '
    'if flock -n "$project" rm -rf -- "$project"; then printf "%s\\n" "$project"; '
    'else printf "%s has an active run or cannot be deleted\\n" "$project" >&2; status=1; fi; '
    "fi; done; exit $status"
)


def _expand_home(path: str) -> str:
    """Remote commands start in the home directory, and quoting prevents the shell from expanding a tilde."""
    return "./" + path[2:] if path.startswith("~/") or path == "~" else path


def build_agent_command(python: str, run_directory: str) -> list[str]:
    """The command that runs the `host` package in `run_directory`."""
    bootstrap = "import sys; sys.path.insert(0, sys.argv[1]); from host.__main__ import main; main()"
    return [python, "-I", "-B", "-c", bootstrap, run_directory]


def get_project_name(root: Path) -> str:
    """The same for all worktrees of the repository at `root`, so that they share a virtual environment."""
    git_directory = (root / tree.run_git(root, "rev-parse", "--git-common-dir")).resolve()
    name = re.sub(r"[^\w-]", "_", git_directory.parent.name, flags=re.ASCII)
    return f"{name}-{hashlib.sha256(bytes(git_directory)).hexdigest()[:_HASH_LENGTH]}"


class Connection:
    def __init__(self, settings: Settings) -> None:
        if settings.host is None:
            raise Stop(
                Exit.USAGE,
                f'no host is set: pass --host NAME, or put host = "NAME" in {get_config_path()}. '
                "--local, --emulate ARCH and --dry-run need none.",
            )
        self.host = settings.host
        self._python = _expand_home(settings.python)
        directory = PurePosixPath(_expand_home(settings.folder))
        self.root_directory = str(directory) if directory.is_absolute() else f"./{directory}"
        self._ssh = ["ssh", "-T", "-o", "ConnectTimeout=20", "-o", "ServerAliveInterval=15"]
        if settings.ssh_config:
            self._ssh += ["-F", str(Path(settings.ssh_config).expanduser().absolute())]

    def _build_ssh_command(self, command: list[str]) -> list[str]:
        return [*self._ssh, "--", self.host, join(command)]

    def _run_ssh(self, command: list[str]) -> subprocess.CompletedProcess[bytes]:
        result = subprocess.run(self._build_ssh_command(command), stdin=subprocess.DEVNULL, stdout=subprocess.PIPE)
        if result.returncode == SSH_FAILURE_STATUS:
            raise Stop(Exit.CONNECTION, f"ssh to {self.host} failed; its message is above")
        return result

    def _run_rsync(self, remote_setup: str, *arguments: str, file_list: bytes = b"") -> None:
        shell = " ".join("'" + word.replace("'", "''") + "'" for word in self._ssh)
        command = ["rsync", "--compress", "--rsh", shell, "--rsync-path", f"{remote_setup} && rsync", *arguments]
        try:
            status = subprocess.run(command, input=file_list).returncode
        except FileNotFoundError:
            raise Stop(Exit.USAGE, "rsync is not installed on this machine") from None
        if status:
            raise Stop(Exit.CONNECTION, f"rsync with {self.host} failed with status {status}; its message is above")

    def get_run_directory(self, project_name: str, run_name: str) -> str:
        return f"{self.root_directory}/{project_name}/runs/{run_name}"

    def detect_cpu(self) -> str:
        """The CPU architecture of the host's interpreter, such as "aarch64"."""
        result = self._run_ssh([self._python, "-c", "import platform; print(platform.machine())"])
        if result.returncode or not result.stdout.split():
            raise Stop(Exit.NOT_READY, f"{self._python} exited with status {result.returncode}; is --python right?")
        return os.fsdecode(result.stdout.split()[-1])

    def send_files(self, source: Path, files: Iterable[Path], run_directory: str) -> None:
        """Changed files are sent whole: some builds of rsync fail to patch a file from a base in a parent directory."""
        directory = quote(run_directory)
        self._run_rsync(
            f"umask 077 && mkdir -p {directory} {directory}/{BASE_DIRECTORY} && cd {directory}",
            *("--links", "--perms", "--checksum", "--whole-file", f"--copy-dest={BASE_DIRECTORY}"),
            *("--from0", "--files-from=-", f"{source}/", f"{self.host}:./"),
            file_list=b"\0".join(map(os.fsencode, files)),
        )

    def build_agent_command(self, run_directory: str) -> list[str]:
        return self._build_ssh_command(build_agent_command(self._python, run_directory))

    def fetch_results(self, run_directory: str, destination: Path) -> None:
        """Regular files only: a symlink from the host could point anywhere on this machine."""
        directory = quote(f"{run_directory}/results")
        self._run_rsync(f"mkdir -p {directory} && cd {directory}", "--recursive", f"{self.host}:./", f"{destination}/")

    def remove_run(self, run_directory: str) -> None:
        subprocess.run(self._build_ssh_command(["rm", "-rf", "--", run_directory]), stdin=subprocess.DEVNULL)

    def remove_projects(self, project_name: str | None) -> list[str]:
        """Delete the directory of `project_name`, or of every project if it is None. Returns the deleted paths."""
        pattern = project_name or "*-" + "[0-9a-f]" * _HASH_LENGTH
        result = self._run_ssh(["sh", "-c", _REMOVE_PROJECTS_SCRIPT, "sh", self.root_directory, pattern])
        if result.returncode:
            raise Stop(Exit.NOT_READY, f"cleaning {self.host}:{self.root_directory} is incomplete; the cause is above")
        return os.fsdecode(result.stdout).splitlines()
