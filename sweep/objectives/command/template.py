"""Command lines with placeholders for a trial's settings. No shell parses or splits a value."""

import json
import re
import shlex
from collections.abc import Collection, Iterator, Mapping
from typing import Any

from ipd.config.nested_dict import NestedDict, flatten_dict
from ipd.errors import InputError
from sweep.naming import format_suggestion
from sweep.spec.space import MISSING, get_setting

BUILTIN_PLACEHOLDERS = ("trial", "cpus", "gpus", "checkpoints", "seed")
"""Every trial has a value for these. A setting with the same name takes precedence."""
SETTINGS_PLACEHOLDER = "settings"
"""Expands to --name=value for every setting that has no placeholder of its own."""
OVERRIDES_PLACEHOLDER = "overrides"
"""Like `SETTINGS_PLACEHOLDER`, but expands to name=value in Hydra's override grammar."""
_PLACEHOLDER = re.compile(r"\{\{([^\W\d][\w.-]*)\}\}|\{([^\W\d][\w.-]*)\}")
"""Matches an escaped `{{name}}` as group 1, or `{name}` as group 2."""
_OPTION = r"--?\w[\w.-]*"
_SHELL_OPERATOR = re.compile(r"\|\|?|&&?|;|\d?>>?(&\d)?|<")


def _format_argument(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value)


def _format_override(value: Any) -> str:
    """Format `value` so that Hydra parses it as the same value, of the same type."""
    if isinstance(value, list):
        return f"[{','.join(map(_format_override, value))}]"
    if isinstance(value, dict):
        items = (f"{key}:{_format_override(item)}" for key, item in value.items())
        return f"{{{','.join(items)}}}"
    if isinstance(value, str):  # A backslash is an escape only before a quote.
        escaped = re.sub(r"(\\*)('|\Z)", lambda match: 2 * match[1] + (match[2] and "\\'"), value)
        return f"'{escaped}'"
    return json.dumps(value)


def _are_overlapping(first_path: str, second_path: str) -> bool:
    """Return whether two dotted paths are equal, or one is a group that contains the other."""
    return f"{first_path}.".startswith(f"{second_path}.") or second_path.startswith(
        f"{first_path}."
    )


def _find_placeholders(word: str) -> list[str]:
    return [path for _, path in _PLACEHOLDER.findall(word) if path]


def _render_word(word: str, values: Mapping[str, Any], *, omit_null: bool) -> list[str] | None:
    """Return the arguments for `word`. A list expands to one argument per item.

    Return None if `word` is omitted, as when its setting belongs to another case.
    """
    word_values = [get_setting(values, path) for path in _find_placeholders(word)]
    if MISSING in word_values or (omit_null and None in word_values):
        return None
    if word_values and _PLACEHOLDER.fullmatch(word) and isinstance(word_values[0], list):
        return [_format_argument(item) for item in word_values[0]]

    def substitute_match(match: re.Match[str]) -> str:
        return f"{{{match[1]}}}" if match[1] else _format_argument(get_setting(values, match[2]))

    return [_PLACEHOLDER.sub(substitute_match, word)]


def _split_command(command: str) -> list[str]:
    """Split `command` as a shell would, and reject syntax that only a shell could interpret."""
    command = command.replace("\N{NO-BREAK SPACE}", " ")  # as pasted from a web page
    try:
        words = shlex.split(command)
    except ValueError as error:  # the message omits the command, which may contain a secret
        raise InputError(f"cannot parse the command: {str(error).lower()}") from None
    unquoted_text = re.sub(r"\\.|'[^']*'|\"(\\.|[^\"])*\"", "_", command)
    for word in unquoted_text.split():
        if _SHELL_OPERATOR.fullmatch(word) or re.match(r"\$[A-Za-z_({]|~/", word):
            raise InputError(
                f"the command runs without a shell, so {word} would be passed literally. "
                "Quote it if that is intended, or put the command in a script."
            )
    return words


class CommandTemplate:
    """A stage's `command`, given as one string or as a list of words.

    Args:
        command: The command line.
        setting_names: The stage's top-level settings, which take precedence over `{settings}` and
            `{overrides}`.

    Raises:
        InputError: The command is empty, cannot be parsed, or uses shell syntax.
    """

    def __init__(self, command: str | list[str], setting_names: Collection[str] = ()) -> None:
        self.words = _split_command(command) if isinstance(command, str) else command
        if not self.words:
            raise InputError("the command is empty")
        self.placeholders = {path for word in self.words for path in _find_placeholders(word)}
        self._catch_all_names = {SETTINGS_PLACEHOLDER, OVERRIDES_PLACEHOLDER} - set(setting_names)

    def check_placeholders(self, setting_paths: Collection[str]) -> None:
        """Raise InputError for a placeholder that is neither built in nor in `setting_paths`."""
        for word in self.words:
            for name in self._catch_all_names.intersection(_find_placeholders(word)):
                if word != f"{{{name}}}":
                    raise InputError(f"{{{name}}} must be a separate argument, and not part of one")
        for name in sorted(self.placeholders - {*BUILTIN_PLACEHOLDERS, *self._catch_all_names}):
            if not any(_are_overlapping(name, path) for path in setting_paths):
                hint = format_suggestion(name, [*setting_paths, *BUILTIN_PLACEHOLDERS])
                hint = hint or f" For literal braces, write {{{{{name}}}}}."
                raise InputError(f"{{{name}}} is not a setting.{hint}")

    def _has_placeholder(self, setting_path: str) -> bool:
        return any(_are_overlapping(name, setting_path) for name in self.placeholders)

    def uses_setting(self, setting_path: str) -> bool:
        """Return whether the setting is passed to the command."""
        return bool(self._catch_all_names & self.placeholders) or self._has_placeholder(
            setting_path
        )

    def render(self, settings: NestedDict, builtin_values: Mapping[str, Any]) -> list[str]:
        """Return the arguments for a trial. An option is omitted if its value is null or absent."""
        values = {**builtin_values, **settings}
        arguments: list[str] = []
        for previous_word, word in zip(["", *self.words], self.words, strict=False):
            if _PLACEHOLDER.fullmatch(word) and word[1:-1] in self._catch_all_names:
                arguments += self._iter_remaining_settings(settings, word[1:-1])
                continue
            follows_option = bool(
                re.fullmatch(_OPTION, previous_word) and _PLACEHOLDER.fullmatch(word)
            )
            is_inline_option = bool(re.fullmatch(rf"{_OPTION}=\{{[^{{}}]+\}}", word))
            rendered = _render_word(word, values, omit_null=follows_option or is_inline_option)
            if rendered is None and follows_option:
                arguments.pop()
            arguments += rendered or []
        return arguments

    def _iter_remaining_settings(self, settings: NestedDict, placeholder: str) -> Iterator[str]:
        for path, value in flatten_dict(settings).items():
            if self._has_placeholder(path):
                continue
            if placeholder == OVERRIDES_PLACEHOLDER:
                yield f"{path}={_format_override(value)}"
            elif value is not None:
                yield f"--{path}={_format_argument(value)}"
