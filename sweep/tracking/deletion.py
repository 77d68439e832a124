"""Deletion of a sweep from MLflow, except for the runs that registered models refer to."""

import functools

from mlflow.entities import Run
from mlflow.store.artifact.artifact_repository_registry import get_artifact_repository
from mlflow.utils.mlflow_tags import MLFLOW_PARENT_RUN_ID

from sweep.tracking.client import call_mlflow, iter_search_results
from sweep.tracking.experiment import KEY_TAG, PREFIX_TAG, MlflowExperiment, is_active
from sweep.tracking.logged_models import search_logged_models


def _select_sweep_runs(runs: list[Run], sweep_prefix: str) -> dict[str, Run]:
    """Return the sweep's runs and the runs that user code nested in them, by id."""
    sweep_runs = {}
    for run in sorted(runs, key=lambda run: run.info.start_time):
        tags = run.data.tags
        has_sweep_key = tags.get(KEY_TAG, "").startswith(f"{sweep_prefix}/")
        if has_sweep_key or tags.get(MLFLOW_PARENT_RUN_ID) in sweep_runs:
            sweep_runs[run.info.run_id] = run
    return sweep_runs


def delete_server_artifacts(artifact_uri: str) -> None:
    """Delete the artifacts under `artifact_uri` through MLflow."""
    call_mlflow(get_artifact_repository(artifact_uri).delete_artifacts)


class RunDeletion:
    """The planned deletion of a sweep's runs. Nothing is deleted until `execute` is called.

    Attributes:
        model_versions: The registered versions, as `NAME/VERSION`, whose runs are retained.
        runs: The runs to delete.
        artifact_uris: The artifact locations of those runs and of the models that they logged.
    """

    def __init__(self, experiment: MlflowExperiment, sweep_prefix: str) -> None:
        self._experiment, self._sweep_prefix = experiment, sweep_prefix
        client = experiment.client
        all_runs = list(experiment.search_runs(""))
        sweep_runs = _select_sweep_runs(all_runs, sweep_prefix)
        self._has_unrelated_runs = len(sweep_runs) < len(all_runs)
        logged_models = search_logged_models(client, [experiment.id])
        source_run_ids = {model.model_id: model.source_run_id for model in logged_models}
        self.model_versions: list[str] = []
        retained_ids: set[str] = set()
        for version in iter_search_results(client.search_model_versions):
            references = {version.run_id, version.model_id, *(version.source or "").split("/")}
            references |= {source_run_ids[key] for key in references & source_run_ids.keys()}
            if not references.isdisjoint([*sweep_runs, *source_run_ids]):
                self.model_versions.append(f"{version.name}/{version.version}")
                retained_ids |= references
        self.runs = [run for run_id, run in sweep_runs.items() if run_id not in retained_ids]
        deleted_ids = sweep_runs.keys() - retained_ids
        self.artifact_uris = [run.info.artifact_uri for run in self.runs]
        self.artifact_uris += [
            model.artifact_location for model in logged_models if model.source_run_id in deleted_ids
        ]

    def execute(self) -> None:
        """Delete the runs, and the experiment if nothing in it is retained.

        The experiment is also renamed, unless it has runs that are not the sweep's.
        """
        client, experiment_id = self._experiment.client, self._experiment.id
        deletes_experiment = not (self.model_versions or self._has_unrelated_runs)
        self._experiment.restore_if_deleted()
        for run in [] if deletes_experiment else filter(is_active, self.runs):
            call_mlflow(functools.partial(client.delete_run, run.info.run_id))
        if self._has_unrelated_runs:
            self._experiment.set_tag(PREFIX_TAG, "")  # A new sweep of this name may use it.
        else:
            # MLflow never frees a deleted experiment's name, which a new sweep may need.
            self._experiment.set_tag(PREFIX_TAG, self._sweep_prefix)
            new_name = f"{self._sweep_prefix.rpartition('/')[2]} (deleted)"
            call_mlflow(lambda: client.rename_experiment(experiment_id, new_name))
        if deletes_experiment:
            call_mlflow(lambda: client.delete_experiment(experiment_id))
