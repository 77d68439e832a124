"""The files that `sweep show --save` writes for a trial."""

import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import BinaryIO

from sweep.errors import SweepFailed
from sweep.execution.checkpoints import CheckpointStore
from sweep.storage.exports import TrialExport, get_unused_name
from sweep.study.trial_lookup import TrialHandle

CHECKPOINT_FILE = "checkpoint"
CHUNK_BYTES = 2**20


def _iter_chunks(file: BinaryIO) -> Iterator[bytes]:
    """Yield the content of `file`, which stays readable after it is deleted, and close it."""
    with file:
        while chunk := file.read(CHUNK_BYTES):
            yield chunk


class TrialOutputs:
    """A trial's stored files, plus its checkpoint if the objective is a function.

    Attributes:
        names: The relative paths that `write_to` creates.
    """

    def __init__(self, trial: TrialHandle) -> None:
        store, prefix = trial.sweep.store, trial.prefix
        self._export, self._checkpoints = TrialExport(store, prefix), CheckpointStore(store, prefix)
        self.names = self._export.names
        self._checkpoint_name: str | None = None
        stage_spec = trial.sweep.header.spec.get("custom", {}).get(trial.result.stage, {})
        if "function" in stage_spec and self._checkpoints.exists():
            self._checkpoint_name = get_unused_name(CHECKPOINT_FILE, self.names)
            self.names.append(self._checkpoint_name)

    def write_to(self, directory: Path) -> None:
        """Write the files into `directory`.

        Raises:
            SweepFailed: If the checkpoint is missing or corrupt.
        """
        self._export.write_to(directory)
        if self._checkpoint_name:
            self._download_checkpoint(directory / self._checkpoint_name)

    def read_file(self, name: str) -> Iterable[bytes] | None:
        """Return the chunks of one of `names`, or None if it is a symbolic link or a directory."""
        if name != self._checkpoint_name:
            return self._export.read_file(name)
        with tempfile.TemporaryDirectory() as directory:
            path = Path(directory, name)
            self._download_checkpoint(path)
            return _iter_chunks(path.open("rb")) if path.is_file() else None

    def _download_checkpoint(self, path: Path) -> None:
        if not self._checkpoints.download(path):
            raise SweepFailed("the trial's checkpoint is missing or corrupt")
