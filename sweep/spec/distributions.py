"""The distributions that can replace a setting's value: a choice, or a numeric range."""

import functools
import json
import math
import random
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, replace
from fractions import Fraction
from typing import Any, Literal

from ipd.config.nested_dict import is_nonempty_mapping, unflatten_dict
from ipd.errors import InputError
from sweep.naming import format_suggestion
from sweep.redaction import MASK

RANGE_KINDS = ("uniform", "log", "int")
DISTRIBUTION_KINDS = ("choice", *RANGE_KINDS)
RANGE_OPTIONS = ("log", "step")
MAX_STEP_COUNT = 2**53
"""The maximum number of values in a stepped real range. Floats cannot distinguish more."""


def _parse_number(value: Any) -> float | None:
    """Parse a finite number, which may be a string such as "1e-3". Return None if invalid."""
    try:
        number = math.nan if isinstance(value, bool) else float(value)
    except TypeError, ValueError, OverflowError:
        return None
    return number if math.isfinite(number) else None


def _find_kind(value: Any) -> str | None:
    """Return the key of `value` that names its kind of distribution, or None if it is not one."""
    if not isinstance(value, Mapping):
        return None
    for kind in DISTRIBUTION_KINDS:
        if kind in value and len(value) == 1:
            return kind
        bounds = value.get(kind) if kind in RANGE_KINDS else None
        if isinstance(bounds, list) and len(bounds) == 2 and None not in map(_parse_number, bounds):
            return kind
    return None


def is_distribution(value: Any) -> bool:
    """Return whether `value` is a distribution as a spec writes it, such as `{log: [1, 9]}`."""
    return _find_kind(value) is not None


def is_group(value: Any) -> bool:
    """Return whether `value` contains nested settings. A distribution counts as a single value."""
    return is_nonempty_mapping(value) and not is_distribution(value)


def _serialize_item(item: Any) -> str:
    """Return JSON text, in which 1, 1.0 and true differ although Python finds them equal."""
    return json.dumps(item, sort_keys=True)


def _to_scalar(item: Any) -> Any:
    is_finite = isinstance(item, float) and math.isfinite(item)
    return item if is_finite or not isinstance(item, list | dict | float) else json.dumps(item)


@dataclass(frozen=True)
class Choice:
    """A categorical distribution."""

    name: str
    """The parameter name, which is unique in its search space."""
    settings: dict[Any, Any]
    """The setting for each parameter value. Optuna stores only scalars, and compares them with
    `==`. The parameter value of a list or a dict is therefore its JSON text, and that of an item
    that equals another includes its type, as in `1 (int)` and `true (bool)`."""
    values: tuple[Any, ...]

    @classmethod
    def from_items(cls, name: str, items: list[Any]) -> Choice:
        scalar_counts, settings = Counter(map(_to_scalar, items)), {}
        for item in items:
            value = _to_scalar(item)
            if scalar_counts[value] > 1 and not isinstance(item, str):
                value = f"{json.dumps(item)} ({type(item).__name__})"
            settings[value] = unflatten_dict(item) if isinstance(item, dict) else item
        return cls(name, settings, tuple(settings))

    @property
    def size(self) -> int:
        return len(self.values)

    def get_value(self, index: int) -> Any:
        return self.values[index]

    def get_probe_values(self) -> tuple[Any, ...]:
        """Return the values to validate before the sweep starts."""
        return self.values

    def sample(self, generator: random.Random) -> Any:
        return generator.choice(self.values)

    def contains(self, value: Any) -> bool:
        if isinstance(value, list | dict) or value not in self.settings:
            return False
        return isinstance(value, str) or type(value) is type(self.settings[value])

    def to_setting(self, value: Any) -> Any:
        """Convert a parameter value to the setting that the objective receives."""
        return self.settings[value]

    def find_values(self, setting: Any) -> list[Any]:
        """Return the parameter values whose setting is `setting`, or else those that equal it."""
        equal_values = [value for value, item in self.settings.items() if item == setting]
        identical_values = [
            value
            for value in equal_values
            if _serialize_item(self.settings[value]) == _serialize_item(setting)
        ]
        return identical_values or equal_values


