"""Data classes for a trial's reports, a trial, and a search's trials."""

import math
import operator
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, Self

from ipd.config.nested_dict import flatten_dict, merge_dicts
from sweep.results.objective_spec import ObjectiveSpec

State = Literal["running", "paused", "complete", "pruned", "failed", "stopped"]
"""A `stopped` trial was ended by a user, whom its `error` names. It is never rerun."""
TERMINAL_STATES: tuple[State, ...] = ("complete", "pruned", "failed", "stopped")
PERCENTILES = range(0, 101, 5)


@dataclass(frozen=True, slots=True)
class ReportRecord:
    """The metrics and files that a trial reported at one step."""

    index: int
    """The position among the trial's reports, starting at 1."""
    step: int
    time: float
    """The Unix timestamp of the report."""
    seconds: float
    """The trial's running time since the previous report."""
    metrics: dict[str, float]
    """The reported values. Infinities are recorded as NaN."""
    files: tuple[str, ...] = ()
    """The paths of the report's artifacts and images, relative to the trial's prefix."""
    final: bool = False
    percentiles: dict[str, list[float]] | None = None
    """The values at `PERCENTILES` of each reported distribution."""

    def to_json(self) -> dict[str, Any]:
        """Return the representation stored in the study and in checkpoints. NaN becomes null."""
        stored = {
            "index": self.index,
            "step": self.step,
            "time": self.time,
            "seconds": self.seconds,
            "metrics": {
                name: None if math.isnan(value) else value for name, value in self.metrics.items()
            },
            "files": self.files,
            "final": self.final,
        }
        if self.percentiles is not None:
            stored["percentiles"] = self.percentiles
        return stored

    @classmethod
    def from_json(cls, stored: dict[str, Any]) -> Self:
        """Parse the output of `to_json`."""
        metrics = stored["metrics"].items()
        return cls(
            index=stored["index"],
            step=stored["step"],
            time=stored["time"],
            seconds=stored["seconds"],
            metrics={name: math.nan if value is None else value for name, value in metrics},
            files=tuple(stored["files"]),
            final=stored.get("final", False),
            percentiles=stored.get("percentiles"),
        )

    def is_duplicate_of(self, report: ReportRecord) -> bool:
        """Return True if `report` differs from this one only in `time` and `seconds`."""
        zero_times = {"time": 0, "seconds": 0}
        return self.to_json() | zero_times == report.to_json() | zero_times


def find_best_step(reports: Sequence[ReportRecord], objective_spec: ObjectiveSpec) -> slice | None:
    """Return the slice of `reports` from the first one with the best score to the end of its step.

    A step may consist of several reports, such as one per metric. It ends before a report that
    repeats the first objective, or that repeats another metric at a new `step`.

    Returns:
        None if no report has a finite value of the first objective.
    """
    metric = objective_spec.primary_metric
    direction, best_cost = objective_spec.directions[metric], math.inf
    step_metrics: set[str] = set()
    start = end = 0
    for position, report in enumerate(reports):
        repeated = step_metrics & report.metrics.keys()
        if metric in repeated or (repeated and report.step != reports[position - 1].step):
            step_metrics.clear()
        elif end and end == position:
            end += 1
        step_metrics.update(report.metrics)
        if (cost := direction * report.metrics.get(metric, math.nan)) < best_cost:
            best_cost, start, end = cost, position, position + 1
    return slice(start, end) if end else None


def strip_case_labels(param_name: str) -> str:
    """Return a parameter's setting path: `sgd/momentum` gives `momentum`."""
    return param_name.rpartition("/")[2]


def shorten_param_names(names: Iterable[str]) -> dict[str, str]:
    """Map each parameter name to its setting path, or to itself if that path is ambiguous."""
    paths = {name: strip_case_labels(name) for name in names}
    path_counts = Counter(paths.values())
    return {name: path if path_counts[path] == 1 else name for name, path in paths.items()}


