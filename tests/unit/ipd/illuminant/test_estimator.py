"""The estimator's point estimates, calibration and JSON format."""

import json
from dataclasses import replace

import numpy as np
import pytest
from scipy.optimize import minimize

from ipd.errors import InputError
from ipd.illuminant.calibration import calibrate_credible_mass, compute_credible_radius
from ipd.illuminant.colorimetry import D65_UV, has_no_negative_power
from ipd.illuminant.estimator import SHIPPED_PRIOR_PATHS, Estimator
from ipd.illuminant.grid import get_grid
from ipd.illuminant.likelihood import Likelihood
from ipd.illuminant.prior import create_normal_prior
from ipd.illuminant.sampling import sample_points
from ipd.illuminant.settings import ResolutionSettings, SamplingSettings
from ipd.illuminant.simulate import simulate_scenes
from ipd.illuminant.surfaces import load_nickerson_model
from tests.helpers.illuminant_fixtures import MINIMAL_PRIOR_DOCUMENT, create_reddish_scenes


def test_posterior_mean_matches_importance_sampling():
    prior, surfaces = create_normal_prior(0.03, 0.015, 40), load_nickerson_model()
    view = simulate_scenes(surfaces, 0, 128).views[5]
    estimator = Estimator(
        prior, "mean", likelihood_exponent=0.3, sampling=SamplingSettings(draws=1)
    )
    lights = prior.sample(40_000, np.random.default_rng(0))
    lights = lights[has_no_negative_power(lights)]
    log_weights = 0.3 * Likelihood(lights, surfaces, 0.01)(
        sample_points(view, estimator.sampling)[0]
    )
    expected = np.average(lights, axis=0, weights=np.exp(log_weights - log_weights.max()))
    (estimate,) = estimator.estimate_uv(estimator.compute_log_likelihoods([view]))
    assert estimate == pytest.approx(expected, abs=4e-4)


def test_posterior_median_minimises_the_expected_distance():
    grid, component = get_grid(0.004, learned=True), create_normal_prior(0.006, 0.006, 0)
    major, minor = (component.compute_log_density(grid.uv - shift) for shift in (0, 0.04))
    table = np.logaddexp(major, minor - 1)[None].astype(np.float32)
    weights, nodes = np.exp(table[0, : grid.feasible_count]), grid.uv[: grid.feasible_count]
    expected = minimize(
        lambda uv: weights @ np.linalg.norm(nodes - uv, axis=1), (0.2, 0.47), method="Nelder-Mead"
    ).x
    (median,) = grid.compute_centres(table, np.zeros(len(grid.uv)), 1, median=True)
    assert median == pytest.approx(expected, abs=5e-4)


def test_calibration_gives_an_overconfident_estimator_nominal_coverage():
    rng, grid = np.random.default_rng(0), get_grid(0.004)
    lights = rng.normal(D65_UV, 0.005, (800, 2))
    scenes = replace(create_reddish_scenes().select(np.zeros(800, int)), lights=lights)
    # The likelihood assumes a noise s.d. of 0.005, but the true s.d. is 0.008.
    observations = lights + rng.normal(0, 0.008, (800, 2))
    z_scores = (grid.uv - observations[:, None]) / 0.005
    tables = -(z_scores**2).sum(-1, dtype=np.float32)[:, None] / 2

    def measure_held_out_coverage(estimator):
        rows = zip(tables[400:], estimator.estimate_uv(tables[400:]), lights[400:], strict=True)
        is_covered = [
            np.linalg.norm(uv - light)
            <= compute_credible_radius(estimator, estimator.compute_posterior(table), uv)
            for table, uv, light in rows
        ]
        return np.mean(is_covered)

    prior = create_normal_prior(0.2, 0.2, 0)
    uncalibrated = Estimator(prior, "mean", resolution=ResolutionSettings(0.004))
    assert measure_held_out_coverage(uncalibrated) < 0.7
    calibrated = calibrate_credible_mass(uncalibrated, scenes.select(np.arange(400)), tables[:400])
    assert measure_held_out_coverage(calibrated) == pytest.approx(0.9, abs=0.04)


@pytest.mark.parametrize("kind", SHIPPED_PRIOR_PATHS)
def test_shipped_prior_round_trips_through_json(kind):
    text = SHIPPED_PRIOR_PATHS[kind].read_text(encoding="utf-8")
    assert json.loads(Estimator.from_json(text).to_json()) == json.loads(text)


def test_format_1_is_read_with_defaults_and_written_as_format_2():
    estimator = Estimator.from_json(json.dumps(MINIMAL_PRIOR_DOCUMENT))
    assert (estimator.kind, estimator.credible_mass) == ("raw", 0.9)
    document = json.loads(estimator.to_json())
    assert {key: document[key] for key in MINIMAL_PRIOR_DOCUMENT} == MINIMAL_PRIOR_DOCUMENT | {
        "format": 2
    }


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ({"format": 3}, "unsupported format 3"),
        ({"filter": [[0.5]]}, "filter: expected finite numbers of shape"),
        ({"kind": "jpeg"}, "kind: expected raw or rendered, got 'jpeg'"),
        ({"mean": [0.2]}, "mean: expected a chromaticity"),
        ({"mean": "white"}, "not an illuminant prior"),
        ({"covariance": [[1e-4, 2e-4], [2e-4, 1e-4]]}, "positive definite"),
        ({"covariance": [[float("nan"), 0], [0, 1]]}, "positive definite"),
        ({"tail_dof": 2}, "above 2"),
        ({"sampling": {"point": 3}}, "Did you mean points"),
        ({"surfaces": {}}, "'basis' is missing"),
    ],
)
def test_invalid_prior_file_is_rejected_with_the_cause(tmp_path, override, message):
    (tmp_path / "prior.json").write_text(json.dumps(MINIMAL_PRIOR_DOCUMENT | override))
    with pytest.raises(InputError, match=rf"prior\.json: .*{message}"):
        Estimator.load(tmp_path / "prior.json")
