"""The syntax tree of a loaded function, in a form that is the same in every Python version."""

import __future__

import ast
import contextlib
import linecache
import sys
import warnings
from collections.abc import Iterator
from types import CodeType
from typing import Any


def _serialize_node(node: Any) -> Any:
    """Omit positions, and empty fields, since new Python versions add those."""
    if isinstance(node, ast.Constant):
        return ascii(node.value)
    if isinstance(node, list):
        return [_serialize_node(item) for item in node]
    if not isinstance(node, ast.AST):
        return node
    fields = ((name, value) for name, value in ast.iter_fields(node) if value)
    return [type(node).__name__, {name: _serialize_node(value) for name, value in fields}]


def _walk_code(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _walk_code(constant)


def _get_first_line(node: Any) -> int:
    return min(part.lineno for part in (node, *getattr(node, "decorator_list", ())))


def _find_node(statement: ast.stmt, code: CodeType) -> ast.AST | None:
    """Return the definition of `code` in `statement`. One line may have several lambdas."""
    spans = [
        ((line, column), (end_line, end_column))
        for line, end_line, column, end_column in code.co_positions()
        if None not in (line, end_line, column, end_column) and (column or end_column)
    ]
    matching_lambda = None
    for node in ast.walk(statement):  # outer nodes come first
        if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef):
            if (node.name, _get_first_line(node)) == (code.co_name, code.co_firstlineno):
                return node
        elif isinstance(node, ast.Lambda) and code.co_name == "<lambda>":
            body = node.body
            if ((body.lineno, body.col_offset), (body.end_lineno, body.end_col_offset)) in spans:
                matching_lambda = matching_lambda or node
    return matching_lambda


def _read_source(filename: str) -> str:
    if filename == "<string>" and "-c" in sys.orig_argv[:-1]:
        return sys.orig_argv[sys.orig_argv.index("-c") + 1]
    return "".join(linecache.getlines(filename))  # notebooks register their cells there


class SourceIndex:
    """Finds the definitions of code objects, and caches the files that it parses."""

    def __init__(self) -> None:
        self._statements: dict[str, list[ast.stmt]] = {}
        self._compiled: dict[tuple[Any, ...], list[CodeType]] = {}

    def _parse_file(self, filename: str) -> list[ast.stmt]:
        if filename not in self._statements:
            self._statements[filename] = ast.parse(_read_source(filename)).body
        return self._statements[filename]

    def _is_compiled_from(self, code: CodeType, statements: list[ast.stmt]) -> bool:
        flags = code.co_flags & __future__.annotations.compiler_flag
        key = (flags, *statements)
        if key not in self._compiled:
            flags |= ast.PyCF_ALLOW_TOP_LEVEL_AWAIT
            module = compile(ast.Module(statements, []), "", "exec", flags, dont_inherit=True)
            self._compiled[key] = list(_walk_code(module))
        return code in self._compiled[key]

    def get_syntax_tree(self, code: CodeType) -> Any:
        """Return the definition of `code` as nested lists and dicts.

        Return None if there is no source, or if it has been edited since `code` was compiled.
        """
        with contextlib.suppress(SyntaxError, ValueError), warnings.catch_warnings(action="ignore"):
            statements = self._parse_file(code.co_filename)
            for statement in statements:
                if (
                    not _get_first_line(statement)
                    <= code.co_firstlineno
                    <= (statement.end_lineno or 0)
                ):
                    continue
                node = _find_node(statement, code)
                # A notebook compiles each statement separately, which changes the bytecode.
                units = (statements, [statement])
                if node and any(self._is_compiled_from(code, unit) for unit in units):
                    return _serialize_node(node)
        return None
