"""Environment variables: where state is stored, and how Ray, MLflow and boto3 are configured."""

import contextlib
import os
import re
from pathlib import Path
from urllib.parse import quote, unquote

from ipd.runtime import get_home_directory, resolve_directory

NO_TELEMETRY_ENV_VARS = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_USAGE_STATS_REPORT_URL": "disabled://",
    "RAY_GRAFANA_HOST": "DISABLED",
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "MLFLOW_MODEL_CATALOG_URI": "",
    "ORT_DISABLE_TELEMETRY": "1",
}
SINGLE_HOST_ENV_VARS = {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}
"""Makes Ray use 127.0.0.1, and not find its IP address by connecting to a public DNS server."""
_MLFLOW_CLIENT_ENV_VARS = {
    # `call_with_retry` does the retrying, because only its callers know what is idempotent.
    "MLFLOW_HTTP_REQUEST_MAX_RETRIES": "0",
    "MLFLOW_LOGGING_LEVEL": "CRITICAL",
    "MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT": "1",
    "MLFLOW_DISABLE_AGENT_HINT": "1",
    "MLFLOW_ENABLE_ARTIFACTS_PROGRESS_BAR": "false",
}
_S3_ENDPOINT_VARIABLES = ("AWS_ENDPOINT_URL", "AWS_ENDPOINT_URL_S3", "MLFLOW_S3_ENDPOINT_URL")
_S3_CHECKSUM_VARIABLES = ("AWS_REQUEST_CHECKSUM_CALCULATION", "AWS_RESPONSE_CHECKSUM_VALIDATION")
_LOOPBACK_HOSTS = ("127.0.0.1", "localhost")
_SQLITE_URL_PREFIX = "sqlite:///"


def _get_profile_endpoint() -> str | None:
    """Return the S3 endpoint that the current profile in the AWS config file sets, if any."""
    with contextlib.suppress(Exception):  # boto3 reports an invalid file when it is used.
        path = Path(os.environ.get("AWS_CONFIG_FILE") or "~/.aws/config").expanduser()
        if b"endpoint_url" in path.read_bytes():  # botocore is slow to import.
            from botocore.configprovider import ConfiguredEndpointProvider
            from botocore.session import Session

            session = Session()
            config, profile = session.full_config, session.get_scoped_config()
            return ConfiguredEndpointProvider(config, profile, "s3").provide()
    return None


def configure_aws() -> None:
    """Configure boto3. Call before importing it, which fixes its credential cache directory."""
    if user_home := os.environ.get("SWEEP_USER_HOME"):  # See `create_ray_head_env_vars`.
        os.environ["HOME"] = user_home
    endpoints = filter(
        None, [*map(os.environ.get, _S3_ENDPOINT_VARIABLES), _get_profile_endpoint()]
    )
    if any(".amazonaws.com" not in endpoint for endpoint in endpoints):
        # Many S3-compatible servers reject the checksums that boto3 adds by default.
        for name in _S3_CHECKSUM_VARIABLES:
            os.environ.setdefault(name, "when_required")


def configure_libraries() -> None:
    """Configure Ray, MLflow and boto3. Call before importing them, in every process."""
    configure_aws()
    for name, value in (NO_TELEMETRY_ENV_VARS | _MLFLOW_CLIENT_ENV_VARS).items():
        os.environ.setdefault(name, value)
    address = get_ray_address()
    if address is None or any(host in address for host in _LOOPBACK_HOSTS):
        os.environ.update(SINGLE_HOST_ENV_VARS)


def create_ray_head_env_vars(home_directory: Path) -> dict[str, str]:
    """Create a HOME directory for a local Ray cluster's processes, and return their environment.

    Ray queries cloud metadata endpoints unless its HOME contains a bootstrap file. `configure_aws`
    restores the user's HOME in workers and submitted jobs.
    """
    home_directory.mkdir(parents=True, exist_ok=True)
    (home_directory / "ray_bootstrap_config.yaml").write_text("{}")
    home_env_vars = {
        "SWEEP_HOME": str(get_sweep_home()),
        "SWEEP_USER_HOME": str(Path.home()),
        "HOME": str(home_directory),
    }
    return {**os.environ, **NO_TELEMETRY_ENV_VARS, **SINGLE_HOST_ENV_VARS, **home_env_vars}


def get_ray_address() -> str | None:
    """Return the address of the user's cluster, or None if the sweep should start a local one."""
    address = os.environ.get("RAY_ADDRESS")
    return None if address in (None, "", "local") else address


def get_sweep_home() -> Path:
    """Return the directory of the default databases, store, reports and caches."""
    return get_home_directory()


def to_sqlite_url(path: Path) -> str:
    """Return the URL of a SQLite file, escaping only the characters that are URL syntax."""
    return _SQLITE_URL_PREFIX + re.sub(r"[%?#;\n\r\t]", lambda match: quote(match[0]), str(path))


def parse_sqlite_path(url: str) -> Path | None:
    """Return the path in a SQLite URL, or None for any other URL."""
    if not url.startswith(_SQLITE_URL_PREFIX):
        return None
    return Path(unquote(url.removeprefix(_SQLITE_URL_PREFIX).partition("?")[0]))


def select_postgresql_driver(url: str) -> str:
    """Make a PostgreSQL URL name psycopg, which is installed. Other URLs are unchanged."""
    return re.sub(r"^postgres(ql)?(\+psycopg2)?://", "postgresql+psycopg://", url)


def get_study_url() -> str:
    """Return the SQLAlchemy URL of the study database."""
    url = os.environ.get("SWEEP_STUDY_DB") or to_sqlite_url(get_sweep_home() / "studies.db")
    return select_postgresql_driver(url)


def get_tracking_uri() -> str:
    """Return MLFLOW_TRACKING_URI, which defaults to a SQLite file in the home directory."""
    return os.environ.get("MLFLOW_TRACKING_URI") or to_sqlite_url(get_sweep_home() / "mlflow.db")


def get_tracking_env_vars() -> dict[str, str]:
    """Return MLFLOW_TRACKING_URI and the related variables, which may include credentials."""
    env_vars = {k: v for k, v in os.environ.items() if k.startswith("MLFLOW_TRACKING_")}
    return env_vars | {"MLFLOW_TRACKING_URI": get_tracking_uri()}


def resolve_store_url(spec_store: str | None = None) -> str:
    """Return the spec's `store`, SWEEP_STORE or the default, as a URL or an absolute path."""
    url = spec_store or os.environ.get("SWEEP_STORE") or str(get_sweep_home() / "store")
    return url.rstrip("/") if "://" in url else str(resolve_directory(url, "The store"))
