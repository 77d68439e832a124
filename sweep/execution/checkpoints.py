"""Storage of a trial's checkpoints.

A checkpoint object is one line of JSON with the latest reports, followed by the objective's bytes.
For a file or a directory, the line also has its manifest, and the content is stored in chunks.
Earlier reports are written once, in blocks, so that the cost of a checkpoint stays constant.
"""

import functools
import json
import logging
from collections import deque
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

from ipd.files import write_atomically
from sweep.execution.best_step import find_best_checkpoint
from sweep.execution.checkpoint_files import (
    CheckpointManifest,
    download_checkpoint,
    upload_checkpoint,
)
from sweep.results.objective_spec import ObjectiveSpec
from sweep.results.records import ReportRecord
from sweep.storage.layout import CHECKPOINT_FILES, CHECKPOINTS, LAST_CHECKPOINT
from sweep.storage.object_store import ObjectStore
from sweep.storage.snapshots import ChunkStore, Snapshot

logger = logging.getLogger(__name__)

RETAINED_CHECKPOINT_COUNT = 2
"""The older checkpoint is the fallback if the latest is corrupt."""
REPORTS_PER_BLOCK = 32
DOWNLOAD_THREAD_COUNT = 8

StoredCheckpoint = bytes | CheckpointManifest


def _serialize(reports: list[ReportRecord], checkpoint: StoredCheckpoint) -> bytes:
    report_fields = [report.to_json() for report in reports]
    if isinstance(checkpoint, CheckpointManifest):
        return json.dumps({"reports": report_fields, "manifest": checkpoint}).encode()
    return json.dumps(report_fields).encode() + b"\n" + checkpoint


def _deserialize(payload: bytes) -> tuple[list[ReportRecord], StoredCheckpoint]:
    line, _, content = payload.partition(b"\n")
    header = json.loads(line)
    if isinstance(header, list):
        return list(map(ReportRecord.from_json, header)), content
    manifest = CheckpointManifest.from_json(header["manifest"])
    return list(map(ReportRecord.from_json, header["reports"])), manifest


def _get_report_count(key: str) -> int:
    return int(key.rpartition("/")[2])


