"""Cross-validated scores of the paper's models, its proposed extensions and simple baselines."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from ipd.illuminant.calibration import compute_required_masses
from ipd.illuminant.colorimetry import D65_UV
from ipd.illuminant.estimator import Estimator
from ipd.illuminant.fit import FitProblem
from ipd.illuminant.sampling import estimate_white_patch
from ipd.illuminant.settings import DAYLIGHT, FitSettings, PriorSettings, SamplingSettings

NO_CONSTANCY = "no constancy (always D65)"
DAYLIGHT_PRIOR = "daylight prior"
Splits = Mapping[str, np.ndarray]
"""The training rows of each cross-validation fold, by fold label."""


@dataclass(frozen=True, eq=False)
class EstimatorScore:
    """A model's per-scene errors, in the units of `IlluminantScenes.compute_errors`."""

    label: str
    errors: np.ndarray
    """The errors of the fit to all scenes."""
    held_out_errors: np.ndarray | None
    """The errors of the fit that held each scene out, or None without cross-validation."""
    estimator: Estimator | None = None
    """The fit to all scenes, or None for a baseline."""


@dataclass(frozen=True, eq=False)
class CrossValidation:
    """The per-scene results of `cross_validate`."""

    score: EstimatorScore
    estimates: np.ndarray
    """The illuminants in u′v′, shape (scenes, 2). They are held-out estimates for measured lights,
    and come from the fit to all scenes for achromatic settings."""
    is_covered: np.ndarray | None
    """Whether each held-out light is within the 90% radius, or None for achromatic settings."""


def _get_held_out_rows(row_count: int, train_rows: np.ndarray) -> np.ndarray:
    return np.setdiff1d(np.arange(row_count), train_rows)


def collect_held_out_values(
    splits: Splits, values_by_fold: Mapping[str, np.ndarray]
) -> np.ndarray | None:
    """Take each scene's row from the fold that held it out. Return None if `splits` is empty."""
    if not splits:
        return None
    values = np.full_like(next(iter(values_by_fold.values())), np.nan)
    for fold, train_rows in splits.items():
        held_out_rows = _get_held_out_rows(len(values), train_rows)
        values[held_out_rows] = values_by_fold[fold][held_out_rows]
    return values


def score_fixed_estimates(
    label: str, problem: FitProblem, estimates: np.ndarray, splits: Splits
) -> EstimatorScore:
    """Score u′v′ `estimates` (scenes, 2). Only an observer's achromatic surface is fitted."""
    scenes, surfaces = problem.scenes, problem.surfaces
    errors_by_fold = {
        fold: scenes.compute_errors(estimates, surfaces, train_rows)
        for fold, train_rows in splits.items()
    }
    held_out_errors = collect_held_out_values(splits, errors_by_fold)
    return EstimatorScore(label, scenes.compute_errors(estimates, surfaces), held_out_errors)


def score_fitted_estimator(
    label: str,
    problem: FitProblem,
    estimator: Estimator,
    fold_estimators: Mapping[str, Estimator],
    splits: Splits,
) -> EstimatorScore:
    """Score `estimator`, which is fitted to all scenes, with its counterpart from each fold."""
    errors_by_fold = {
        fold: problem.compute_errors(fold_estimators[fold], train_rows)
        for fold, train_rows in splits.items()
    }
    held_out_errors = collect_held_out_values(splits, errors_by_fold)
    return EstimatorScore(label, problem.compute_errors(estimator), held_out_errors, estimator)


