"""PostgreSQL as a cloud provider hosts it: TLS only, and optionally behind a pooler."""

import contextlib
import os
import socket
import subprocess
import threading
import time

import pytest
import sqlalchemy

from infra.services import NON_ROOT_PREFIX, write_certificate
from infra.tracking_server import prepare_database
from ipd.errors import InputError
from sweep.errors import ServiceUnavailableError, SweepFailed
from sweep.storage import postgres
from sweep.storage.retry import call_with_retry
from sweep.study.storage import StudyStorage
from tests.helpers.cloud import require_tls
from tests.helpers.harness import find_free_port, find_installed, run_stack, skip_unless, wait_until


@pytest.fixture(scope="module")
def postgres_env_vars(tmp_path_factory):
    skip_unless(find_installed("postgres"), "PostgreSQL (`make servers`)")
    with run_stack(tmp_path_factory.mktemp("postgres"), ["postgres"]) as stack:
        yield require_tls(stack)


@pytest.fixture
def url(postgres_env_vars, home, monkeypatch):
    for name, value in postgres_env_vars.items():
        monkeypatch.setenv(name, value)
    return postgres_env_vars["SWEEP_STUDY_DB"]


def test_studies_and_locks_use_every_option_in_the_url(url, monkeypatch):
    with postgres.connect(url) as admin:
        admin.execute("CREATE SCHEMA team")
        query = "options=-c+search_path%3Dteam+-c+application_name%3Dtuner&connect_timeout=3"
        monkeypatch.setenv("SWEEP_STUDY_DB", f"{url}&{query}")
        storage = StudyStorage()
        storage.check_writes()
        assert postgres.query_scalar(admin, "SELECT count(*) FROM team.studies") == 0
        with storage.create_sweep_lock("s").hold():
            assert storage.is_running("s")
            holders = admin.execute(
                "SELECT application_name, ssl FROM pg_locks JOIN pg_stat_activity USING (pid) "
                "JOIN pg_stat_ssl USING (pid) WHERE locktype = 'advisory'"
            )
            assert set(holders) == {("tuner", True)}


def test_mlflow_database_is_created_once_and_uses_the_same_url_options(url):
    mlflow_url = prepare_database()
    assert prepare_database() == mlflow_url
    with postgres.connect(mlflow_url) as connection:
        assert connection.info.dbname == "mlflow"
        assert connection.info.get_parameters()["sslmode"] == "verify-full"


def test_wrong_certificate_is_a_permanent_error(url, tmp_path, monkeypatch):
    monkeypatch.setenv("SWEEP_PATIENCE_S", "0")
    write_certificate(tmp_path)
    wrong_certificate_url = f"{url.partition('sslrootcert')[0]}sslrootcert={tmp_path}/cert.pem"
    with pytest.raises(SweepFailed, match="certificate verify failed") as failure:
        call_with_retry("the study database", lambda: postgres.connect(wrong_certificate_url))
    assert not isinstance(failure.value, ServiceUnavailableError)


def test_write_waits_while_read_only_and_then_uses_a_new_connection(url, monkeypatch):
    monkeypatch.setenv("SWEEP_PATIENCE_S", "20")
    storage = StudyStorage()
    with postgres.connect(url) as admin:
        # The setting applies for the life of a connection, as a connection to a replica would.
        admin.execute("ALTER ROLE sweep SET default_transaction_read_only = on")
        storage.optuna.engine.dispose()
        recovery = threading.Timer(1, admin.execute, ["ALTER ROLE sweep RESET ALL"])
        start_time = time.monotonic()
        recovery.start()
        storage.check_writes()
        recovery.join()
    assert 1 < time.monotonic() - start_time < 10


def test_connections_time_out_within_30_seconds_of_silence(url):
    pooled_connection = StudyStorage().optuna.engine.raw_connection()
    with postgres.connect(url) as lock_connection, contextlib.closing(pooled_connection):
        for connection in (lock_connection, pooled_connection.driver_connection):
            with socket.socket(fileno=os.dup(connection.fileno())) as tcp_socket:
                assert tcp_socket.getsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT) == 30_000
                assert tcp_socket.getsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPIDLE) < 30


@contextlib.contextmanager
def run_pooler(url, mode, directory):
    pgbouncer = skip_unless(find_installed("pgbouncer"), "PgBouncer")
    port, parsed_url = find_free_port(), sqlalchemy.make_url(url)
    (directory / "users").write_text(f'"sweep" "{os.environ["PGPASSWORD"]}"')
    (directory / "config").write_text(
        f"[databases]\npostgres = host=127.0.0.1 port={parsed_url.port}\n[pgbouncer]\n"
        f"listen_addr = 127.0.0.1\nlisten_port = {port}\nunix_socket_dir =\npool_mode = {mode}\n"
        "auth_type = scram-sha-256\nauth_file = users\nserver_tls_sslmode = require\n"
    )
    with (directory / "log").open("w") as log:
        process = subprocess.Popen(
            [*NON_ROOT_PREFIX, pgbouncer, "config"], cwd=directory, stderr=log
        )
    try:
        wait_until(lambda: "process up" in (directory / "log").read_text(), 20)
        yield f"postgresql://sweep@127.0.0.1:{port}/postgres"
    finally:
        process.kill()
        process.wait()


@pytest.mark.long
def test_pooler_is_accepted_in_session_mode_and_rejected_in_transaction_mode(
    url, tmp_path, monkeypatch
):
    with run_pooler(url, "session", tmp_path) as pooler_url:
        monkeypatch.setenv("SWEEP_STUDY_DB", pooler_url)
        storage = StudyStorage()
        with storage.create_sweep_lock("s").hold():
            assert storage.is_running("s")
        wait_until(lambda: not storage.is_running("s"), 5)
    with run_pooler(url, "transaction", tmp_path) as pooler_url:
        monkeypatch.setenv("SWEEP_STUDY_DB", pooler_url)
        with pytest.raises(InputError, match="pooler in transaction mode"):
            StudyStorage()
