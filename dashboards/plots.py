"""Matplotlib plots as PNG files. They use no global pyplot state."""

import io
from collections.abc import Mapping

import numpy as np
from matplotlib.figure import Figure
from matplotlib.text import Text

BLUE, LIGHT_BLUE, ORANGE = "#2a6fb0", "#cfe2f3", "#d9730d"
MIN_VALUES_FOR_NOTCH = 30
"""With fewer values, a box plot's notch extends beyond its box."""


def encode_png(figure: Figure, dpi: int = 110) -> bytes:
    """Render `figure` as a PNG file. Dollar signs in its labels are not parsed as TeX."""
    for text in figure.findobj(Text):
        text.set_parse_math(False)
    buffer = io.BytesIO()
    figure.savefig(buffer, format="png", dpi=dpi)
    return buffer.getvalue()


def render_box_plot(groups: Mapping[str, np.ndarray], label: str, *, zero: bool = False) -> bytes:
    """Draw one horizontal box per group and return the PNG file.

    Args:
        groups: The values of each box, by its name. NaN values are ignored.
        label: The title of the value axis.
        zero: Whether to draw a vertical line at 0.
    """
    figure = Figure(figsize=(7.5, 1.0 + 0.36 * len(groups)), layout="constrained")
    axes = figure.subplots()
    axes.spines[["top", "right"]].set_visible(False)
    axes.boxplot(
        [values[~np.isnan(values)] for values in groups.values()],
        tick_labels=list(groups),
        notch=min(map(len, groups.values())) >= MIN_VALUES_FOR_NOTCH,
        orientation="horizontal",
        widths=0.6,
        patch_artist=True,
        boxprops={"facecolor": LIGHT_BLUE, "edgecolor": BLUE},
        medianprops={"color": ORANGE, "linewidth": 1.6},
        flierprops={"markersize": 3},
    )
    if zero:
        axes.axvline(0, color="black", linewidth=0.8)
    axes.invert_yaxis()
    axes.set_xlabel(label)
    return encode_png(figure)
