"""Removal of the secrets that earlier releases left in trial logs and MLflow runs."""

import functools
from collections.abc import Callable, Iterator

from mlflow.entities import Run

from sweep.redaction import MASK, redact_text
from sweep.results.records import SearchResult, TrialRecord
from sweep.storage.layout import ARTIFACTS, ERROR_FILE, LOG
from sweep.storage.logs import LogReader
from sweep.storage.object_store import ObjectStore
from sweep.storage.sqlite import erase_free_pages
from sweep.tracking.client import call_mlflow
from sweep.tracking.experiment import KEY_TAG, MlflowExperiment, is_active
from sweep.tracking.mlflow_internals import get_engine, overwrite_params
from sweep.tracking.run_writer import LOG_FILE, to_params

COMPLETION_MARKER = ".secrets-removed"
"""The object under a search's prefix that records that its secrets have been removed."""


def _redact_bytes(data: bytes) -> bytes:
    return redact_text(data.decode(errors="surrogateescape")).encode(errors="surrogateescape")


def _list_runs(
    experiment: MlflowExperiment, result: SearchResult
) -> Iterator[tuple[Run, TrialRecord]]:
    records = {result.get_trial_prefix(record): record for record in result.records}
    for run in list(experiment.search_runs_by_prefix(result.prefix)):
        if record := records.get(run.data.tags[KEY_TAG]):
            yield run, record


def mask_runs(experiment: MlflowExperiment, result: SearchResult) -> list[str]:
    """Mask the secrets in the parameters and error tags of a search's runs.

    Returns:
        The ids of the runs that still have secrets, since a server's parameters are immutable.
    """
    client, immutable_run_ids, has_overwritten = experiment.client, [], False
    engine = get_engine(client)
    for run, record in _list_runs(experiment, result):
        run_id, error = run.info.run_id, run.data.tags.get("error", "")
        if is_active(run) and redact_text(error) != error:
            call_mlflow(functools.partial(client.set_tag, run_id, "error", redact_text(error)))
        masks = {
            param.key: param.value
            for param in to_params(record.flat_settings)
            if MASK in param.value and run.data.params.get(param.key, param.value) != param.value
        }
        if masks and engine:
            call_mlflow(functools.partial(overwrite_params, engine, run_id, masks))
            has_overwritten = True
        elif masks and is_active(run):
            immutable_run_ids.append(run_id)
    if engine and has_overwritten:
        erase_free_pages(engine)
    return immutable_run_ids


def _redact_trial_files(store: ObjectStore, prefix: str) -> dict[str, bytes]:
    """Redact a trial's log and traceback, and return the changed files by artifact path."""
    files, has_log_changed = {}, False
    for key in store.list_sizes(f"{prefix}/{LOG}"):
        part = store.read(key) or b""
        if (redacted_part := _redact_bytes(part)) != part:
            store.write(key, redacted_part)
            has_log_changed = True
    if has_log_changed:
        files[LOG_FILE] = LogReader(store, prefix).read()
    traceback = store.get(f"{prefix}/{ERROR_FILE}") or b""
    if (redacted_traceback := _redact_bytes(traceback)) != traceback:
        store.put(f"{prefix}/{ERROR_FILE}", redacted_traceback)
        files[ERROR_FILE.removeprefix(f"{ARTIFACTS}/")] = redacted_traceback
    return files


def remove_stored_secrets(
    store: ObjectStore,
    experiment: MlflowExperiment,
    result: SearchResult,
    delete_run: Callable[[str], None],
) -> None:
    """Remove the secrets from a search's files and runs, unless that has already been done.

    Only the driver may call this: it knows the secrets, and recreates the runs that it deletes.
    """
    marker_key = f"{result.prefix}/{COMPLETION_MARKER}"
    if store.exists(marker_key):
        return
    changed_files = {
        record.number: _redact_trial_files(store, result.get_trial_prefix(record))
        for record in result.records
    }
    for run, record in _list_runs(experiment, result):
        if changed_files[record.number]:
            experiment.log_files(run.info.run_id, changed_files[record.number])
    for run_id in mask_runs(experiment, result):
        delete_run(run_id)
    store.write(marker_key, b"")
