"""The contents of a sweep's HTML report, independent of how they are rendered."""

from dataclasses import dataclass, field
from typing import Any

from sweep.results.device_usage import DeviceUsage
from sweep.results.gallery import Gallery
from sweep.results.ranking import list_leading_trials
from sweep.results.records import SearchResult
from sweep.results.stage_summary import BestTrialDetails, ComparisonResult, ReportSection


@dataclass(frozen=True)
class SearchGroup:
    """Consecutive searches that produce one result, such as a model or a best trial."""

    name: str
    searches: list[SearchResult]
    best_trial: BestTrialDetails
    comparison: ComparisonResult | None = None
    split: str = ""
    """The data on which built-in stages score their trials. It is empty for a custom stage."""

    @property
    def result(self) -> SearchResult:
        """The last search, whose best trial is the group's result."""
        return self.searches[-1]

    @property
    def has_single_winner(self) -> bool:
        """False if a custom stage's Pareto front has several trials.

        A built-in stage must register one model, so its first objective selects the winner.
        """
        return bool(self.split) or len(list_leading_trials(self.result)) <= 1


@dataclass(frozen=True)
class SweepSummary:
    """A snapshot of a running or finished sweep."""

    name: str
    state: str
    release: str
    spec: dict[str, Any]
    search_groups: list[SearchGroup]
    """The first group is summarised at the top of the HTML report."""
    searches: list[SearchResult]
    sections: list[ReportSection]
    galleries: list[Gallery]
    has_builtin_stages: bool
    """Whether the glossary of the built-in stages applies, for terms such as `residual`."""
    device_usage: DeviceUsage | None = None
    logs: dict[str, str] = field(default_factory=dict)
    """The end of each log that the report embeds, by `SEARCH/NUMBER`."""
