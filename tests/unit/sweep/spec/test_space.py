import json
import math

import pytest
from hypothesis import given
from hypothesis import strategies as st

from sweep.results.records import TrialRecord
from sweep.spec.space import SearchSpace
from sweep.spec.stage_config import StageConfig


def list_grid_settings(space):
    return [space.to_settings(params) for params in space.iter_grid()]


def test_a_case_activates_its_settings_and_overrides_the_outer_ones():
    kinds = {"plain": {"a": 0}, "rich": {"b.c": {"int": [1, 3]}}}
    space = SearchSpace({"a": {"choice": [1, 2]}, "cases": {"kind": kinds}})
    rich = [{"a": a, "b": {"c": c}} for a in (1, 2) for c in (1, 2, 3)]
    assert list_grid_settings(space) == [{"a": 0}, *rich]


def test_cases_that_share_a_label_are_searched_and_displayed_separately():
    def create_case(key):
        return {"off": {}, "on": {"cases": {"kind": {"one": {key: 1}, "two": {key: 2}}}}}

    space = SearchSpace({"cases": {"first": create_case("a"), "second": create_case("b")}})
    assert len(set(map(json.dumps, list_grid_settings(space)))) == 9
    params = list(space.iter_grid())[-2]
    labels = list(TrialRecord(0, space.to_settings(params), params).flat_settings.values())
    assert labels.count("one") == labels.count("two") == 1


@st.composite
def generate_spaces(draw, depth=2):
    """Generate a space whose names and labels often collide, and its number of combinations."""
    names, definition, count = st.sampled_from(["a", "b", "a/b"]), {}, 1
    if depth == 2:  # inner settings would override these, and so change the count
        definition = {name: {"choice": [0, 1]} for name in draw(st.sets(names, max_size=2))}
        count = 2 ** len(definition)
    for name in sorted(draw(st.sets(names, max_size=2))) if depth else ():
        labels = sorted(draw(st.sets(names, min_size=1, max_size=2)))
        options = {label: draw(generate_spaces(depth - 1)) for label in labels}
        definition.setdefault("cases", {})[name] = {
            label: subspace for label, (subspace, _) in options.items()
        }
        count *= sum(size for _, size in options.values())
    return definition, count


@given(generate_spaces())
def test_parameter_names_are_unique_even_if_names_and_labels_collide(generated):
    definition, count = generated
    space = SearchSpace(definition)
    grid = list(space.iter_grid())
    assert len(set(map(json.dumps, grid))) == len(grid) == space.count_combinations(10**6) == count
    assert all(space.extract_params(params) == params for params in grid)


@given(st.lists(st.integers(1, 4), min_size=1, max_size=4))
def test_probes_cover_every_value_without_enumerating_combinations(sizes):
    space = SearchSpace({f"p{i}": {"choice": list(range(size))} for i, size in enumerate(sizes)})
    probes = list(space.iter_probe_params())
    assert len(probes) == 1 + sum(size - 1 for size in sizes)
    for index, size in enumerate(sizes):
        assert {probe[f"p{index}"] for probe in probes} == set(range(size))


def test_a_space_with_forty_cases_is_validated_one_label_at_a_time():
    cases = {f"c{i}": {"off": {}, "on": {f"x{i}": {"int": [0, 2**32]}}} for i in range(40)}
    config, validated_settings = StageConfig(cases=cases, trials=50), []
    config.check("f", validated_settings.append)
    assert config.trial_budget == 50 and len(validated_settings) < 200
    assert {name for settings in validated_settings for name in settings} == {
        f"x{i}" for i in range(40)
    }


@pytest.mark.parametrize("bounds", [["1", "8"], [1.0, 8.0], [1, "8e0"]])
def test_range_bounds_may_be_integers_floats_or_strings(bounds):
    assert list_grid_settings(SearchSpace({"n": {"int": bounds}})) == [
        {"n": n} for n in range(1, 9)
    ]


def test_a_choice_preserves_lists_mappings_and_infinity():
    items = [None, [1, 2], {"a": {"b": 1}}, math.inf, "text"]
    assert list_grid_settings(SearchSpace({"v": {"choice": items}})) == [
        {"v": item} for item in items
    ]
