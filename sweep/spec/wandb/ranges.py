"""Conversion of W&B's numeric distributions to ranges."""

import math
from collections.abc import Callable
from decimal import Decimal
from statistics import NormalDist
from typing import Any

from ipd.errors import InputError
from sweep.spec.wandb.schema import WandbParameter

NORMAL_COVERAGE = 0.95
"""A normal distribution becomes the central range that has this probability."""


def _infer_distribution(parameter: WandbParameter) -> str:
    are_integers = isinstance(parameter.min, int) and isinstance(parameter.max, int)
    return parameter.distribution or ("int_uniform" if are_integers else "uniform")


def _compute_bounds(name: str, parameter: WandbParameter) -> tuple[float, float]:
    """Return the smallest and largest value of the distribution `name`, before quantisation."""
    if name == "beta":
        return 0, 1
    if name in ("normal", "log_normal"):
        radius = parameter.sigma * NormalDist().inv_cdf((1 + NORMAL_COVERAGE) / 2)
        bounds = (parameter.mu - radius, parameter.mu + radius)
        low, high = map(math.exp, bounds) if name == "log_normal" else bounds
        return low, high
    if parameter.min is None or parameter.max is None:
        raise InputError("expected value, values, or both min and max")
    if parameter.min > parameter.max:
        raise InputError(f"min ({parameter.min}) is above max ({parameter.max})")
    # Without the suffix _values, min and max are natural logarithms.
    if name == "log_uniform":
        return math.exp(parameter.min), math.exp(parameter.max)
    if name == "inv_log_uniform":
        return math.exp(-parameter.max), math.exp(-parameter.min)
    return parameter.min, parameter.max


def _quantize_range(low: float, high: float, step: float, *, is_log: bool) -> dict[str, Any]:
    """Return the range of W&B's `round(x / q) * q`, whose values are integers if `q` is one."""
    if step <= 0:
        raise InputError(f"q must be above 0, got {step}")
    first_index = max(1, round(low / step)) if is_log else round(low / step)
    indices = (first_index, max(first_index, round(high / step)))
    number_type = type(step)
    bounds = [number_type(index * Decimal(str(step))) for index in indices]
    if number_type is not int:
        return {"log" if is_log else "uniform": bounds, "step": step}
    return (
        {"int": bounds} | ({"log": True} if is_log else {}) | ({"step": step} if step > 1 else {})
    )


def convert_range(parameter: WandbParameter, add_note: Callable[[str], None]) -> dict[str, Any]:
    """Return the range that equals or approximates `parameter`.

    Args:
        parameter: A parameter with a numeric distribution.
        add_note: Receives a description of each difference from W&B's distribution.

    Raises:
        InputError: The distribution's bounds are missing or invalid.
    """
    full_name = _infer_distribution(parameter)
    name, is_log = full_name.removeprefix("q_"), "log" in full_name
    try:
        low, high = _compute_bounds(name, parameter)
        if is_log and low <= 0:
            raise InputError(f"{full_name} requires values above 0, got {low:g}")
        if full_name.startswith("q_"):
            definition = _quantize_range(low, high, parameter.q, is_log=is_log)
            if is_log and round(low / parameter.q) == 0:
                add_note("W&B could round a value to 0, which a log range excludes")
        else:
            definition = {
                "int" if name == "int_uniform" else "log" if is_log else "uniform": [low, high]
            }
    except OverflowError:
        raise InputError(f"the values of {full_name} overflow a float") from None
    if name in ("normal", "log_normal"):
        add_note(f"{full_name} is replaced by a range over its central {NORMAL_COVERAGE:.0%}")
    elif name == "beta":
        add_note(f"{full_name} is replaced by a uniform range")
    elif name in ("log_uniform", "inv_log_uniform") and (parameter.min or 0) > 0:
        add_note(
            f"W&B reads min and max of {full_name} as exponents, so it searches {low:.6g} to "
            f"{high:.6g}, and so does the spec. Correct the range if that is not intended"
        )
    return definition
