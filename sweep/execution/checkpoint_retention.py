"""Deletion of the checkpoints that finished trials no longer need."""

from sweep.execution.checkpoints import CheckpointStore
from sweep.results.records import SearchResult, TrialRecord, find_pareto_front
from sweep.storage.distributions import DistributionStore
from sweep.storage.object_store import ObjectStore
from sweep.storage.snapshots import delete_checkpoint_chunks
from sweep.tuning.search_definition import SearchDefinition


class CheckpointRetention:
    """Retains only the final checkpoints of the best, Pareto-optimal and continued trials."""

    def __init__(self, search: SearchDefinition, result: SearchResult, store: ObjectStore) -> None:
        self._search, self._result, self._store = search, result, store
        self._retained_trials = self._select_retained(result.rank_trials())

    def on_finish(self, record: TrialRecord) -> None:
        prefix = self._result.get_trial_prefix(record)
        DistributionStore(self._store, prefix).delete_unscored(record)
        if any(not report.final for report in record.reports):
            CheckpointStore(self._store, prefix).delete()
            if record.state != "complete":
                delete_checkpoint_chunks(self._store, prefix)
        if record.state == "complete" and self._search.final_checkpoint_count:
            self._update_retained_trials(record)

    def _select_retained(self, records: list[TrialRecord]) -> list[TrialRecord]:
        spec = self._search.objective_spec
        ranked = sorted(records, key=lambda record: spec.get_sort_key(record.metrics))
        retained = {
            record.number: record for record in ranked[: self._search.final_checkpoint_count]
        }
        if len(spec.directions) > 1:
            feasible = [record for record in ranked if spec.is_feasible(record.metrics)]
            retained |= {record.number: record for record in find_pareto_front(feasible, spec)}
        return list(retained.values())

    def _update_retained_trials(self, record: TrialRecord) -> None:
        candidates = [*self._retained_trials, record]
        self._retained_trials = self._select_retained(candidates)
        retained_numbers = {retained.number for retained in self._retained_trials}
        for candidate in candidates:
            if candidate.number not in retained_numbers | self._search.continuations.keys():
                CheckpointStore(
                    self._store, self._result.get_trial_prefix(candidate)
                ).delete_final()
