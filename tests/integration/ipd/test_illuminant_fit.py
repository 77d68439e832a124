"""Fitting, cross-validation and bootstrap of illuminant estimators."""

from dataclasses import replace

import numpy as np
import pytest
from hypothesis import Phase, given, settings
from hypothesis import strategies as st

from ipd.errors import InputError
from ipd.illuminant.calibration import compute_credible_radius, compute_required_masses
from ipd.illuminant.comparison import build_paper_models, cross_validate, score_best_candidate
from ipd.illuminant.fit import FitProblem
from ipd.illuminant.scene_loader import load_scene_directory
from ipd.illuminant.scenes import IlluminantScenes
from ipd.illuminant.settings import (
    Ellipse,
    FitSettings,
    PriorSettings,
    ResolutionSettings,
    SamplingSettings,
    SimulationSettings,
)
from ipd.illuminant.simulate import simulate_experiment
from ipd.illuminant.surfaces import load_nickerson_model
from ipd.illuminant.uncertainty import compute_axis_intervals, refit_resamples
from tests.helpers.illuminant_fixtures import LEARNED_FIT

SURFACES = load_nickerson_model()
COARSE_RESOLUTION = ResolutionSettings(grid_step=0.005)
FAST_SAMPLING = SamplingSettings(draws=4, sigma_deg=4)
ALL_ROWS = np.arange(17)
ALL_EXTENSIONS_FIT = FitSettings(
    SamplingSettings(emphasis="edges", flatten=0.75, pooled=True, fit_surfaces=True),
    PriorSettings(fit_mean=True, shape="mixture", loss="mean", fit_evidence=True),
    polish_steps=30,
)


def create_simulated_problem(**simulation_settings):
    simulation = SimulationSettings(**simulation_settings)
    scenes = simulate_experiment(simulation, FAST_SAMPLING, COARSE_RESOLUTION, SURFACES)
    return FitProblem(scenes, SURFACES, COARSE_RESOLUTION)


@settings(max_examples=6, phases=[Phase.generate])
@given(st.floats(0.015, 0.04), st.floats(0.3, 0.7), st.floats(10, 170), st.integers(0, 100))
def test_true_prior_is_recovered_from_noise_free_settings(sd_major, ratio, angle_deg, seed):
    problem = create_simulated_problem(
        sd_along=sd_major,
        sd_across=sd_major * ratio,
        angle_deg=angle_deg,
        setting_noise=0,
        seed=seed,
    )
    estimator, error = problem.fit(FitSettings(FAST_SAMPLING, polish_steps=250), ALL_ROWS)
    assert estimator.prior.axes == pytest.approx((sd_major, sd_major * ratio, angle_deg), rel=0.03)
    assert error < 1e-4


def test_comparison_recovers_sigma_deg_and_ranks_the_true_model_first():
    problem = create_simulated_problem(setting_noise=0)
    models = build_paper_models(FAST_SAMPLING, [2, 4, 8], 80)
    splits = problem.scenes.create_splits(2)
    labels = ["daylight prior", "best prior", "best prior, spatial weighting"]
    scores = [score_best_candidate(label, problem, models[label], splits) for label in labels]
    daylight_error, uniform_error, weighted_error = (
        score.held_out_errors.mean() for score in scores
    )
    assert scores[-1].estimator.sampling.sigma_deg == 4
    assert 3 * weighted_error < uniform_error < daylight_error / 3


def test_fit_is_independent_of_held_out_scenes(measured_scenes):
    scenes, train_rows = load_scene_directory(measured_scenes.directory, 128), np.arange(8)
    lights, views = scenes.lights.copy(), scenes.views.copy()
    lights[8:], views[8:] = (0.3, 0.4), views[0]
    original_json, modified_json = (
        FitProblem(variant, SURFACES, COARSE_RESOLUTION)
        .fit(ALL_EXTENSIONS_FIT, train_rows)[0]
        .to_json()
        for variant in (scenes, replace(scenes, lights=lights, views=views))
    )
    assert original_json == modified_json


def test_cross_validation_evaluates_each_scene_with_the_fold_that_held_it_out(measured_scenes):
    scenes = load_scene_directory(measured_scenes.directory, 128)
    problem, splits = FitProblem(scenes, SURFACES, COARSE_RESOLUTION), scenes.create_splits(2)
    fold_estimators = {
        fold: problem.fit(FitSettings(start=Ellipse(sd, sd), polish_steps=0), splits[fold])[0]
        for fold, sd in zip(splits, (0.002, 0.05), strict=True)
    }
    validation = cross_validate("", problem, fold_estimators["1"], fold_estimators, splits)
    assert 0 < validation.is_covered.mean() < 1
    for row, view in enumerate(scenes.views):
        (estimator,) = (fold_estimators[fold] for fold in splits if row not in splits[fold])
        tables = estimator.compute_log_likelihoods([view])
        uv = estimator.estimate_uv(tables)[0]
        radius = compute_credible_radius(estimator, estimator.compute_posterior(tables[0]), uv)
        assert validation.estimates[row] == pytest.approx(uv)
        assert validation.is_covered[row] == (np.linalg.norm(uv - scenes.lights[row]) <= radius)


