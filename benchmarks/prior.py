"""The time to score one illuminant prior: the cached likelihood grid against per-draw searches."""

import json
import time

import numpy as np

from benchmarks.direct_estimator import search_posterior_mode
from ipd.illuminant.estimator import Estimator
from ipd.illuminant.prior import create_daylight_prior, create_normal_prior
from ipd.illuminant.sampling import sample_points
from ipd.illuminant.settings import ResolutionSettings, SamplingSettings, SimulationSettings
from ipd.illuminant.simulate import simulate_experiment
from ipd.illuminant.surfaces import load_nickerson_model

TOLERANCE_UV = 0.0005
"""The maximum distance between the two methods' estimates for any scene."""
REPEAT_COUNT = 100


def measure() -> dict[str, float]:
    """Time both methods from a prior to ε_a on 17 scenes × 10 draws, in single-thread CPU seconds.

    The baseline has the same closed-form surface integral, is vectorised over points and scales,
    receives precomputed draws, and stops at a tolerance of 0.0001 in u′v′.
    """
    surfaces, sampling = load_nickerson_model(), SamplingSettings()
    scenes = simulate_experiment(SimulationSettings(), sampling, ResolutionSettings(), surfaces)
    priors = [
        create_daylight_prior(),
        create_normal_prior(0.02, 0.012, 40),
        create_normal_prior(0.06, 0.04, 120),
    ]
    draws_by_scene = [sample_points(view, sampling) for view in scenes.views]
    start_s = time.thread_time()
    tables = Estimator(priors[0]).compute_log_likelihoods(list(scenes.views))
    tabulation_s = time.thread_time() - start_s

    baseline_s = grid_s = max_difference_uv = 0.0
    for prior in priors:
        start_s = time.thread_time()
        modes = [
            [search_posterior_mode(points, prior, surfaces, sampling.noise) for points in draws]
            for draws in draws_by_scene
        ]
        baseline_estimates = np.mean(modes, axis=1)
        scenes.aggregate_errors(scenes.compute_errors(baseline_estimates, surfaces))
        baseline_end_s = time.thread_time()
        for _ in range(REPEAT_COUNT):
            grid_estimates = Estimator(prior).estimate_uv(tables)
            scenes.aggregate_errors(scenes.compute_errors(grid_estimates, surfaces))
        grid_s += (time.thread_time() - baseline_end_s) / REPEAT_COUNT / len(priors)
        baseline_s += (baseline_end_s - start_s) / len(priors)
        differences_uv = np.linalg.norm(grid_estimates - baseline_estimates, axis=1)
        max_difference_uv = max(max_difference_uv, float(differences_uv.max()))
    if max_difference_uv > TOLERANCE_UV:
        raise AssertionError(
            f"the two methods' estimates differ by {max_difference_uv:.5f} in u′v′, "
            f"and the tolerance is {TOLERANCE_UV}"
        )
    return {
        "speedup": baseline_s / grid_s,
        "baseline_s": baseline_s,
        "fast_s": grid_s,
        "tabulating_once_s": tabulation_s,
        "largest_difference_uv": max_difference_uv,
    }


if __name__ == "__main__":
    print(json.dumps(measure()))
