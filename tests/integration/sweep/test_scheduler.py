"""The default search: which trials it pauses, resumes and prunes, and how it enforces budgets."""

import math
import random
from collections import Counter
from dataclasses import replace

import pytest
from optuna.trial import TrialState

from sweep import Report
from sweep.results.formatting import build_trial_rows, format_trial_counts
from tests.helpers.driver import Driver, create_search, get_curve

EPOCHS = 12
SPACE = {"x": {"uniform": [-3, 3]}, "y": {"uniform": [-3, 3]}}


class QuadraticTraining:
    """An objective whose loss decreases to a quadratic function of `x` and `y`. Counts epochs."""

    def __init__(self, *, checkpoint_interval=1, noise_std=0):
        self.checkpoint_interval, self.noise_std = checkpoint_interval, noise_std
        self.epoch_counts = Counter()

    def __call__(self, trial):
        settings = trial.settings
        x, y = settings.get("x", 0), settings.get("y", 0)
        final_loss = (x - 1) ** 2 + (y + 1) ** 2 + settings.get("offset", 0)
        for epoch in range(int(trial.checkpoint or 0) + 1, EPOCHS + 1):
            self.epoch_counts[trial.number] += 1
            noise = random.Random(f"{final_loss} {epoch}").gauss(0, self.noise_std)
            should_save = self.checkpoint_interval and epoch % self.checkpoint_interval == 0
            metrics = {"loss": final_loss + 3 / epoch - 3 / EPOCHS + noise, "size": x}
            yield Report(metrics, checkpoint=str(epoch).encode() if should_save else None)


def run_search(driver, training, slots=1, **options):
    driver.start(create_search(training, **SPACE | options))
    return driver.finish(slots)


def get_best_loss(result):
    return result.rank_trials()[0].metrics["loss"]


@pytest.mark.parametrize("slots", [1, 4])
def test_budget_of_eight_full_trials_finds_the_minimum_and_repeats_no_epoch(driver, slots):
    result = run_search(driver, training := QuadraticTraining(), slots, total_reports=8 * EPOCHS)
    assert 7 * EPOCHS < training.epoch_counts.total() == result.report_count <= 8 * EPOCHS
    assert get_best_loss(result) < 0.3 and len(result.records) >= 12
    assert result.count_states()["paused"] >= 6 and not result.filter_by_state("running")
    assert all(len(record.reports) == EPOCHS for record in result.rank_trials())


def test_paused_trial_is_marked_everywhere_frees_its_slot_and_retains_its_checkpoint(mirrored):
    result = run_search(mirrored, QuadraticTraining(), trials=6)
    paused, runs = result.filter_by_state("paused"), mirrored.get_runs()
    assert len(result.records) == 6 and len(paused) > 1 and not mirrored.runner.active_trials
    counts_line = format_trial_counts(result)
    assert "6 of 6 trials" in counts_line and f"{len(paused)} paused" in counts_line
    assert {row["state"] for row in build_trial_rows(result, paused)} == {"paused"}
    assert [trial.record for trial in mirrored.study.iter_trials()] == result.records
    for trial in mirrored.storage.optuna.get_all_trials(mirrored.study.id):
        record = result.records[trial.number]
        is_paused = record in paused
        assert (trial.state == TrialState.WAITING) == is_paused
        assert trial.user_attrs == ({"outcome": "paused"} if is_paused else {})
        assert runs[trial.number].data.tags["outcome"] == record.state
        assert mirrored.get_run_curve(runs[trial.number]) == get_curve(record)
        assert bool(mirrored.runner.get_checkpoint_store(record).load_latest()[1]) == is_paused


@pytest.mark.parametrize("seed", range(6))
def test_search_stays_within_total_reports_and_completes_a_trial(home, seed):
    rng = random.Random(seed)
    total_reports, slots = rng.randint(EPOCHS, 4 * EPOCHS), rng.choice([1, 2, 8])
    training = QuadraticTraining(
        checkpoint_interval=rng.choice([0, 1, 1]), noise_std=rng.choice([0, 1])
    )
    driver = Driver(seed=seed)
    driver.start(
        replace(
            create_search(training, **SPACE, total_reports=total_reports),
            expected_report_count=EPOCHS,
        )
    )
    assert driver.finish(slots).rank_trials() and training.epoch_counts.total() <= total_reports


def test_time_budget_reserves_time_to_complete_the_best_trial(driver, monkeypatch):
    training = QuadraticTraining()  # Each epoch takes a minute.

    def get_time():
        return 60.0 * training.epoch_counts.total()

    monkeypatch.setattr("sweep.execution.report_recorder.time.perf_counter", get_time)
    driver.start(create_search(training, **SPACE, trials=200, minutes=50), clock=get_time)
    result = driver.finish()
    assert len(result.rank_trials()) > 1 and 50 - EPOCHS <= training.epoch_counts.total() <= 50


