"""All uses of MLflow's private API and database schema.

pyproject.toml bounds MLflow's version because of this module, and a test compares the rows that it
writes with those that MLflow's client writes.
"""

import math
import uuid
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import mlflow
from mlflow.entities import Metric, Param, RunTag
from mlflow.utils.mlflow_tags import MLFLOW_RUN_NAME
from mlflow.utils.uri import append_to_uri_path
from mlflow.utils.validation import _validate_batch_log_data
from sqlalchemy import Engine


@dataclass(frozen=True)
class FinishedRun:
    """All the data of a run that has ended."""

    name: str
    status: str
    start_time_ms: int
    end_time_ms: int
    metrics: Sequence[Metric]
    params: Sequence[Param]
    tags: Sequence[RunTag]


def _to_metric_row(metric: Metric) -> dict[str, Any]:
    is_nan = math.isnan(metric.value)
    key_columns = {"key": metric.key, "timestamp": metric.timestamp, "step": metric.step}
    return key_columns | {"value": 0 if is_nan else metric.value, "is_nan": is_nan}


def _get_recency_key(row: dict[str, Any]) -> tuple[int, int, float]:
    return row["step"], row["timestamp"], row["value"]


def insert_run(client: mlflow.MlflowClient, experiment_id: str, run: FinishedRun) -> str:
    """Insert `run` into a SQLite tracking store in one transaction, and return its id.

    This is about 20 times faster than the equivalent calls to the client.
    """
    from mlflow.store.tracking.dbmodels import models

    name_tag = RunTag(MLFLOW_RUN_NAME, run.name)
    metrics, params, tags = _validate_batch_log_data(run.metrics, run.params, [*run.tags, name_tag])
    metric_rows = list(map(_to_metric_row, metrics))
    latest_rows = {row["key"]: row for row in sorted(metric_rows, key=_get_recency_key)}
    run_id, experiments = uuid.uuid4().hex, models.SqlExperiment.__table__
    has_id = experiments.c.experiment_id == int(experiment_id)
    with client._tracking_client.store.engine.begin() as connection:
        query = experiments.select().where(has_id, experiments.c.lifecycle_stage == "active")
        location = connection.execute(query).one().artifact_location
        run_row = {
            "name": run.name,
            "experiment_id": int(experiment_id),
            "artifact_uri": append_to_uri_path(location, run_id, "artifacts"),
            "status": run.status,
            "start_time": run.start_time_ms,
            "end_time": run.end_time_ms,
            "user_id": "unknown",
            "source_type": "UNKNOWN",
            **dict.fromkeys(("source_name", "entry_point_name", "source_version"), ""),
        }
        for model, rows in (
            (models.SqlRun, [run_row]),
            (models.SqlTag, [{"key": tag.key, "value": tag.value} for tag in tags]),
            (models.SqlParam, [{"key": param.key, "value": param.value} for param in params]),
            (models.SqlMetric, metric_rows),
            (models.SqlLatestMetric, list(latest_rows.values())),
        ):
            if rows:
                run_rows = [row | {"run_uuid": run_id} for row in rows]
                connection.execute(model.__table__.insert(), run_rows)
    return run_id


def get_engine(client: mlflow.MlflowClient) -> Engine | None:
    """Return the tracking database, or None if it is behind a server."""
    return getattr(client._tracking_client.store, "engine", None)


def overwrite_params(engine: Engine, run_id: str, values: Mapping[str, str]) -> None:
    """Change logged parameters, which MLflow's API forbids."""
    from mlflow.store.tracking.dbmodels import models

    params = models.SqlParam.__table__
    with engine.begin() as connection:
        for key, value in values.items():
            row = params.update().where(params.c.run_uuid == run_id, params.c.key == key)
            connection.execute(row.values(value=value))
