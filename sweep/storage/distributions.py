"""The samples of a trial's reported distributions, which a paired comparison needs in full."""

import json
import math
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

from sweep.results.records import TrialRecord
from sweep.storage.object_store import ObjectStore

if TYPE_CHECKING:
    import numpy as np

MAX_SAMPLE_COUNT = 200_000
"""A larger distribution, such as a layer's weights, would slow every report that has it."""
Samples = Mapping[str, Sequence[float]]
"""The samples of each distribution, by name, in the order in which they were reported."""


def _find_scored_reports(record: TrialRecord) -> dict[str, int]:
    """Return the index of the report that has each distribution of the scoring step, by name."""
    scored_report, percentiles = record.scored_report, record.percentiles
    if scored_report is None or record.objective_spec is None:
        return {}
    metric = record.objective_spec.primary_metric
    score_indexes = [report.index for report in record.reports if metric in report.metrics]
    start = max((index for index in score_indexes if index < scored_report.index), default=0)
    end = min((index for index in score_indexes if index > scored_report.index), default=math.inf)
    return {
        name: report.index
        for report in record.reports
        for name, values in (report.percentiles or {}).items()
        if start < report.index < end and values is percentiles[name]
    }


class DistributionStore:
    """One object for each report that has distributions."""

    def __init__(self, store: ObjectStore, trial_prefix: str) -> None:
        self._store, self._prefix = store, f"{trial_prefix}/distributions"

    def _get_key(self, report_index: int) -> str:
        return f"{self._prefix}/{report_index}"

    def save(self, report_index: int, arrays: Mapping[str, np.ndarray]) -> None:
        """Store the distributions that have at most `MAX_SAMPLE_COUNT` samples."""
        samples = {
            name: array.ravel().tolist()
            for name, array in arrays.items()
            if array.size <= MAX_SAMPLE_COUNT
        }
        if arrays:
            self._store.put(self._get_key(report_index), json.dumps(samples).encode())

    def load_scored(self, record: TrialRecord) -> Samples:
        """Return the samples of the step that scores the trial, as far as they are stored."""
        samples = {}
        for name, report_index in _find_scored_reports(record).items():
            stored = json.loads(self._store.get(self._get_key(report_index)) or b"{}")
            if name in stored:
                samples[name] = stored[name]
        return samples

    def delete_unscored(self, record: TrialRecord) -> None:
        """Delete the samples that `load_scored` does not read, once the trial has ended."""
        if record.percentiles:
            retained_keys = set(map(self._get_key, _find_scored_reports(record).values()))
            for key in self._store.list_sizes(self._prefix).keys() - retained_keys:
                self._store.delete(key)
