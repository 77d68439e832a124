"""Checks that this machine can use the object store, the study database and MLflow.

Each returns a description of what it verified, or raises an exception. Each imports its own client
library, since the preflight check of a node needs only the store.
"""

import os
import uuid
from typing import TYPE_CHECKING

from sweep import environment
from sweep.naming import BUILTIN_MODEL_NAMES
from sweep.storage.backends import open_store
from sweep.storage.retry import connect_to_service

if TYPE_CHECKING:
    from sweep.tracking.client import MlflowClient

RETRY_TIMEOUT_S = 10


def shorten_timeouts() -> None:
    """Make this process fail fast. By default, a sweep retries an outage for 30 minutes."""
    os.environ["SWEEP_PATIENCE_S"] = str(RETRY_TIMEOUT_S)
    os.environ.setdefault("MLFLOW_HTTP_REQUEST_TIMEOUT", str(2 * RETRY_TIMEOUT_S))


def check_store(url: str) -> str:
    open_store(url).check_access()
    return f"wrote, read and deleted an object in {url}"


def check_postgresql_connection(url: str) -> str:
    from sweep.storage import postgres

    connection = connect_to_service(f"The study database {url}", lambda: postgres.connect(url))
    with connection:
        server = connection.info
        security = "with TLS" if connection.pgconn.ssl_in_use else "without TLS"
        version = server.server_version // 10_000
        return f"PostgreSQL {version} at {server.host}:{server.port}/{server.dbname}, {security}"


def check_database_writes() -> str:
    from sweep.study.storage import StudyStorage

    storage = StudyStorage()
    storage.check_writes()
    url = storage.url
    location = environment.parse_sqlite_path(url) or check_postgresql_connection(url)
    return f"wrote and deleted a study in {location}"


def check_mlflow_connection(env_vars: dict[str, str]) -> str:
    """Connect with the driver's `env_vars`, as a trial would."""
    from sweep.tracking.client import connect_to_mlflow

    os.environ.update(env_vars)
    return f"read from {connect_to_mlflow().tracking_uri}"


def _check_registry(client: MlflowClient, model_name: str, run_id: str, source: str) -> None:
    """Register a version of a temporary model, and check the access to the built-in models."""
    from sweep.tracking.client import call_mlflow
    from sweep.tracking.registry import ModelRegistry

    registry = ModelRegistry(client)
    registry.reserve_model(model_name)
    try:
        version = call_mlflow(lambda: client.create_model_version(model_name, source, run_id))
        call_mlflow(lambda: client.set_registered_model_alias(model_name, "check", version.version))
    finally:
        call_mlflow(lambda: client.delete_registered_model(model_name))
    for name in BUILTIN_MODEL_NAMES:
        registry.check_write_access(name)


def check_mlflow_writes(store_url: str) -> str:
    """Create a run and register a model, as a sweep does, since a server may reject either."""
    from sweep.tracking.access_checks import MIN_PROBE_BYTES, check_upload_size
    from sweep.tracking.client import call_mlflow, connect_to_mlflow
    from sweep.tracking.experiment import MlflowExperiment

    client, store = connect_to_mlflow(), open_store(store_url)
    name = f"doctor-{uuid.uuid4().hex[:8]}"
    experiment = MlflowExperiment.find_or_create(client, name, name, store)
    try:
        run_id = experiment.get_or_create_report_run(name, "")
        check_upload_size(client, run_id)
        artifact_uri = call_mlflow(lambda: client.get_run(run_id)).info.artifact_uri
        _check_registry(client, name, run_id, artifact_uri)
    finally:
        store.delete_prefix(f"mlflow/{name}")
        call_mlflow(lambda: client.delete_experiment(experiment.id))
    return (
        f"wrote and deleted a run, a file of {MIN_PROBE_BYTES >> 20} MiB and a model version "
        f"in {client.tracking_uri}"
    )