def test_larger_budget_resumes_paused_trials_and_equal_budget_runs_nothing(driver):
    first = run_search(driver, training := QuadraticTraining(), total_reports=4 * EPOCHS)
    first_epoch_count = training.epoch_counts.total()
    assert run_search(driver, training, total_reports=4 * EPOCHS).records == first.records
    second = run_search(driver, training, total_reports=9 * EPOCHS)
    assert first_epoch_count < training.epoch_counts.total() == second.report_count <= 9 * EPOCHS
    assert get_best_loss(second) < min(0.2, get_best_loss(first))


def test_same_seed_gives_the_same_search(home):
    def get_history(seed):
        result = run_search(Driver(seed=seed), QuadraticTraining(noise_std=0.2), trials=12)
        return [(record.settings, record.state, get_curve(record)) for record in result.records]

    assert get_history(1) == get_history(1) != get_history(2)


def test_trial_without_checkpoints_is_pruned_or_completed(driver):
    result = run_search(driver, QuadraticTraining(checkpoint_interval=0), trials=20)
    assert result.count_states().keys() == {"complete", "pruned", "failed"}
    assert result.count_states()["pruned"] > 8 and get_best_loss(result) < 0.3


def test_trial_with_sparse_checkpoints_is_paused_only_at_a_checkpoint(driver):
    result = run_search(driver, training := QuadraticTraining(checkpoint_interval=4), trials=12)
    assert {len(record.reports) for record in result.filter_by_state("paused")} <= {4, 8}
    assert result.filter_by_state("paused") and training.epoch_counts.total() == result.report_count


def test_trial_without_checkpoints_is_pruned_even_if_earlier_trials_had_them(driver):
    def objective(trial):
        return QuadraticTraining(checkpoint_interval=trial.number < 6)(trial)

    later_records = run_search(driver, objective, trials=16).records[6:]
    assert sum(record.state == "pruned" for record in later_records) > 1


@pytest.mark.parametrize("options", [{"pruner": "median"}, {"pruner": "none"}, {"sampler": "tpe"}])
def test_explicit_pruner_or_sampler_pauses_no_trial(driver, options):
    counts = run_search(driver, QuadraticTraining(), trials=7, **options).count_states()
    assert "paused" not in counts and bool(counts["pruned"]) == (options.get("pruner") != "none")


def test_slowly_converging_optimum_is_found_when_learning_curves_cross(home):
    def objective(trial):
        rate = trial.settings["rate"]
        for epoch in range(trial.reports + 1, 27):
            yield Report({"loss": math.exp(-rate * epoch) + 0.3 * rate}, checkpoint=b".")

    for seed in range(2):
        result = Driver(seed=seed).run(objective, rate={"log": [0.01, 1]}, total_reports=8 * 26)
        # The minimum is 0.063, and the rate with the best early loss ends at 0.3.
        assert get_best_loss(result) < 0.075


def test_baseline_completes_and_the_best_trial_satisfies_the_constraints(driver):
    options = {"baselines": {"far": {"x": -3, "y": 3}}, "constraints": {"size": {"max": 0}}}
    result = run_search(driver, QuadraticTraining(), total_reports=9 * EPOCHS, **options)
    assert result.records[0].state == "complete"
    assert 1 <= get_best_loss(result) < 1.6
    assert sum(record.settings["x"] <= 0.3 for record in result.records[-6:]) > 4


def test_paused_trials_resume_until_one_satisfies_a_constraint_on_a_final_metric(driver):
    def objective(trial):
        yield from QuadraticTraining()(trial)
        return {"final_metric": trial.number}

    result = run_search(
        driver, objective, trials=6, constraints={"final_metric": {"min": 4, "max": 4}}
    )
    assert [record.number for record in result.rank_trials()] == [4]


def test_choices_and_cases_are_optimised_despite_noise(driver):
    cases = {"shape": {"fixed": {"offset": 6}, "tunable": {"offset": {"choice": [4, 0, 2]}}}}
    space = {"y": {"choice": [3, -1, 1]}, "unused": {"choice": ["a", "b", None]}, "cases": cases}
    result = run_search(
        driver, QuadraticTraining(noise_std=0.3), total_reports=10 * EPOCHS, **space
    )
    best = result.rank_trials()[0].settings
    assert (best["offset"], best["y"]) == (0, -1) and abs(best["x"] - 1) < 0.8


def test_warm_start_skips_the_startup_trials(home):
    source = Driver()
    result = run_search(source, QuadraticTraining(), trials=16, pruner="none")
    stored = sorted(
        source.study.iter_trials(), key=lambda trial: result.compute_costs(trial.record)
    )
    driver = Driver(seed=1)
    driver.start(create_search(QuadraticTraining(), **SPACE, trials=5), warm_start_trials=stored)
    records = driver.finish().records
    assert records[0].settings == result.rank_trials()[0].settings
    assert min(math.dist((1, -1), record.settings.values()) for record in records[1:]) < 1


