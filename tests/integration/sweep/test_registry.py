import shutil
import uuid
from dataclasses import replace
from urllib.parse import unquote, urlparse

import pytest

from sweep.stages.promotion_policy import apply_policy
from sweep.tracking.registry import ModelRegistry, ModelSubmission, PromotionDecision


@pytest.fixture
def submit(mirrored):
    result = mirrored.run(lambda trial: 1, x={"int": [0, 1]})
    model_name, registry = f"m{uuid.uuid4().hex}", ModelRegistry(mirrored.client)

    def save_model(path):
        (path / "artifacts").mkdir(parents=True)
        (path / "artifacts" / "file").write_bytes(b"weights")

    def submit_trial(number, policy, **changes):
        def evaluate(challenger, champion):
            assert challenger.file.read_bytes() == b"weights"
            return apply_policy(policy, champion is not None) or apply_policy("if_better", False)

        run_id = mirrored.mirror.get_or_create_trial_run(result, result.records[number])
        submission = ModelSubmission(
            model_name, run_id, save_model, evaluate, "card", policy=policy
        )
        return registry.submit(replace(submission, **changes), reevaluate=bool(changes))

    return submit_trial


def test_version_rejected_by_one_policy_is_reevaluated_under_another(submit):
    assert submit(0, "never").tags["promoted"] == "false"
    version = submit(0, "if_better")
    assert (int(version.version), list(version.aliases).count("champion")) == (1, 1)
    assert submit(1, "if_first").tags["promoted"] == "false"
    assert submit(1, "if_better").tags["displaced"] == "1"


def test_champion_without_files_can_be_replaced_by_a_forced_promotion(submit):
    shutil.rmtree(unquote(urlparse(submit(0, "if_better").source).path))
    assert "cannot be loaded" in submit(1, "if_better").tags["reason"]
    assert "champion" in submit(1, "if_better", is_forced=True).aliases


def test_challenger_is_compared_again_if_another_user_replaces_the_champion(submit, mirrored):
    model_name, compared_versions = submit(0, "if_better").name, []
    other_version = mirrored.client.copy_model_version(f"models:/{model_name}/1", model_name)

    def evaluate(challenger, champion):
        compared_versions.append(int(champion.version.version))
        mirrored.client.set_registered_model_alias(model_name, "champion", other_version.version)
        return PromotionDecision(len(compared_versions) == 1, "It beats only version 1.")

    assert submit(1, "if_better", evaluate=evaluate).tags["promoted"] == "false"
    assert compared_versions == [1, 2]


def test_deleted_model_is_registered_again(submit, mirrored):
    mirrored.client.delete_registered_model(submit(0, "if_better").name)
    assert "champion" in submit(0, "if_better").aliases
