"""PNG plots in the style of the paper's figures 3, 5 and 7. Chromaticities are u′v′ (n, 2)."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from dashboards.plots import encode_png
from ipd.illuminant.colorimetry import (
    D65_UV,
    WAVELENGTHS_NM,
    compute_daylight_locus,
    compute_feasible_polygon,
)
from ipd.illuminant.constancy import ConstancyAnalysis
from ipd.illuminant.prior import Prior, create_daylight_prior

_FITTED_COLOUR = "#d55e00"
_REFERENCE_COLOUR = "#0072b2"
_TRUE_PRIOR_COLOUR = "#009e73"
_DATA_COLOUR = "#555555"
_CONTOUR_MASS = 0.9
_DPI = 100
_MAX_LARGE_MARKERS = 50
_LEGEND_OPTIONS: dict[str, Any] = {
    "loc": "upper left",
    "bbox_to_anchor": (1.01, 1),
    "frameon": False,
}


def _create_chromaticity_diagram(points_uv: np.ndarray) -> tuple[Figure, Axes]:
    """Create axes that span `points_uv`, with the daylight locus and the feasible region."""
    figure = Figure((8.6, 5.4))
    axes = figure.add_axes((0.09, 0.1, 0.54, 0.86))
    locus = compute_daylight_locus(1e6 / np.linspace(100, 250, 50))
    axes.plot(*locus.T, color="black", lw=1.2, label="daylight locus, 4,000 to 10,000 K")
    axes.plot(*D65_UV, "o", color="black", ms=5, label="D65", zorder=5)
    axes.fill(
        *compute_feasible_polygon().T,
        fill=False,
        color="#999999",
        ls=":",
        label="limit of non-negative spectra",
    )
    points_uv = np.r_[points_uv, locus].clip((0.08, 0.25), (0.42, 0.62))
    low, high = points_uv.min(axis=0), points_uv.max(axis=0)
    u_limits, v_limits = ((low + high) / 2 + 0.55 * (high - low).max() * np.array([[-1], [1]])).T
    axes.set(xlim=tuple(u_limits), ylim=tuple(v_limits), xlabel="u′", ylabel="v′", aspect="equal")
    return figure, axes


def _draw_mixture_region(axes: Axes, prior: Prior) -> None:
    """Fill the 90% highest-density region, which for a mixture is not an ellipse."""
    samples = prior.sample(20_000, np.random.default_rng(0))
    level = np.quantile(prior.compute_log_density(samples), 1 - _CONTOUR_MASS)
    u, v = np.meshgrid(np.linspace(*axes.get_xlim(), 300), np.linspace(*axes.get_ylim(), 300))
    log_density = prior.compute_log_density(np.c_[u.ravel(), v.ravel()]).reshape(u.shape)
    axes.contourf(u, v, log_density, [level, np.inf], colors=_FITTED_COLOUR, alpha=0.25)
    axes.fill([], [], color=_FITTED_COLOUR, alpha=0.25, lw=0, label="fitted mixture, 90% region")


def _draw_ellipse(axes: Axes, prior: Prior, **style: Any) -> None:
    axes.plot(*prior.compute_ellipse(_CONTOUR_MASS).T, **style)


def plot_priors(
    fitted_prior: Prior,
    refits: Sequence[Prior],
    true_prior: Prior | None,
    lights: np.ndarray | None,
) -> bytes:
    """Plot the fitted prior, its bootstrap refits, the daylight prior and the scenes' lights."""
    visible_points = [fitted_prior.compute_ellipse(_CONTOUR_MASS)]
    if lights is not None:
        visible_points.append(lights)
    if true_prior:
        visible_points.append(true_prior.compute_ellipse(_CONTOUR_MASS))
    figure, axes = _create_chromaticity_diagram(np.concatenate(visible_points))
    if lights is not None:
        marker_size = 3 if len(lights) > _MAX_LARGE_MARKERS else 7
        axes.plot(*lights.T, ".", color=_DATA_COLOUR, ms=marker_size, label="scene lights")
    daylight_prior = create_daylight_prior()
    _draw_ellipse(axes, daylight_prior, color=_REFERENCE_COLOUR, lw=1.6, label="daylight prior")
    for index, refit in enumerate(refits):
        label = None if index else "bootstrap refits"
        _draw_ellipse(axes, refit, color=_FITTED_COLOUR, lw=0.6, alpha=0.25, label=label)
    label = "fitted covariance" if fitted_prior.mixture else "fitted prior"
    _draw_ellipse(axes, fitted_prior, color=_FITTED_COLOUR, lw=2, label=label)
    if fitted_prior.mixture:
        _draw_mixture_region(axes, fitted_prior)
    if true_prior:
        label = "true prior (simulated)"
        _draw_ellipse(axes, true_prior, ls="--", color=_TRUE_PRIOR_COLOUR, lw=2, label=label)
    axes.legend(**_LEGEND_OPTIONS, title="Ellipses enclose 90% probability", alignment="left")
    return encode_png(figure, _DPI)


