"""A team's MLflow server with passwords, and nginx in front of it, both on loopback."""

import contextlib
import os
from pathlib import Path

from infra.services import NON_ROOT_PREFIX
from sweep.reporting.ui_servers import is_responding
from tests.helpers.harness import User, find_free_port, find_installed, skip_unless

PASSWORD = "a-long-test-password"


def get_login_env_vars(port, user_name):
    return {
        "MLFLOW_TRACKING_URI": f"http://127.0.0.1:{port}",
        "MLFLOW_TRACKING_USERNAME": user_name,
        "MLFLOW_TRACKING_PASSWORD": PASSWORD,
    }


def create_auth_client():
    from mlflow.server.auth.client import AuthServiceClient  # It imports the whole server.

    return AuthServiceClient(os.environ["MLFLOW_TRACKING_URI"])


@contextlib.contextmanager
def run_mlflow_server(directory, executable="mlflow", *, requires_login=True):
    """Yield the port of a server that proxies artifacts, as MLflow does by default."""
    operator, port = User(directory), find_free_port()
    if os.sep in executable:  # MLflow 2 starts its environment's gunicorn.
        operator.executable_path = f"{Path(executable).parent}:{operator.executable_path}"
    (directory / "auth.ini").write_text(
        f"[mlflow]\ndefault_permission = READ\ndatabase_uri = sqlite:///{directory}/auth.db\n"
        "admin_username = admin\nauth_cache_ttl_seconds = 300\n"
    )
    operator.env_vars |= {
        "MLFLOW_AUTH_CONFIG_PATH": str(directory / "auth.ini"),
        "MLFLOW_AUTH_ADMIN_PASSWORD": PASSWORD,
        "MLFLOW_FLASK_SERVER_SECRET_KEY": PASSWORD,
        "MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false",
        "PATH": operator.executable_path,
    }
    options = ["--port", port, "--workers", 1, "--backend-store-uri", "sqlite:///mlflow.db"]
    options += ["--app-name", "basic-auth"] if requires_login else []
    with contextlib.closing(operator):
        server = operator.start("env", executable, "server", *options)
        server.wait_for(lambda: is_responding(f"http://127.0.0.1:{port}/health"))
        yield port


@contextlib.contextmanager
def run_nginx(directory, upstream_port, max_body_size="1m"):
    """Yield the port of a reverse proxy. `max_body_size` defaults to nginx's own default."""
    nginx = skip_unless(find_installed("nginx"), "nginx (`make servers`)")
    operator, port = User(directory), find_free_port()
    kinds = ("client_body", "proxy", "fastcgi", "uwsgi", "scgi")
    temporary_paths = "".join(f"{kind}_temp_path {kind};" for kind in kinds)
    (directory / "nginx.conf").write_text(
        "daemon off; master_process off; pid nginx.pid; events {}"
        f"http {{ access_log off; client_max_body_size {max_body_size}; {temporary_paths}"
        f"server {{ listen 127.0.0.1:{port};"
        f"location / {{ proxy_pass http://127.0.0.1:{upstream_port}; }} }} }}"
    )
    options = ("-p", directory, "-c", "nginx.conf", "-e", "stderr")
    with contextlib.closing(operator):
        server = operator.start("env", *NON_ROOT_PREFIX, nginx, *options)
        server.wait_for(lambda: is_responding(f"http://127.0.0.1:{port}/health"))
        yield port
