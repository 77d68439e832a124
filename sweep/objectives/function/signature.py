"""How a user's function receives its settings: in a `Trial`, as keyword arguments, or both."""

import math
import re
from collections.abc import Callable, Collection
from dataclasses import dataclass, field, replace
from inspect import Parameter
from typing import Any, Self

from ipd.errors import InputError
from ipd.usercode.signatures import get_parameters
from sweep.naming import format_suggestion
from sweep.trial import Trial

SEED_KEY = "seed"
_KEYWORD_KINDS = (Parameter.POSITIONAL_OR_KEYWORD, Parameter.KEYWORD_ONLY)


def _is_json_scalar(value: Any) -> bool:
    if type(value) is float:
        return math.isfinite(value)
    return value is None or type(value) in (bool, int, str)


def _is_required_keyword(parameter: Parameter) -> bool:
    return parameter.default is Parameter.empty and parameter.kind in _KEYWORD_KINDS


def _takes_trial(parameters: list[Parameter], setting_names: Collection[str]) -> bool:
    """Return whether the first parameter receives the `Trial`.

    It does if it is named `trial`, is annotated as a `Trial`, or is the only required parameter and
    no setting has its name.
    """
    if not parameters or parameters[0].kind in (Parameter.KEYWORD_ONLY, Parameter.VAR_KEYWORD):
        return False
    first, *remaining = parameters
    if first.name == "trial" or re.search(r"\bTrial\b", str(first.annotation)):
        return True
    return (
        first.name not in setting_names
        and first.default is Parameter.empty
        and not any(map(_is_required_keyword, remaining))
    )


@dataclass(frozen=True)
class CallSignature:
    """The parameters of a user's function. It can be unpickled without importing the function."""

    takes_trial: bool
    required_names: tuple[str, ...]
    optional_names: tuple[str, ...]
    has_var_keyword: bool
    """Whether the function has a `**settings` parameter."""
    defaults: dict[str, Any] = field(default_factory=dict)
    """The default values that a study can store."""

    @classmethod
    def from_function(cls, function: Any, setting_names: Collection[str]) -> Self:
        """Inspect `function`. `setting_names` are the names that any trial's settings may have.

        Raises:
            InputError: `function` is not callable.
        """
        if not callable(function):
            raise InputError(f"expected a function, got {type(function).__name__}")
        parameters = list(get_parameters(function).values())
        takes_trial = _takes_trial(parameters, setting_names)
        keywords = {
            parameter.name: parameter.default
            for parameter in parameters[takes_trial:]
            if parameter.kind in _KEYWORD_KINDS
        }
        required_names = tuple(name for name in keywords if keywords[name] is Parameter.empty)
        if takes_trial:  # the function reads its other settings from the trial
            return cls(True, required_names, (), False)
        optional_names = tuple(name for name in keywords if name not in required_names)
        has_var_keyword = any(parameter.kind is Parameter.VAR_KEYWORD for parameter in parameters)
        defaults = {name: value for name, value in keywords.items() if _is_json_scalar(value)}
        return cls(False, required_names, optional_names, has_var_keyword, defaults)

    @property
    def keyword_names(self) -> tuple[str, ...]:
        return *self.required_names, *self.optional_names

    def accepts_keyword(self, name: str) -> bool:
        return self.has_var_keyword or name in self.keyword_names

    def check_settings(self, setting_names: Collection[str], *, has_seeds: bool) -> None:
        """Raise InputError if the function cannot be called with one trial's settings."""
        for name in setting_names:
            if not (self.takes_trial or self.accepts_keyword(name)):
                hint = format_suggestion(name, self.keyword_names)
                raise InputError(f"the function has no parameter {name}.{hint}")
        for name in self.required_names:
            if name not in setting_names and not (has_seeds and name == SEED_KEY):
                raise InputError(f"the function requires {name}, but no setting has that name")

    def call_function(self, function: Callable[..., Any], trial: Trial, *, has_seeds: bool) -> Any:
        """Call `function` for `trial`. With `has_seeds`, the setting `seed` defaults to 0."""
        if has_seeds and SEED_KEY not in self.optional_names:
            trial = replace(trial, settings={SEED_KEY: 0, **trial.settings})
        keywords = {
            name: value for name, value in trial.settings.items() if self.accepts_keyword(name)
        }
        return function(trial, **keywords) if self.takes_trial else function(**keywords)
