"""Finds plain Python variables that carry a value out of a device control-flow block.

The body of `with if_then(...)` or of a device loop is traced once, so `x = 2.0` in it would take effect whatever the
condition or the trip count. Every `with` statement of a device function counts as such a block. It may not assign a
variable that it has already read or that is read after it, an attribute other than `Register.value`, or an element of
an outer list. Callbacks, such as those of `if_else`, may not use `nonlocal`.
"""

import ast
import contextlib
import linecache
import sys
from collections.abc import Iterable, Iterator
from functools import cache
from types import FrameType
from typing import NamedTuple

_COMPREHENSIONS = ast.ListComp | ast.SetComp | ast.DictComp | ast.GeneratorExp


class Violation(NamedTuple):
    function: str
    line: int
    target: str


class _Access(NamedTuple):
    name: str
    is_write: bool
    line: int


def _iterate_free_reads(nodes: Iterable[ast.AST], parameters: Iterable[str] = ()) -> Iterator[_Access]:
    """The reads of outer variables in a nested scope."""
    accesses = [access for node in nodes for access in _iterate_accesses(node)]
    local_names = {*parameters, *(access.name for access in accesses if access.is_write)}
    return (access for access in accesses if access.name not in local_names)


def _iterate_accesses(node: ast.AST) -> Iterator[_Access]:
    """The reads and writes of the current scope's variables, in evaluation order."""
    children: Iterable[ast.AST] = ()
    match node:
        case ast.Name():
            yield _Access(node.id, isinstance(node.ctx, ast.Store), node.lineno)
        case ast.FunctionDef() | ast.Lambda():
            parameters = (x.arg for x in ast.walk(node.args) if isinstance(x, ast.arg))
            yield from _iterate_free_reads(ast.iter_child_nodes(node), parameters)
        case _ if isinstance(node, _COMPREHENSIONS):
            yield from _iterate_free_reads(ast.iter_child_nodes(node))
            children = [node.generators[0].iter]
        case ast.AugAssign(target=ast.Name(id=name)):
            yield _Access(name, False, node.lineno)
            children = node.value, node.target
        case ast.Assign():
            children = node.value, *node.targets
        case ast.AnnAssign() | ast.NamedExpr():
            children = [node.value, node.target] if node.value else []
        case ast.For():
            children = node.iter, node.target, *node.body, *node.orelse
        case _:
            children = ast.iter_child_nodes(node)
    for child in children:
        yield from _iterate_accesses(child)


def _find_live_names(nodes: Iterable[ast.AST]) -> set[str]:
    """The variables that `nodes` read before they write them."""
    first_accesses: dict[str, _Access] = {}
    for node in nodes:
        for access in _iterate_accesses(node):
            first_accesses.setdefault(access.name, access)
    return {name for name, access in first_accesses.items() if not access.is_write}


def _check_block(block: ast.With, following: list[ast.stmt]) -> Iterator[tuple[int, str]]:
    live_in = _find_live_names([block])
    live = live_in | _find_live_names(following)
    yield from ((x.line, x.name) for x in _iterate_accesses(block) if x.is_write and x.name in live)
    for node in ast.walk(block):
        match node:
            case ast.Attribute(ctx=ast.Store()) if node.attr != "value":
                yield node.lineno, ast.unparse(node)
            case ast.Subscript(ctx=ast.Store()) if _find_live_names([node.value]) & live_in:
                yield node.lineno, ast.unparse(node)


def _check_statements(statements: list[ast.stmt], following: list[ast.stmt]) -> Iterator[tuple[int, str]]:
    for i, statement in enumerate(statements):
        remaining = statements[i + 1 :] + following
        if isinstance(statement, ast.Nonlocal):
            yield from ((statement.lineno, name) for name in statement.names)
        elif isinstance(statement, ast.With):
            yield from _check_block(statement, remaining)
            yield from _check_statements(statement.body, remaining)
        elif isinstance(statement, ast.If | ast.For | ast.While):
            yield from _check_statements(statement.body, remaining)
            yield from _check_statements(statement.orelse, remaining)
            if not isinstance(statement, ast.If):  # The next iteration also follows.
                yield from _check_statements(statement.body, [statement])


@cache
def find_violations(source: str) -> list[Violation]:
    functions = (node for node in ast.walk(ast.parse(source)) if isinstance(node, ast.FunctionDef))
    return sorted({Violation(x.name, *finding) for x in functions for finding in _check_statements(x.body, [])})


def check_caller(library_file: str) -> None:
    """Raise SyntaxError if the nearest calling function outside `library_file` has a violation."""
    frame: FrameType | None = sys._getframe(1)
    while frame and frame.f_code.co_filename in (library_file, contextlib.__file__):
        frame = frame.f_back
    if frame is None:
        return
    path = frame.f_code.co_filename
    for function, line, target in find_violations("".join(linecache.getlines(path))):
        if function == frame.f_code.co_name:
            raise SyntaxError(
                f"{path}:{line}: `{target}` is assigned in a device control-flow block of {function}(), which takes "
                "effect unconditionally; keep the value in a Register or a RegisterArray"
            )
