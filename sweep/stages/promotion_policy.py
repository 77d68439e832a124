"""The promotion rule for every registered model, and the reporting of its decisions."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

from mlflow.entities.model_registry import ModelVersion

from sweep.results.stage_summary import BestTrialDetails, ReportSection
from sweep.tracking.registry import LoadedVersion, PromotionDecision

PLACEHOLDER_TAG = "stands_in"
"""Marks a version that holds an initial or shipped model, and not the model of a trial."""
NO_CHAMPION_REASON = "There was no champion."


@dataclass(frozen=True)
class ReferenceModel:
    """A model that the challenger must beat."""

    name: str
    content: bytes
    version: ModelVersion | None = None
    """The registered version, if this is the champion."""


CompareModels = Callable[[bytes, ReferenceModel], PromotionDecision]
"""Decides whether the challenger, passed as its file's content, beats one reference model."""


def classify_difference(low: float, high: float) -> str:
    """Classify the confidence interval of a difference in a metric for which lower is better."""
    if high < 0:
        return "better"
    return "worse" if low > 0 else "not distinguishable"


def apply_policy(policy: str, has_champion: bool) -> PromotionDecision | None:
    """Return the decision that the spec's `promote` implies, or None if it needs a comparison."""
    if policy == "never":
        return PromotionDecision(False, "The spec sets `promote: never`.")
    if not has_champion:
        return PromotionDecision(True, NO_CHAMPION_REASON)
    if policy == "if_first":
        return PromotionDecision(False, "The spec sets `promote: if_first`, and a champion exists.")
    return None


def _list_references(
    champion: LoadedVersion | None, fixed_references: Mapping[str, bytes]
) -> list[ReferenceModel]:
    """Return the champion, then those of `fixed_references` that differ from it."""
    references = {
        content: ReferenceModel(name, content) for name, content in fixed_references.items()
    }
    if champion is None:
        return list(references.values())
    content, name = champion.file.read_bytes(), f"version {champion.version.version}"
    if duplicate := references.pop(content, None):
        name += f", which is {duplicate.name}"
    return [ReferenceModel(name, content, champion.version), *references.values()]


def decide_promotion(
    policy: str,
    challenger: LoadedVersion,
    champion: LoadedVersion | None,
    fixed_references: Mapping[str, bytes],
    compare: CompareModels,
) -> PromotionDecision:
    """Promote the challenger if `policy` allows it and it beats every reference model.

    Args:
        policy: The spec's `promote`. For `if_first`, a placeholder does not count as a champion.
        challenger: The version to decide on.
        champion: The current champion, if there is one.
        fixed_references: The model files that the challenger must also beat, by name.
        compare: Is called for each distinct reference model, starting with the champion.

    Returns:
        The decision. Unless `policy` forbids promotion, its evidence has the champion's version
        number under `champion`, and each comparison's evidence under `against`.
    """
    has_champion = champion is not None and PLACEHOLDER_TAG not in champion.version.tags
    policy_decision = apply_policy(policy, has_champion)
    if policy_decision and not policy_decision.should_promote:
        return policy_decision
    content = challenger.file.read_bytes()
    decisions = {
        reference.name: compare(content, reference)
        for reference in _list_references(champion, fixed_references)
    }
    evidence = {
        "champion": str(champion.version.version) if champion else None,
        "against": {name: decision.evidence for name, decision in decisions.items()},
    }
    return PromotionDecision(
        all(decision.should_promote for decision in decisions.values()),
        " ".join(decision.reason for decision in decisions.values()) or NO_CHAMPION_REASON,
        evidence,
    )


def is_promoted(version: ModelVersion) -> bool:
    """Return True if the registry's decision on `version` was to promote it."""
    return version.tags["promoted"] == "true"


def create_winner_info(version: ModelVersion) -> BestTrialDetails:
    """Return the export command of `version`, with a warning if it lost its comparison."""
    command = f"sweep export {version.name}/{version.version}"
    if is_promoted(version) or version.tags.get("policy") != "if_better":
        return BestTrialDetails(export_command=command)
    warning = f"This model was not promoted: check the reason before you use it (`{command}`)."
    return BestTrialDetails(export_command=command, warning=warning)


def create_registry_sections(version: ModelVersion) -> list[ReportSection]:
    """Return the decision on `version` in one terminal line, and its reason for the HTML report."""
    outcome = "was promoted to champion" if is_promoted(version) else "was not promoted"
    decision = f"Version {version.version} {outcome}."
    reason_title = f"Promotion check of {version.name} version {version.version}"
    return [
        ReportSection("evidence", f"{version.name} in the registry", decision, in_summary=True),
        ReportSection("evidence", reason_title, version.tags.get("reason", "")),
    ]
