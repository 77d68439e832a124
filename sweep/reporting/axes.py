"""The axes of the HTML report's charts, as plotly.js layouts."""

import html
import math
from collections.abc import Sequence
from typing import Any

Axis = dict[str, Any]
MAX_LABEL_LENGTH = 28
LOG_SCALE_RATIO = 15
"""An axis is logarithmic if the ratio of its largest to its smallest value exceeds this."""
MAX_X_TICKS, MAX_Y_TICKS = 4, 7
"""On a logarithmic axis of a small chart, more labels than these can overlap."""
MIN_SCORES_FOR_CLIPPING = 10


def escape_text(text: str) -> str:
    """Escape `text`, because plotly.js interprets HTML tags in labels."""
    return html.escape(text, quote=False)


def format_label(text: str) -> str:
    """Escape `text` and truncate it to the length of an axis label."""
    return escape_text(
        text if len(text) <= MAX_LABEL_LENGTH else f"{text[: MAX_LABEL_LENGTH - 1]}…"
    )


def choose_log_ticks(low: float, high: float, max_tick_count: int) -> list[float]:
    """Return up to `max_tick_count` round numbers in [`low`, `high`], spread on a log scale."""
    exponents = range(math.floor(math.log10(low)), math.floor(math.log10(high)) + 1)
    for mantissas in ((1, 1.5, 2, 3, 5, 7), (1, 2, 5), (1, 3), (1,)):
        values = (
            float(f"{mantissa}e{exponent}") for exponent in exponents for mantissa in mantissas
        )
        ticks = [value for value in values if low <= value <= high]
        if len(ticks) <= max_tick_count:
            return ticks
    return ticks[:: math.ceil(len(ticks) / max_tick_count)]


def _format_tick(value: float) -> str:
    """Return "0.001" or "1e-4", whichever notation is conventional at that magnitude."""
    if 0.001 <= value <= 10_000:
        return f"{value:g}"
    mantissa, _, exponent = f"{value:e}".partition("e")
    return f"{float(mantissa):g}e{int(exponent)}"


def build_axis(
    title: str,
    values: Sequence[float] = (),
    *,
    log: bool = False,
    max_tick_count: int = MAX_X_TICKS,
) -> Axis:
    """Build an axis for `values`. It is logarithmic if `log` is set or they span a wide range."""
    axis = {
        "title": {"text": format_label(title), "standoff": 8},
        "automargin": True,
        "zeroline": False,
        "exponentformat": "e",
    }
    low, high = min(values, default=0), max(values, default=0)
    if not (low > 0 and (log or high > LOG_SCALE_RATIO * low)):
        return axis
    axis["type"] = "log"
    ticks = choose_log_ticks(low, high, max_tick_count)
    if len(ticks) < 2:  # In so narrow a range, plotly.js chooses linear ticks.
        return axis | {"nticks": max_tick_count}
    return axis | {"tickvals": ticks, "ticktext": list(map(_format_tick, ticks))}


def build_score_axis(
    metric: str,
    scores: list[float],
    required: Sequence[float] = (),
    max_tick_count: int = MAX_Y_TICKS,
) -> Axis:
    """Build an axis whose range excludes extreme outliers but includes the `required` scores."""
    axis, sorted_scores = build_axis(metric, scores, max_tick_count=max_tick_count), sorted(scores)
    if len(scores) < MIN_SCORES_FOR_CLIPPING:
        return axis
    tail_count = len(scores) // 10
    low = min([sorted_scores[tail_count], *required])
    high = max([sorted_scores[-1 - tail_count], *required])
    if axis.get("type") == "log":
        limit = 1000 * high
        visible_range = [sorted_scores[0], min(sorted_scores[-1], limit)]
        axis = build_axis(metric, visible_range, log=True, max_tick_count=max_tick_count)
        return axis | {"autorangeoptions": {"clipmax": limit}}
    margin = 10 * (high - low)
    limits = {"clipmin": low - margin, "clipmax": high + margin}
    return axis | ({"autorangeoptions": limits} if margin else {})


def build_category_axis(title: str, labels: list[str]) -> Axis:
    """Build an axis that shows `labels`, which must be escaped, in the given order."""
    return build_axis(title) | {"type": "category", "categoryarray": labels}