def cross_validate(
    label: str,
    problem: FitProblem,
    estimator: Estimator,
    fold_estimators: Mapping[str, Estimator],
    splits: Splits,
) -> CrossValidation:
    """Run `score_fitted_estimator`, and also collect the estimates and their coverage.

    For measured lights, `splits` must not be empty.
    """
    scenes = problem.scenes
    score = score_fitted_estimator(label, problem, estimator, fold_estimators, splits)
    if scenes.achromatic_settings is not None:
        return CrossValidation(score, problem.estimate_lights(estimator), None)
    assert scenes.lights is not None and splits
    estimates, is_covered = np.empty((len(scenes), 2)), np.empty(len(scenes), bool)
    for fold, train_rows in splits.items():
        fold_estimator, rows = fold_estimators[fold], _get_held_out_rows(len(scenes), train_rows)
        tables = problem.get_estimator_tables(fold_estimator)[rows]
        estimates[rows] = fold_estimator.estimate_uv(tables)
        required_masses = compute_required_masses(fold_estimator, tables, scenes.lights[rows])
        is_covered[rows] = required_masses < fold_estimator.credible_mass
    return CrossValidation(score, estimates, is_covered)


def score_best_candidate(
    label: str, problem: FitProblem, candidates: Sequence[FitSettings], splits: Splits
) -> EstimatorScore:
    """Score the candidate with the lowest training error, selected independently in each fold."""

    def fit_best(train_rows: np.ndarray) -> Estimator:
        fits = (problem.fit(candidate, train_rows) for candidate in candidates)
        return min(fits, key=lambda fit: fit[1])[0]

    fold_estimators = {fold: fit_best(train_rows) for fold, train_rows in splits.items()}
    estimator = fit_best(np.arange(len(problem.scenes)))
    return score_fitted_estimator(label, problem, estimator, fold_estimators, splits)


def score_baselines(problem: FitProblem, splits: Splits) -> list[EstimatorScore]:
    """Score the non-Bayesian models."""
    scenes = problem.scenes
    estimates_by_label = {}
    if scenes.achromatic_settings is not None and scenes.lights is not None:
        estimates_by_label["perfect constancy"] = scenes.lights
    estimates_by_label |= {
        NO_CONSTANCY: np.tile(D65_UV, (len(scenes), 1)),
        "grey world": np.array([view.mean_uv for view in scenes.views]),
        "white patch": np.array(list(map(estimate_white_patch, scenes.views, scenes.to_xyz))),
    }
    return [
        score_fixed_estimates(label, problem, estimates, splits)
        for label, estimates in estimates_by_label.items()
    ]


def build_paper_models(
    sampling: SamplingSettings, sigmas_deg: Sequence[float], polish_steps: int
) -> dict[str, list[FitSettings]]:
    """Build the Bayesian models of the comparison. Each extension changes a single setting.

    Args:
        sampling: The source of the draws. Its options that depart from the paper are reset.
        sigmas_deg: The values of `sampling.sigma_deg` to try for spatial weighting.
        polish_steps: The evaluation budget of each local search.

    Returns:
        For each model's label, the candidates for `score_best_candidate`.
    """
    uniform = replace(
        sampling, sigma_deg=0.0, emphasis="none", flatten=0.0, pooled=False, fit_surfaces=False
    )
    weighted = [replace(uniform, sigma_deg=sigma_deg) for sigma_deg in sigmas_deg if sigma_deg]
    all_samplings = [uniform, *weighted]
    daylight = FitSettings(start=DAYLIGHT, polish_steps=0)
    fitted = FitSettings(polish_steps=polish_steps)
    models = {
        DAYLIGHT_PRIOR: (daylight, [uniform], PriorSettings()),
        "daylight prior, spatial weighting": (daylight, weighted, PriorSettings()),
        "best prior": (fitted, [uniform], PriorSettings()),
        "best prior, spatial weighting": (fitted, weighted, PriorSettings()),
        "daylight prior, heavy tails": (daylight, all_samplings, PriorSettings(shape="student")),
        "daylight prior, posterior mean": (daylight, all_samplings, PriorSettings(loss="mean")),
        "best prior, heavy tails": (fitted, all_samplings, PriorSettings(shape="student")),
        "best prior, fitted mean": (fitted, all_samplings, PriorSettings(fit_mean=True)),
        "best prior, posterior mean": (fitted, all_samplings, PriorSettings(loss="mean")),
    }
    return {
        label: [replace(base, sampling=variant, prior=prior) for variant in samplings]
        for label, (base, samplings, prior) in models.items()
        if samplings
    }
