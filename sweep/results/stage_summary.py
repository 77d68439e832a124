"""The results that a stage contributes to the terminal summary and the HTML report.

The keys in each `to_json` are a storage format and must not follow renamed fields.
"""

import base64
import json
from dataclasses import dataclass, field
from typing import Any, Literal, Self

from sweep.results.gallery import Gallery, encode_image


@dataclass(frozen=True)
class ReportSection:
    """A titled text, table or image in the HTML report."""

    topic: Literal["winner", "evidence", "settings", "pictures", "cost"]
    """The id of the report heading that it appears under."""
    title: str
    text: str = ""
    """Plain text, in which backticks mark code."""
    table: list[dict[str, Any]] = field(default_factory=list)
    image: bytes = b""
    """A PNG or JPEG file."""
    in_summary: bool = False
    """Whether the terminal summary also prints it."""

    def to_json(self) -> dict[str, Any]:
        """Return the stored representation."""
        return {
            "section": self.topic,
            "title": self.title,
            "text": self.text,
            "table": self.table,
            "image": encode_image(self.image),
            "headline": self.in_summary,
        }

    @classmethod
    def from_json(cls, stored: dict[str, Any]) -> Self:
        """Parse the output of `to_json`."""
        return cls(
            topic=stored["section"],
            title=stored["title"],
            text=stored["text"],
            table=stored["table"],
            image=base64.b64decode(stored["image"]),
            in_summary=stored["headline"],
        )


_INITIAL_MODEL, _STORED_INITIAL_MODEL = "the initial model", "the start"
"""The initial model's name in messages, and in the public keys of `verdict.against`."""


def _rename_keys(mapping: dict[str, Any], old_name: str, new_name: str) -> dict[str, Any]:
    return {key.replace(old_name, new_name): value for key, value in mapping.items()}


@dataclass(frozen=True)
class ComparisonResult:
    """The result of comparing the best trial with the reference models on one data split."""

    improved: bool
    """Whether the best trial is significantly better than every reference model."""
    text: str
    metric: str
    split: str
    evidence: dict[str, dict[str, Any]]
    """The scores and the confidence interval of their difference, by reference model name."""
    sample_description: str = ""
    """The data that was used, such as "12 test scenes"."""

    def to_json(self) -> dict[str, Any]:
        """Return the stored representation, which is also `verdict` in the `--json` output."""
        return {
            "improved": self.improved,
            "text": self.text,
            "metric": self.metric,
            "split": self.split,
            "against": _rename_keys(self.evidence, _INITIAL_MODEL, _STORED_INITIAL_MODEL),
            "where": self.sample_description,
        }

    @classmethod
    def from_json(cls, stored: dict[str, Any]) -> Self:
        """Parse the output of `to_json`."""
        return cls(
            improved=stored["improved"],
            text=stored["text"],
            metric=stored["metric"],
            split=stored["split"],
            evidence=_rename_keys(stored["against"], _STORED_INITIAL_MODEL, _INITIAL_MODEL),
            sample_description=stored.get("where", ""),
        )


@dataclass(frozen=True)
class Improvement:
    """A trial's score compared with that of a baseline trial or a reference model."""

    score: float
    reference_name: str
    reference_score: float
    description: str = ""
    """A phrase that follows the scores and says how they were measured: "on 12 test scenes"."""
    interval: list[float] | None = None
    """The confidence interval of `score - reference_score`, if there is one."""
    confidence_level: float = 0.95
    rejection_reason: str = ""
    """A clause that says why the trial is rejected regardless of its score."""
    reference_is_baseline: bool = False
    """Whether the reference is the search's baseline trial rather than an external model."""

    def to_json(self) -> dict[str, Any]:
        """Return the stored representation."""
        return {
            "score": self.score,
            "start": self.reference_name,
            "start_score": self.reference_score,
            "basis": self.description,
            "interval": self.interval,
            "level": self.confidence_level,
            "objection": self.rejection_reason,
            "reference_is_baseline": self.reference_is_baseline,
        }

    @classmethod
    def from_json(cls, stored: dict[str, Any]) -> Self:
        """Parse the output of `to_json`."""
        return cls(
            score=stored["score"],
            reference_name=stored["start"],
            reference_score=stored["start_score"],
            description=stored["basis"],
            interval=stored["interval"],
            confidence_level=stored["level"],
            rejection_reason=stored["objection"],
            reference_is_baseline=stored["reference_is_baseline"],
        )


@dataclass(frozen=True)
class BestTrialDetails:
    """Stage-specific information on the best trial."""

    improvement: Improvement | None = None
    export_command: str = ""
    """The shell command that exports the trial's model."""
    warning: str = ""
    """A sentence that replaces the recommendation to use the best trial."""
    training_trial: str = ""
    """The name of the trial that trained the weights, if it is a different trial."""
    training_settings: dict[str, Any] = field(default_factory=dict)
    """The settings of `training_trial` by dotted path, including defaults."""

    def to_json(self) -> dict[str, Any]:
        """Return the stored representation."""
        return {
            "gain": self.improvement and self.improvement.to_json(),
            "command": self.export_command,
            "caution": self.warning,
            "training": self.training_trial,
            "training_settings": self.training_settings,
        }

    @classmethod
    def from_json(cls, stored: dict[str, Any]) -> Self:
        """Parse the output of `to_json`."""
        return cls(
            improvement=stored["gain"] and Improvement.from_json(stored["gain"]),
            export_command=stored["command"],
            warning=stored.get("caution", ""),
            training_trial=stored["training"],
            training_settings=stored["training_settings"],
        )


@dataclass(frozen=True)
class StageSummary:
    """Everything that a stage computes after its searches have finished."""

    sections: list[ReportSection]
    metrics: dict[str, float] = field(default_factory=dict)
    """Metrics that are measured only for the best trial and are added to its own."""
    stage: str | None = None
    """The stage of that best trial, if it differs from the name this summary is stored under."""
    comparison: ComparisonResult | None = None
    best_trial: BestTrialDetails | None = None
    gallery: Gallery | None = None

    def to_bytes(self) -> bytes:
        """Serialize the summary as the JSON document that the object store holds."""
        stored = {
            "findings": [section.to_json() for section in self.sections],
            "metrics": self.metrics,
            "stage": self.stage,
            "verdict": self.comparison and self.comparison.to_json(),
            "winner": self.best_trial and self.best_trial.to_json(),
            "gallery": self.gallery and self.gallery.to_json(),
        }
        return json.dumps(stored).encode()

    @classmethod
    def from_json(cls, stored: dict[str, Any]) -> Self:
        """Parse the document of `to_bytes`. Its last three keys are optional."""
        comparison, best_trial, gallery = map(stored.get, ("verdict", "winner", "gallery"))
        return cls(
            sections=list(map(ReportSection.from_json, stored["findings"])),
            metrics=stored["metrics"],
            stage=stored["stage"],
            comparison=comparison and ComparisonResult.from_json(comparison),
            best_trial=best_trial and BestTrialDetails.from_json(best_trial),
            gallery=gallery and Gallery.from_json(gallery),
        )


def select_stage_summaries(summaries: dict[str, StageSummary], stage: str) -> list[StageSummary]:
    """Return the summaries that describe the best trial of `stage`.

    Args:
        summaries: A sweep's summaries, keyed by the name that each is stored under.
        stage: The stage name.
    """
    return [summary for name, summary in summaries.items() if (summary.stage or name) == stage]
