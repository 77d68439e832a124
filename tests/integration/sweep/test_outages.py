"""Classification of the errors that real clients raise against a server that always fails."""

import contextlib
import http.server
import json
import sqlite3
import threading

import mlflow
import pytest
import sqlalchemy

from sweep.errors import ServiceUnavailableError, SweepFailed
from sweep.storage.backends import S3Store
from sweep.storage.retry import call_with_retry
from sweep.tracking.client import call_mlflow
from tests.helpers.proxy import reserve_closed_port


@pytest.fixture(autouse=True)
def disable_retries(monkeypatch):
    """Make a transient error raise ServiceUnavailableError without any delay."""
    monkeypatch.setenv("SWEEP_PATIENCE_S", "0")


def is_retried(action):
    with pytest.raises(SweepFailed) as failure:
        action()
    return isinstance(failure.value, ServiceUnavailableError)


@contextlib.contextmanager
def serve_fixed_response(status, body):
    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(status)
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            self.wfile.write(body.encode())

        def log_message(self, *arguments):
            pass

    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()


@pytest.mark.parametrize(
    ("status", "code", "is_transient"),
    [
        (429, "", True),
        (400, "RequestTimeout", True),
        (503, "SlowDown", True),
        (500, "InternalError", True),
        (403, "AccessDenied", False),
        (404, "NoSuchBucket", False),
        (400, "InvalidArgument", False),
        (501, "NotImplemented", False),
    ],
)
def test_s3_errors_are_retried_only_if_transient(status, code, is_transient, monkeypatch):
    monkeypatch.setattr("botocore.endpoint.time.sleep", lambda seconds: None)
    with serve_fixed_response(status, f"<Error><Code>{code}</Code></Error>") as url:
        for name in ("ACCESS_KEY_ID", "SECRET_ACCESS_KEY", "DEFAULT_REGION"):
            monkeypatch.setenv(f"AWS_{name}", "test")
        monkeypatch.setenv("AWS_ENDPOINT_URL", url)
        store = S3Store("s3://bucket")
        for call in (store.read, store.exists, store.list_sizes):
            assert is_retried(lambda call=call: call("key")) == is_transient


@pytest.mark.parametrize(
    ("status", "body", "is_transient"),
    [
        (429, "slow down", True),
        (429, json.dumps({"error_code": "REQUEST_LIMIT_EXCEEDED"}), True),
        (408, "", True),
        (400, "<Error><Code>RequestTimeout</Code></Error>", True),
        (502, "<html>bad gateway</html>", True),
        (500, json.dumps({"error_code": "INTERNAL_ERROR"}), True),
        (400, json.dumps({"error_code": "INVALID_PARAMETER_VALUE"}), False),
        (403, json.dumps({"message": "from a proxy"}), False),
        (401, "log in", False),
        (413, "too large", False),
        (200, "<html>not MLflow</html>", False),
    ],
)
def test_mlflow_errors_are_retried_only_if_transient(status, body, is_transient):
    with serve_fixed_response(status, body) as url:
        client = mlflow.MlflowClient(url)
        assert is_retried(lambda: call_mlflow(lambda: client.get_run("a" * 32))) == is_transient


def test_unreachable_mlflow_server_is_retried():
    with reserve_closed_port() as host_and_port:
        client = mlflow.MlflowClient(f"http://{host_and_port}")
        assert is_retried(lambda: call_mlflow(lambda: client.get_run("a" * 32)))


def test_sqlite_errors_are_retried_only_if_the_database_is_locked(tmp_path):
    def create_query(file, statement):
        engine = sqlalchemy.create_engine(f"sqlite:///{tmp_path}/{file}?timeout=0")

        def execute():
            with engine.connect() as connection:
                connection.exec_driver_sql(statement)

        return lambda: call_with_retry("the database", execute)

    (tmp_path / "damaged").write_bytes(b"x" * 4096)
    with contextlib.closing(sqlite3.connect(tmp_path / "locked")) as locking_connection:
        locking_connection.execute("BEGIN EXCLUSIVE")
        assert is_retried(create_query("locked", "CREATE TABLE t (a)"))
    assert not is_retried(create_query("locked", "SELECT * FROM absent"))
    assert not is_retried(create_query("damaged", "CREATE TABLE t (a)"))
    assert not is_retried(create_query("no/such/directory", "SELECT 1"))
