"""The recommended next step, on searches with known results."""

import pytest

from sweep.analysis.recommendation import recommend_next_step
from sweep.results.records import Bounds
from tests.helpers.synthetic_results import (
    create_1d_search,
    create_random_trials,
    create_search_group,
    create_search_result,
    create_trial,
)

X_VALUES = [5.5, 9, 2, 7, 3.5, 4.1, 1.2, 8, 6, 10, 1, 2.7]


def get_recommendation(result, state="finished", **details):
    return recommend_next_step(create_search_group(result, **details), state, None)


@pytest.mark.parametrize(
    ("result", "expected"),
    [
        (
            create_1d_search(X_VALUES, lambda x: -x, Bounds(1, 10)),
            "widen the range of x in f: its best value, 10, is at the upper bound",
        ),
        (create_1d_search(X_VALUES, float, Bounds(1, 10, log=True)), "1, is at the lower bound"),
        (create_1d_search([0, *X_VALUES], float, Bounds(0, 10)), "stop searching"),
        (
            create_1d_search(X_VALUES, lambda x: (x - 4) ** 2, Bounds(1, 10)),
            "Use this trial and stop searching: the best score has plateaued",
        ),
        (create_1d_search(X_VALUES, lambda x: abs(x - 2.6), Bounds(1, 10)), "still improving"),
        (create_1d_search([1, 3, 2], lambda x: (x - 2) ** 2), "only 3 trials"),
        (
            create_1d_search([1, 3, 2], lambda x: (x - 2) ** 2, covers_space=True),
            "every combination",
        ),
        (create_search_result([create_trial({"x": 1}, 1, label="paper")]), "only the baselines"),
        (
            create_1d_search([1, 2], float, constraints={"loss": {"max": 0.5}}),
            "Relax the constraint",
        ),
    ],
)
def test_recommendation_follows_from_the_trials(result, expected):
    assert expected in get_recommendation(result)


def test_range_of_an_unimportant_parameter_is_not_widened():
    trials = create_random_trials(lambda a, b: (a - 0.5) ** 2, 40, "ab")
    trials.insert(0, create_trial({"a": 0.5, "b": 0.999}, 0.0))
    result = create_search_result(trials, bounds={"b": Bounds(0.001, 0.999)})
    assert "widen" not in get_recommendation(result)


def test_warning_or_unfinished_sweep_overrides_the_recommendation():
    result = create_1d_search([2, 1], float)
    assert get_recommendation(result, warning="Check the data.") == "Check the data."
    assert get_recommendation(result, "running").startswith("Wait")
    assert "(it was interrupted)" in get_recommendation(result, "stopped: it was interrupted")


def test_four_trials_give_no_advice_even_if_the_best_is_at_a_bound():
    result = create_1d_search([2, 5, 7, 10], lambda x: -x, Bounds(1, 10))
    assert get_recommendation(result) == (
        "Use this trial; f ran only 4 trials, which is too few for advice on its search."
    )


def test_search_that_ended_on_a_plateau_is_not_given_a_larger_budget():
    result = create_1d_search(X_VALUES, lambda x: abs(x - 2.6), stop_reason="it plateaued")
    assert get_recommendation(result) == "Use this trial: the search ended because it plateaued."


def test_errors_that_differ_in_a_temporary_directory_are_one_cause_whose_end_is_shown():
    exception = "ModuleNotFoundError: No module named 'timm'"
    errors = [
        f'exited: File "/tmp/sweep-{name}/project/train.py" | {"import timm, " * 20}| {exception}'
        for name in ("ab_c", "xyz", "q1w")
    ]
    trials = [create_trial({"x": 1}, state="failed", error=error) for error in errors]
    recommendation = get_recommendation(create_search_result(trials))
    assert "3 of 3 trials of f failed, with “exited" in recommendation
    assert recommendation.endswith(f"{exception}”.")
