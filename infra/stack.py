"""Run PostgreSQL, S3, MLflow and Ray on one machine, without Docker."""

import contextlib
import json
import os
import random
import secrets
import shlex
import signal
import subprocess
import sys
import time
from collections.abc import Collection, Iterable
from pathlib import Path
from typing import Annotated, Any

import psutil
import typer

from infra.services import DEFAULT_PORTS, HOST, SECRET_NAMES, SERVICES
from ipd.errors import InputError
from ipd.files import write_atomically
from ipd.runtime import require_posix
from sweep import environment
from sweep.errors import SweepFailed
from sweep.execution.processes import is_port_in_use, kill_session

START_TIMEOUT_S = 180
STOP_TIMEOUT_S = 3
POSTGRES_STOP_TIMEOUT_S = 30
FALLBACK_PORTS = range(20_000, 32_768)
"""Below the ephemeral range, from which any connection could take a port before a server starts."""


def _choose_ports(use_default_ports: bool) -> dict[str, int]:
    free_ports = (
        port for port in random.sample(FALLBACK_PORTS, 100) if not is_port_in_use(HOST, port)
    )
    return {
        name: port if use_default_ports and not is_port_in_use(HOST, port) else next(free_ports)
        for name, port in DEFAULT_PORTS.items()
    }


class LocalStack:
    """The servers of one sweep home.

    Their data, secrets and logs are in `home/stack`, which only its owner can access.
    """

    def __init__(self, home: Path, *, use_default_ports: bool = True) -> None:
        self.home, self.directory = home, home / "stack"
        self.directory.mkdir(0o700, parents=True, exist_ok=True)
        self.state_path = self.directory / "state.json"
        self.state: dict[str, Any]
        if self.state_path.exists():
            self.state = json.loads(self.state_path.read_text())
        else:
            self.state = {
                "version": 1,
                "ports": _choose_ports(use_default_ports),
                "secrets": {name: secrets.token_hex(20) for name in SECRET_NAMES},
                "processes": {},
            }
            self._save_state()
        self.ports, self.secrets = self.state["ports"], self.state["secrets"]

    def _save_state(self) -> None:
        write_atomically(self.state_path, json.dumps(self.state).encode())

    def get_process(self, name: str) -> psutil.Process | None:
        """Return the process of the service `name`, or None if it is not running."""
        pid, create_time = self.state["processes"].get(name, (None, None))
        with contextlib.suppress(psutil.Error):
            process = psutil.Process(pid)
            if (
                pid
                and abs(process.create_time() - create_time) < 2  # the pid may have been reused
                and process.status() != psutil.STATUS_ZOMBIE
            ):
                return process
        return None

    def get_env_vars(self, names: Iterable[str] | None = None) -> dict[str, str]:
        """Return a client's environment variables for `names`; by default, the started services."""
        endpoints = {name: f"{HOST}:{port}" for name, port in self.ports.items()}
        postgres_login = f"sweep:{self.secrets['postgres']}"
        env_vars_by_service = {
            "postgres": {
                "SWEEP_STUDY_DB": f"postgresql://{postgres_login}@{endpoints['postgres']}/postgres"
            },
            "s3": {
                "SWEEP_STORE": "s3://sweep",
                "AWS_ENDPOINT_URL": f"http://{endpoints['s3']}",
                "AWS_ACCESS_KEY_ID": self.secrets["s3_key"],
                "AWS_SECRET_ACCESS_KEY": self.secrets["s3_secret"],
                "AWS_DEFAULT_REGION": "us-east-1",
                "AWS_EC2_METADATA_DISABLED": "true",
            },
            "mlflow": {
                "MLFLOW_TRACKING_URI": f"http://{endpoints['mlflow']}",
                "MLFLOW_TRACKING_USERNAME": "admin",
                "MLFLOW_TRACKING_PASSWORD": self.secrets["mlflow"],
            },
            "ray": {
                "RAY_ADDRESS": endpoints["ray"],
                "RAY_API_SERVER_ADDRESS": f"http://{endpoints['dashboard']}",
                "RAY_AUTH_MODE": "token",
                "RAY_AUTH_TOKEN": self.secrets["ray"],
                **environment.SINGLE_HOST_ENV_VARS,
            },
        }
        env_vars = {"SWEEP_HOME": str(self.home), **environment.NO_TELEMETRY_ENV_VARS}
        for name in self.state["processes"] if names is None else names:
            env_vars |= env_vars_by_service[name]
        return env_vars

    def start_services(self, names: Collection[str] = SERVICES) -> None:
        """Start those of `names` that are not running, and wait until they are ready.

        "mlflow" also starts "postgres" and "s3". After an error, the new processes are stopped.

        Raises:
            InputError: A name is unknown, an executable is missing or a port is in use.
            SweepFailed: A service exited, or was not ready within START_TIMEOUT_S.
        """
        required = set(names) | ({"postgres", "s3"} if "mlflow" in names else set())
        if unknown := required - SERVICES.keys():
            raise InputError(
                f"unknown service {unknown.pop()}; expected one of {', '.join(SERVICES)}"
            )
        pending = [name for name in SERVICES if name in required and not self.get_process(name)]
        env_vars = self.get_env_vars(required | self.state["processes"].keys())
        try:
            for name in pending:
                self._start_service(name, env_vars)
            for name in pending:
                self._wait_until_ready(name)
        except BaseException:
            self.stop_services(pending)
            raise

    def _start_service(self, name: str, env_vars: dict[str, str]) -> None:
        if is_port_in_use(HOST, self.ports[name]):
            raise InputError(
                f"port {self.ports[name]} for {name} is in use. Free it, "
                f"or change it in {self.state_path}."
            )
        service_directory = self.directory / name
        service_directory.mkdir(exist_ok=True)
        command = SERVICES[name](service_directory, self.ports, self.secrets)
        server_env_vars = {**os.environ, "PYTHONUNBUFFERED": "1", **command.env_vars, **env_vars}
        for client_variable in ("RAY_ADDRESS", "RAY_API_SERVER_ADDRESS"):
            server_env_vars.pop(client_variable, None)
        with (self.directory / f"{name}.log").open("wb") as log_file:
            process = subprocess.Popen(
                command.args,
                # Jobs inherit Ray's working directory, and their relative paths are the user's.
                cwd=None if name == "ray" else service_directory,
                env=server_env_vars,
                stdin=subprocess.DEVNULL,
                stdout=log_file,
                stderr=log_file,
                start_new_session=True,
                umask=0o077,  # SeaweedFS creates sockets in the shared temporary directory
            )
        self.state["processes"][name] = (process.pid, psutil.Process(process.pid).create_time())
        self._save_state()

    def _wait_until_ready(self, name: str) -> None:
        deadline = time.monotonic() + START_TIMEOUT_S
        while not self._is_ready(name):
            if not self.get_process(name) or time.monotonic() > deadline:
                raise SweepFailed(f"{name} did not start; see {self.directory / name}.log")
            time.sleep(0.2)

    def _is_ready(self, name: str) -> bool:
        if name == "ray":  # its dashboard listens before it can accept a job
            return "--block" in (self.directory / "ray.log").read_text()
        return is_port_in_use(HOST, self.ports[name])

    def stop_services(self, names: Collection[str] = SERVICES) -> None:
        """Stop the processes that this stack started for `names`. Their data is retained."""
        for name in (name for name in reversed(SERVICES) if name in names):
            if process := self.get_process(name):
                descendants = process.children(recursive=True)
                # SIGINT is PostgreSQL's fast, clean shutdown. SeaweedFS recovers from SIGKILL.
                is_postgres = name == "postgres"
                process.send_signal(signal.SIGINT if is_postgres else signal.SIGTERM)
                timeout_s = POSTGRES_STOP_TIMEOUT_S if is_postgres else STOP_TIMEOUT_S
                psutil.wait_procs([process], timeout_s)
                kill_session(process.pid)
                for descendant in descendants:
                    with contextlib.suppress(psutil.Error):
                        descendant.kill()
            self.state["processes"].pop(name, None)
            self._save_state()