@dataclass(slots=True)
class TrialRecord:
    """One trial's settings, state and reports."""

    number: int
    settings: dict[str, Any]
    """All of the trial's settings, nested, with secrets masked."""
    params: dict[str, Any]
    """The sampled values by parameter name, or the settings that a baseline specifies."""
    label: str | None = None
    """The name of a baseline or of a continued trial. It is None for a sampled trial."""
    rerun_of: int | None = None
    """The number of the failed trial that this trial reruns."""
    state: State = "running"
    reports: list[ReportRecord] = field(default_factory=list)
    error: str | None = None
    diverged: bool = False
    """Whether the trial failed with a NaN or infinite objective, which a rerun would repeat."""
    timeout_minutes: float | None = None
    """The value of `trial_minutes` that the trial exceeded, if it timed out."""
    continued_from: int | None = None
    """The number of the complete trial whose training this trial continues."""
    objective_spec: ObjectiveSpec | None = field(default=None, repr=False, compare=False)
    """The objectives of the trial's search. Without them, its last step scores it."""

    @property
    def has_ended(self) -> bool:
        return self.state in TERMINAL_STATES

    def _find_scored_step(self, reports: list[ReportRecord]) -> slice | None:
        if self.objective_spec is None or self.objective_spec.aggregate == "last":
            return None
        return find_best_step(reports, self.objective_spec)

    def _order_by_precedence(self, reports: list[ReportRecord]) -> list[ReportRecord]:
        """Order `reports` so that the values that score the trial override the others."""
        step = self._find_scored_step(reports)
        return reports if step is None else [*reports, *reports[: step.stop]]

    @property
    def scored_report(self) -> ReportRecord | None:
        """The report that has the trial's value of the first objective, or None if it has none."""
        if step := self._find_scored_step(self.reports):
            return self.reports[step.start]
        for report in reversed(self.reports):
            if not self.objective_spec or self.objective_spec.primary_metric in report.metrics:
                return report
        return None

    def get_metrics_at(self, report_count: int) -> dict[str, float]:
        """Return what `metrics` was after the first `report_count` reports."""
        reports = self._order_by_precedence(self.reports[:report_count])
        return {name: value for report in reports for name, value in report.metrics.items()}

    @property
    def metrics(self) -> dict[str, float]:
        """The value of each metric at the step that scores the trial: the last or the best one.

        A metric that was first reported after that step has its latest value.
        """
        return self.get_metrics_at(len(self.reports))

    @property
    def percentiles(self) -> dict[str, list[float]]:
        """The percentiles of each distribution, selected as for `metrics`."""
        return {
            name: values
            for report in self._order_by_precedence(self.reports)
            for name, values in (report.percentiles or {}).items()
        }

    @property
    def images(self) -> dict[str, str]:
        """The path of the latest image for each image key."""
        paths = (path for report in self.reports for path in report.files)
        return {path.split("/", 2)[2]: path for path in paths if path.startswith("images/")}

    @property
    def is_baseline(self) -> bool:
        return self.label is not None and self.continued_from is None

    @property
    def flat_settings(self) -> dict[str, Any]:
        """The settings by dotted path, plus the label that was sampled for each `cases` entry."""
        settings = flatten_dict(self.settings)
        case_names = shorten_param_names(name for name in self.params if name not in settings)
        return {short: self.params[name] for name, short in case_names.items()} | settings

    @property
    def seconds(self) -> float:
        """The trial's total running time."""
        return sum(report.seconds for report in self.reports)


def find_pareto_front(records: list[TrialRecord], spec: ObjectiveSpec) -> list[TrialRecord]:
    """Return the `records` that no other dominates, sorted by the first objective."""
    costs = [spec.compute_costs(record.metrics) for record in records]

    def dominates(first: int, second: int) -> bool:
        is_no_worse = all(map(operator.le, costs[first], costs[second], strict=True))
        return is_no_worse and costs[first] != costs[second]

    front: list[int] = []
    for index in sorted(range(len(records)), key=costs.__getitem__):
        if not any(dominates(member, index) for member in reversed(front)):
            front.append(index)
    return [records[index] for index in front]


@dataclass(frozen=True)
class Bounds:
    """The range that a numeric parameter is sampled from."""

    low: float
    high: float
    log: bool = False
    is_integer: bool = False
    step: float | None = None
    """The distance between adjacent values of a linear range, if it is not continuous."""

    def normalize(self, value: float) -> float:
        """Map `value` to [0, 1], on a logarithmic scale if `log` is set."""
        transform = math.log if self.log else float
        width = transform(self.high) - transform(self.low)
        return (transform(value) - transform(self.low)) / width if width else 0.5


