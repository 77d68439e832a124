"""The files of a registered version: how they are collected from a trial, and downloaded again.

They are artifacts of the trial's run, under `ARTIFACT_PATH`. A logged MLflow model is not copied,
so that serving it downloads no checkpoint.
"""

import contextlib
import re
import tempfile
from collections.abc import Iterator
from pathlib import Path

from mlflow.entities.model_registry import ModelVersion
from mlflow.models import Model
from mlflow.models.model import MLMODEL_FILE_NAME

from sweep.errors import SweepFailed
from sweep.naming import to_hashed_name
from sweep.reporting.trial_outputs import TrialOutputs
from sweep.storage.exports import create_output_directory
from sweep.study.trial_lookup import TrialHandle
from sweep.tracking.registry import LoadedVersion, download_artifacts

ARTIFACT_PATH = "registered"
SETTINGS_FILE, LINEAGE_FILE, SCORES_FILE = "settings.json", "lineage.json", "scores.json"
FILES_DIRECTORY, MODEL_DIRECTORY = "files", "model"
FILES_URI_TAG = "files_uri"
"""The version tag with the URI of `ARTIFACT_PATH`. It marks the versions of custom stages."""
_UNSUPPORTED_NAME_PATTERN = re.compile(r"[#\x00-\x1f\x7f]|%[0-9A-Fa-f]{2}")
"""MLflow's server rejects these characters in a path, or replaces them."""


def write_trial_files(trial: TrialHandle, directory: Path) -> None:
    """Write the trial's files and checkpoint in a form that MLflow can store.

    MLflow has no symbolic links. Only a link to another of these files is retained, and is
    uploaded as a copy.
    """
    TrialOutputs(trial).write_to(directory)
    root = directory.resolve()
    for link in list(filter(Path.is_symlink, directory.rglob("*"))):
        target = link.resolve()
        link.unlink()
        if target.is_file() and target.is_relative_to(root):
            link.hardlink_to(target)
    for path in sorted(directory.rglob("*"), reverse=True):  # each file before its directory
        if _UNSUPPORTED_NAME_PATTERN.search(path.name):
            path.rename(path.with_name(to_hashed_name(path.name)))


def find_saved_model(directory: Path) -> Path | None:
    """Return the latest MLflow model that was saved under `directory`, if there is one."""
    paths = directory.rglob(MLMODEL_FILE_NAME)
    latest = max(paths, key=lambda path: Model.load(path).utc_time_created or "", default=None)
    return latest and latest.parent


@contextlib.contextmanager
def download_scores(version: ModelVersion) -> Iterator[LoadedVersion]:
    """Download only the version's `SCORES_FILE`, for the duration of the `with` block.

    Raises:
        SweepFailed: The version has no such file.
    """
    if FILES_URI_TAG not in version.tags:
        raise SweepFailed(f"version {version.version} was not registered by a custom stage")
    with tempfile.TemporaryDirectory() as directory:
        path = download_artifacts(f"{version.tags[FILES_URI_TAG]}/{SCORES_FILE}", Path(directory))
        yield LoadedVersion(version, path.parent, path)


def export_version(version: ModelVersion, directory: Path) -> None:
    """Download the version's files to a new or empty directory, with any logged model."""
    files_uri = version.tags[FILES_URI_TAG]
    with create_output_directory(directory) as temporary_directory:
        download_artifacts(f"{files_uri}/", temporary_directory)
        if not str(version.source).startswith(files_uri):
            model_uri = f"models:/{version.name}/{version.version}"
            download_artifacts(model_uri, temporary_directory / MODEL_DIRECTORY)
