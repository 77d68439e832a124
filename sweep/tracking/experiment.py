"""A sweep's MLflow experiment and runs. They are found by tag, because users can rename them."""

import functools
import tempfile
import time
from collections.abc import Iterator, Mapping
from pathlib import Path

import mlflow
from mlflow.entities import Run, ViewType
from mlflow.exceptions import MlflowException
from mlflow.utils.mlflow_tags import MLFLOW_RUN_NOTE

from ipd.errors import InputError
from sweep.storage.object_store import ObjectStore
from sweep.tracking.client import call_mlflow, get_or_none, iter_search_results

PREFIX_TAG = "sweep.folder"
"""The experiment tag that holds the sweep's store prefix."""
KEY_TAG = "sweep.key"
"""The run tag that holds the trial's store prefix."""
USER_LOGS_TAG = "sweep.own_logs"
"""Marks a run that the user's code has logged to, and so has data that the study lacks."""
SUPERSEDED = "superseded"
"""The outcome of a run that was replaced because it had reports from a crashed attempt."""
REPORT_FILE = "report.html"
RUNS_PER_PAGE = 500


def is_active(run: Run) -> bool:
    """Return whether `run` has not been deleted."""
    return run.info.lifecycle_stage == "active"


class MlflowExperiment:
    """The experiment of one sweep. Every method retries after transient errors."""

    def __init__(self, client: mlflow.MlflowClient, experiment_id: str) -> None:
        self.client, self.id = client, experiment_id

    @classmethod
    def find(cls, client: mlflow.MlflowClient, name: str, prefix: str) -> MlflowExperiment | None:
        """Return the experiment tagged with `prefix`, or else the one named `name`, if any.

        An experiment of that name is ignored if it belongs only to another sweep, as it does when
        two users of one server run the same spec.
        """
        filter_string = f"tags.`{PREFIX_TAG}` = '{prefix}'"
        matches = call_mlflow(lambda: client.search_experiments(ViewType.ALL, 1, filter_string))
        if matches:
            return cls(client, matches[0].experiment_id)
        # Unlike a lookup by name, a search omits the experiments that the user may not read.
        matches = call_mlflow(
            lambda: client.search_experiments(ViewType.ALL, 1, f"name = '{name}'")
        )
        if not matches:
            return None
        experiment = cls(client, matches[0].experiment_id)
        has_other_sweep = matches[0].tags.get(PREFIX_TAG)
        if has_other_sweep and not any(experiment.search_runs_by_prefix(prefix)):
            return None
        return experiment

    @classmethod
    def find_or_create(
        cls, client: mlflow.MlflowClient, name: str, prefix: str, store: ObjectStore
    ) -> MlflowExperiment:
        """Find the experiment or create it. Without a server, its artifacts go to `store`.

        If `name` is taken, the experiment is named after `prefix`, which adds a unique suffix.
        """
        uses_server = client.tracking_uri.startswith("http")
        artifact_location = None if uses_server else store.get_uri(f"mlflow/{name}")

        def create(experiment_name: str) -> MlflowExperiment:
            tags = {PREFIX_TAG: prefix}
            return cls(client, client.create_experiment(experiment_name, artifact_location, tags))

        def find_or_create_once() -> MlflowExperiment:
            experiment = cls.find(client, name, prefix)
            if experiment and (not uses_server or experiment.try_to_claim(prefix)):
                return experiment
            try:
                return create(name)
            except MlflowException as error:
                if error.error_code != "RESOURCE_ALREADY_EXISTS":
                    raise
                return create(prefix.rpartition("/")[2])

        return call_mlflow(find_or_create_once)

    def try_to_claim(self, prefix: str) -> bool:
        """Tag the experiment with `prefix`, and return False if the user may not write to it."""
        try:
            self.client.set_experiment_tag(self.id, PREFIX_TAG, prefix)
        except MlflowException as error:
            return error.error_code != "PERMISSION_DENIED"
        return True

    def restore_if_deleted(self) -> bool:
        """Restore the experiment if it is deleted, and return whether it was."""
        experiment = call_mlflow(lambda: self.client.get_experiment(self.id))
        is_deleted = experiment.lifecycle_stage != "active"
        if is_deleted:
            call_mlflow(lambda: self.client.restore_experiment(self.id))
        return is_deleted

    def set_tag(self, key: str, value: str) -> None:
        call_mlflow(lambda: self.client.set_experiment_tag(self.id, key, value))

    def search_runs(self, filter_string: str) -> Iterator[Run]:
        """Yield the runs that match `filter_string`, including deleted ones."""
        search = functools.partial(self.client.search_runs, [self.id], filter_string, ViewType.ALL)
        return iter_search_results(functools.partial(search, RUNS_PER_PAGE))

    def search_runs_by_prefix(self, prefix: str, *conditions: str) -> Iterator[Run]:
        """Yield the runs whose keys are under the store prefix `prefix` and meet `conditions`."""
        return self.search_runs(" AND ".join([f"tags.`{KEY_TAG}` LIKE '{prefix}/%'", *conditions]))

    def find_run_id(self, key: str) -> str | None:
        """Return the id of the run for `key` that is neither deleted nor superseded, if any."""
        for run in self.search_runs(f"tags.`{KEY_TAG}` = '{key}'"):
            if is_active(run) and run.data.tags.get("outcome") != SUPERSEDED:
                return run.info.run_id
        return None

    def create_run(
        self, key: str, run_name: str, tags: Mapping[str, str], start_time: float | None = None
    ) -> str:
        """Create a run for `key`, exactly once even if the call is retried, and return its id."""
        start_time_ms = int(1000 * (start_time or time.time()))
        is_retry = False

        def create_once() -> str:
            nonlocal is_retry
            if is_retry and (run_id := self.find_run_id(key)):  # Only the response was lost.
                return run_id
            is_retry = True
            run = self.client.create_run(self.id, start_time_ms, {**tags, KEY_TAG: key}, run_name)
            return run.info.run_id

        return call_mlflow(create_once)

    def get_or_create_report_run(self, prefix: str, release: str) -> str:
        """Return the id of the run for sweep-level artifacts. It is always marked as finished."""
        key, tags = f"{prefix}/report", {"stage": "report", "code": release}
        run_id = self.find_run_id(key) or self.create_run(key, "report", tags)
        call_mlflow(lambda: self.client.set_terminated(run_id))
        return run_id

    def get_run_url(self, run_id: str, file: str = "") -> str:
        """Return the URL of a run or of its artifact `file`, relative to MLflow's UI."""
        path = f"{run_id}/artifacts/{file}" if file else run_id
        return f"#/experiments/{self.id}/runs/{path}?workflowType=machine_learning"

    def set_default_description(self, run_id: str, text: str) -> None:
        """Set the run's description unless it has one, which a user may have written."""
        if MLFLOW_RUN_NOTE not in call_mlflow(lambda: self.client.get_run(run_id)).data.tags:
            call_mlflow(lambda: self.client.set_tag(run_id, MLFLOW_RUN_NOTE, text))

    def log_files(self, run_id: str, files: Mapping[str, bytes]) -> None:
        """Upload `files` as artifacts of the run, replacing any with the same paths."""
        with tempfile.TemporaryDirectory() as directory:
            for name, data in files.items():
                path = Path(directory, name)
                path.parent.mkdir(parents=True, exist_ok=True)
                path.write_bytes(data)
            call_mlflow(lambda: self.client.log_artifacts(run_id, directory))


def find_trial_by_run_id(client: mlflow.MlflowClient, run_id: str) -> tuple[str, str, int]:
    """Return the sweep name, search name and trial number of a run.

    Raises:
        InputError: The run does not exist, is deleted, or is not a trial's run.
    """
    run = get_or_none(lambda: client.get_run(run_id))
    if run is None or not is_active(run):
        raise InputError(f"MLflow has no run {run_id}, or it is deleted")
    match run.data.tags.get(KEY_TAG, "").split("/"):
        case [_, sweep_directory, search, number] if number.isdecimal():
            return sweep_directory.rpartition("-")[0], search, int(number)
    raise InputError(f"the run {run_id} is not a trial of a sweep")
