import random
import re
import statistics

import numpy as np
import optuna
import pytest
from hypothesis import given
from hypothesis import strategies as st

from ipd.errors import InputError
from sweep.spec.distributions import is_superset, parse_distribution
from sweep.spec.space import SearchSpace
from sweep.study.trial_codec import to_optuna_distribution
from sweep.tuning.gp.encoding import Encoding


def parse(definition):
    return parse_distribution("x", "x", definition)


@pytest.mark.parametrize(
    ("definition", "expected"),
    [
        ({"int": [32, 128], "step": 32}, [32, 64, 96, 128]),
        ({"int": [1, 10], "step": 4}, [1, 5, 9]),
        ({"uniform": [0, 0.3], "step": 0.1}, [0.0, 0.1, 0.2, 0.3]),
        ({"step": "5e-1", "uniform": [-1, 0]}, [-1.0, -0.5, 0.0]),
        ({"log": [1, 3], "step": 1}, [1.0, 2.0, 3.0]),
        ({"choice": [1, 1.0, True, "1", 0, False]}, [1, 1.0, True, "1", 0, False]),
    ],
    ids=str,
)
def test_a_finite_distribution_has_exactly_the_written_values(definition, expected):
    space = SearchSpace({"x": definition})
    assert repr([space.to_settings(params)["x"] for params in space.iter_grid()]) == repr(expected)


@pytest.mark.parametrize("kind", ["int", "uniform"])
def test_the_median_of_a_log_range_is_the_geometric_mean_of_its_bounds(kind):
    distribution, generator = parse({kind: [16, 1024], "log": True}), random.Random(0)
    median = statistics.median(distribution.sample(generator) for _ in range(4000))
    assert median == pytest.approx(128, rel=0.1)


@st.composite
def generate_ranges(draw):
    is_integer, is_log = draw(st.booleans()), draw(st.booleans())
    low, step = draw(st.integers(1 if is_log else -(10**9), 10**9)), draw(st.integers(1, 100))
    high = low + draw(st.integers(step, 10**6))
    if not is_integer:
        scale = 10 ** draw(st.integers(0, 6))
        low, high, step = low / scale, (high + 1) / scale, step / scale
    return {"int" if is_integer else "uniform": [low, high], "step": step, "log": is_log}


@given(generate_ranges(), st.floats(0, 1))
def test_every_value_of_a_stepped_range_survives_encoding_and_optuna(definition, position):
    distribution, encoding = parse(definition), Encoding(SearchSpace({"x": definition}))
    value = distribution.from_unit(position)
    assert distribution.contains(value)
    row = encoding.encode({"x": value})
    assert encoding.decode(row) == {"x": value}
    assert encoding.project(np.array([row]))[0] == pytest.approx(row, abs=1e-3 / distribution.size)
    distributions = {"x": to_optuna_distribution(distribution)}
    assert optuna.create_trial(params={"x": value}, distributions=distributions, value=0)


@pytest.mark.parametrize(
    ("definition", "expected_message"),
    [
        ({"int": [0, 8], "log": True}, "above 0"),
        ({"int": [1, 8], "log": "yes"}, "true or false"),
        ({"int": [1, 8], "step": 0.5}, "step must be an integer above 0"),
        ({"uniform": [0, 1], "step": 0}, "step must be a number above 0"),
        ({"uniform": [0, 1], "step": 2}, "wider than the range"),
        ({"uniform": [0, 1], "step": 1e-20}, "below the precision"),
        ({"uniform": [1, 2], "int": [1, 2]}, "has no option int"),
        ({"choice": [1, True, 1]}, "duplicate"),
    ],
    ids=str,
)
def test_an_invalid_distribution_is_rejected(definition, expected_message):
    with pytest.raises(InputError, match=re.escape(expected_message)):
        parse(definition)


@pytest.mark.parametrize(
    ("new", "old", "expected"),
    [
        ({"int": [0, 128], "step": 16}, {"int": [32, 96], "step": 32}, True),
        ({"int": [32, 96]}, {"int": [32, 96], "step": 32}, True),
        ({"int": [32, 96], "step": 64}, {"int": [32, 96], "step": 32}, False),
        ({"int": [16, 128], "step": 32}, {"int": [32, 96], "step": 32}, False),
        ({"uniform": [0, 2], "step": 1}, {"uniform": [0, 1]}, False),
        ({"int": [1, 99], "log": True}, {"int": [1, 9]}, False),
        ({"choice": [1, True]}, {"choice": [True]}, True),
        ({"choice": [1, 2]}, {"choice": [True]}, False),
    ],
    ids=str,
)
def test_a_distribution_widens_another_only_if_it_has_all_its_values(new, old, expected):
    assert is_superset(new, old) == expected
