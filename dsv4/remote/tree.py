"""The user's working tree: which files are sent, and which packages it requires."""

import os
import subprocess
import tomllib
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

from dsv4.remote.host.job import Exit, Stop

# Git hooks and aliases set these variables, which would redirect a command to another repository.
_GIT_PATH_VARIABLES = ("GIT_DIR", "GIT_WORK_TREE", "GIT_INDEX_FILE", "GIT_COMMON_DIR")
_PYTHON_SUFFIXES = (".py", ".pyi")


class FileSelection(NamedTuple):
    """Sorted paths, relative to the repository root."""

    included: list[Path]
    omitted: list[Path]
    """The untracked files that are neither ignored nor included."""


def run_git(directory: Path, *arguments: str) -> str:
    """Run git in `directory` and return its standard output. Raises CalledProcessError."""
    environment = {name: value for name, value in os.environ.items() if name not in _GIT_PATH_VARIABLES}
    command = ["git", *arguments]
    result = subprocess.run(command, cwd=directory, env=environment, input=b"", capture_output=True, check=True)
    return os.fsdecode(result.stdout).removesuffix("\n")


def find_root(directory: Path) -> Path | None:
    return next((parent for parent in (directory, *directory.parents) if (parent / ".git").exists()), None)


def _iterate_git_files(root: Path) -> Iterator[tuple[Path, bool]]:
    """Each existing file that is not ignored, relative to `root`, and whether it is tracked.

    A submodule's tracked files count as tracked. No file of an untracked nested repository does.
    """
    for is_tracked, options in ((True, ["--cached"]), (False, ["--others", "--exclude-standard"])):
        for name in map(Path, filter(None, run_git(root, "ls-files", "-z", *options).split("\0"))):
            path = root / name
            # A tracked directory may have been replaced by a symlink that leaves the tree.
            if path.parent.resolve() != path.parent:
                continue
            if path.is_symlink() or path.is_file():
                yield name, is_tracked
            elif (path / ".git").exists():
                for nested_name, is_nested_tracked in _iterate_git_files(path):
                    yield name / nested_name, is_tracked and is_nested_tracked


def _iterate_explicit_files(root: Path, path: Path) -> Iterator[Path]:
    """The files at or below `path`, except in `.git`, and the symlinks through which `path` reaches them."""
    target = path.resolve()
    symlinks = [part.parent.resolve() / part.name for part in (path, *path.parents) if part.is_symlink()]
    for file in (*symlinks, target, *target.rglob("*")):
        if file.is_relative_to(root) and (file.is_symlink() or file.is_file()):
            name = file.relative_to(root)
            if ".git" not in name.parts:
                yield name


def select_files(root: Path, explicit_paths: Iterable[Path]) -> FileSelection:
    """Include tracked files, untracked Python sources and `explicit_paths`. Other untracked files may be secrets."""
    files = dict(_iterate_git_files(root))
    included = {name for name, is_tracked in files.items() if is_tracked or name.suffix in _PYTHON_SUFFIXES}
    included.update(name for path in explicit_paths for name in _iterate_explicit_files(root, path))
    return FileSelection(sorted(included), sorted(files.keys() - included))


def check_path_in_tree(root: Path, path: Path) -> None:
    """Raise `Stop` unless `path` exists and resolves to a location under `root`."""
    if not path.exists():
        raise Stop(Exit.USAGE, f"{path} does not exist")
    if not path.resolve().is_relative_to(root):
        raise Stop(Exit.USAGE, f"{path} is outside {root}, and only that tree is sent")


def read_requirements(root: Path, with_compiler: bool) -> list[str]:
    """The dependencies in the tree's pyproject.toml, and pytest."""
    path = root / "pyproject.toml"
    try:
        dependencies = tomllib.loads(path.read_text(encoding="utf-8-sig"))["project"]["dependencies"]
    except (KeyError, TypeError):
        dependencies = None
    except (OSError, ValueError) as error:
        raise Stop(Exit.USAGE, f"--setup needs {path}, which cannot be read as UTF-8 TOML: {error}") from None
    if not isinstance(dependencies, list) or not all(isinstance(name, str) for name in dependencies):
        raise Stop(Exit.USAGE, f'--setup needs a list such as dependencies = ["torch"] under [project] in {path}')
    return [*(name for name in dependencies if with_compiler or not name.startswith("nvidia-cutlass-dsl")), "pytest"]