def test_sampler_avoids_regions_where_trials_fail(driver):
    def objective(trial):
        return math.nan if trial.settings["x"] < 0 else trial.settings["x"] + trial.settings["y"]

    result = driver.run(objective, **SPACE, trials=24, failures_in_a_row=24)
    assert result.count_states()["failed"] < 12 and get_best_loss(result) < -2


@pytest.mark.parametrize("scale", [1e-300, 1e300, 0])
def test_losses_of_any_magnitude_are_modelled(driver, scale):
    def objective(trial):
        for report in QuadraticTraining()(trial):
            yield replace(report, metrics={"loss": scale * report.metrics["loss"]})

    result = run_search(driver, objective, trials=6)
    assert result.rank_trials() and not result.count_states()["failed"]


def test_widened_search_continues_with_paused_trials_that_lack_the_new_setting(driver):
    assert run_search(driver, QuadraticTraining(), trials=5).filter_by_state("paused")
    result = run_search(driver, QuadraticTraining(), trials=9, offset={"uniform": [1, 2]})
    assert len(result.records) == 9 and not result.filter_by_state("running")


def test_paused_trials_above_the_limit_are_pruned_and_their_checkpoints_deleted(
    driver, monkeypatch
):
    monkeypatch.setattr("sweep.tuning.scheduler.MAX_PAUSED_TRIALS", 3)
    result = run_search(driver, QuadraticTraining(), trials=12)
    assert result.count_states()["paused"] <= 3 < result.count_states()["pruned"]
    assert not any(
        driver.runner.get_checkpoint_store(record).load_latest()[1]
        for record in result.filter_by_state("pruned")
    )


@pytest.mark.parametrize(
    ("options", "method"),
    [
        ({"trials": 300}, "surrogate"),
        ({"total_reports": 10**6}, "surrogate"),
        ({"trials": 301}, "tpe"),
        ({"maximize": "size"}, "tpe"),
    ],
)
def test_auto_method_depends_on_the_objectives_and_the_budget(driver, options, method):
    driver.start(create_search(QuadraticTraining(), **SPACE, **options))
    assert driver.runner.trial_queue.method == method


def test_trial_count_adapts_to_the_reliability_of_early_ranks(home):
    def count_trials(compute_loss):
        def objective(trial):
            for epoch in range(trial.reports + 1, 53):
                yield Report({"loss": compute_loss(trial.settings["x"], epoch)}, checkpoint=b".")

        return len(Driver().run(objective, x={"log": [0.01, 1]}, total_reports=5 * 52).records)

    steady_count = count_trials(lambda x, epoch: math.sin(9 * x) + 0.3 / epoch)
    assert steady_count > 2 * count_trials(lambda x, epoch: math.exp(-x * epoch / 2) + x / 3)


@pytest.mark.parametrize("seed", range(3))
def test_two_objectives_prune_dominated_trials_and_retain_the_pareto_front(home, seed):
    def run(**options):
        search = {"maximize": "size", "trials": 24, "sampler": "random"} | options
        return run_search(Driver(seed=seed), QuadraticTraining(), **search)

    pruned, full = run(), run(pruner="none")
    assert pruned.report_count < 0.75 * full.report_count
    assert [record.settings for record in pruned.compute_pareto_front()] == [
        record.settings for record in full.compute_pareto_front()
    ]


@pytest.mark.parametrize("sampler", ["auto", "gp", "nsga2"])
def test_two_objectives_prune_with_a_learning_sampler_and_resume(driver, sampler):
    options = {"maximize": "size", "sampler": sampler}
    run_search(driver, QuadraticTraining(), trials=7, **options)
    counts = run_search(driver, QuadraticTraining(), trials=12, **options).count_states()
    assert counts["pruned"] and counts["pruned"] + counts["complete"] == 12


def test_no_trial_is_pruned_before_it_has_reported_both_objectives(driver):
    def objective(trial):
        yield from QuadraticTraining()(trial)
        return {"speed": trial.settings["y"]}

    assert run_search(driver, objective, maximize="speed", trials=8).count_states()["complete"] == 8


@pytest.mark.parametrize(("slots", "trainings"), [(4, 3), (4, 5), (32, 20)])
def test_concurrent_trials_of_unknown_length_stay_within_the_budget(driver, slots, trainings):
    def objective(trial):
        for epoch in range(trial.reports + 1, 27):
            yield Report({"loss": trial.settings["x"] + 1 / epoch}, checkpoint=b".")

    result = run_search(driver, objective, slots, total_reports=trainings * 26)
    assert result.rank_trials() and result.report_count <= trainings * 26
    assert len(result.records) > 2 * trainings