class CheckpointStore:
    """The intermediate checkpoints of one trial, and the final one that continuations load."""

    def __init__(
        self, store: ObjectStore, trial_prefix: str, best_by: ObjectiveSpec | None = None
    ) -> None:
        """If `best_by` is given, the checkpoint of the best step by it is retained too."""
        self._store, self._best_by = store, best_by
        self._best_keys: set[str] = set()
        self._prefix = f"{trial_prefix}/{CHECKPOINTS}"
        self._final_key = f"{trial_prefix}/{LAST_CHECKPOINT}"
        self._files_prefix = f"{trial_prefix}/{CHECKPOINT_FILES}"
        self._saved_keys: list[str] = []
        self._block_count = 0
        self._recent_manifests = deque[CheckpointManifest](maxlen=RETAINED_CHECKPOINT_COUNT)

    @functools.cached_property
    def _chunk_store(self) -> ChunkStore:
        return ChunkStore(self._store, self._files_prefix)

    def _get_block_key(self, block_index: int) -> str:
        return f"{self._prefix}/reports-{block_index:06}"

    def _load(self, key: str) -> tuple[list[ReportRecord], StoredCheckpoint] | None:
        if (payload := self._store.get(key)) is None:
            return None
        latest_reports, checkpoint = _deserialize(payload)
        block_count = (latest_reports[0].index - 1) // REPORTS_PER_BLOCK if latest_reports else 0
        with ThreadPoolExecutor(DOWNLOAD_THREAD_COUNT) as pool:
            blocks = list(pool.map(self._store.get, map(self._get_block_key, range(block_count))))
        if None in blocks:
            return None
        self._block_count = block_count
        earlier_reports = [report for block in blocks if block for report in _deserialize(block)[0]]
        return earlier_reports + latest_reports, checkpoint

    def _list_keys(self) -> list[str]:
        keys = self._store.list_sizes(self._prefix)
        return sorted(key for key in keys if key.rpartition("/")[2].isdecimal())

    def _iter_checkpoints(self) -> Iterator[tuple[list[ReportRecord], StoredCheckpoint]]:
        """Yield the intermediate checkpoints, the latest first, until the caller accepts one."""
        self._saved_keys = self._list_keys()
        for key in reversed(self._saved_keys):
            if loaded := self._load(key):
                yield loaded
            logger.warning("%s is corrupt; falling back to the previous checkpoint.", key)

    def _restore_files(self, checkpoint: StoredCheckpoint, directory: Path | None) -> bool:
        """Download the files of `checkpoint`, if it has any. Return whether they are intact."""
        if directory is None or not isinstance(checkpoint, CheckpointManifest):
            return True
        directory.parent.mkdir(mode=0o700, exist_ok=True)
        return download_checkpoint(self._chunk_store, checkpoint, directory / checkpoint.name)

    def load_latest(
        self, directory: Path | None = None
    ) -> tuple[list[ReportRecord], StoredCheckpoint | None]:
        """Return the reports up to the latest intact checkpoint, and that checkpoint.

        An attempt must call this before `save`, which relies on its listing of the stored keys.

        Args:
            directory: Where to restore a file or directory checkpoint, under its own name.
        """
        for reports, checkpoint in self._iter_checkpoints():
            if self._restore_files(checkpoint, directory):
                if isinstance(checkpoint, CheckpointManifest):
                    self._recent_manifests.append(checkpoint)
                return reports, checkpoint
        self._block_count = 0
        return [], None

    def upload(self, path: Path) -> CheckpointManifest:
        """Store the content of a file or directory, and return the manifest to save."""
        self._recent_manifests.append(upload_checkpoint(self._chunk_store, path))
        return self._recent_manifests[-1]

    def delete_obsolete_chunks(self) -> None:
        """Delete the chunks that this attempt's retained checkpoints do not refer to."""
        checkpoints = [*self._recent_manifests, *map(self._read_checkpoint, self._best_keys)]
        chunks = (item.chunks for item in checkpoints if isinstance(item, CheckpointManifest))
        self._chunk_store.retain_only(set[str]().union(*chunks))

    def save(self, reports: list[ReportRecord], checkpoint: StoredCheckpoint) -> None:
        """Store `checkpoint` with all the trial's `reports`, and delete obsolete checkpoints."""
        while (self._block_count + 1) * REPORTS_PER_BLOCK < len(reports):
            start = self._block_count * REPORTS_PER_BLOCK
            block = _serialize(reports[start : start + REPORTS_PER_BLOCK], b"")
            self._store.put(self._get_block_key(self._block_count), block)
            self._block_count += 1
        key = f"{self._prefix}/{len(reports):08}"
        latest_reports = reports[self._block_count * REPORTS_PER_BLOCK :]
        self._store.put(key, _serialize(latest_reports, checkpoint))
        earlier_keys = [saved_key for saved_key in self._saved_keys if saved_key < key]
        retained_keys = [*earlier_keys, key][-RETAINED_CHECKPOINT_COUNT:]
        # An attempt that resumes from either one needs the best checkpoint up to that point.
        histories = (reports[: _get_report_count(retained)] for retained in retained_keys)
        best_keys = (self._find_best_key(history, [*earlier_keys, key]) for history in histories)
        self._best_keys = set(filter(None, best_keys))
        retained_keys = sorted({*retained_keys, *self._best_keys})
        for obsolete_key in set(self._saved_keys) - set(retained_keys):
            self._store.delete(obsolete_key)
        self._saved_keys = retained_keys

    def _find_best_key(self, reports: list[ReportRecord], keys: list[str]) -> str | None:
        if self._best_by is None:
            return None
        keys_by_index: dict[int | None, str] = {_get_report_count(key): key for key in keys}
        index = find_best_checkpoint(reports, map(_get_report_count, keys), self._best_by)
        return keys_by_index.get(index)

    def _read_checkpoint(self, key: str) -> StoredCheckpoint | None:
        payload = self._store.get(key)
        return None if payload is None else _deserialize(payload)[1]

    def load_best(self, reports: list[ReportRecord]) -> tuple[int, StoredCheckpoint | None]:
        """Return the report count and the checkpoint of the best step in `reports`, if any."""
        key = self._find_best_key(reports, self._saved_keys)
        return (_get_report_count(key), self._read_checkpoint(key)) if key else (0, None)

    def list_snapshot_chunks(self) -> set[str]:
        """Return the chunks of a command's files that its intermediate checkpoints refer to."""
        snapshots = (Snapshot.from_bytes(self._read_checkpoint(key)) for key in self._list_keys())
        return {chunk for snapshot in snapshots if snapshot for chunk in snapshot.chunks}

    def delete(self) -> None:
        """Delete the intermediate checkpoints."""
        for key in self._store.list_sizes(self._prefix):
            self._store.delete(key)
        if self._chunk_store.stored_chunks:
            _, final = self.load_final()
            self._chunk_store.retain_only(
                final.chunks if isinstance(final, CheckpointManifest) else ()
            )

    def save_final(self, reports: list[ReportRecord], checkpoint: StoredCheckpoint) -> None:
        """Store the checkpoint for a continuation, which inherits the metrics but not the files."""
        scored_reports = (report for report in reports if report.metrics)
        inherited_reports = [
            replace(report, index=index, files=(), final=False)
            for index, report in enumerate(scored_reports, 1)
        ]
        self._store.put(self._final_key, _serialize(inherited_reports, checkpoint))

    def load_final(
        self, directory: Path | None = None
    ) -> tuple[list[ReportRecord], StoredCheckpoint | None]:
        """Like `load_latest`, for the final checkpoint."""
        if (payload := self._store.get(self._final_key)) is not None:
            reports, checkpoint = _deserialize(payload)
            if self._restore_files(checkpoint, directory):
                return reports, checkpoint
        return [], None

    def has_final(self) -> bool:
        return self._store.exists(self._final_key)

    def delete_final(self) -> None:
        """Delete the final checkpoint of a trial that has ended."""
        self._store.delete(self._final_key)
        self._store.delete_prefix(self._files_prefix)

    def exists(self) -> bool:
        """Return whether the trial has a final or an intermediate checkpoint."""
        return self.has_final() or bool(self._store.list_sizes(self._prefix))

    def _write_checkpoint(self, checkpoint: StoredCheckpoint, destination: Path) -> bool:
        if isinstance(checkpoint, CheckpointManifest):
            return download_checkpoint(self._chunk_store, checkpoint, destination)
        write_atomically(destination, checkpoint)
        return True

    def download(self, destination: Path) -> bool:
        """Write the final checkpoint, or else the latest intact one, to the new `destination`.

        It is a directory for a directory checkpoint, and otherwise a file. Return False if there
        is no intact checkpoint.
        """
        if (final := self.load_final()[1]) is not None:
            return self._write_checkpoint(final, destination)
        checkpoints = self._iter_checkpoints()
        return any(self._write_checkpoint(checkpoint, destination) for _, checkpoint in checkpoints)
