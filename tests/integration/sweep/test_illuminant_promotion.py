"""Tests of the comparison and registration of illuminant priors."""

from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest

from ipd.illuminant.comparison import score_best_candidate
from ipd.illuminant.estimator import SHIPPED_PRIOR_PATHS
from ipd.illuminant.fit import FitProblem
from ipd.illuminant.settings import (
    DAYLIGHT,
    FitSettings,
    ResolutionSettings,
    SamplingSettings,
    SimulationSettings,
)
from ipd.illuminant.simulate import simulate_experiment
from ipd.illuminant.surfaces import load_nickerson_model
from ipd.illuminant.uncertainty import bootstrap_error_interval
from sweep.stages.illuminant.promotion import (
    add_evaluation_metadata,
    compare_priors,
    create_submission,
    register_shipped_prior,
)
from sweep.storage.backends import open_store
from sweep.tracking.client import connect_to_mlflow
from sweep.tracking.experiment import MlflowExperiment
from sweep.tracking.registry import ModelRegistry, PromotionDecision

RESOLUTION, SAMPLING = ResolutionSettings(grid_step=0.006), SamplingSettings(draws=3, sigma_deg=4)
GOOD_FIT = FitSettings(SAMPLING, polish_steps=60)
POOR_FIT = FitSettings(SAMPLING, start=DAYLIGHT, polish_steps=0)
MODEL_NAME = "ipd-illuminant-prior"


def create_problem(seed=0, **scene_fields):
    surfaces = load_nickerson_model()
    scenes = simulate_experiment(SimulationSettings(seed=seed), SAMPLING, RESOLUTION, surfaces)
    return FitProblem(replace(scenes, **scene_fields), surfaces, RESOLUTION)


def fit_prior(problem, settings, folds=3):
    score = score_best_candidate("", problem, [settings], problem.scenes.create_splits(folds))
    return add_evaluation_metadata(problem, score)


def fit_and_compare(problem, settings, champion, folds=3):
    challenger, splits = fit_prior(problem, settings, folds), problem.scenes.create_splits(folds)
    return compare_priors(challenger, champion, "version 1", problem, splits)


@pytest.mark.parametrize("champion_seed", [0, 1], ids=["same scenes", "different scenes"])
def test_only_a_better_prior_is_promoted(champion_seed):
    problem, champion_problem = create_problem(0), create_problem(champion_seed)
    assert fit_and_compare(problem, GOOD_FIT, fit_prior(champion_problem, POOR_FIT)).should_promote
    decision = fit_and_compare(problem, POOR_FIT, fit_prior(champion_problem, GOOD_FIT))
    assert not decision.should_promote and decision.reason.endswith("worse.")


def test_an_equal_prior_is_not_promoted():
    champion = fit_prior(create_problem(), GOOD_FIT)
    assert not fit_and_compare(create_problem(), GOOD_FIT, champion).should_promote


def test_a_fit_to_simulated_data_never_replaces_a_fit_to_real_data():
    simulated, real = create_problem(), create_problem(simulated=False)
    decision = fit_and_compare(simulated, GOOD_FIT, fit_prior(real, POOR_FIT))
    assert not decision.should_promote and "simulated" in decision.reason
    assert fit_and_compare(real, GOOD_FIT, fit_prior(simulated, POOR_FIT)).should_promote


def test_a_fit_to_observers_does_not_replace_a_fit_to_measured_lights():
    champion = fit_prior(create_problem(simulated=False, achromatic_settings=None), POOR_FIT)
    decision = fit_and_compare(create_problem(simulated=False), GOOD_FIT, champion)
    assert not decision.should_promote and "not comparable" in decision.reason


def test_a_fit_without_cross_validation_is_not_promoted():
    champion = fit_prior(create_problem(), POOR_FIT)
    decision = fit_and_compare(create_problem(), GOOD_FIT, champion, folds=0)
    assert not decision.should_promote and "not cross-validated" in decision.reason


def test_the_false_positive_rate_for_equal_priors_is_near_five_percent():
    scenes, rng = create_problem().scenes, np.random.default_rng(0)
    is_significant = [
        bootstrap_error_interval(scenes, *rng.rayleigh(0.003, (2, 17)))[1] < 0 for _ in range(300)
    ]
    assert 0.01 < np.mean(is_significant) < 0.09


def test_a_champion_is_never_evaluated_on_its_training_scenes():
    problem = create_problem(simulated=False)
    subset = FitProblem(problem.scenes.select(np.arange(1, 17)), load_nickerson_model(), RESOLUTION)
    champion = fit_prior(problem, GOOD_FIT)
    champion = replace(champion, metadata=champion.metadata | {"held_out_errors": [0.5] * 17})
    evidence = fit_and_compare(subset, POOR_FIT, champion).evidence
    assert evidence["champion_error"] == pytest.approx(0.5)
    decision = fit_and_compare(subset, GOOD_FIT, fit_prior(problem, POOR_FIT, folds=0))
    assert not decision.should_promote and "without cross-validation" in decision.reason


@pytest.fixture
def sweep(tmp_path, monkeypatch):
    """Return the attributes of a session that registration uses, with a real MLflow database."""
    monkeypatch.setenv("SWEEP_HOME", str(tmp_path))
    monkeypatch.delenv("MLFLOW_TRACKING_URI", raising=False)
    header = SimpleNamespace(prefix="sweeps/a-0", release="0")
    store, registry = open_store(str(tmp_path / "store")), ModelRegistry(connect_to_mlflow())
    return SimpleNamespace(name="a", header=header, store=store, registry=registry)


def test_the_shipped_prior_replaces_a_simulated_champion_unless_it_was_forced(sweep):
    registry, problem = sweep.registry, create_problem()
    experiment = MlflowExperiment.find_or_create(registry.client, "a", "sweeps/a-0", sweep.store)
    score = score_best_candidate("", problem, [POOR_FIT], {})

    def submit_prior(run_name, **submission_fields):
        run_id = experiment.create_run(run_name, run_name, {})
        submission = create_submission(problem, {}, score, run_id, "", "if_better")
        return registry.submit(replace(submission, **submission_fields))

    def get_champion_after_sweep():
        register_shipped_prior(sweep, "raw")
        return registry.require_version(MODEL_NAME)

    assert "simulated" in submit_prior("first").tags["reason"]
    assert registry.find_version(MODEL_NAME) is None
    legacy_decision = PromotionDecision(True, "There was no champion.")
    submit_prior("earlier release", evaluate=lambda *_: legacy_decision)
    with registry.download_version(get_champion_after_sweep()) as loaded:
        assert loaded.file.read_bytes() == SHIPPED_PRIOR_PATHS["raw"].read_bytes()

    forced_number = submit_prior("forced", is_forced=True).version
    assert get_champion_after_sweep().version == forced_number
    # Release 0.1 had no `forced` tag.
    client = registry.client
    client.delete_model_version_tag(MODEL_NAME, forced_number, "forced")
    client.set_model_version_tag(MODEL_NAME, forced_number, "reason", "Forced by a person.")
    sweep.header.prefix = "sweeps/a-1"  # a new sweep submits the shipped prior from a new run
    sweep.name = "b"
    assert get_champion_after_sweep().version == forced_number
