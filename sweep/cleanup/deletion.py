"""Deletion of a sweep: its studies, its files, its HTML report and its MLflow runs."""

import contextlib
from collections.abc import Iterator
from pathlib import Path, PurePosixPath

from ipd.errors import InputError
from sweep.storage.backends import open_store
from sweep.study.reader import require_header
from sweep.study.storage import StudyStorage, call_database
from sweep.tracking.client import connect_to_mlflow
from sweep.tracking.deletion import RunDeletion, delete_server_artifacts
from sweep.tracking.experiment import MlflowExperiment


class SweepDeletion:
    """The planned deletion of a sweep. Nothing is deleted until `execute` is called.

    Shards and datasets are retained, because other sweeps share them.

    Attributes:
        run_count: The number of MLflow runs to delete.
        model_versions: The registered versions, as `NAME/VERSION`, whose runs are retained.
        server_artifact_uris: The artifact locations to delete through a tracking server.
        size_bytes: The total size of the files to delete, excluding those on a tracking server.
        dependent_sweeps: The sweeps that read this one on every run.
    """

    def __init__(self, storage: StudyStorage, name: str, report_path: Path) -> None:
        header = require_header(storage, name)
        self._storage, self._name, self._report_path = storage, name, report_path
        self._store = open_store(header.store)
        experiment = MlflowExperiment.find(connect_to_mlflow(), name, header.prefix)
        run_deletion = RunDeletion(experiment, header.prefix) if experiment else None
        self._run_deletion = run_deletion
        self.run_count = len(run_deletion.runs) if run_deletion else 0
        self.model_versions = run_deletion.model_versions if run_deletion else []

        artifact_prefix = f"mlflow/{name}"
        root_uri = f"{self._store.get_uri(artifact_prefix)}/"
        artifact_uris = run_deletion.artifact_uris if run_deletion else []
        self.server_artifact_uris = [uri for uri in artifact_uris if not uri.startswith(root_uri)]
        run_prefixes = {
            f"{artifact_prefix}/{uri.removeprefix(root_uri)}".removesuffix("/artifacts")
            for uri in artifact_uris
            if uri.startswith(root_uri)
        }
        self._prefixes = [*run_prefixes, header.prefix]

        self.size_bytes = sum(
            size
            for key, size in self._store.list_sizes(artifact_prefix).items()
            if not run_prefixes.isdisjoint(map(str, PurePosixPath(key).parents))
        )
        self.size_bytes += sum(self._store.list_sizes(header.prefix).values())
        self.size_bytes += report_path.stat().st_size if report_path.exists() else 0
        self.dependent_sweeps = [
            sweep_name
            for sweep_name in storage.list_sweep_names()
            if name in require_header(storage, sweep_name).source_sweeps
        ]

    def execute(self) -> None:
        """Delete the sweep, its studies last so that a partial deletion can be retried."""
        if self._run_deletion:
            for uri in self.server_artifact_uris:
                delete_server_artifacts(uri)
            self._run_deletion.execute()
        for prefix in self._prefixes:
            self._store.delete_prefix(prefix)
        self._report_path.unlink(missing_ok=True)
        self._storage.delete_sweep(self._name)


@contextlib.contextmanager
def prepare_deletion(
    storage: StudyStorage, name: str, report_path: Path
) -> Iterator[SweepDeletion]:
    """Plan the deletion of the sweep `name`, and hold its lock so that it cannot start.

    Raises:
        InputError: The sweep does not exist, or is running.
    """
    lock = storage.create_sweep_lock(name)
    try:
        if not call_database(lock.acquire):
            raise InputError(f"the sweep {name} is running. Stop it first: `sweep stop {name}`.")
        yield SweepDeletion(storage, name, report_path)
    finally:
        lock.release()
