"""Tests of the promotion rule that decomposers and illuminant priors share."""

import pytest
from mlflow.entities.model_registry import ModelVersion, ModelVersionTag

from sweep.stages.promotion_policy import PLACEHOLDER_TAG, apply_policy, decide_promotion
from sweep.tracking.registry import LoadedVersion, PromotionDecision


@pytest.fixture
def create_version(tmp_path):
    """Return a factory of versions whose model file contains only its error."""

    def create(number, error, tag_names=()):
        path = tmp_path / f"{number}.txt"
        path.write_text(str(error))
        tags = [ModelVersionTag(name, "value") for name in tag_names]
        return LoadedVersion(ModelVersion("model", number, 0, tags=tags), tmp_path, path)

    return create


def compare_errors(candidate, reference):
    is_better = int(candidate) < int(reference.content)
    return PromotionDecision(is_better, f"Against {reference.name}.", {"won": is_better})


def test_if_first_promotes_only_without_a_champion_and_never_does_not_promote():
    assert apply_policy("if_first", has_champion=False).should_promote
    assert not apply_policy("if_first", has_champion=True).should_promote
    assert apply_policy("if_better", has_champion=True) is None
    assert not apply_policy("never", has_champion=False).should_promote


@pytest.mark.parametrize(("error", "should_promote"), [(6, True), (10, False)])
def test_the_challenger_must_beat_both_the_champion_and_the_initial_model(
    create_version, error, should_promote
):
    challenger, champion = create_version(2, error), create_version(1, 15)
    references = {"the initial model": b"7"}
    decision = decide_promotion("if_better", challenger, champion, references, compare_errors)
    assert decision.should_promote is should_promote
    assert decision.evidence == {
        "champion": "1",
        "against": {"version 1": {"won": True}, "the initial model": {"won": should_promote}},
    }


def test_a_champion_that_equals_a_reference_is_compared_once(create_version):
    challenger, champion = create_version(2, 5), create_version(1, 7)
    references = {"the shipped model": b"7"}
    decision = decide_promotion("if_better", challenger, champion, references, compare_errors)
    assert decision.reason == "Against version 1, which is the shipped model."


@pytest.mark.parametrize(
    ("error", "champion_tags", "should_promote"),
    [(5, [PLACEHOLDER_TAG], True), (9, [PLACEHOLDER_TAG], False), (5, [], False)],
)
def test_if_first_replaces_only_a_placeholder_that_it_beats(
    create_version, error, champion_tags, should_promote
):
    challenger, champion = create_version(2, error), create_version(1, 7, champion_tags)
    decision = decide_promotion("if_first", challenger, champion, {}, compare_errors)
    assert decision.should_promote is should_promote
