import re

import pytest

from ipd.errors import InputError
from sweep.spec.stage_config import StageConfig

SPACE = {
    "model": {"width": {"choice": [8, 12]}, "values": [1, 2]},
    "heads": {"int": [0, 3]},
    "cases": {"optimiser": {"adam": {}, "sgd": {"nesterov": {"choice": [True, False]}}}},
}


@pytest.mark.parametrize(
    ("conditions", "expected_count"),
    [
        ("model.width % heads == 0", 5 * 3),  # 0 heads divide nothing
        (["heads >= 1", "2 ** heads <= model.width / 2"], 4 * 3),
        ("optimiser == 'sgd' or heads in [1, 2]", 8 * 2 + 4),
        ("nesterov == true", 8 + 8),  # adam has no such setting
        ("heads == max(model.values) + model.values[0]", 2 * 3),
        ("heads ** 3999999 ** 2 < 2", 4 * 3),
    ],
    ids=str,
)
def test_the_budget_counts_only_the_points_that_satisfy_the_conditions(conditions, expected_count):
    config = StageConfig(**SPACE, conditions=conditions, trials=99, minimize="loss")
    config.check("f")
    assert config.trial_budget == expected_count


@pytest.mark.parametrize(
    ("condition", "expected_message"),
    [
        ("heads = 2", "cannot parse 'heads = 2'"),
        ("haeds > 1", "haeds in 'haeds > 1' is not a setting. Did you mean heads?"),
        ("optimiser == sgd", "If it is a string, quote it."),
        ("1 < 2", "refers to no setting"),
        ("optimiser > 1", "cannot evaluate"),
        ("heads > 3", "no point of the search space satisfies 'heads > 3'"),
        ("heads.__class__ == 1", "is not a setting"),
        ("open('file') == heads", "the functions are abs"),
        ("[item for item in model.values] == heads", "ListComp is not supported"),
        ("heads != 2", "baselines.default violates the condition"),
    ],
)
def test_an_invalid_condition_is_rejected(condition, expected_message):
    config = StageConfig(**SPACE, conditions=condition, baselines={"default": {"heads": 2}})
    with pytest.raises(InputError, match=re.escape(expected_message)):
        config.check("f")
