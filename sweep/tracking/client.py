"""Connection to MLflow, and wrappers for calls to its client."""

import functools
import os
import re
from collections.abc import Callable, Iterator
from typing import Any

import mlflow
from mlflow import MlflowClient
from mlflow.exceptions import MlflowException

from sweep import environment
from sweep.errors import DatabricksError, iter_causes
from sweep.storage.retry import call_with_retry, connect_to_service
from sweep.storage.sqlite import prepare_sqlite

_DATABRICKS_URI_PATTERN = re.compile(
    r"databricks(-uc)?($|:)|https://[^/]*\.(databricks\.com|azuredatabricks\.net)($|[/:])"
)


def call_mlflow[T](action: Callable[[], T]) -> T:
    """Call `action`, retrying it after transient errors of MLflow."""
    return call_with_retry("MLflow", action)


def has_error_code(error: BaseException, error_code: str) -> bool:
    """Return whether `error` was caused by an MLflow error with `error_code`."""
    return any(getattr(cause, "error_code", None) == error_code for cause in iter_causes(error))


def iter_search_results(search: Callable[..., Any]) -> Iterator[Any]:
    """Yield the results of every page of an MLflow search method."""
    page_token = None
    while True:
        page = call_mlflow(functools.partial(search, page_token=page_token))
        yield from page
        page_token = page.token
        if not page_token:
            return


def get_or_none[T](lookup: Callable[[], T]) -> T | None:
    """Return the result of `lookup`, or None if MLflow reports that the entity does not exist."""

    def call_lookup() -> T | None:
        try:
            return lookup()
        except MlflowException as error:
            # MLflow reports a missing alias as an invalid parameter.
            if error.error_code not in ("RESOURCE_DOES_NOT_EXIST", "INVALID_PARAMETER_VALUE"):
                raise
            return None

    return call_mlflow(call_lookup)


def _create_verified_client(uri: str) -> MlflowClient:
    """Return a client whose tracking store and model registry have both answered a query."""
    client = MlflowClient(uri)
    client.search_experiments(max_results=1)
    client.search_registered_models(max_results=1)
    return client


def _reject_databricks() -> None:
    for variable in ("MLFLOW_TRACKING_URI", "MLFLOW_REGISTRY_URI"):
        if _DATABRICKS_URI_PATTERN.match(os.environ.get(variable, "")):
            raise DatabricksError(
                f"{variable} names Databricks, which is not supported: it has different naming "
                "rules for experiments and models. Set it to an open-source MLflow server, "
                "or unset it."
            )


def connect_to_mlflow() -> MlflowClient:
    """Connect to the tracking URI, creating its database if it is a missing SQLite file.

    Raises:
        InputError: MLflow is unreachable, rejects the client, or is hosted by Databricks.
    """
    _reject_databricks()
    uri = environment.get_tracking_uri()

    def connect() -> MlflowClient:
        prepare_sqlite(uri, _create_verified_client)
        mlflow.set_tracking_uri(uri)
        return _create_verified_client(uri)

    return connect_to_service(f"MLflow at {uri}", connect)
