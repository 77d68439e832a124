"""Checks that a tracking server will accept a model, before anything is trained."""

import contextlib
import tempfile
from pathlib import Path

import mlflow

from sweep import environment
from sweep.errors import ArtifactUploadError, SweepFailed, format_error, iter_causes
from sweep.tracking.deletion import delete_server_artifacts

MIN_PROBE_BYTES = 8 * 2**20
"""The size of a test upload if the model's size is unknown. The HTML report is nearly as large."""
_PROBE_PATH = "upload-check"


def uses_mlflow_server() -> bool:
    """Return whether runs or models are stored anywhere other than in a SQLite file."""
    uris = (environment.get_tracking_uri(), mlflow.get_registry_uri())
    return not all(map(environment.parse_sqlite_path, uris))


def check_directory_upload(client: mlflow.MlflowClient, run_id: str, directory: Path) -> None:
    """Upload `directory` to a run and delete it again.

    The upload is not retried, since a proxy may reject a large request by closing the connection.

    Raises:
        ArtifactUploadError: The upload failed. Its cause is the client's error.
    """
    artifact_uri = "MLflow"
    try:
        artifact_uri = client.get_run(run_id).info.artifact_uri
        client.log_artifacts(run_id, str(directory), _PROBE_PATH)
    except Exception as error:
        files = filter(Path.is_file, directory.rglob("*"))
        size_bytes = max((path.stat().st_size for path in files), default=0)
        raise ArtifactUploadError(
            f"cannot upload an artifact of {size_bytes / 2**20:,.0f} MiB to {artifact_uri}: "
            f"{format_error(list(iter_causes(error))[-1])}"
        ) from error
    with contextlib.suppress(SweepFailed):  # A sweep does not need the permission to delete.
        delete_server_artifacts(f"{artifact_uri}/{_PROBE_PATH}")


def check_upload_size(client: mlflow.MlflowClient, run_id: str, size_bytes: int = 0) -> None:
    """Apply `check_directory_upload` to one file of `size_bytes`, or at least `MIN_PROBE_BYTES`."""
    with tempfile.TemporaryDirectory() as directory:
        with Path(directory, "probe").open("wb") as file:
            file.truncate(max(size_bytes, MIN_PROBE_BYTES))
        check_directory_upload(client, run_id, Path(directory))
