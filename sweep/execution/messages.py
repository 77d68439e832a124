"""The messages between the trial runner and the workers."""

from dataclasses import dataclass, field
from typing import Any

from sweep.results.device_usage import PhaseSeconds
from sweep.results.records import ReportRecord


@dataclass(frozen=True)
class TrialAssignment:
    """A request to run a trial, from its latest checkpoint if it has one."""

    number: int
    settings: dict[str, Any] = field(repr=False)
    """They contain unmasked secrets, so they are left out of the repr that Tune logs."""
    continued_from: int | None = None
    """The number of the trial whose final checkpoint this trial starts from."""
    may_resume: bool = True
    """If False, the trial's checkpoints are deleted and it starts from scratch."""
    saves_checkpoints: bool = True
    """If False, no later attempt can resume, so at most the final checkpoint is stored."""


@dataclass(frozen=True)
class _BaseMessage:
    phase_seconds: PhaseSeconds = field(default_factory=dict, kw_only=True, compare=False)
    """The worker's time in each phase since its previous message."""


@dataclass(frozen=True)
class TrialReported(_BaseMessage):
    """The objective has yielded a report. The worker waits for the decision to continue."""

    reports: tuple[ReportRecord, ...]
    has_checkpoint: bool = False
    """Whether another process could resume the trial from this report."""
    is_draining: bool = False
    """See `Report.is_draining`."""


@dataclass(frozen=True)
class TrialResumed(TrialReported):
    """The first message of an attempt that has loaded a checkpoint.

    It repeats the reports in the checkpoint, since the runner may not have received the last one.
    """


@dataclass(frozen=True)
class TrialReturned(_BaseMessage):
    """The objective has returned, with or without a final report."""

    reports: tuple[ReportRecord, ...]


@dataclass(frozen=True)
class TrialRaised(_BaseMessage):
    """The objective has raised an exception, or produced an invalid report."""

    reason: str
    traceback: str
    diverged: bool = False


@dataclass(frozen=True)
class SweepHalted(_BaseMessage):
    """The object store is unusable, so every other trial would fail too."""

    reason: str


WorkerMessage = TrialReported | TrialReturned | TrialRaised | SweepHalted


@dataclass(frozen=True)
class ShardResult:
    """The outcome of a `ShardRequest`."""

    key: str
    error: str | None = None
    """The reason that the shard could not be generated, or None if it is in the store."""
