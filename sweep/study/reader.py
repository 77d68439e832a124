"""Read access to a running or finished sweep from any process."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from optuna.distributions import BaseDistribution

from ipd.errors import InputError
from sweep import environment
from sweep.naming import format_suggestion
from sweep.results.formatting import format_state
from sweep.results.records import SearchResult, TrialRecord
from sweep.results.stage_summary import ComparisonResult, StageSummary
from sweep.storage.backends import open_store
from sweep.storage.object_store import ObjectStore
from sweep.study.header import SweepHeader
from sweep.study.migrations import parse_stage_summary
from sweep.study.storage import SearchStudy, StudyStorage
from sweep.study.trial_codec import StoredTrial, get_bounds


def require_header(storage: StudyStorage, name: str) -> SweepHeader:
    """Return the header of the sweep `name`.

    Raises:
        InputError: There is no such sweep.
    """
    header = storage.load_header(name)
    if header is None:
        suggestion = format_suggestion(name, storage.list_sweep_names())
        raise InputError(f"there is no sweep named {name}.{suggestion}")
    return header


def _load_search(
    storage: StudyStorage,
    sweep_name: str,
    header: SweepHeader,
    search_name: str,
    previous: SearchResult | None = None,
) -> SearchResult:
    search_header = header.searches[search_name]
    study = storage.open_study(sweep_name, search_name, search_header.objective_spec)
    loaded = previous.records if previous else []
    records = dict(enumerate(loaded))
    distributions: dict[str, BaseDistribution] = {}
    for trial in study.iter_trials(loaded=loaded):
        records[trial.record.number] = trial.record
        distributions |= trial.distributions
    return SearchResult(
        name=search_name,
        stage=search_header.stage,
        objective_spec=search_header.objective_spec,
        records=list(records.values()),
        prefix=f"{header.prefix}/{search_name}",
        budget=search_header.budget,
        seconds=study.load_elapsed_seconds(),
        resources=search_header.resources,
        minutes=search_header.minutes,
        reports_per_trial=search_header.reports_per_trial,
        finalists=tuple(search_header.finalists),
        finalist_metrics=search_header.finalist_metrics,
        total_reports=search_header.total_reports,
        bounds=(previous.bounds if previous else {}) | get_bounds(distributions),
        defaults=search_header.defaults,
        covers_space=search_header.covers_space,
        conditions=tuple(search_header.conditions),
        run_labels=tuple(search_header.run_labels),
        target=search_header.target,
        stop_reason=study.load_stop_reason(),
    )


@dataclass(frozen=True)
class StoredSweep:
    """A snapshot of a sweep's header and trials."""

    name: str
    storage: StudyStorage
    header: SweepHeader
    searches: dict[str, SearchResult]
    """Every search by name, in the order in which they started."""

    @classmethod
    def open(cls, name: str | None = None, storage: StudyStorage | None = None) -> StoredSweep:
        """Load a sweep from the study database.

        Args:
            name: The sweep's name. The default is the sweep that ran last.
            storage: An open study database. The default is a new connection.

        Raises:
            InputError: There is no such sweep.
        """
        environment.configure_libraries()
        storage = storage or StudyStorage()
        name = name or next(reversed(storage.list_sweep_names()), None)
        if name is None:
            home = environment.get_sweep_home()
            raise InputError(f"there is no sweep in {home} yet. Start one with `sweep run`.")
        header = require_header(storage, name)
        searches = {
            search_name: _load_search(storage, name, header, search_name)
            for search_name in header.searches
        }
        return cls(name, storage, header, searches)

    def reload(self) -> StoredSweep:
        """Return a new snapshot, without rereading the trials that had ended in this one.

        Raises:
            InputError: The sweep has been deleted.
        """
        header = require_header(self.storage, self.name)
        # A new run may rewrite ended trials, for example to widen their distributions.
        previous = self.searches if header.start_time == self.header.start_time else {}
        searches = {
            name: _load_search(self.storage, self.name, header, name, previous.get(name))
            for name in header.searches
        }
        return StoredSweep(self.name, self.storage, header, searches)

    @property
    def store(self) -> ObjectStore:
        return open_store(self.header.store)

    @property
    def stages(self) -> dict[str, SearchResult]:
        """The main search of each stage."""
        return {stage: self.searches[search] for stage, search in self.header.stages.items()}

    @property
    def state(self) -> str:
        """The sweep's state: `running`, `finished` or `stopped: REASON`."""
        if self.header.state == "running" and not self.is_running():
            return "stopped: its driver died"
        return self.header.state

    def is_running(self) -> bool:
        """Return whether a driver holds the sweep's lock."""
        return self.storage.is_running(self.name)

    def _open_study(self, result: SearchResult) -> SearchStudy:
        return self.storage.open_study(self.name, result.name, result.objective_spec)

    def load_stored_trials(
        self, result: SearchResult, records: list[TrialRecord]
    ) -> list[StoredTrial]:
        """Load the sampler data of each of `records`, in the same order."""
        numbers = dict.fromkeys(record.number for record in records)
        trials = {
            trial.record.number: trial
            for trial in self._open_study(result).iter_trials()
            if trial.record.number in numbers
        }
        return [trials[number] for number in numbers]

    def reload_trial(self, result: SearchResult, record: TrialRecord) -> TrialRecord:
        """Read the current version of `record` from the database."""
        return self._open_study(result).load_trial(record.number).record

    def load_stage_summaries(self) -> dict[str, StageSummary]:
        """Load the stage summaries by name, omitting any that are missing or corrupt."""
        keys = self.header.stage_summary_keys
        payloads = {name: self.store.get(key) for name, key in keys.items()}
        return {name: parse_stage_summary(data) for name, data in payloads.items() if data}

    def load_comparison(self) -> ComparisonResult | None:
        """Return the first comparison result in the stage summaries, if there is one."""
        comparisons = (summary.comparison for summary in self.load_stage_summaries().values())
        return next(filter(None, comparisons), None)

    def iter_trial_rows(self) -> Iterator[dict[str, Any]]:
        """Yield one table row per trial, with only the metrics and settings that it has."""
        is_running = self.state == "running"
        fronts = {
            result.name: {record.number for record in result.compute_pareto_front()}
            for stage, result in self.stages.items()
            if len(result.objective_spec.directions) > 1 and self.header.get_stage_group(stage)
        }
        for result in self.searches.values():
            front_numbers = fronts.get(result.name, set())
            for record in result.records:
                metrics = record.metrics | result.finalist_metrics.get(record.number, {})
                yield {
                    "stage": result.stage,
                    "search": result.name,
                    "trial": record.number,
                    "label": record.label,
                    "state": format_state(record.state, is_sweep_running=is_running),
                    "duration_s": record.seconds,
                    "error": record.error,
                    "rerun_of": record.rerun_of,
                    "continues": record.continued_from,
                    **({"pareto_front": record.number in front_numbers} if fronts else {}),
                    **{f"metrics.{name}": value for name, value in metrics.items()},
                    **{f"params.{name}": value for name, value in record.flat_settings.items()},
                }
