"""Lookup of the MLflow models that trials log with `log_model`."""

import functools

import mlflow
from mlflow.entities import LoggedModel, LoggedModelStatus

from sweep.errors import SweepFailed
from sweep.tracking.client import call_mlflow, has_error_code, iter_search_results
from sweep.tracking.run_redirect import TRIAL_TAG


def search_logged_models(
    client: mlflow.MlflowClient, experiment_ids: list[str], filter_string: str | None = None
) -> list[LoggedModel]:
    """Return the matching models. A server older than MLflow 3 has none, and no such endpoint."""
    search = functools.partial(client.search_logged_models, experiment_ids, filter_string)
    try:
        return list(iter_search_results(search))
    except SweepFailed as error:
        if has_error_code(error, "ENDPOINT_NOT_FOUND"):
            return []
        raise


def find_trial_models(
    client: mlflow.MlflowClient, trial_prefix: str, run_id: str
) -> list[LoggedModel]:
    """Return the completely uploaded models that a trial logged, the oldest first.

    A command may log to any experiment. Trials of release 0.2 linked a model only to their run.
    """
    experiment_ids = [item.experiment_id for item in iter_search_results(client.search_experiments)]
    models = search_logged_models(client, experiment_ids, f"tags.`{TRIAL_TAG}` = '{trial_prefix}'")
    if not models:
        experiment_id = call_mlflow(lambda: client.get_run(run_id)).info.experiment_id
        models = search_logged_models(client, [experiment_id], f"source_run_id = '{run_id}'")
    ready_models = (model for model in models if model.status == LoggedModelStatus.READY)
    return sorted(ready_models, key=lambda model: model.creation_timestamp)
