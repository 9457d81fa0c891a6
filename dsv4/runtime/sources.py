"""Hashes the source of device code and its transitive imports, without importing it."""

import ast
import hashlib
from collections.abc import Iterator
from functools import cache
from importlib.util import resolve_name
from pathlib import Path

ROOT = Path(__file__).parents[2]
_PACKAGE = "dsv4"


@cache
def find_source_file(module: str) -> Path | None:
    """The file under `ROOT` that defines the module or package named `module`, if there is one."""
    stem = ROOT.joinpath(*module.split("."))
    return next((path for path in (stem / "__init__.py", stem.with_suffix(".py")) if path.is_file()), None)


@cache
def _read_source(path: Path) -> bytes:
    return path.read_bytes()


def _iterate_statements(node: ast.AST) -> Iterator[ast.AST]:
    """Like `ast.walk`, but skips expressions, which are most of the nodes."""
    for field in ("body", "orelse", "finalbody", "handlers", "cases"):
        for child in getattr(node, field, ()):
            yield child
            yield from _iterate_statements(child)


@cache
def _list_imports(path: Path) -> frozenset[str]:
    """The absolute dotted names that `path` imports, at any nesting depth, or reads as attributes of `dsv4`."""
    package = ".".join(path.relative_to(ROOT).parent.parts)
    module = ast.parse(_read_source(path))
    names: set[str] = set()
    bindings: set[str] = set()  # the local names of the dsv4 package
    for node in _iterate_statements(module):
        if isinstance(node, ast.Import):
            names.update(alias.name for alias in node.names)
            bindings.update(alias.asname or _PACKAGE for alias in node.names if alias.name.split(".")[0] == _PACKAGE)
        elif isinstance(node, ast.ImportFrom):
            parent = resolve_name("." * node.level + (node.module or ""), package)
            names.update(f"{parent}.{alias.name}" for alias in node.names)
    for node in ast.walk(module) if bindings else ():
        if isinstance(node, ast.Attribute) and isinstance(node.value, ast.Name) and node.value.id in bindings:
            names.add(f"{_PACKAGE}.{node.attr}")
    return frozenset(names)


def _iterate_dependencies(name: str) -> Iterator[str]:
    """The dotted names that `name` depends on directly: its parent package and its imports.

    `dsv4/__init__.py` re-exports the whole library, so only the export that `name` selects is followed.
    """
    parent, _, attribute = name.rpartition(".")
    if parent:
        yield parent
    if path := find_source_file(name):
        if name != _PACKAGE:
            yield from _list_imports(path)
    elif parent == _PACKAGE:
        exports = _list_imports(ROOT / _PACKAGE / "__init__.py")
        yield from (export for export in exports if attribute in ("*", export.rpartition(".")[2]))


def list_source_files(*modules: str) -> list[Path]:
    """The files of `modules` and of their transitive imports within dsv4 and their own top-level packages.

    Other packages are excluded because `ROOT` is site-packages in an installation.
    """
    packages = {module.partition(".")[0] for module in (_PACKAGE, *modules)}
    visited, pending = set(modules), list(modules)
    while pending:
        discovered = {name for name in _iterate_dependencies(pending.pop()) if name.partition(".")[0] in packages}
        pending += discovered - visited
        visited |= discovered
    return sorted(filter(None, map(find_source_file, visited)))


@cache
def hash_sources(*modules: str) -> str:
    """The SHA-256 of the contents of `list_source_files(*modules)`."""
    return hashlib.sha256(b"\0".join(map(_read_source, list_source_files(*modules)))).hexdigest()