@dataclass(frozen=True)
class Range:
    """A numeric distribution, which includes both bounds. Its methods match those of `Choice`."""

    name: str
    kind: Literal["uniform", "log", "int"]
    low: Any
    high: Any
    log: bool = False
    step: Any = None
    """The distance between adjacent values, starting at `low`. None if the range is continuous."""

    @property
    def is_integer(self) -> bool:
        return self.kind == "int"

    @functools.cached_property
    def _exact_grid(self) -> tuple[Fraction, Fraction]:
        """`low` and `step` as they are written in decimal, so that 3 steps of 0.1 give 0.3."""
        return Fraction(str(self.low)), Fraction(str(self.step))

    @functools.cached_property
    def size(self) -> float:
        if self.step is None:
            return math.inf
        low, step = self._exact_grid
        return (Fraction(str(self.high)) - low) // step + 1

    def get_value(self, index: int) -> Any:
        if self.is_integer:
            return self.low + index * self.step
        low, step = self._exact_grid
        return float(low + index * step)

    def get_probe_values(self) -> tuple[Any, ...]:
        """Return both bounds and, for a real range, a value that an integer setting may reject."""
        if self.is_integer:
            return self.low, self.high
        if self.step is not None:
            return self.low, self.high, self.snap(self.low + self.step)
        return self.low, self.high, self.low + (self.high - self.low) / math.pi

    def snap(self, number: float) -> Any:
        """Return the value of this range that is nearest to `number`."""
        if self.step is None:
            return float(min(max(number, self.low), self.high))
        index = round((number - self.low) / self.step)
        return self.get_value(min(max(index, 0), int(self.size) - 1))

    @functools.cached_property
    def scaled_edges(self) -> tuple[float, float]:
        """The interval that `to_unit` maps to [0, 1], as logarithms if `log` is set.

        It extends half a step beyond each bound, so that the bounds have bins of full width.
        """
        margin = (self.step or 0) / 2
        if self.log:
            return math.log(max(self.low - margin, self.low / 2)), math.log(self.high + margin)
        return self.low - margin, self.high + margin

    def to_unit(self, value: float) -> float:
        """Map `value` to [0, 1], in which `sample` is uniform."""
        start, end = self.scaled_edges
        scaled_value = math.log(value) if self.log else value
        return (scaled_value - start) / (end - start) if end > start else 0.5

    def from_unit(self, position: float) -> Any:
        """Return the value of this range that `to_unit` maps nearest to `position`."""
        if position in (0, 1):  # Avoid the rounding error of exp(log(x)) at the bounds.
            return self.snap(self.high if position else self.low)
        start, end = self.scaled_edges
        scaled_value = start + position * (end - start)
        return self.snap(math.exp(scaled_value) if self.log else scaled_value)

    def sample(self, generator: random.Random) -> Any:
        if self.step is not None and not self.log:
            return self.get_value(generator.randrange(int(self.size)))
        return self.from_unit(generator.random())

    def contains(self, value: Any) -> bool:
        allowed_types = (int,) if self.is_integer else (int, float)
        if type(value) not in allowed_types or not self.low <= value <= self.high:
            return False
        if self.is_integer:
            return (value - self.low) % self.step == 0
        return self.step is None or self.snap(value) == value

    def to_setting(self, value: Any) -> Any:
        return value

    def find_values(self, setting: Any) -> list[Any]:
        return [setting] if self.contains(setting) else []


Distribution = Choice | Range


def _parse_bound(value: Any, *, is_integer: bool, round_toward: float) -> Any:
    """Parse a bound or the step of a range. Return None if it is invalid."""
    number = _parse_number(value)
    if number is None or (is_integer and not number.is_integer()):
        return None
    if not is_integer:
        return value if isinstance(value, int) else number
    # Optuna stores integers as floats, which above 2⁵³ could round to a value outside the range.
    if isinstance(value, int) and int(number) != value:
        number = math.nextafter(number, round_toward)
    return int(number)


