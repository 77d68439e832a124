"""The samplers, on synthetic problems with known optima."""

import json
import math
import statistics
from dataclasses import dataclass, replace

import optuna
import pytest

from sweep.results.records import ReportRecord
from sweep.spec.stage_config import StageConfig
from sweep.study import trial_codec
from sweep.tuning.gp.model import Surrogate
from sweep.tuning.rungs import Rungs
from sweep.tuning.sampler import TrialSampler

SAMPLERS = ["auto", "tpe", "random", "grid", "qmc", "nsga2", "nsga3", "gp", "cmaes"]
CUBE_SPACE = {name: {"uniform": [-3, 3]} for name in "xyz"}
OFFSET_CASES = {"shape": {"plain": {"offset": 1}, "rich": {"offset": {"uniform": [0, 0.2]}}}}
FINITE_SPACE = {
    "a": {"choice": [1, 2]},
    "cases": {"kind": {"plain": {"a": 0}, "rich": {"b.c": {"int": [1, 3]}}}},
}


def compute_quadratic_loss(settings):
    x, y, z = (settings.get(name, 0) for name in "xyz")
    return (x - 1.3) ** 2 + (y + 1.1) ** 2 + (z - 0.7) ** 2 + settings.get("offset", 0)


def accept_settings(settings):
    return None


def run_search(
    options,
    *trial_counts,
    compute_loss=compute_quadratic_loss,
    seed=0,
    validate=accept_settings,
    concurrency=1,
):
    """Extend the search to each of `trial_counts` with a new sampler. Return the stored trials."""
    stored_trials = []
    for trial_count in trial_counts:
        config = StageConfig(**{"minimize": "loss", **options, "trials": trial_count})
        objective_spec, surrogate = config.create_objective_spec(), None
        if config.sampler == "auto":
            surrogate = Surrogate(config.space, objective_spec, Rungs(2, 1))
        sampler = TrialSampler(config, objective_spec, validate, seed, surrogate)
        for trial in stored_trials:
            sampler.add_trial(trial)
        sampler.reseed()
        running = []
        while len(stored_trials) < trial_count or running:
            number = len(stored_trials)
            trial = create_trial(sampler, config, number) if number < trial_count else None
            if trial:
                stored_trials.append(encode_and_decode(trial))
                running.append(trial.record)
            elif not running:
                break
            if len(running) == concurrency or not trial:
                complete_trial(sampler, running.pop(0), compute_loss)
    return stored_trials


def encode_and_decode(trial):
    """Return `trial` with only the sampler state that a study would store."""
    frozen_trial = trial_codec.to_frozen_trial(trial)
    frozen_trial.number = trial.record.number
    decoded = trial_codec.from_frozen_trial(frozen_trial, lambda settings: settings)
    return replace(decoded, record=trial.record)


def create_trial(sampler, config, number):
    if number >= len(config.baselines):
        return sampler.sample_trial(number)
    trial = sampler.create_baseline(number, list(config.baselines)[number])
    sampler.add_trial(trial)
    return trial


def complete_trial(sampler, record, compute_loss):
    record.state = "complete"
    metrics = {"loss": compute_loss(record.settings)}
    record.reports.append(ReportRecord(1, 1, 0, 0, metrics, final=True))
    sampler.finish_trial(record)


def get_losses(trials):
    return [trial.record.metrics["loss"] for trial in trials]


def get_settings(trials):
    return [trial.record.settings for trial in trials]


@pytest.mark.parametrize("sampler", ["auto", "tpe", "gp", "cmaes", "nsga2", "nsga3"])
@pytest.mark.parametrize(
    "extra_options",
    [
        {"baselines": {"defaults": {}, "inside": {"x": 2, "y": 2, "z": 2}, "outside": {"x": 7}}},
        {"cases": OFFSET_CASES},
    ],
    ids=["with baselines", "with cases"],
)
def test_adaptive_sampler_beats_random_immediately_after_a_resume(sampler, extra_options):
    first_count, total_count = (16, 22) if sampler in ("auto", "gp") else (80, 92)
    seeds = range(1 if sampler == "gp" else 3)

    def compute_median_after_resume(name):
        options = CUBE_SPACE | extra_options | {"sampler": name}
        runs = (run_search(options, first_count, total_count, seed=seed) for seed in seeds)
        return statistics.median(loss for run in runs for loss in get_losses(run)[first_count:])

    assert compute_median_after_resume(sampler) < compute_median_after_resume("random") / 2


@pytest.mark.parametrize("concurrency", [1, 4])
def test_cmaes_keeps_converging_after_a_resume(concurrency):
    options = CUBE_SPACE | {"sampler": "cmaes"}
    resumed = get_losses(run_search(options, 60, 120, 144, concurrency=concurrency))
    uninterrupted = get_losses(run_search(options, 144, concurrency=concurrency))
    assert statistics.median(resumed[120:]) < statistics.median(resumed[96:120])
    assert statistics.median(resumed[120:]) < 5 * statistics.median(uninterrupted[120:])


