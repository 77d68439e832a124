"""Conditions between settings, such as `width % heads == 0`, which simpleeval evaluates."""

import ast
import functools
import math
from collections.abc import Callable, Mapping
from typing import Any

import simpleeval

from ipd.errors import InputError
from sweep.naming import format_suggestion

MAX_CONDITION_LENGTH = 500
_FUNCTIONS: dict[str, Callable[..., Any]] = {
    function.__name__: function
    for function in (abs, len, max, min, round, sum, math.log2, math.sqrt)
}
_CONSTANTS = {"true": True, "false": False, "null": None}
_ALLOWED_NODES = (
    *(ast.BoolOp, ast.BinOp, ast.UnaryOp, ast.Compare, ast.IfExp, ast.Call, ast.Subscript),
    *(ast.Name, ast.Constant, ast.List, ast.Tuple),
    *(ast.boolop, ast.operator, ast.unaryop, ast.cmpop, ast.Load),
)


def _compute_power(base: float, exponent: float) -> float:
    math.pow(base, exponent)  # Raises OverflowError before a huge integer power takes minutes.
    return base**exponent


@functools.cache
def _create_evaluator() -> simpleeval.EvalWithCompoundTypes:
    operators = simpleeval.DEFAULT_OPERATORS | {ast.Pow: _compute_power}
    return simpleeval.EvalWithCompoundTypes(operators, dict(_FUNCTIONS))


class _PathJoiner(ast.NodeTransformer):
    """Turns `model.width` into one name, so that no expression can access a Python attribute."""

    def __init__(self) -> None:
        self.paths: dict[str, None] = {}

    def visit_Attribute(self, node: ast.Attribute) -> ast.AST:
        path = ast.unparse(node)
        is_path = all(key.isidentifier() for key in path.split("."))
        return self.visit_Name(ast.Name(path, ast.Load())) if is_path else node

    def visit_Name(self, node: ast.Name) -> ast.AST:
        if node.id in _CONSTANTS:
            return ast.Constant(_CONSTANTS[node.id])
        self.paths[node.id] = None
        return node

    def visit_Call(self, node: ast.Call) -> ast.AST:
        if (name := ast.unparse(node.func)) not in _FUNCTIONS:
            raise SyntaxError(f"the functions are {', '.join(_FUNCTIONS)}, not {name}")
        node.args = [self.visit(argument) for argument in node.args]
        return node


class Condition:
    """An expression over a trial's settings that must be true for the trial to run.

    Raises:
        InputError: `text` is not a supported expression.
    """

    def __init__(self, text: str) -> None:
        if len(text) > MAX_CONDITION_LENGTH:
            raise InputError(f"conditions: each may have at most {MAX_CONDITION_LENGTH} characters")
        self.text, joiner = text, _PathJoiner()
        try:
            self._tree = joiner.visit(ast.parse(" ".join(text.split()), mode="eval").body)
            for node in ast.walk(self._tree):
                if not isinstance(node, _ALLOWED_NODES):
                    raise SyntaxError(f"{type(node).__name__} is not supported")
        except (SyntaxError, RecursionError) as error:
            raise InputError(
                f"conditions: cannot parse {text!r}: {error.args[0]}. "
                "Write a Python expression, such as width % heads == 0."
            ) from None
        self.paths = list(joiner.paths)
        """The dotted paths of the settings, and the names of the cases, that it refers to."""

    def check_paths(self, known_paths: set[str]) -> None:
        """Raise InputError unless the condition refers to settings, all in `known_paths`."""
        if not self.paths:
            raise InputError(f"conditions: {self.text!r} refers to no setting")
        for path in self.paths:
            if path not in known_paths:
                hint = format_suggestion(path, known_paths) or " If it is a string, quote it."
                raise InputError(f"conditions: {path} in {self.text!r} is not a setting.{hint}")

    def is_satisfied(self, values: Mapping[str, Any]) -> bool:
        """Evaluate the condition with `values`, the trial's settings by dotted path.

        It is satisfied if it refers to a setting that the trial lacks, such as one of another case.
        It is violated if its arithmetic is undefined, as in a division by zero.

        Raises:
            InputError: An operator does not apply to the values' types.
        """
        if any(path not in values for path in self.paths):
            return True
        evaluator = _create_evaluator()
        evaluator.names = values
        try:
            return bool(evaluator.eval(self.text, self._tree))
        except ArithmeticError, LookupError, ValueError:
            return False
        except (TypeError, simpleeval.InvalidExpression) as error:
            raise InputError(f"conditions: cannot evaluate {self.text!r}: {error}") from None
