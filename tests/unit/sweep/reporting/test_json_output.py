"""The public JSON form of a best trial."""

from sweep.reporting.json_output import serialize_best_trial
from sweep.results.stage_summary import StageSummary
from tests.helpers.synthetic_results import create_1d_search, create_search_result, create_trial


def test_best_trial_has_all_its_settings_and_the_metrics_of_its_stage_summaries():
    best = create_trial({"optimiser.rate": 0.1}, 1.0)
    best.settings = {"optimiser": {"rate": 0.1, "kind": "adam"}}
    result = create_search_result([create_trial({"optimiser.rate": 0.2}, 2.0), best])
    summaries = {
        "f-seeds": StageSummary([], {"loss/mean": 1.5}, stage="f"),
        "g": StageSummary([], {"accuracy": 0.9}),
    }
    assert serialize_best_trial(result, summaries, {"f/1": "run-id"}.get) == {
        "number": 1,
        "run_id": "run-id",
        "params": {"optimiser": {"rate": 0.1, "kind": "adam"}},
        "metrics": {"loss": 1.0, "loss/mean": 1.5},
    }


def test_search_without_a_feasible_trial_has_no_best_trial():
    result = create_1d_search([1, 2], float, constraints={"loss": {"max": 0.5}})
    assert serialize_best_trial(result, {}, {}.get) is None
