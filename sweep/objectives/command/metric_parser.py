"""Parsing of metrics from the lines of a command's output."""

import contextlib
import json
import math
import re
from collections.abc import Iterable

from ipd.config.nested_dict import flatten_dict
from ipd.errors import InputError
from sweep.errors import TrialError
from sweep.redaction import redact_text

MAX_NUMBER_LENGTH = 200
_ESCAPE_CODE = re.compile(r"\x1b\[[0-?]*[ -/]*[@-~]")
_STEP_METRICS = ("step", "epoch")
"""The metrics that give a report its step in MLflow, in order of precedence."""
_WRAPPED_NUMBER = re.compile(
    r"""(?:[A-Za-z_][\w.]*\(|[\[('"\s])*(.*?)(?:\]*,\s*\w+=.*)?[\s,;:%|)\]}'".]*"""
)
"""Matches `tensor([0.5], device='cuda:0')`, or a number with punctuation that `\\S+` captured."""
_GROUPED_DIGITS = re.compile(r"[-+]?[1-9]\d{0,2}(,\d{3})+(\.\d+|,\d{3})")
"""Matches thousands separators, except in `1,234`, where the comma may be a decimal separator."""


def strip_escape_codes(line: str) -> str:
    """Remove ANSI escape codes, such as colours."""
    return _ESCAPE_CODE.sub("", line)


def get_step(metrics: dict[str, float]) -> int | None:
    """Return the report's integer `step` or `epoch` metric, if it has one."""
    steps = (metrics[name] for name in _STEP_METRICS if name in metrics)
    return next((int(step) for step in steps if step.is_integer() and abs(step) < 2**53), None)


def _compile_pattern(pattern: str) -> re.Pattern[str]:
    try:
        compiled = re.compile(pattern)
    except re.error as error:
        raise InputError(f"{pattern} is not a valid regular expression ({error})") from None
    if not compiled.groupindex and compiled.groups != 1:
        raise InputError(
            f"{pattern} requires a group around the number, as in loss=(\\S+), "
            "or a named group for each metric, as in loss=(?P<loss>\\S+)"
        )
    return compiled


def _parse_number(name: str, text: str) -> float | None:
    """Return None unless `text` holds exactly one unambiguous number."""
    match = _WRAPPED_NUMBER.fullmatch(text[:MAX_NUMBER_LENGTH])
    if not match or len(text) > MAX_NUMBER_LENGTH:
        return None
    number = match[1].replace("\N{MINUS SIGN}", "-")
    if name in _STEP_METRICS:
        number = re.sub(r"/\d+$", "", number)  # epoch 3/10
    if name in _STEP_METRICS or _GROUPED_DIGITS.fullmatch(number):
        number = re.sub(r",(?=\d{3})", "", number)
    try:
        return float(number)
    except ValueError:
        return None


def _require_number(name: str, text: str, line: str) -> float:
    if (number := _parse_number(name, text)) is None:
        raise TrialError(
            f"the metric {name}: expected a number, got {redact_text(text)[:80]!r}. Print a plain "
            f"number, or make `pattern` match only the number. The line was: {line.strip()}"
        )
    return number


class MetricParser:
    """Extracts metrics from lines that are JSON objects or that match one of `patterns`.

    Args:
        patterns: Regular expressions, each with named groups or with one unnamed group.
        primary_metric: The metric that an unnamed group captures.

    Raises:
        InputError: A pattern is invalid, or has no usable group.
    """

    def __init__(self, patterns: Iterable[str], primary_metric: str) -> None:
        self._patterns, self._primary_metric = list(map(_compile_pattern, patterns)), primary_metric

    def _parse_json(self, line: str) -> dict[str, float]:
        fields, metrics = {}, {}
        if line.lstrip().startswith("{"):
            with contextlib.suppress(ValueError, RecursionError):
                fields = flatten_dict(json.loads(line))
        for name, value in fields.items():
            text = str(float(value) if isinstance(value, bool) else value)
            if name == self._primary_metric:  # JavaScript and pandas write NaN as null
                metrics[name] = math.nan if value is None else _require_number(name, text, line)
            elif not isinstance(value, list) and (number := _parse_number(name, text)) is not None:
                metrics[name] = number
        return metrics

    def parse_line(self, line: str) -> dict[str, float]:
        """Parse one line. JSON fields that are not numbers, such as labels, are ignored.

        Raises:
            TrialError: The primary metric's JSON field, or a pattern's match, is not a number.
        """
        metrics = self._parse_json(line)
        for pattern in self._patterns:
            for match in pattern.finditer(line):
                for name, text in (match.groupdict() or {self._primary_metric: match[1]}).items():
                    if text:  # an optional group may match nothing
                        metrics[name] = _require_number(name, text, line)
        return metrics
