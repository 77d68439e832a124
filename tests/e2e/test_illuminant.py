"""Complete runs of the illuminant stage through the `sweep` command."""

import json

import numpy as np
import pytest

from ipd.illuminant.colorimetry import D65_UV
from ipd.illuminant.estimator import Estimator
from sweep.tracking.client import connect_to_mlflow
from sweep.tracking.registry import ModelRegistry
from tests.helpers.illuminant_fixtures import write_two_fold_scenes

FAST_OVERRIDES = ("trials=2", "resamples=0", "sampling.draws=3", "resolution.grid_step=0.006")


def build_options(*overrides):
    return [f"--set=illuminant.{override}" for override in (*FAST_OVERRIDES, *overrides)]


def get_best_trial(document):
    return document["stages"]["illuminant"]["best"]


@pytest.fixture(scope="module")
def scene_directory(tmp_path_factory):
    return write_two_fold_scenes(tmp_path_factory.mktemp("scenes"))


@pytest.mark.long
def test_true_prior_is_recovered_and_a_fit_to_measured_lights_becomes_champion(
    users, scene_directory
):
    user = users()
    options = build_options(
        "simulation={sd_along: 0.012, sd_across: 0.005, angle_deg: 140, setting_noise: 0}",
        "folds=0",
        "sampling.sigma_deg={choice: [0, 4]}",
    )
    simulated_job = user.start_sweep("run", "illuminant", "--json", *options)
    best = get_best_trial(simulated_job.wait_for_exit().json)
    axes = [best["metrics"][name] for name in ("sd_major", "sd_minor", "angle_deg")]
    assert axes == pytest.approx([0.012, 0.005, 140], rel=0.1)
    assert best["params"]["sampling"]["sigma_deg"] == 4 and best["metrics"]["epsilon_a"] < 1e-4
    assert "17 simulated scenes and a simulated observer" in simulated_job.log
    assert "Version 2 was not promoted" in simulated_job.log

    options = build_options("polish_steps=30")
    measured_job = user.start_sweep(
        "run", "illuminant", "--json", "--scenes", scene_directory, *options
    )
    document = measured_job.wait_for_exit().json
    metrics = get_best_trial(document)["metrics"]
    low, error, high = (metrics[f"angular_error_cv{suffix}"] for suffix in ("_low", "", "_high"))
    assert low < error < high
    assert "simulated" not in measured_job.log
    assert "Version 3 was promoted to champion" in measured_job.log
    sweep = user.audit_sweep(document["name"])
    prior_keys = [
        f"{result.get_keep_prefix(result.rank_trials()[0])}/prior.json"
        for result in sweep.searches.values()
    ]
    priors = [json.loads(sweep.store.get_required(key)) for key in prior_keys]
    assert [prior["about"]["scenes"] for prior in priors] == [8, 9, 17]
    with user.activate_env():
        card = (
            ModelRegistry(connect_to_mlflow()).require_version("ipd-illuminant-prior").description
        )
    for fragment in ("**Promoted.**", "measured lights", "grey world", "### Spec"):
        assert fragment in card


@pytest.mark.long
def test_prior_for_rendered_photos_is_learned_and_registered_under_a_separate_name(
    users, scene_directory
):
    user = users()
    options = build_options("rendering.copies=4", "learning={steps: 5, smoothness: 0.003}")
    job = user.start_sweep("run", "rendered", "--json", "--scenes", scene_directory, *options)
    metrics = get_best_trial(job.wait_for_exit().json)["metrics"]
    assert metrics["angular_error_cv_balanced"] < metrics["angular_error_cv_cast"]
    assert "rendered photos generated from 17 scenes, with simulated casts" in job.log
    assert "grey world" not in job.log, "the comparison table belongs only in the HTML report"
    user.run_cli("export", "ipd-rendered-prior/2", "--out", user.directory / "prior.json")
    estimator = Estimator.load(user.directory / "prior.json")
    assert estimator.kind == "rendered" and estimator.chroma_filter.weights.any()
    with user.activate_env():
        assert ModelRegistry(connect_to_mlflow()).find_version("ipd-illuminant-prior") is None


def test_settings_without_images_run_only_the_constancy_analysis(users, tmp_path):
    lights = D65_UV + 0.03 * np.array([(0, 0), (1, 1), (-0.5, -1), (1, -1)])
    rows = [",".join(map(str, [*light, *(light + D65_UV) / 2])) for light in lights]
    header = "illuminant_u,illuminant_v,setting_u,setting_v"
    (tmp_path / "settings.csv").write_text("\n".join([header, *rows]))
    job = users().start_sweep("run", "illuminant", "--json", "--scenes", tmp_path)
    metrics = get_best_trial(job.wait_for_exit().json)["metrics"]
    assert metrics["constancy_index"] == pytest.approx(0.5, abs=0.04)
    assert "no prior was fitted or registered" in job.log
