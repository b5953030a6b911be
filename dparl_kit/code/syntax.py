"""One function's source and syntax, checked against the bytecode that really runs."""

import ast
import dis
import functools
import hashlib
import linecache
import types
from collections.abc import Iterator
from pathlib import Path
from typing import cast

FunctionNode = ast.FunctionDef | ast.AsyncFunctionDef | ast.Lambda
# Annotations change no result, and Python 3.15 gives every import `is_lazy`, which is never set within a function.
IGNORED_FIELDS = ("annotation", "returns", "is_lazy")


def source_of(code: types.CodeType) -> tuple[FunctionNode | None, str]:
    """A function's syntax and text; nothing where they are lost, or where its file has since been edited."""
    functions, text = functions_at(code)
    if len(functions) > 1:
        functions = _lambda_around(code, functions)
    if not functions:
        return None, ""
    function = functions[0]
    return function, "".join(text.splitlines(keepends=True)[_first_line(function) - 1 : function.end_lineno])


def functions_at(code: types.CodeType) -> tuple[list[FunctionNode], str]:
    """The functions of that name which begin on that line, and the text of their file or cell."""
    in_file = Path(code.co_filename).is_file()  # a notebook's cell is not, and keeps its text
    if in_file:
        linecache.checkcache(code.co_filename)
    text = "".join(linecache.getlines(code.co_filename))
    try:
        starts = _first_lines(text).get((code.co_name, bytecode_digest(code)), []) if in_file else [code.co_firstlineno]
        functions = _functions(text)
    except SyntaxError:
        return [], ""
    start = min(starts, key=lambda number: abs(number - code.co_firstlineno), default=0)
    return functions.get((code.co_name, start), []), text


def _lambda_around(code: types.CodeType, lambdas: list[FunctionNode]) -> list[FunctionNode]:
    """Of lambdas that share a line, the innermost whose body spans the places that the bytecode came from."""
    shift = lambdas[0].lineno - code.co_firstlineno  # lines may have been added above it since
    places = [
        ((line + shift, column), (end_line + shift, end_column))
        for line, end_line, column, end_column in code.co_positions()
        if line and end_line and column is not None and end_column
    ]

    def spans(node: FunctionNode) -> bool:
        body = cast(ast.expr, node.body)
        start, end = (body.lineno, body.col_offset), (body.end_lineno, body.end_col_offset)
        return bool(places) and all(start <= first and last <= end for first, last in places)

    return sorted(filter(spans, lambdas), key=lambda node: node.col_offset)[-1:]


def _first_line(node: FunctionNode) -> int:
    return min(part.lineno for part in (node, *getattr(node, "decorator_list", ())))


@functools.lru_cache(256)
def _functions(text: str) -> dict[tuple[str, int], list[FunctionNode]]:
    """The functions of a file or a cell, by name and first line."""
    found: dict[tuple[str, int], list[FunctionNode]] = {}
    for node in ast.walk(ast.parse(text)):
        if isinstance(node, FunctionNode):
            found.setdefault((getattr(node, "name", "<lambda>"), _first_line(node)), []).append(node)
    return found


@functools.lru_cache(256)
def _first_lines(text: str) -> dict[tuple[str, str], list[int]]:
    """Where each function of a file begins, by its name and bytecode."""
    found: dict[tuple[str, str], list[int]] = {}
    for code in nested_code(compile(text, "", "exec", dont_inherit=True)):
        found.setdefault((code.co_name, bytecode_digest(code)), []).append(code.co_firstlineno)
    return found


def nested_code(code: types.CodeType) -> Iterator[types.CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from nested_code(constant)


@functools.lru_cache(4096)
def bytecode_digest(code: types.CodeType) -> str:
    """A digest of a function's instructions. Unlike `syntax_digest`, it depends on the version of Python."""

    def argument(value: object) -> object:
        if isinstance(value, frozenset):
            return sorted(map(repr, value))
        return bytecode_digest(value) if isinstance(value, types.CodeType) else value

    return short_hash([(step.opname, argument(step.argval)) for step in dis.get_instructions(code)])


@functools.lru_cache(4096)
def syntax_digest(function: FunctionNode) -> str:
    """A digest of a function's syntax. `ast.dump` would change with Python's version, and keep docstrings."""

    def outline(node: object) -> object:
        if isinstance(node, list):
            return [outline(item) for item in node if not is_docstring(item)]
        if not isinstance(node, ast.AST):
            return node
        fields = {name: value for name, value in ast.iter_fields(node) if name not in IGNORED_FIELDS}
        return type(node).__name__, {name: outline(value) for name, value in fields.items() if value not in (None, [])}

    def is_docstring(node: object) -> bool:
        return isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant)

    return short_hash(outline(function))


def short_hash(value: object) -> str:
    return hashlib.sha256(ascii(value).encode()).hexdigest()[:16]
