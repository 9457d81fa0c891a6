"""Which files reach the host, which stay there, and where the results are when a transfer fails."""

import platform
import shutil
from pathlib import Path

import pytest

from dsv4.remote import tree
from dsv4.remote.connection import Connection
from dsv4.remote.host.job import Exit, Stop


def select_names(repo, *explicit_names):
    selection = tree.select_files(repo.root, [repo.root / name for name in explicit_names])
    return [set(map(str, paths)) for paths in selection]


def test_untracked_files_are_omitted_except_python_sources(repo):
    repo.write_file(".gitignore", "ignored*")
    repo.write_file("tracked.json", "")
    repo.commit_all("first")
    untracked_names = {".env", "id_ed25519", "keys/server.pem", "config.py.bak", "line\nbreak"}
    for name in (*untracked_names, "new/module.py", "new/module.pyi", "ignored.py"):
        repo.write_file(name, "")
    assert select_names(repo) == [{".gitignore", "tracked.json", "new/module.py", "new/module.pyi"}, untracked_names]


def test_only_submodules_contribute_their_tracked_files(repo):
    for name in ("submodule", "clone"):
        repo.write_file(f"{name}/tracked.json", "")
        for arguments in (["init"], ["add", "."], ["commit", "-m", "first"]):
            repo.run_git("-C", name, *arguments)
        repo.write_file(f"{name}/.env", "")
        repo.write_file(f"{name}/new.py", "")
    repo.run_git("add", "submodule")
    included, omitted = select_names(repo)
    assert included == {"submodule/tracked.json", "submodule/new.py", "clone/new.py"}
    assert omitted == {"submodule/.env", "clone/.env", "clone/tracked.json"}


def test_send_includes_symlinks_and_their_targets_but_no_git_directory(repo):
    repo.write_file("data/v1/case.bin", "")
    repo.write_file("data/other.bin", "")
    repo.run_git("init", "data/v1")
    (repo.root / "latest").symlink_to("data/v1")
    assert select_names(repo, "latest") == [{"latest", "data/v1/case.bin"}, {"data/other.bin"}]
    assert select_names(repo, ".")[0] == {"latest", "data/v1/case.bin", "data/other.bin"}


def find_secrets(host):
    return [path for path in host.rglob("*") if path.is_file() and b"TOKEN=dummy" in path.read_bytes()]


def test_secrets_are_not_sent_through_symlinks_and_earlier_copies_are_deleted(repo, host, fire):
    repo.write_file("x.py", "print('flat script')")
    repo.write_file("settings/value.txt", "")
    (repo.root / "tracked_link").symlink_to(".env")
    repo.commit_all("first")
    for name in (".env", "../outside/value.txt"):
        repo.write_file(name, "TOKEN=dummy")
    shutil.rmtree(repo.root / "settings")
    (repo.root / "settings").symlink_to("../outside")
    (repo.root / "link.py").symlink_to(".env")
    assert fire("x.py", "--send", ".env").code == 0
    assert find_secrets(host)

    result = fire("x.py")
    assert (result.code, "flat script" in result.text) == (0, True)
    assert "includes one): '.env', 'settings'\n" in result.text
    assert not find_secrets(host)


def test_clean_deletes_only_project_directories(repo, host, fire, monkeypatch):
    repo.write_file("x.py", "print()")
    for name in ("other-0123abcd/last/tree", "other-0123abcd/runs", "backup-20260101/photos"):
        (host / name).mkdir(parents=True)
    result = fire("x.py", "--clean")
    assert (result.code, (result.results / "status.json").is_file()) == (0, True)
    assert fire("--clean-all", "--dry-run").code == 0
    assert {path.name for path in host.iterdir()} == {"other-0123abcd", "backup-20260101"}
    monkeypatch.chdir(repo.root.parent)
    assert fire("--clean").code == 2
    assert fire("--clean-all").code == 0
    assert [path.name for path in host.iterdir()] == ["backup-20260101"]


def test_a_directory_outside_git_is_not_sent(repo, host, fire):
    repo.write_file("x.py", "print()")
    shutil.rmtree(repo.root / ".git")
    result = fire("x.py")
    assert (result.code, "git init" in result.text, host.exists()) == (2, True, False)


@pytest.mark.parametrize("results", ["x.py", "x.py/results", "dangling/results"])
def test_results_directory_is_checked_before_connecting(repo, host, fire, results):
    repo.write_file("x.py", "print()")
    (repo.root / "dangling").symlink_to("missing")
    result = fire("x.py", "--results", results)
    assert (result.code, "--results" in result.text, host.exists()) == (2, True, False)


@pytest.mark.parametrize(("error", "code"), [(Stop(Exit.CONNECTION, "rsync failed"), 255), (KeyboardInterrupt(), 130)])
def test_a_failed_fetch_reports_the_remote_path(repo, host, fire, monkeypatch, error, code):
    def fail_fetch(*_):
        raise error

    monkeypatch.setattr(Connection, "fetch_results", fail_fetch)
    repo.write_file("x.py", "print('measured')")
    result = fire("x.py", "--clean")
    assert result.code == code
    assert "measured" in Path(result.text.rpartition("the results stay in box:")[2].strip(), "output.log").read_text()


def test_prebuilt_rejects_a_host_with_another_cpu_before_compiling(repo, host, fire, monkeypatch):
    host_cpu = platform.machine()
    monkeypatch.setattr(platform, "machine", lambda: "riscv64")
    repo.write_file("x.py", "print()")
    result = fire("x.py", "--prebuilt")
    assert (result.code, result.results, host.exists()) == (3, None, False)
    assert f"CPU (riscv64), but box has another CPU ({host_cpu})" in result.text
