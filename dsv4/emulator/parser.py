"""Parses PTX text into kernels, variables and instructions. It attaches no meaning to opcodes."""

import math
import re
from collections import ChainMap
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from dsv4.emulator.faults import Unsupported


class Register(NamedTuple):
    name: str
    scope: int
    bits: int


class Address(NamedTuple):
    """`[base + offset]`, or `[base, {coordinates}]` for a tensor map."""

    base: Any
    offset: int
    coordinates: list[Any]


class Negated(NamedTuple):
    predicate: Register


@dataclass(eq=False)
class Label:
    index: int = -1


# A list is a vector `{a, b}`, a call's `(a, b)` or a pair `a|b`. A str names a variable or a special register.
Operand = Any


class Variable(NamedTuple):
    name: str
    space: str
    alignment: int
    size: int  # 0 for dynamic shared memory
    initial: bytes


class Instruction(NamedTuple):
    opcode: str
    operands: list[Operand]
    guard: Operand
    line: int
    text: str


@dataclass(eq=False)
class Kernel:
    name: str
    parameters: list[Variable]
    variables: list[Variable]
    directives: dict[str, list[int]]  # such as reqntid
    instructions: list[Instruction] = field(default_factory=list)


_COMMENT = re.compile(r"//[^\n]*|/\*.*?\*/|^[ \t]*\.(?:loc|file)\s[^\n]*", re.S | re.M)
_ENTRY = re.compile(r"\.entry\s+([\w$]+)\s*\(([^)]*)\)([^{]*)")
_MODULE_VARIABLE = re.compile(r"^(?:\.(?:extern|visible|weak)\s+)*(\.(?:shared|global|const)\s[^;]*);", re.M)
_STATEMENT = re.compile(r"[\s;]*([{}]|[\w$]+\s*:(?!:)|[^;]+)")
_INSTRUCTION = re.compile(r"(?:@\s*(!?\s*[\w%$]+)\s+)?([\w.:]+)\s*(.*)", re.S)
_TOKEN = re.compile(r"[\[\]{}(),|]|[^\[\]{}(),|]+")
_DECLARATION = re.compile(r"\.([bsuf])(\d+)\s(?:.*\s)?([\w$%]+)\s*((?:\[\d*\])*)\s*(?:=(.*))?$", re.S)


def parse_module(text: str) -> dict[str, Kernel]:
    """The kernels of a PTX module, by name."""
    text = _COMMENT.sub(lambda comment: "\n" * comment[0].count("\n"), text.rstrip("\0"))
    variables = [_parse_variable(match[1]) for match in _MODULE_VARIABLE.finditer(text)]
    kernels = {}
    for entry in _ENTRY.finditer(text):
        parameters = [_parse_variable(part.strip()) for part in entry[2].split(",") if part.strip()]
        directives = {
            name: [int(value) for value in re.findall(r"\d+", values)]
            for name, values in re.findall(r"\.(\w+)([\d,\s]*)", entry[3])
        }
        kernels[entry[1]] = kernel = Kernel(entry[1], parameters, list(variables), directives)
        _parse_body(kernel, text, entry.end())
    return kernels


def _parse_variable(text: str) -> Variable:
    match = _DECLARATION.search(text)
    if match is None:
        raise Unsupported(f"cannot parse the declaration `{text}`")
    _, bits, name, extents, initial = match.groups()
    width = int(bits) // 8
    alignment = re.search(r"\.align (\d+)", text)
    size = width * math.prod(int(extent or 0) for extent in re.findall(r"\[(\d*)\]", extents))
    values = [_parse_integer(value) % 256**width for value in re.findall(r"-?\w+", initial or "")]
    data = b"".join(value.to_bytes(width, "little") for value in values)
    return Variable(name, text.split()[0][1:], int(alignment[1]) if alignment else width, size, data)


class _Scope(NamedTuple):
    """The names visible in one brace scope. A parameterized name `%r<9>` is listed under its prefix."""

    scope_id: int
    names: ChainMap[str, Any]

    def declare_registers(self, statement: str) -> None:
        vector, ptx_type, names = re.findall(r"\.reg\s*(?:\.v(\d)\s*)?\.(\w+)\s*(.*)", statement, re.S)[0]
        bits = 1 if ptx_type == "pred" else math.prod(map(int, re.findall(r"\d+", ptx_type)))
        for name in names.split(","):
            name, family, _ = name.strip().partition("<")
            parts = [Register(f"{name}.{axis}", self.scope_id, bits) for axis in "xyzw"[: int(vector or 0)]]
            self.names.update({part.name: part for part in parts})
            self.names[name + family] = parts or Register(name, self.scope_id, bits)

    def resolve_operand(self, word: str) -> Operand:
        if word[0] == "!":
            return Negated(self.resolve_operand(word[1:].strip()))
        if word[0] in "-0123456789":
            return float(word) if "." in word else _parse_integer(word)
        if family := self.names.get(word.rstrip("0123456789") + "<"):
            return Register(word, family.scope, family.bits)
        return self.names.get(word, word)


def _parse_body(kernel: Kernel, text: str, position: int) -> None:
    scopes = [_Scope(0, ChainMap())]
    statements: list[tuple[str, int, _Scope]] = []
    line, line_position = 1, 0
    for match in _STATEMENT.finditer(text, position):
        statement = match[1].strip()
        if statement == "{":
            scopes.append(_Scope(match.start(1), scopes[-1].names.new_child()))
        elif statement == "}":
            scopes.pop()
            if len(scopes) == 1:
                break
        elif statement.endswith(":"):
            scopes[-1].names[statement[:-1].strip()] = Label(len(statements))
        elif statement.startswith(".reg"):
            scopes[-1].declare_registers(statement)
        elif statement.startswith((".shared", ".local", ".param")):
            kernel.variables.append(_parse_variable(statement))
        elif not statement.startswith(".pragma"):
            line, line_position = line + text.count("\n", line_position, match.start(1)), match.start(1)
            statements.append((statement, line, scopes[-1]))
    kernel.instructions = [_parse_instruction(*statement) for statement in statements]


def _parse_instruction(text: str, line: int, scope: _Scope) -> Instruction:
    text = " ".join(text.split())
    try:
        guard, opcode, rest = _INSTRUCTION.findall(text)[0]
        tokens = [token.strip() for token in reversed(_TOKEN.findall(rest)) if token.strip()]
        return Instruction(
            opcode, _parse_operands(tokens, scope), scope.resolve_operand(guard) if guard else None, line, text
        )
    except (IndexError, ValueError):
        raise Unsupported(f"cannot parse PTX line {line}: {text}") from None


def _parse_operands(tokens: list[str], scope: _Scope) -> list[Operand]:
    """Pop operands up to a closing bracket."""
    operands: list[Operand] = []
    while tokens and (token := tokens.pop()) not in "]})":
        if token in "{(":
            operands.append(_parse_operands(tokens, scope))
        elif token == "[":
            base, *offsets = tokens.pop().split("+")
            rest = _parse_operands(tokens, scope)
            operands.append(
                Address(scope.resolve_operand(base.strip()), sum(map(_parse_integer, offsets)), rest[0] if rest else [])
            )
        elif token == "|":
            operands[-1] = [operands[-1], scope.resolve_operand(tokens.pop())]
        elif token != ",":
            operands.append(scope.resolve_operand(token))
    return operands


def _parse_integer(word: str) -> int:
    """An integer, or the bits of a float written in hexadecimal."""
    word = word.strip().rstrip("U")
    if word[:2] in ("0f", "0F", "0d", "0D"):
        return int(word[2:], 16)
    return int(word, 0)