def _is_range_superset(new: Range, old: Range) -> bool:
    if (new.is_integer, new.log) != (old.is_integer, old.log) or (new.step and not old.step):
        return False
    second_value = old.snap(old.low + old.step) if old.step else old.low
    return all(map(new.contains, (old.low, second_value, old.high)))


def is_superset(new: Any, old: Any) -> bool:
    """Return whether `new` is a distribution that includes `old`, a distribution or a value."""
    if not is_distribution(new):
        return False
    if not is_distribution(old):
        return bool(parse_distribution("", "", new).find_values(old))
    if "choice" in new and "choice" in old:
        old_items, new_items = (list(map(_serialize_item, side["choice"])) for side in (old, new))
        if MASK in str(old_items):  # masked secrets are identified only by their index
            return new_items[: len(old_items)] == old_items
        return set(old_items) <= set(new_items)
    if "choice" in new or "choice" in old:
        return False
    return _is_range_superset(_parse_range("", "", new), _parse_range("", "", old))


def _apply_step(path: str, unstepped: Range, value: Any) -> Range:
    """Return `unstepped` with the step `value`, and with its last value as `high`."""
    step = _parse_bound(value, is_integer=unstepped.is_integer, round_toward=math.inf)
    if step is None or step <= 0:
        expected = "an integer" if unstepped.is_integer else "a number"
        raise InputError(f"{path}: step must be {expected} above 0, got {value!r}")
    stepped = replace(unstepped, step=step)
    if stepped.size == 1 and stepped.low < stepped.high:
        raise InputError(f"{path}: step {step} is wider than the range, which has only one value")
    if stepped.size > MAX_STEP_COUNT and not stepped.is_integer:
        raise InputError(f"{path}: step {step} is below the precision of a float; remove it")
    return replace(stepped, low=stepped.get_value(0), high=stepped.get_value(int(stepped.size) - 1))


def _parse_range(name: str, path: str, definition: Mapping[str, Any]) -> Range:
    kind: Any = _find_kind(definition)
    items, is_integer = definition[kind], kind == "int"
    options = {key: value for key, value in definition.items() if key != kind}
    for key in options.keys() - RANGE_OPTIONS:
        hint = format_suggestion(key, RANGE_OPTIONS) or " Its options are log and step."
        raise InputError(f"{path}: {kind} has no option {key}.{hint}")
    low = _parse_bound(items[0], is_integer=is_integer, round_toward=math.inf)
    high = _parse_bound(items[-1], is_integer=is_integer, round_toward=-math.inf)
    if len(items) != 2 or low is None or high is None or math.isinf(float(high) - float(low)):
        expected = "integers" if is_integer else "numbers"
        raise InputError(f"{path}: {kind} requires two {expected}, got {items}")
    if low > high:
        raise InputError(f"{path}: {kind} requires [low, high] with low <= high, got {items}")
    is_log = options.get("log", kind == "log")
    if not isinstance(is_log, bool):
        raise InputError(f"{path}: the option log must be true or false, got {is_log!r}")
    if is_log and low <= 0:
        raise InputError(f"{path}: log requires both bounds to be above 0, got {items}")
    kind = "log" if is_log and not is_integer else kind
    unstepped = Range(name, kind, low, high, is_log, 1 if is_integer else None)
    return _apply_step(path, unstepped, options["step"]) if "step" in options else unstepped


def parse_distribution(name: str, path: str, definition: Mapping[str, Any]) -> Distribution:
    """Parse a mapping for which `is_distribution` is true.

    Args:
        name: The parameter name.
        path: The setting's dotted path, for error messages.
        definition: The mapping, such as `{"int": [16, 1024], "log": True}`.

    Raises:
        InputError: The choices, the bounds or the options are invalid.
    """
    kind = str(_find_kind(definition))
    items = definition[kind]
    if not isinstance(items, list) or not items:
        raise InputError(f"{path}: {kind} requires a non-empty list, such as {{{kind}: [1, 2]}}")
    if kind != "choice":
        return _parse_range(name, path, definition)
    choice = Choice.from_items(name, items)
    if choice.size < len(items):
        raise InputError(f"{path}: choice contains a duplicate value")
    return choice
