"""A real sshd on loopback with temporary keys, as the GPU host. Only its nvidia-smi is a mock."""

import getpass
import os
import shutil
import socket
import subprocess
import sys
import time
import uuid
from pathlib import Path
from types import SimpleNamespace

import pytest
from typer.testing import CliRunner

from dsv4.remote.cli import app
from dsv4.remote.host.gpus import LOCK_FILE

SSHD = shutil.which("sshd", path="/usr/sbin:/usr/local/sbin")


def write_program(path, text):
    path.write_text(f"#!/bin/sh\n{text}\n")
    path.chmod(0o755)


def find_free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def format_client_config(sshd_directory, port, known_hosts):
    return f"""
        Host *
        HostName 127.0.0.1
        Port {port}
        User {getpass.getuser()}
        IdentityFile "{sshd_directory}/user_key"
        IdentitiesOnly yes
        IdentityAgent none
        UserKnownHostsFile "{known_hosts}"
        HostKeyAlias box
        BatchMode yes
        KexAlgorithms curve25519-sha256
    """


@pytest.fixture(scope="session")
def sshd(tmp_path_factory):
    if not (SSHD and shutil.which("ssh") and shutil.which("rsync")):
        pytest.skip("needs openssh-server and rsync")
    if os.getuid() == 0 and not Path("/run/sshd").is_dir():
        pytest.skip("sshd needs the directory /run/sshd when run as root")
    sshd_directory = tmp_path_factory.mktemp("sshd")
    for name in ("host_key", "user_key"):
        subprocess.run(["ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", sshd_directory / name], check=True)
    for name in ("bin", "wheels"):
        (sshd_directory / name).mkdir()
    gpu, port = f"GPU-{uuid.uuid4()}", find_free_port()
    write_program(sshd_directory / "bin/nvidia-smi", f"echo '0, {gpu}, NVIDIA B200, 580.65, 10.0'")
    write_program(sshd_directory / "bin/compute-sanitizer", 'echo "sanitizer: $1 $2 $3 $4"; shift 6; exec "$@"')
    pip = f"PIP_NO_INDEX=1 PIP_CONFIG_FILE=/dev/null PIP_FIND_LINKS={sshd_directory}/wheels"
    (sshd_directory / "sshd_config").write_text(f"""
        ListenAddress 127.0.0.1:{port}
        HostKey {sshd_directory}/host_key
        AuthorizedKeysFile {sshd_directory}/user_key.pub
        PidFile none
        StrictModes no
        UsePAM no
        PasswordAuthentication no
        KbdInteractiveAuthentication no
        SetEnv PATH={sshd_directory}/bin:/usr/bin:/bin HOME={sshd_directory} {pip}
    """)
    (sshd_directory / "known_hosts").write_text(f"box {(sshd_directory / 'host_key.pub').read_text()}")
    config = sshd_directory / "the user's ssh config"
    config.write_text(format_client_config(sshd_directory, port, sshd_directory / "known_hosts"))
    with (sshd_directory / "log").open("w") as log:
        server = subprocess.Popen([SSHD, "-D", "-e", "-f", sshd_directory / "sshd_config"], stderr=log)
    try:
        while "listening" not in (sshd_directory / "log").read_text():
            assert server.poll() is None, (sshd_directory / "log").read_text()
            time.sleep(0.02)
        yield SimpleNamespace(
            directory=sshd_directory,
            config=config,
            gpu=gpu,
            unknown_key=format_client_config(sshd_directory, port, sshd_directory / "no_known_hosts"),
            unreachable=format_client_config(sshd_directory, port, sshd_directory / "known_hosts")
            + "ProxyCommand false\n",
        )
    finally:
        server.terminate()
        server.wait()
        Path(LOCK_FILE.format(gpu)).unlink(missing_ok=True)


@pytest.fixture
def host(sshd, tmp_path, monkeypatch):
    """Writes the server into the user's config. Returns the `folder` setting, the storage directory on it."""
    directory = tmp_path / "the host's $(directory)"
    config = tmp_path / "config/dsv4/remote.toml"
    config.parent.mkdir(parents=True)
    config.write_text(
        f'host = "box"\npython = "{sys.executable}"\nfolder = "{directory}"\nssh_config = "{sshd.config}"\n'
    )
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path / "config"))
    return directory


@pytest.fixture
def repo(tmp_path, monkeypatch):
    """An empty repository as the working directory, with `write_file`, `run_git` and `commit_all`."""
    root = tmp_path / "my project"
    root.mkdir()
    monkeypatch.chdir(root)
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path / "config"))
    monkeypatch.setenv("GIT_CONFIG_GLOBAL", os.devnull)

    def run_git(*arguments):
        identity = ["-c", "user.name=test", "-c", "user.email=test@example.invalid"]
        return subprocess.run(["git", *identity, *arguments], check=True, capture_output=True, text=True).stdout.strip()

    def write_file(name, text):
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text)

    def commit_all(message):
        run_git("add", "--all")
        run_git("commit", "--allow-empty", "-m", message)
        return run_git("rev-parse", "HEAD")

    run_git("init")
    return SimpleNamespace(root=root, run_git=run_git, write_file=write_file, commit_all=commit_all)


@pytest.fixture
def fire(repo, capfd):
    """A function that runs fire_b200_test in this process, and returns its exit code, output and results directory."""

    def run_command(*arguments):
        previous_results = set(repo.root.glob("fire-results/*"))
        result = CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)
        results = next(iter(set(repo.root.glob("fire-results/*")) - previous_results), None)
        return SimpleNamespace(code=result.exit_code, text="".join(capfd.readouterr()) + result.output, results=results)

    return run_command