def plot_predictions(
    measured: np.ndarray, predictions: Mapping[str, np.ndarray], reflectance: np.ndarray | None
) -> bytes:
    """Plot predicted against measured u′ and v′.

    Args:
        measured: The measured chromaticities.
        predictions: The predictions of up to three models, by label. The last is highlighted.
        reflectance: The last model's achromatic surface at `WAVELENGTHS_NM`, for a third plot.
    """
    figure = Figure((7.4 if reflectance is None else 11, 4), layout="constrained")
    subplots = figure.subplots(1, 2 if reflectance is None else 3)
    styles = [(_DATA_COLOUR, "x"), (_REFERENCE_COLOUR, "+"), (_FITTED_COLOUR, "o")]
    styles = styles[-len(predictions) :]
    marker_size, alpha = (3, 0.5) if len(measured) > _MAX_LARGE_MARKERS else (6, 0.9)
    for column, name in enumerate(("u′", "v′")):
        axes = subplots[column]
        for (label, predicted), (colour, marker) in zip(predictions.items(), styles, strict=True):
            axes.plot(
                measured[:, column],
                predicted[:, column],
                marker,
                color=colour,
                ms=marker_size,
                alpha=alpha,
                label=None if column else label,
            )
        bounds = [*axes.get_xlim(), *axes.get_ylim()]
        limits = (min(bounds), max(bounds))
        axes.plot(limits, limits, color="black", lw=0.8, zorder=0)
        axes.set(
            xlim=limits,
            ylim=limits,
            xlabel=f"measured {name}",
            ylabel=f"predicted {name}",
            box_aspect=1,
        )
    if reflectance is not None:
        axes, relative_reflectance = subplots[2], reflectance / reflectance.mean()
        axes.plot(WAVELENGTHS_NM, relative_reflectance, color=_FITTED_COLOUR)
        axes.set(
            xlabel="wavelength (nm)",
            ylabel="achromatic surface's relative reflectance",
            box_aspect=1,
        )
        axes.set_ylim(min(0, relative_reflectance.min()), max(2, 1.1 * relative_reflectance.max()))
    figure.legend(loc="outside upper center", ncols=3, frameon=False)
    return encode_png(figure, _DPI)


def plot_constancy(analysis: ConstancyAnalysis) -> bytes:
    """Plot the lights, the measured settings and the settings predicted by perfect constancy."""
    lights, measured, predicted = analysis.lights, analysis.measured, analysis.predicted
    figure, axes = _create_chromaticity_diagram(np.r_[lights, measured, predicted])
    for predicted_uv, measured_uv in zip(predicted, measured, strict=True):
        axes.plot(*np.c_[predicted_uv, measured_uv], color="#bbbbbb", lw=1, zorder=1)
    axes.plot(*lights.T, "o", color=_DATA_COLOUR, mfc="none", ms=11, label="lights")
    label = "settings with perfect constancy"
    axes.plot(*predicted.T, "o", color=_REFERENCE_COLOUR, mfc="none", label=label)
    axes.plot(*measured.T, "o", color=_FITTED_COLOUR, label="measured settings")
    axes.legend(**_LEGEND_OPTIONS)
    return encode_png(figure, _DPI)
