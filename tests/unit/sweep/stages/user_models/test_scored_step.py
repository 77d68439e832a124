"""A registered model and its samples must be those of the step that scores its trial."""

from types import SimpleNamespace

import numpy as np
import pytest

from sweep.results.objective_spec import ObjectiveSpec
from sweep.results.records import ReportRecord, TrialRecord
from sweep.stages.user_models.submission import filter_models_by_scored_step
from sweep.storage.backends import open_store
from sweep.storage.distributions import DistributionStore


def create_record(aggregate, sampled_steps=()):
    """Return a trial that reports step N at 10 N seconds. Step 2 of 3 is its best."""
    reports = [
        ReportRecord(
            step,
            step,
            10 * step,
            10,
            {"loss": loss},
            percentiles={"loss": [step]} if step in sampled_steps else None,
        )
        for step, loss in enumerate((3, 1, 2), 1)
    ]
    objective_spec = ObjectiveSpec({"loss": 1}, aggregate=aggregate)
    return TrialRecord(0, {}, {}, reports=reports, objective_spec=objective_spec)


@pytest.mark.parametrize(
    ("aggregate", "log_times", "expected_times"),
    [
        ("last", [9, 19, 29], [9, 19, 29]),
        ("best", [9, 19, 29], [9, 19]),
        ("best", [11, 21, 31], [11, 21]),
        ("best", [31], []),
    ],
)
def test_logged_models_of_later_steps_are_excluded(aggregate, log_times, expected_times):
    models = [SimpleNamespace(creation_timestamp=1000 * time) for time in log_times]
    models = filter_models_by_scored_step(create_record(aggregate), models)
    assert [model.creation_timestamp / 1000 for model in models] == expected_times


@pytest.mark.parametrize(
    ("aggregate", "sampled_steps", "expected"),
    [
        ("last", [1, 2, 3], {"loss": [3]}),
        ("best", [1, 2, 3], {"loss": [2]}),
        ("last", [1], {}),
        ("best", [3], {}),
    ],
)
def test_only_the_samples_of_the_scored_step_are_retained(
    tmp_path, aggregate, sampled_steps, expected
):
    record, store = create_record(aggregate, sampled_steps), open_store(str(tmp_path))
    distributions = DistributionStore(store, "trial")
    for step in sampled_steps:
        distributions.save(step, {"loss": np.array([step])})
    distributions.delete_unscored(record)
    assert distributions.load_scored(record) == expected
    assert len(store.list_sizes("trial")) == len(expected)
