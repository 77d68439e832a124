"""Conversion of W&B's `parameters` and `command`, so that a script gets the same arguments.

W&B formats values as Python does (`True`, `None`, `[1, 2]`), so every value that is not a number is
stored in the spec as that text.
"""

import json
import math
import re
from collections.abc import Callable, Iterator
from typing import Any

from ipd.errors import InputError
from sweep.spec.distributions import DISTRIBUTION_KINDS
from sweep.spec.wandb.ranges import convert_range
from sweep.spec.wandb.schema import WandbParameter, WandbSweep

DEFAULT_COMMAND = ("${env}", "${interpreter}", "${program}", "${args}")
DEFAULT_PROGRAM = "train.py"
_ARGUMENT_FORMATS = {
    "${args}": ["--{}={}"],
    "${args_no_boolean_flags}": ["--{}={}"],
    "${args_no_equals}": ["--{0}", "{1}"],
    "${args_no_hyphens}": ["{}={}"],
    "${args_append_hydra}": ["+{}={}"],
    "${args_override_hydra}": ["++{}={}"],
}
"""The words into which each macro expands a parameter's name and value."""
_JSON_MACRO = "${args_json}"
_RESERVED_KEYS = {"cases", "min", "max", "low", "high", *DISTRIBUTION_KINDS}
"""A mapping of settings with one of these keys could be read as a distribution or as cases."""


def _escape_placeholders(word: str) -> str:
    return re.sub(r"\{[^\W\d][\w.-]*\}", r"{\g<0>}", word)


class CommandConverter:
    """Builds a stage's `command` and `settings`.

    Args:
        sweep: The W&B sweep.
        notes: The list to which each key without an exact equivalent is appended.

    Raises:
        InputError: A parameter is invalid.
    """

    def __init__(self, sweep: WandbSweep, notes: list[str]) -> None:
        self._sweep, self._notes = sweep, notes
        self.settings: dict[str, Any] = {}
        """The value or distribution at each dotted path."""
        self._group_paths: set[str] = set()
        self.command = list(self._iter_command_words())

    def _iter_command_words(self) -> Iterator[str]:
        words = list(map(str, self._sweep.command or DEFAULT_COMMAND))
        if words[0] == "${env}" and "=" not in "".join(words[1:2]):
            del words[0]
        if "${program}" in words and self._sweep.program is None:
            self._notes.append(
                f"program: the file names none, so the command runs {DEFAULT_PROGRAM}. To tune a "
                "function instead, replace `command` with `function: FILE.py:NAME`"
            )
        replacements = {
            "${env}": "env",
            "${interpreter}": "python",
            "${program}": self._sweep.program or DEFAULT_PROGRAM,
        }
        macro = next((word for word in words if word in (*_ARGUMENT_FORMATS, _JSON_MACRO)), None)
        has_arguments = False
        for word in words:
            if word == macro and not has_arguments:
                has_arguments = True
                yield from self._iter_arguments(macro)
            elif word not in replacements and re.fullmatch(r"\$\{\w+\}", word):
                self._notes.append(f"command: {word} has no equivalent, and is omitted")
            else:
                if "${envvar:" in word:
                    self._notes.append(f"command: {word} is not expanded. Write the value instead")
                yield _escape_placeholders(replacements.get(word, word))
        if not has_arguments:
            self._notes.append("command: the settings are appended to it as --name=value")
            yield from self._iter_arguments("${args}")

    def _iter_arguments(self, macro: str) -> Iterator[str]:
        parameters = self._sweep.parameters
        if macro == _JSON_MACRO:
            yield self._convert_group(parameters, "", json.dumps)
            return
        for name, parameter in parameters.items():
            values = [parameter.value, *(parameter.values or [])]
            if macro == "${args_no_boolean_flags}" and bool in map(type, values):
                yield self._add_setting(name, parameter, _create_flag_formatter(name))
                continue
            if parameter.parameters is None:
                value_text = self._add_setting(name, parameter, _create_formatter(str))
            else:
                value_text = self._convert_group(parameter.parameters, f"{name}.", repr)
            name_text = _escape_placeholders(name)
            yield from (word.format(name_text, value_text) for word in _ARGUMENT_FORMATS[macro])

    def _convert_group(
        self, parameters: dict[str, WandbParameter], prefix: str, to_literal: Callable[[Any], str]
    ) -> str:
        """Return a dict literal with a placeholder for each value."""
        items = []
        for name, parameter in parameters.items():
            if parameter.parameters is None:
                text = self._add_setting(prefix + name, parameter, _create_formatter(to_literal))
            else:
                text = self._convert_group(parameter.parameters, f"{prefix}{name}.", to_literal)
            items.append(f"{_escape_placeholders(to_literal(name))}: {text}")
        return f"{{{', '.join(items)}}}"

    def _create_path(self, name: str) -> str:
        """Return an unused setting path that is valid as a placeholder, and resembles `name`."""
        keys = [re.sub(r"[^\w-]+", "_", key).strip("_-") or "_" for key in name.split(".")]
        keys = [f"_{key}" if key in _RESERVED_KEYS or key[0].isdigit() else key for key in keys]
        path = ""
        for index, key in enumerate(keys):
            is_leaf = index == len(keys) - 1
            path += f".{key}" if index else key
            while path in self.settings or (is_leaf and path in self._group_paths):
                path += "_"
            if not is_leaf:
                self._group_paths.add(path)
        return path

    def _add_setting(
        self, name: str, parameter: WandbParameter, format_value: Callable[[Any], Any]
    ) -> str:
        """Add the setting for `parameter`, and return its placeholder."""

        def add_note(text: str) -> None:
            self._notes.append(f"parameters.{name}: {text}")

        for key in sorted((parameter.model_extra or {}).keys() - {"a", "b"}):
            add_note(f"{key} has no equivalent, and is omitted")
        path = self._create_path(name)
        if "value" in parameter.model_fields_set:
            self.settings[path] = format_value(parameter.value)
        elif parameter.values:
            items = {json.dumps(item): item for item in map(format_value, parameter.values)}
            if len(items) < len(parameter.values):
                add_note("each repeated value is listed once")
            self.settings[path] = {"choice": list(items.values())}
        else:
            try:
                self.settings[path] = convert_range(parameter, add_note)
            except InputError as error:
                raise InputError(f"parameters.{name}: {error}") from None
        return f"{{{path}}}"


def _create_formatter(to_text: Callable[[Any], str]) -> Callable[[Any], Any]:
    """Return a function that keeps a finite number, and converts any other value to text."""

    def format_value(value: Any) -> Any:
        is_number = type(value) is int or (type(value) is float and math.isfinite(value))
        return value if is_number else to_text(value)

    return format_value


def _create_flag_formatter(name: str) -> Callable[[Any], list[str]]:
    """Return a function that converts a value to the arguments of `${args_no_boolean_flags}`."""

    def to_arguments(value: Any) -> list[str]:
        if isinstance(value, bool):
            return [f"--{name}"] if value else []
        return [f"--{name}={value}"]

    return to_arguments
