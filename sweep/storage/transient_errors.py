"""Classification of the errors of S3, MLflow, PostgreSQL and SQLite as transient or permanent.

Errors are recognised by their class names, so that a worker need not import every client library.
"""

import enum
import re
from typing import Any

from sweep.errors import iter_causes


class ErrorCategory(enum.Enum):
    UNREACHABLE = enum.auto()
    """There is no response: an outage in a running sweep, but possibly a wrong URL at startup."""
    BUSY = enum.auto()
    """The service responded with an error that a retry can fix."""
    PERMANENT = enum.auto()


# As in botocore's standard retry mode and MLflow's client.
_BUSY_STATUSES = {408, 429, 500, 502, 503, 504}
_BUSY_S3_CODES = {
    *("RequestTimeout", "RequestTimeoutException", "PriorRequestNotComplete", "SlowDown"),
    *("Throttling", "ThrottlingException", "RequestThrottled", "RequestLimitExceeded"),
    *("TooManyRequestsException", "BandwidthLimitExceeded", "OperationAborted"),
}
_BUSY_MLFLOW_CODES = {
    *("INTERNAL_ERROR", "TEMPORARILY_UNAVAILABLE", "DEADLINE_EXCEEDED"),
    *("REQUEST_LIMIT_EXCEEDED", "RESOURCE_EXHAUSTED", "RequestTimeout"),
}
_BUSY_SQLITE_CODES = ("SQLITE_BUSY", "SQLITE_LOCKED", "SQLITE_PROTOCOL")
# From PostgreSQL's table of error codes: a lost connection, a shutdown or start-up, too many
# clients, a deadlock or a failed serialisation, a lock that is not available, and a server that is
# read-only, as it is during a failover.
_BUSY_SQL_STATES = (
    *("08", "57P01", "57P02", "57P03", "57P05", "53300"),
    *("40001", "40P01", "55P03", "25006"),
)
_LOGIN_FAILURE_PATTERN = re.compile(
    r"authentication failed|does not exist|pg_hba|no password supplied"
    r"|certificate|does not support SSL"
)
_UNREACHABLE_CLASSES = {
    *("ConnectionError", "TimeoutError", "Timeout", "ChunkedEncodingError"),  # sockets, requests
    *("HTTPClientError", "IncompleteReadError"),  # botocore
}
_CLIENT_LIBRARIES = {"botocore", "boto3", "mlflow", "psycopg", "requests", "sqlalchemy", "sqlite3"}


def _to_category(is_busy: object) -> ErrorCategory:
    return ErrorCategory.BUSY if is_busy else ErrorCategory.PERMANENT


def _classify_http_response(response: Any) -> ErrorCategory:
    if not isinstance(response, dict):  # A requests.Response; botocore's is a dict.
        return _to_category(
            response.status_code in _BUSY_STATUSES or "RequestTimeout" in response.text
        )
    status = response.get("ResponseMetadata", {}).get("HTTPStatusCode")
    code = response.get("Error", {}).get("Code")
    return _to_category(status in _BUSY_STATUSES or code in _BUSY_S3_CODES)


def _classify_postgresql_error(error: BaseException, class_names: set[str]) -> ErrorCategory:
    if state := getattr(error, "sqlstate", None):
        return _to_category(state.startswith(_BUSY_SQL_STATES))
    # A failed connection has no SQLSTATE, only a message.
    if class_names & {"OperationalError", "InterfaceError"} and not _LOGIN_FAILURE_PATTERN.search(
        str(error)
    ):
        return ErrorCategory.UNREACHABLE
    return ErrorCategory.PERMANENT


def _classify_mlflow_error(error: Any) -> ErrorCategory | None:
    """Classify by the server's error code only: the client's errors are INTERNAL_ERROR too."""
    if response_body := getattr(error, "json", None):
        return _to_category(str(response_body.get("error_code")) in _BUSY_MLFLOW_CODES)
    # For a response that is not JSON, or a failed download, the error has only a message.
    text = str(error)
    if match := re.search(r"failed with error code (\d+)", text):
        return _to_category(int(match[1]) in _BUSY_STATUSES or "RequestTimeout" in text)
    if text.startswith("The following failures occurred"):
        words = set(re.findall(r"\w+", text.partition("\n")[2]))
        transient_codes = _BUSY_S3_CODES | {str(status) for status in _BUSY_STATUSES}
        is_connection_error = re.search(
            r"Connection|Timeout|ServiceUnavailable|InternalError", text
        )
        return _to_category(is_connection_error or words & transient_codes)
    return None


def _get_library_name(error: BaseException) -> str:
    return type(error).__module__.partition(".")[0]


def _classify_single_error(error: BaseException) -> ErrorCategory | None:
    """Classify `error` without its causes. Return None if it is only a wrapper, or unknown."""
    class_names, library = (
        {base_class.__name__ for base_class in type(error).__mro__},
        _get_library_name(error),
    )
    if library == "sqlite3":
        return _to_category(getattr(error, "sqlite_errorname", "").startswith(_BUSY_SQLITE_CODES))
    if library == "psycopg":
        return _classify_postgresql_error(error, class_names)
    if library == "mlflow":
        return _classify_mlflow_error(error)
    if class_names & _UNREACHABLE_CLASSES:
        return ErrorCategory.UNREACHABLE
    if "RetryError" in class_names and library == "requests":  # Raised only for _BUSY_STATUSES.
        return ErrorCategory.BUSY
    response = getattr(error, "response", None)
    return None if response is None else _classify_http_response(response)


def classify_error(error: BaseException) -> ErrorCategory | None:
    """Classify `error` by its chain of causes. Return None if no service's client raised it."""
    chain = list(iter_causes(error))
    if any(type(cause).__name__ == "SSLCertVerificationError" for cause in chain):
        return ErrorCategory.PERMANENT
    for cause in chain:
        if category := _classify_single_error(cause):
            return category
    is_client_error = any(_get_library_name(cause) in _CLIENT_LIBRARIES for cause in chain)
    return ErrorCategory.PERMANENT if is_client_error else None
