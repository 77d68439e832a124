"""Snapshots of sweeps that are cheap to keep current while pages poll them."""

import threading
from collections import OrderedDict

from sweep.hashing import compute_digest
from sweep.study.reader import StoredSweep
from sweep.study.storage import StudyStorage

MAX_CACHED_SWEEPS = 16


class SweepCache:
    """Retains the snapshots of the most recently used sweeps. It is thread-safe."""

    def __init__(self, storage: StudyStorage) -> None:
        self.storage = storage
        self._snapshots: OrderedDict[str, StoredSweep] = OrderedDict()
        self._lock = threading.Lock()

    def load(self, name: str) -> StoredSweep:
        """Return the current state of the sweep `name`, reading only the trials that can differ.

        Raises:
            InputError: There is no such sweep.
        """
        previous = self._snapshots.get(name)
        sweep = previous.reload() if previous else StoredSweep.open(name, self.storage)
        with self._lock:
            self._snapshots[name] = sweep
            self._snapshots.move_to_end(name)
            if len(self._snapshots) > MAX_CACHED_SWEEPS:
                self._snapshots.popitem(last=False)
        return sweep


def compute_version(sweep: StoredSweep, state: str) -> str:
    """Return a digest that changes whenever the report of `sweep` in the state `state` does."""
    searches = [
        [
            result.seconds,
            len(result.records),
            [
                [record.number, record.state, [report.time for report in record.reports[-1:]]]
                for record in result.records
                if not record.has_ended
            ],
        ]
        for result in sweep.searches.values()
    ]
    return compute_digest([state, sweep.header.model_dump_json(), searches])