def test_held_out_setting_does_not_affect_the_achromatic_surface():
    scenes = create_simulated_problem().scenes
    offsets = 0.05 * (ALL_ROWS == 16)[:, None]
    modified = replace(scenes, achromatic_settings=scenes.achromatic_settings + offsets)
    original_errors, modified_errors = (
        variant.compute_errors(variant.lights, SURFACES, ALL_ROWS[:16])
        for variant in (scenes, modified)
    )
    assert np.array_equal(original_errors[:16], modified_errors[:16])
    assert modified_errors[16] > 0.05


def test_scenes_round_trip_through_bytes(measured_scenes):
    loaded_scenes = load_scene_directory(measured_scenes.directory, 128)
    for scenes in (create_simulated_problem().scenes, loaded_scenes):
        restored = IlluminantScenes.from_bytes(scenes.to_bytes())
        assert (restored.digest, restored.simulated) == (scenes.digest, scenes.simulated)
        assert np.array_equal(restored.views[3].mean_uv, scenes.views[3].mean_uv)


def test_tables_are_computed_once_per_sampling_for_any_number_of_priors():
    problem, computed_sigmas_deg = create_simulated_problem(), []

    def compute_and_record(sampling, surfaces):
        computed_sigmas_deg.append(sampling.sigma_deg)
        return problem.compute_tables(sampling, surfaces)

    problem.table_loader = compute_and_record
    for sigma_deg, sd_along in ((4, 0.01), (4, 0.03), (2, 0.01), (4, 0.05)):
        sampling = replace(FAST_SAMPLING, sigma_deg=sigma_deg)
        problem.fit(FitSettings(sampling, start=Ellipse(sd_along), polish_steps=5), ALL_ROWS)
    assert computed_sigmas_deg == [4, 2]


@pytest.mark.parametrize(("sd_along", "expected"), [(0.015, [True, True]), (0.15, [False, True])])
def test_axis_much_wider_than_the_likelihood_is_undetermined(sd_along, expected):
    problem = create_simulated_problem(sd_along=sd_along, sd_across=0.008, setting_noise=0.0005)
    candidate = FitSettings(FAST_SAMPLING)
    estimator, _ = problem.fit(candidate, ALL_ROWS)
    refits = refit_resamples(problem, estimator, candidate, range(20))
    major, minor, _ = compute_axis_intervals(estimator.prior, refits)
    assert [major.is_determined, minor.is_determined] == expected
    assert minor.low < 0.008 < minor.high


@pytest.mark.parametrize(
    ("sampling", "resolution", "message"),
    [
        (SamplingSettings(sigma_deg=4), COARSE_RESOLUTION, "field of view"),
        (SamplingSettings(draws=100), ResolutionSettings(0.001), "the limit is 500"),
    ],
)
def test_unsupported_candidate_is_rejected(measured_scenes, sampling, resolution, message):
    scenes = load_scene_directory(measured_scenes.directory, 128).select(np.tile(np.arange(12), 3))
    with pytest.raises(InputError, match=message):
        FitProblem(scenes, SURFACES, resolution).validate_candidate(FitSettings(sampling))


@pytest.mark.long
def test_paper_likelihood_has_held_out_error_below_three_degrees_on_gehler_shi(shared_data):
    scenes = load_scene_directory(shared_data / "gehler-shi", 128)
    problem = FitProblem(scenes, SURFACES, ResolutionSettings(grid_step=0.004))
    score = score_best_candidate("", problem, [ALL_EXTENSIONS_FIT], scenes.create_splits(3))
    assert score.held_out_errors.mean() < 3.0


def evaluate_learned_folds(problem, fold_train_rows):
    """Return each scene's held-out error, and whether the 90% radius covers its light."""
    errors, is_covered = np.zeros((2, len(problem.scenes)))
    for train_rows in fold_train_rows:
        estimator, _ = problem.fit(LEARNED_FIT, train_rows)
        rows = np.setdiff1d(np.arange(len(errors)), train_rows)
        tables = problem.get_estimator_tables(estimator)
        required_masses = compute_required_masses(estimator, tables, problem.scenes.lights)
        errors[rows] = problem.compute_errors(estimator)[rows]
        is_covered[rows] = required_masses[rows] < estimator.credible_mass
    return errors, is_covered


@pytest.mark.long
def test_learned_likelihood_generalises_across_gehler_shi_folds_and_cameras(shared_data):
    scenes = load_scene_directory(shared_data / "gehler-shi", 64)
    problem = FitProblem(scenes, SURFACES, ResolutionSettings(0.004, 64))
    errors, is_covered = evaluate_learned_folds(problem, scenes.create_splits(3).values())
    assert errors.mean() < 2.1 and 0.88 < is_covered.mean() < 0.94
    is_first_camera = (scenes.to_xyz == scenes.to_xyz[0]).all(axis=(1, 2))
    camera_rows = [np.flatnonzero(is_first_camera), np.flatnonzero(~is_first_camera)]
    errors, _ = evaluate_learned_folds(problem, camera_rows)
    assert errors.mean() < 2.84  # The error of the paper's likelihood, trained on both cameras.