app = typer.Typer(
    help=__doc__, no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False
)
ServiceNames = Annotated[
    list[str] | None, typer.Argument(help="Any of postgres, s3, mlflow and ray. Default: all.")
]


@app.command("up")
def start_stack(services: ServiceNames = None) -> None:
    """Start the services that are not running."""
    stack = LocalStack(environment.get_sweep_home())
    stack.start_services(services or SERVICES)
    for name in stack.state["processes"]:
        print(f"{name:9}{HOST}:{stack.ports[name]}")
    print('To use them from this shell, run: eval "$(python -m infra.stack env)"')


@app.command("env")
def print_env_vars() -> None:
    """Print the URLs and credentials of the services as shell `export` commands."""
    for name, value in LocalStack(environment.get_sweep_home()).get_env_vars().items():
        print(f"export {name}={shlex.quote(value)}")


@app.command("down")
def stop_stack(services: ServiceNames = None) -> None:
    """Stop the services that `up` started. Their data is retained."""
    LocalStack(environment.get_sweep_home()).stop_services(services or SERVICES)


if __name__ == "__main__":
    try:
        require_posix("infra.stack")
        app()
    except (InputError, SweepFailed) as error:
        print(error, file=sys.stderr)
        sys.exit(2 if isinstance(error, InputError) else 1)