@pytest.mark.parametrize("sampler", ["tpe", "gp", "cmaes", "nsga2"])
def test_sampler_concentrates_near_a_good_baseline(sampler):
    optimum = {"x": -2.5, "y": 2.5, "z": -2.5}

    def compute_clipped_loss(settings):
        return min(1, sum((settings[name] - optimum[name]) ** 2 for name in "xyz"))

    def compute_mean_distance(baseline):
        options = CUBE_SPACE | {"sampler": sampler, "baselines": {"b": baseline}}
        count, seeds = (7, [0]) if sampler == "gp" else (20, range(6))
        runs = [
            run_search(options, count, compute_loss=compute_clipped_loss, seed=seed)
            for seed in seeds
        ]
        return statistics.mean(
            math.dist(optimum.values(), settings.values())
            for run in runs
            for settings in get_settings(run[count // 2 :])
        )

    assert compute_mean_distance(optimum) < 0.8 * compute_mean_distance({"x": 9, "y": 9, "z": 9})


def test_qmc_stays_stratified_with_a_baseline_and_cases_and_across_resumes():
    space = {"x": {"uniform": [0, 1]}, "cases": OFFSET_CASES}
    trials = run_search(space | {"sampler": "qmc", "baselines": {"b": {}}}, 6, 19, 33)
    sampled = get_settings(trials[1:])
    assert sorted(int(32 * settings["x"]) for settings in sampled) == list(range(32))
    assert sum(settings["offset"] == 1 for settings in sampled) == 16


@pytest.mark.parametrize("sampler", SAMPLERS)
def test_sampler_covers_a_finite_space_exactly_once_across_a_restart(sampler):
    trials = run_search(FINITE_SPACE | {"sampler": sampler}, 3, 99)
    assert len(set(map(json.dumps, get_settings(trials)))) == len(trials) == 7


@pytest.mark.parametrize("sampler", SAMPLERS)
@pytest.mark.parametrize("high", [2**32 - 1, 2**63 - 1])
def test_huge_integer_range_is_sampled_without_enumerating_it(sampler, high):
    options = {"seed": {"int": [0, high]}, "sampler": sampler}
    trials = run_search(options, 4, 6, compute_loss=lambda settings: -float(settings["seed"]))
    seeds = [settings["seed"] for settings in get_settings(trials)]
    assert len(set(seeds)) == 6 and all(type(seed) is int and 0 <= seed <= high for seed in seeds)


@pytest.mark.parametrize("sampler", ["auto", "tpe", "gp", "cmaes"])
def test_sampler_accepts_the_largest_finite_losses(sampler):
    def compute_loss(settings):
        return math.copysign(1.7e308, settings["x"])

    assert len(run_search(CUBE_SPACE | {"sampler": sampler}, 6, compute_loss=compute_loss)) == 6


def test_baseline_params_are_inferred_from_the_default_settings():
    @dataclass
    class Settings:
        rate: float = 0.5
        sizes: tuple = (1, 2)

    def validate(settings):
        return Settings(settings.get("rate", 0.5), tuple(settings.get("sizes", (1, 2))))

    options = {"rate": {"uniform": [0, 1]}, "sizes": {"choice": [[3], [1, 2]]}}
    options["baselines"] = {"defaults": {}, "outside": {"rate": 2}}
    inside, outside = run_search(options, 2, validate=validate)
    assert inside.params == {"rate": 0.5, "sizes": "[1, 2]"} and outside.params == {}
    assert (inside.record.params, outside.record.params) == ({}, {"rate": 2})


def test_optuna_computes_importances_when_a_baseline_is_best(driver):
    def objective(trial):
        return abs(trial.settings["x"]) + 1e-3 * trial.settings["y"]

    options = {"x": {"uniform": [-1, 1]}, "y": {"uniform": [0, 1]}, "sampler": "random"}
    driver.run(objective, **options, trials=10, baselines={"best": {"x": 0, "y": 0.5}})
    study = optuna.load_study(study_name=f"{driver.name}/f", storage=driver.storage.optuna)
    assert study.best_params == {"x": 0, "y": 0.5}
    assert len(set(optuna.importance.get_param_importances(study).values())) == 2


def test_invalid_combinations_consume_no_trial():
    def validate(settings):
        if settings["x"] > settings["y"]:
            raise ValueError("x must not exceed y")

    sampled = get_settings(run_search(CUBE_SPACE, 25, validate=validate))
    assert len(sampled) == 25 and all(settings["x"] <= settings["y"] for settings in sampled)


def test_warm_start_first_tries_the_best_params_inside_the_space():
    trials = sorted(run_search(CUBE_SPACE, 30), key=lambda trial: trial.record.metrics["loss"])
    config = StageConfig(**CUBE_SPACE | {"x": {"uniform": [-3, 0]}}, minimize="loss")
    sampler = TrialSampler(config, config.create_objective_spec(), accept_settings, 0)
    usable_params = [trial.params for trial in trials if trial.params["x"] <= 0]
    assert 0 < sampler.warm_start(trials) == len(usable_params) < 30
    assert sampler.sample_trial(0).params == usable_params[0]


@pytest.mark.parametrize("name", ["tpe", "qmc", "cmaes"])
def test_long_search_retains_only_the_recent_best_and_running_trials(name, monkeypatch):
    monkeypatch.setattr("sweep.tuning.in_memory_study.RECENT_TRIAL_COUNT", 40)
    config = StageConfig(**CUBE_SPACE, minimize="loss", trials=300, sampler=name)
    sampler = TrialSampler(config, config.create_objective_spec(), accept_settings, 0)
    slow_record, best_record = sampler.sample_trial(0).record, sampler.sample_trial(1).record
    complete_trial(sampler, best_record, lambda settings: -1)
    records, study_sizes = [], []
    for number in range(2, 300):
        records.append(sampler.sample_trial(number).record)
        complete_trial(sampler, records[-1], compute_quadratic_loss)
        study_sizes.append(len(sampler.study.get_trials()))
    complete_trial(sampler, slow_record, compute_quadratic_loss)
    study = sampler.study.optuna_study
    assert max(study_sizes) <= 2 * 40 + 25 + 1 and study.best_params == best_record.params
    assert slow_record.params in [trial.params for trial in study.trials if trial.values]
    assert len({record.settings["x"] for record in records}) == 298
    median_loss = statistics.median(record.metrics["loss"] for record in records[-50:])
    assert median_loss > 5 if name == "qmc" else median_loss < 2  # Random sampling gives 11.
