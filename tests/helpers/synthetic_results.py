"""Builders of search results from literal values, without running any trial."""

from dataclasses import replace

import numpy as np

from sweep.results.objective_spec import ObjectiveSpec
from sweep.results.records import ReportRecord, SearchResult, TrialRecord
from sweep.results.stage_summary import BestTrialDetails
from sweep.results.sweep_summary import SearchGroup, SweepSummary

SECONDS_PER_REPORT = 2


def create_trial(params, *losses, state="complete", **fields):
    """Create a trial with one report per loss. `create_search_result` assigns its number."""
    reports = [
        ReportRecord(index, index, 0, SECONDS_PER_REPORT, {"loss": loss})
        for index, loss in enumerate(losses, 1)
    ]
    return TrialRecord(0, dict(params), params, state=state, reports=reports, **fields)


def create_search_result(records, direction=1, constraints=None, **fields):
    """Create a search named `f` on the metric `loss`, whose trials ran sequentially."""
    timestamp = 0
    for number, record in enumerate(records):
        record.number = number
        for index, report in enumerate(record.reports):
            timestamp += report.seconds
            record.reports[index] = replace(report, time=timestamp)
    return SearchResult(
        name="f",
        stage="f",
        objective_spec=ObjectiveSpec({"loss": direction}, constraints or {}),
        records=records,
        prefix="f",
        budget=len(records),
        resources={"cpus": 1, "gpus": 0},
        **fields,
    )


def create_1d_search(values, loss_function, bounds=None, **fields):
    """Create a search with one complete trial for each of the `values` of the parameter `x`."""
    trials = [create_trial({"x": x}, loss_function(x)) for x in values]
    return create_search_result(trials, bounds={"x": bounds} if bounds else {}, **fields)


def create_random_trials(loss_function, count, names="abcd", seed=0):
    """Create `count` complete trials whose parameters `names` are uniform in [0, 1)."""
    rows = np.random.default_rng(seed).random((count, len(names))).tolist()
    return [create_trial(dict(zip(names, row, strict=True)), loss_function(*row)) for row in rows]


def create_search_group(result, **details):
    return SearchGroup("f", [result], BestTrialDetails(**details))


def create_sweep_summary(result, state="finished"):
    return SweepSummary(
        name="s",
        state=state,
        release="0",
        spec={},
        search_groups=[create_search_group(result)],
        searches=[result],
        sections=[],
        galleries=[],
        has_builtin_stages=False,
    )