@dataclass(frozen=True)
class SearchResult:
    """The trials of one search so far, with its objectives and budgets."""

    name: str
    stage: str
    objective_spec: ObjectiveSpec
    records: list[TrialRecord]
    """The trials, indexed by trial number."""
    prefix: str
    """The search's key prefix in the object store."""
    budget: int
    """The planned number of trials, including reruns."""
    seconds: float = 0.0
    """The search's wall-clock time."""
    resources: dict[str, float] = field(default_factory=dict)
    """The `cpus` and `gpus` that each trial reserves."""
    minutes: float | None = None
    """The time budget."""
    reports_per_trial: int | None = None
    """The number of reports in a complete trial, if it is known."""
    finalists: tuple[int, ...] = ()
    """The numbers of the trials that were run with extra seeds, best mean first."""
    finalist_metrics: dict[int, dict[str, float]] = field(default_factory=dict)
    """Each finalist's statistics over its seeds, such as `loss/mean`, by trial number."""
    total_reports: int | None = None
    """The training budget, in reports summed over all trials."""
    bounds: dict[str, Bounds] = field(default_factory=dict)
    """The range of each parameter that is not categorical."""
    defaults: dict[str, Any] = field(default_factory=dict)
    """The default values of the settings, where they are known."""
    covers_space: bool = False
    """Whether the budget suffices to try every combination of parameter values."""
    conditions: tuple[str, ...] = ()
    """The expressions that the trials' settings satisfy."""
    run_labels: tuple[str, ...] = ()
    """With `repeat`, the name of each run, such as `fold_0`. Each report of a trial has the means
    over its runs so far, and the latest run's objectives under names such as `loss/fold_0`."""
    target: float | None = None
    """The value of the first objective at which the search ends."""
    stop_reason: str = ""
    """A clause that says why `target` or `plateau` ended the search, if either did."""

    @property
    def short_name(self) -> str:
        """`name` without its `@` suffix."""
        return self.name.partition("@")[0]

    @property
    def report_count(self) -> int:
        """The number of reports that count towards `total_reports`."""
        return sum(len(record.reports) for record in self.records if record.continued_from is None)

    def filter_by_state(self, state: State) -> list[TrialRecord]:
        return [record for record in self.records if record.state == state]

    def count_states(self) -> dict[State, int]:
        """Count the trials in each state but `running`. `stopped` and `paused` are omitted if 0."""
        counts = Counter(record.state for record in self.records)
        states: tuple[State, ...] = (*TERMINAL_STATES, "paused")
        return {
            state: counts[state]
            for state in states
            if counts[state] or state not in ("stopped", "paused")
        }

    def compute_costs(self, record: TrialRecord) -> list[float]:
        """Return the objective values of `record`, signed so that lower is better."""
        return self.objective_spec.compute_costs(record.metrics)

    def rank_trials(self) -> list[TrialRecord]:
        """Return the complete, feasible trials, best first. The `finalists` precede the rest."""
        feasible = (
            record
            for record in self.filter_by_state("complete")
            if record.number not in self.finalists
            and self.objective_spec.is_feasible(record.metrics)
        )
        finalists = [self.records[number] for number in self.finalists]
        return finalists + sorted(feasible, key=self.compute_costs)

    def get_best_trial(self) -> TrialRecord | None:
        """Return the first trial of `rank_trials`, or None if no trial is complete and feasible."""
        return next(iter(self.rank_trials()), None)

    def get_baseline(self) -> TrialRecord | None:
        """Return the baseline that improvements are measured from, or None if none is feasible.

        It is the best baseline, or the first one if the search has only baselines.
        """
        baselines = [record for record in self.rank_trials() if record.is_baseline]
        if any(record.label is None for record in self.records):
            return next(iter(baselines), None)
        return min(baselines, key=lambda record: record.number, default=None)

    def get_reference_trial(self) -> TrialRecord | None:
        """Return the trial to display next to the others: the baseline, or else the best trial."""
        return self.get_baseline() or self.get_best_trial()

    def resolve_settings(self, record: TrialRecord) -> dict[str, Any]:
        """Return the settings of `record` by dotted path, including the defaults."""
        return flatten_dict(merge_dicts(self.defaults, record.settings)) | record.flat_settings

    def get_unresolved_failures(self) -> list[TrialRecord]:
        """Return the failed trials that have not been rerun."""
        rerun_numbers = {record.rerun_of for record in self.records}
        failed = self.filter_by_state("failed")
        return [record for record in failed if record.number not in rerun_numbers]

    def compute_pareto_front(self) -> list[TrialRecord]:
        """Return the feasible trials that no other dominates, sorted by the first objective."""
        return find_pareto_front(self.rank_trials(), self.objective_spec)

    def get_varied_params(self) -> list[str]:
        """Return the names of the sampled parameters that took more than one value."""
        values_by_name = defaultdict(set)
        for record in self.records:
            if record.label is None:
                for name, value in record.params.items():
                    values_by_name[name].add(value)
        return [name for name, values in values_by_name.items() if len(values) > 1]

    def explain_no_best_trial(self) -> str:
        """Return an error message that says why `rank_trials` is empty."""
        failed = self.get_unresolved_failures()
        if self.filter_by_state("complete"):
            cause = "no complete trial satisfies the constraints"
        elif failed:
            cause = f"{self.format_trial_name(failed[0])} failed: {failed[0].error}"
        elif self.filter_by_state("stopped"):
            cause = "all trials were stopped by a user or pruned"
        else:
            cause = "all trials were pruned"
        return f"{self.stage} has no usable trial; {cause}"

    def format_trial_name(self, record: TrialRecord) -> str:
        """Return a name such as `train-3`, followed by the trial's label if it has one."""
        name = f"{self.short_name}-{record.number}"
        return f"{name} {record.label}" if record.label else name

    def format_reference_name(self, record: TrialRecord) -> str:
        """Return the name of `record` as the reference in a comparison."""
        name = self.format_trial_name(record)
        return f"the baseline ({name})" if record.is_baseline else name

    def get_trial_prefix(self, record: TrialRecord) -> str:
        """Return the key prefix of the trial's objects in the store."""
        return f"{self.prefix}/{record.number}"

    def get_keep_prefix(self, record: TrialRecord) -> str:
        """Return the key prefix of the files that the trial reported in `Report.keep`."""
        return f"{self.get_trial_prefix(record)}/keep"
