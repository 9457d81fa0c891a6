"""Decides whether a Python file runs as a script or under pytest, without importing it."""

import ast
import re
from collections.abc import Iterator
from pathlib import Path

from dsv4.remote.host.job import Exit, Stop

_Function = ast.FunctionDef | ast.AsyncFunctionDef
_TEST_NAME = re.compile(r"test_|Test[A-Z0-9_]")


def _iterate_scope(scope: ast.AST) -> Iterator[ast.AST]:
    """The nodes below `scope`, without the contents of nested functions and classes."""
    for node in ast.iter_child_nodes(scope):
        yield node
        if not isinstance(node, _Function | ast.ClassDef):
            yield from _iterate_scope(node)


def _has_main_block(module: ast.Module) -> bool:
    conditions = (ast.unparse(node.test) for node in module.body if isinstance(node, ast.If))
    return any("__name__" in text and "'__main__'" in text and "!=" not in text for text in conditions)


def _has_tests(scope: ast.AST) -> bool:
    """Whether `scope` defines or imports a test that it does not call itself."""
    nodes = list(_iterate_scope(scope))
    called_names = {node.func.id for node in nodes if isinstance(node, ast.Call) and isinstance(node.func, ast.Name)}
    test_names = set()
    for node in nodes:
        if isinstance(node, _Function) and node.name.startswith("test"):
            test_names.add(node.name)
        elif isinstance(node, ast.ClassDef):
            inherits_tests = any(node.name.startswith("Test") or "Test" in ast.unparse(base) for base in node.bases)
            if inherits_tests or _has_tests(node):
                test_names.add(node.name)
        elif isinstance(node, ast.ImportFrom):
            test_names.update(filter(_TEST_NAME.match, (alias.asname or alias.name for alias in node.names)))
    return bool(test_names - called_names)


def _has_only_declarations(module: ast.Module) -> bool:
    """Whether the top level has no assertion and no call statement, such as `print(x)` or `main()`."""
    return not any(
        isinstance(node, ast.Assert | ast.Raise) or (isinstance(node, ast.Expr) and isinstance(node.value, ast.Call))
        for node in _iterate_scope(module)
    )


def is_script(path: Path) -> bool:
    """Whether `path` is a file that has a `__main__` block or has no tests."""
    if not path.is_file():
        return False
    try:
        module = ast.parse(path.read_bytes(), path)
    except (SyntaxError, ValueError) as error:
        raise Stop(Exit.USAGE, f"{path} is not valid Python: {error}") from None
    # Such a file may generate or star-import its tests. As a script it would pass without running any.
    may_generate_tests = (path.match("test_*.py") or path.match("*_test.py")) and _has_only_declarations(module)
    return _has_main_block(module) or not (_has_tests(module) or may_generate_tests)
