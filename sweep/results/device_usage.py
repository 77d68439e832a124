"""A sweep's GPU or CPU time, broken down by activity and phase."""

from collections import Counter
from dataclasses import dataclass
from typing import Literal, Self

from sweep.results.formatting import format_duration

Phase = Literal["training", "compiling", "shards", "scoring", "other"]
PHASE_LABELS: dict[Phase, str] = {
    "training": "training",
    "compiling": "compiling",
    "shards": "waiting for shards",
    "scoring": "scoring",
    "other": "other",
}
FINAL_SCORING = "final scoring"
"""The activity name of the tasks that run between and after searches."""
PhaseSeconds = dict[Phase, float]


@dataclass(frozen=True)
class DeviceUsage:
    """The time that a sweep spent on one device type."""

    device: str
    """`GPU` or `CPU`."""
    activities: dict[str, PhaseSeconds]
    """GPU-seconds or core-seconds, for each search and for `FINAL_SCORING`."""

    @classmethod
    def from_header(cls, device_seconds: dict[str, dict[str, PhaseSeconds]]) -> Self | None:
        """Return the GPU usage if there is any, else the CPU usage, else None."""
        for device in ("GPU", "CPU"):
            recorded = device_seconds.get(device, {}).items()
            if activities := {name: times for name, times in recorded if sum(times.values()) > 0}:
                return cls(device, activities)
        return None

    def sum_activities(self) -> PhaseSeconds:
        """Return the seconds of each phase, summed over all activities."""
        totals: Counter[Phase] = Counter()
        for seconds in self.activities.values():
            totals.update(seconds)
        return {phase: totals[phase] for phase in PHASE_LABELS}

    def format_summary(self) -> str:
        """Return one line, such as "GPU time: 14 min (71% training, 12% compiling, ...)."."""
        totals = self.sum_activities()
        fractions = compute_fractions(totals)
        parts = ", ".join(f"{fractions[phase]:.0%} {name}" for phase, name in PHASE_LABELS.items())
        return f"{self.device} time: {format_duration(sum(totals.values()))} ({parts})."


def compute_fractions(seconds: PhaseSeconds) -> dict[Phase, float]:
    """Return each phase's fraction of the total time."""
    total = sum(seconds.values())
    return {phase: seconds.get(phase, 0) / total for phase in PHASE_LABELS}
