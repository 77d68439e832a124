"""Create MLflow's database and bucket, and start its server with password authentication.

The local stack, Compose and Kubernetes all run `python -m infra.tracking_server HOST PORT`. It
requires SWEEP_STUDY_DB, SWEEP_STORE, MLFLOW_TRACKING_PASSWORD and credentials for S3.
"""

import hashlib
import os
import sys

import sqlalchemy

from sweep import environment
from sweep.storage import postgres
from sweep.storage.backends import S3Store
from sweep.storage.retry import call_with_retry


def prepare_database() -> str:
    """Create the database `mlflow` on the study server if it does not exist, and return its URL.

    MLflow and Optuna need separate databases, because their migration tables have the same name.
    """
    study_url = environment.get_study_url()
    with call_with_retry("PostgreSQL", lambda: postgres.connect(study_url)) as connection:
        query = "SELECT 1 FROM pg_database WHERE datname = 'mlflow'"
        if not postgres.query_scalar(connection, query):
            connection.execute("CREATE DATABASE mlflow")
    mlflow_url = sqlalchemy.make_url(study_url).set(database="mlflow")
    return mlflow_url.render_as_string(hide_password=False)


def prepare_bucket() -> str:
    """Create the store's bucket if it does not exist, and return the store's URL.

    If the bucket exists, no permission outside the store's prefix is required.
    """
    store = S3Store(environment.resolve_store_url())
    client, region = store.client, store.client.meta.region_name

    def create_if_absent() -> None:
        try:
            client.list_objects_v2(Bucket=store.bucket, Prefix=store.prefix, MaxKeys=1)
        except client.exceptions.NoSuchBucket:
            # S3 requires a LocationConstraint, except in its default region, where it rejects one.
            is_default_region = region in ("us-east-1", "aws-global")
            location = {"CreateBucketConfiguration": {"LocationConstraint": region}}
            client.create_bucket(Bucket=store.bucket, **({} if is_default_region else location))

    call_with_retry("S3", create_if_absent)
    store.write("writable", b"")  # retried until the server accepts writes
    return store.url


def main(host: str, port: str) -> None:
    environment.configure_libraries()
    database_url, password = prepare_database(), os.environ["MLFLOW_TRACKING_PASSWORD"]
    # Without a password, MLflow's artifact viewer would give unauthenticated access to the objects.
    config_path = environment.get_sweep_home() / "stack" / "mlflow-auth.ini"
    config_path.parent.mkdir(0o700, parents=True, exist_ok=True)
    config_path.write_text(
        f"[mlflow]\ndefault_permission = READ\ndatabase_uri = {database_url.replace('%', '%%')}\n"
        "admin_username = admin\nauth_cache_ttl_seconds = 300\n"
    )
    os.environ.pop("MLFLOW_TRACKING_URI", None)
    os.environ.update(
        MLFLOW_BACKEND_STORE_URI=database_url,
        MLFLOW_AUTH_CONFIG_PATH=str(config_path),
        MLFLOW_AUTH_ADMIN_PASSWORD=password,
        MLFLOW_FLASK_SERVER_SECRET_KEY=hashlib.sha256(f"sessions {password}".encode()).hexdigest(),
        MLFLOW_SERVER_ENABLE_JOB_EXECUTION="false",
    )
    options = ["--host", host, "--port", port, "--workers", "1", "--app-name", "basic-auth"]
    options += ["--no-serve-artifacts", "--default-artifact-root", f"{prepare_bucket()}/mlflow"]
    os.execv(sys.executable, [sys.executable, "-m", "mlflow", "server", *options])


if __name__ == "__main__":
    main(*sys.argv[1:])
