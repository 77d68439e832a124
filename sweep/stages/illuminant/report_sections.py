"""The illuminant stage's metrics and its sections of the HTML report and the model card."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from ipd.illuminant.achromatic import infer_achromatic_surface, predict_achromatic_settings
from ipd.illuminant.calibration import group_by_cast
from ipd.illuminant.comparison import DAYLIGHT_PRIOR, NO_CONSTANCY, CrossValidation, EstimatorScore
from ipd.illuminant.constancy import ConstancyAnalysis
from ipd.illuminant.estimator import Estimator
from ipd.illuminant.fit import FitProblem
from ipd.illuminant.prior import Prior
from ipd.illuminant.scenes import IlluminantScenes
from ipd.illuminant.surfaces import SurfaceModel
from ipd.illuminant.uncertainty import (
    CONFIDENCE_LEVEL,
    bootstrap_error_interval,
    compute_axis_intervals,
)
from sweep.results.stage_summary import Improvement, ReportSection
from sweep.stages.illuminant import figures

WINNER_LABEL = "best trial"
_AXIS_LABELS = {
    "sd_major": ("major axis", "s.d. in u′v′"),
    "sd_minor": ("minor axis", "s.d. in u′v′"),
    "angle_deg": ("angle", "degrees"),
}
"""The display name and unit of each field of `PrincipalAxes`."""
_GROUP_LABELS = {"balanced": "photos without a cast", "cast": "photos with a cast"}


def describe_data(scenes: IlluminantScenes) -> str:
    """Describe the data that the prior is fitted to, in one or two sentences."""
    if scenes.simulated:
        return (
            f"The illuminant prior is fitted to {len(scenes)} simulated scenes and a simulated "
            "observer, so it does not describe real observers or lights. Pass --scenes to fit "
            "real data."
        )
    if scenes.rendered:
        scene_count = len(scenes.group_rows_by_scene())
        source = ""
        if scene_count < len(scenes):
            source = f" generated from {scene_count} scenes, with simulated casts"
        return f"The illuminant prior is fitted to {len(scenes)} rendered photos{source}."
    has_observer = scenes.achromatic_settings is not None
    labels = "observers' achromatic settings" if has_observer else "measured lights"
    return f"The illuminant prior is fitted to {len(scenes)} scenes with {labels}."


def compute_held_out_metrics(scenes: IlluminantScenes, score: EstimatorScore) -> dict[str, float]:
    """Compute the cross-validated error, its interval and its value for each cast group."""
    errors = score.held_out_errors
    if errors is None:
        return {}
    name = f"{scenes.metric}_cv"
    low, high = bootstrap_error_interval(scenes, errors)
    metrics = {
        name: float(scenes.aggregate_errors(errors)),
        f"{name}_low": low,
        f"{name}_high": high,
    }
    for group, rows in group_by_cast(scenes).items():
        metrics[f"{name}_{group}"] = float(errors[rows].mean())
    return metrics


def compute_coverage_metrics(
    scenes: IlluminantScenes, validation: CrossValidation
) -> dict[str, float]:
    """Compute the fraction of held-out lights within the 90% radius of `ipd illuminant`."""
    if validation.is_covered is None:
        return {}
    metrics = {"coverage_90_cv": float(validation.is_covered.mean())}
    for group, rows in group_by_cast(scenes).items():
        metrics[f"coverage_90_cv_{group}"] = float(validation.is_covered[rows].mean())
    return metrics


def _describe_estimator(estimator: Estimator) -> str:
    prior, sampling = estimator.prior, estimator.sampling
    mean_u, mean_v = prior.mean
    clauses = [f"The estimate is the posterior {estimator.loss.replace('map', 'mode')}"]
    if estimator.chroma_filter:
        clauses.append("with a learned likelihood")
    if estimator.likelihood_exponent != 1:
        clauses.append(f"with a likelihood exponent of {estimator.likelihood_exponent:.2g}")
    if sampling.sigma_deg:
        clauses.append(f"with Gaussian weighting of {sampling.sigma_deg:g}° around the test patch")
    if sampling.emphasis != "none":
        pixels = "bright pixels" if sampling.emphasis == "bright" else sampling.emphasis
        clauses.append(f"with sampling weighted towards {pixels}")
    if sampling.fit_surfaces:
        clauses.append("with a fitted surface model")
    return (
        f"The prior's shape is {prior.shape} and its mean is u′v′ ({mean_u:.4f}, {mean_v:.4f}). "
        f"{', '.join(clauses)}."
    )


def build_prior_section(
    scenes: IlluminantScenes, estimator: Estimator, refits: list[Prior], true_prior: Prior | None
) -> ReportSection:
    """Tabulate the fitted covariance.

    Args:
        scenes: The training data.
        estimator: The fit to all scenes.
        refits: The bootstrap refits. If there are none, the intervals are omitted.
        true_prior: The simulated observer's prior, or None for real data.
    """
    rows: list[dict[str, Any]] = [
        {"parameter": "{} ({})".format(*_AXIS_LABELS[name]), "fitted": value}
        for name, value in estimator.prior.axes._asdict().items()
    ]
    text = f"{describe_data(scenes)} {_describe_estimator(estimator)}"
    if refits:
        intervals = compute_axis_intervals(estimator.prior, refits)
        for row, interval in zip(rows, intervals, strict=True):
            row[f"{CONFIDENCE_LEVEL:.0%} interval"] = f"{interval.low:.3g} to {interval.high:.3g}"
            row["determined"] = "yes" if interval.is_determined else "no"
        text += f" The intervals are from {len(refits)} bootstrap refits."
        undetermined = [
            _AXIS_LABELS[interval.name][0] for interval in intervals if not interval.is_determined
        ]
        if undetermined:
            text += f" The data do not determine the {' or the '.join(undetermined)}."
    if true_prior:
        for row, value in zip(rows, true_prior.axes, strict=True):
            row["true value"] = value
    return ReportSection("winner", "The illuminant prior", text, rows)


def _build_comparison_row(
    scenes: IlluminantScenes, score: EstimatorScore, best_score: EstimatorScore
) -> dict[str, Any]:
    row: dict[str, Any] = {
        "model": score.label,
        "training error": float(scenes.aggregate_errors(score.errors)),
    }
    errors, best_errors = score.held_out_errors, best_score.held_out_errors
    if errors is not None and best_errors is not None:
        row["held-out error"] = float(scenes.aggregate_errors(errors))
        if scenes.achromatic_settings is None:
            row["held-out median"] = float(np.median(errors))
        low, high = bootstrap_error_interval(scenes, errors, best_errors)
        row["difference from best trial"] = (
            "" if score is best_score else f"{low:+.2g} to {high:+.2g}"
        )
    return row


def build_comparison_section(
    scenes: IlluminantScenes, scores: list[EstimatorScore], metrics: Mapping[str, float]
) -> ReportSection:
    """Tabulate `scores`. The last score and `metrics` belong to the best trial."""
    if scenes.achromatic_settings is None:
        sentences = ["Errors are mean angular errors in degrees."]
    else:
        sentences = ["Errors are ε_a: the RMS u′v′ distance between predicted and actual settings."]
    if scenes.simulated:
        sentences.append("The observer is simulated.")
    name = f"{scenes.metric}_cv"
    if name in metrics:
        error, low, high = (metrics[name + suffix] for suffix in ("", "_low", "_high"))
        sentences += [
            "Held-out scenes are excluded from their fold's fit and search.",
            f"The best trial's held-out error is {error:.3g} ({low:.3g} to {high:.3g}).",
            f"Ranges are {CONFIDENCE_LEVEL:.0%} bootstrap intervals over scenes, "
            "paired for the differences.",
        ]
    else:
        sentences.append(
            "There is no cross-validation, so the errors favour models with more parameters."
        )
    if "coverage_90_cv" in metrics:
        sentences.append(
            f"The best trial's 90% radius covers {metrics['coverage_90_cv']:.0%} of the "
            "held-out lights."
        )
    for group, label in _GROUP_LABELS.items():
        if f"coverage_90_cv_{group}" in metrics:
            error, coverage = metrics[f"{name}_{group}"], metrics[f"coverage_90_cv_{group}"]
            sentences.append(
                f"On {label}, its error is {error:.2g}° and coverage is {coverage:.0%}."
            )
    rows = [_build_comparison_row(scenes, score, scores[-1]) for score in scores]
    return ReportSection("evidence", "Illuminant models compared", " ".join(sentences), rows)


def compute_gain(scenes: IlluminantScenes, scores: list[EstimatorScore]) -> Improvement:
    """Compare the best trial, which is last in `scores`, with a baseline that needs no fitting."""
    if scenes.rendered:
        baseline_label, baseline_name, unit = NO_CONSTANCY, "no correction", "photos"
    else:
        baseline_label, baseline_name = DAYLIGHT_PRIOR, "the daylight prior"
        unit = "simulated scenes" if scenes.simulated else "scenes"
    best, baseline = scores[-1], next(score for score in scores if score.label == baseline_label)
    if best.held_out_errors is None or baseline.held_out_errors is None:
        errors, baseline_errors, interval = best.errors, baseline.errors, None
        description = f"on {len(scenes)} {unit}, without cross-validation"
    else:
        errors, baseline_errors = best.held_out_errors, baseline.held_out_errors
        interval = list(bootstrap_error_interval(scenes, errors, baseline_errors))
        description = f"in cross-validation on {len(scenes)} {unit}"
    return Improvement(
        float(scenes.aggregate_errors(errors)),
        baseline_name,
        float(scenes.aggregate_errors(baseline_errors)),
        description,
        interval,
        CONFIDENCE_LEVEL,
    )


def build_figure_sections(
    problem: FitProblem,
    prior: Prior,
    refits: list[Prior],
    true_prior: Prior | None,
    estimates: np.ndarray,
) -> list[ReportSection]:
    """Plot the fitted `prior` and the predictions from `CrossValidation.estimates`."""
    scenes = problem.scenes
    image = figures.plot_priors(prior, refits, true_prior, scenes.lights)
    prior_section = ReportSection(
        "pictures", "Illuminant priors", describe_data(scenes), image=image
    )
    if scenes.achromatic_settings is None:
        return [prior_section, _build_estimates_figure(scenes, estimates)]
    return [prior_section, _build_settings_figure(scenes, problem.surfaces, estimates)]


def _build_estimates_figure(scenes: IlluminantScenes, estimates: np.ndarray) -> ReportSection:
    assert scenes.lights is not None
    grey_world_estimates = np.array([view.mean_uv for view in scenes.views])
    predictions = {"grey world": grey_world_estimates, WINNER_LABEL: estimates}
    image = figures.plot_predictions(scenes.lights, predictions, None)
    text = "Each estimate is from the fold in which its scene was held out."
    return ReportSection("pictures", "Estimated lights", text, image=image)


def _build_settings_figure(
    scenes: IlluminantScenes, surfaces: SurfaceModel, estimates: np.ndarray
) -> ReportSection:
    assert scenes.achromatic_settings is not None
    lights_by_model = {} if scenes.lights is None else {"perfect constancy": scenes.lights}
    predictions = {}
    for label, lights in (lights_by_model | {WINNER_LABEL: estimates}).items():
        weights = infer_achromatic_surface(lights, scenes.achromatic_settings, surfaces)
        predictions[label] = predict_achromatic_settings(lights, weights, surfaces)
    reflectance = surfaces.basis @ weights
    image = figures.plot_predictions(scenes.achromatic_settings, predictions, reflectance)
    text = "The right plot shows the achromatic surface inferred for the best trial."
    if scenes.simulated:
        text += " The settings are simulated."
    return ReportSection("pictures", "Predicted achromatic settings", text, image=image)


def build_constancy_sections(
    analysis: ConstancyAnalysis, setting_count: int, surfaces: SurfaceModel
) -> list[ReportSection]:
    """Build the sections for achromatic settings without images."""
    metrics = analysis.metrics

    def format_metric(name: str) -> str:
        if f"{name}_low" not in metrics:
            return f"{metrics[name]:.3g}"
        low, high = metrics[f"{name}_low"], metrics[f"{name}_high"]
        return f"{metrics[name]:.3g} (90% interval over observers: {low:.3g} to {high:.3g})"

    summary = (
        f"The {setting_count} settings have no images, so no prior was fitted or registered. "
        f"The constancy index is {format_metric('constancy_index')}, where 1 is perfect constancy."
    )
    details = (
        f"Perfect constancy predicts the settings with ε_a {format_metric('epsilon_a')}, "
        f"or {metrics['epsilon_a_cv']:.3g} in leave-one-out cross-validation over contexts. "
        f"With no constancy, ε_a is {metrics['epsilon_a_no_constancy']:.3g}. "
        "The constancy index is the slope of the settings' shifts against the predicted shifts."
    )
    rows = [{"context": context} for context in analysis.contexts]
    columns = {
        "light": analysis.lights,
        "measured setting": analysis.measured,
        "setting with perfect constancy": analysis.predicted,
    }
    for name, chromaticities in columns.items():
        for row, (u, v) in zip(rows, chromaticities, strict=True):
            row[name] = f"{u:.4f}, {v:.4f}"
    predictions_image = figures.plot_predictions(
        analysis.measured,
        {"perfect constancy": analysis.predicted},
        surfaces.basis @ analysis.surface_weights,
    )
    return [
        ReportSection("winner", "Constancy index", summary, in_summary=True),
        ReportSection("winner", "Colour constancy", details, rows),
        ReportSection("pictures", "Settings and lights", image=figures.plot_constancy(analysis)),
        ReportSection("pictures", "Predicted achromatic settings", image=predictions_image),
    ]
