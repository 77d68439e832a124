"""The learned likelihood and its log-chroma histograms."""

from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from ipd.illuminant.colorimetry import D65_UV
from ipd.illuminant.estimator import Estimator
from ipd.illuminant.fit import FitProblem
from ipd.illuminant.histograms import BIN_WIDTH, compute_histograms
from ipd.illuminant.sampling import create_view
from ipd.illuminant.settings import FilterTrainingSettings, ResolutionSettings
from ipd.illuminant.surfaces import load_nickerson_model
from tests.helpers.illuminant_fixtures import (
    LEARNED_FIT,
    SENSOR_CAMERA,
    create_reddish_scenes,
    sample_reddish_image,
)


def create_problem(scenes):
    return FitProblem(scenes, load_nickerson_model(), ResolutionSettings(0.004, 64))


@given(st.integers(-8, 8), st.integers(-8, 8))
def test_illuminant_change_translates_the_histograms(red_shift, blue_shift):
    image = sample_reddish_image(np.random.default_rng(0))
    gains = np.exp(BIN_WIDTH * np.float32([red_shift, 0, blue_shift]))
    original = compute_histograms(create_view(image, SENSOR_CAMERA, 64))
    shifted = compute_histograms(create_view(image * gains, SENSOR_CAMERA, 64))
    expected = np.roll(original, (red_shift, blue_shift), (1, 2))
    assert np.abs(shifted - expected).max() < 0.05 * original.max()


def test_filter_learns_the_surface_bias_without_reading_held_out_lights():
    scenes, train_rows = create_reddish_scenes(), np.arange(60)
    problem = create_problem(scenes)
    candidate = replace(LEARNED_FIT, learning=FilterTrainingSettings(steps=10))
    estimator, reported_error = problem.fit(candidate, train_rows)
    held_out_error = problem.compute_errors(estimator)[60:].mean()
    assert held_out_error < 1.5 and reported_error == pytest.approx(held_out_error, rel=0.35)

    modified_scenes = replace(scenes, lights=np.r_[scenes.lights[:60], np.tile(D65_UV, (30, 1))])
    refit, _ = create_problem(modified_scenes).fit(candidate, train_rows)
    assert refit.to_json() == estimator.to_json()
    restored = Estimator.from_json(estimator.to_json())
    assert np.allclose(problem.estimate_lights(restored), problem.estimate_lights(estimator))


def test_reported_error_of_an_overfitted_filter_is_out_of_sample():
    scenes = create_reddish_scenes()
    shuffled_lights = np.random.default_rng(0).permutation(scenes.lights)
    problem = create_problem(replace(scenes, lights=shuffled_lights))
    unregularised = FilterTrainingSettings(smoothness=1e-7, shrinkage=1e-9, steps=40)
    candidate = replace(LEARNED_FIT, learning=unregularised)
    estimator, reported_error = problem.fit(candidate, np.arange(40))
    assert reported_error > 3 * problem.compute_errors(estimator)[:40].mean()
