"""Selection of the checkpoint and the files of a trial's best step, for `aggregate: best`."""

from collections.abc import Iterable, Sequence
from dataclasses import replace

from sweep.results.objective_spec import ObjectiveSpec
from sweep.results.records import ReportRecord, find_best_step
from sweep.storage.layout import CHECKPOINTS, FINAL_SNAPSHOT
from sweep.storage.object_store import ObjectStore
from sweep.storage.snapshots import ChunkStore, Snapshot, load_final_snapshot


def find_best_checkpoint(
    reports: Sequence[ReportRecord], checkpoint_indices: Iterable[int], spec: ObjectiveSpec
) -> int | None:
    """Return the last of `checkpoint_indices` that is the index of a report of the best step.

    A returned report without a checkpoint is ignored, since it describes an earlier one's model.
    """
    indices = set(checkpoint_indices)
    if reports and reports[-1].final and len(reports) not in indices:
        reports = reports[:-1]
    step = find_best_step(reports, spec) or slice(0, 0)
    return max(indices.intersection(report.index for report in reports[step]), default=None)


def revert_command_files(store: ObjectStore, trial_prefix: str, checkpoint: object) -> None:
    """Revert an exited command's files to `checkpoint`, and delete the other steps' content.

    Files that the command created after that step are kept, except in its checkpoint directory.
    """
    if (files := load_final_snapshot(store, trial_prefix)) is None:
        return
    snapshot = Snapshot.from_bytes(checkpoint)
    if snapshot and snapshot.trial_prefix == trial_prefix:
        later_entries = {
            path: entry
            for path, entry in files.entries.items()
            if not path.startswith(f"{CHECKPOINTS}/")
        }
        files = replace(files, entries=later_entries | snapshot.entries)
        store.put(f"{trial_prefix}/{FINAL_SNAPSHOT}", files.to_bytes())
    ChunkStore(store, trial_prefix).retain_only(files.chunks)
