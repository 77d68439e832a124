"""The MLflow server behind `sweep ui`, and the choice of ports. Servers bind to loopback only."""

import os
import subprocess
import sys
import time
import urllib.request
from urllib.parse import urlsplit

from ipd.errors import InputError
from sweep import environment
from sweep.errors import SweepFailed
from sweep.execution.processes import is_port_in_use, kill_session
from sweep.reporting.mlflow_export import save_views
from sweep.reporting.trial_logs import may_have_unmasked_secrets
from sweep.study.reader import StoredSweep, require_header
from sweep.study.storage import StudyStorage
from sweep.study.trial_lookup import TrialHandle
from sweep.tracking.client import connect_to_mlflow
from sweep.tracking.experiment import MlflowExperiment
from sweep.tracking.stored_secrets import mask_runs

HOST = "127.0.0.1"
DEFAULT_PORTS = range(5000, 5100)
"""The first free port in this range is the default. On macOS, AirPlay occupies 5000."""


def is_responding(url: str) -> bool:
    """Return True if a direct GET request to `url` succeeds within 2 seconds."""
    direct_opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    try:
        with direct_opener.open(url, timeout=2):
            return True
    except OSError:
        return False


def choose_port(
    requested_port: int | None, option: str = "--port", reserved_port: int | None = None
) -> int:
    """Return `requested_port`, or the first free one of `DEFAULT_PORTS` if it is None.

    Raises:
        InputError: If the port, or every default port, is in use or is `reserved_port`. The
            message refers to the command-line `option`.
    """
    for port in [requested_port] if requested_port else DEFAULT_PORTS:
        if port != reserved_port and not is_port_in_use(HOST, port):
            return port
    raise InputError(f"port {port} is in use; choose another with {option}")


def _mask_unmigrated_runs(storage: StudyStorage) -> None:
    """Mask the secrets that a format 1 sweep has in its runs' parameters until it next runs."""
    for name in storage.list_sweep_names():
        header = require_header(storage, name)
        if not may_have_unmasked_secrets(header):
            continue
        if experiment := MlflowExperiment.find(connect_to_mlflow(), name, header.prefix):
            for result in StoredSweep.open(name, storage).searches.values():
                mask_runs(experiment, result)


def _start_mlflow(tracking_uri: str, port: int) -> subprocess.Popen:
    options = ["--host", HOST, "--port", str(port), "--workers", "1"]
    # The URI may contain a password, so it must not appear on the command line.
    env_vars = {
        "MLFLOW_BACKEND_STORE_URI": tracking_uri,
        "MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false",
        "PYTHONWARNINGS": "ignore",
    }
    return subprocess.Popen(
        [sys.executable, "-m", "mlflow", "server", *options, "--uvicorn-opts=--log-level=warning"],
        env=os.environ | env_vars,
        cwd=environment.get_sweep_home(),
        stdout=subprocess.DEVNULL,
        start_new_session=True,
    )


class MlflowUi:
    """MLflow's UI: that of the tracking server, or else that of a server on `port` of this host."""

    def __init__(self, port: int | None, reserved_port: int | None = None) -> None:
        """Raise InputError if a local server is needed and `port` is in use or `reserved_port`."""
        self._tracking_uri = environment.get_tracking_uri()
        self._process: subprocess.Popen | None = None
        if self._tracking_uri.startswith("http"):
            parts = urlsplit(self._tracking_uri.rstrip("/"))
            self.local_port = None
            self._url = parts._replace(netloc=parts.netloc.rpartition("@")[2]).geturl()
        else:
            self.local_port = choose_port(port, reserved_port=reserved_port)
            self._url = f"http://{HOST}:{self.local_port}"

    def start(self, storage: StudyStorage) -> None:
        """Start the local server, if one is needed, without waiting for it."""
        if self.local_port:
            connect_to_mlflow()  # Unlike the server, this creates a missing database atomically.
            _mask_unmigrated_runs(storage)
            self._process = _start_mlflow(self._tracking_uri, self.local_port)

    def close(self) -> None:
        if self._process:
            kill_session(self._process.pid)

    def wait_for_url(self) -> str:
        """Return the UI's base URL once it responds. Raise SweepFailed if its server has exited."""
        while self.local_port and not is_responding(f"{self._url}/health"):
            if self._process and self._process.poll() is not None:
                raise SweepFailed("the MLflow server has exited; see the output of `sweep ui`")
            time.sleep(0.2)
        return self._url

    def save_views(self, sweep: StoredSweep) -> dict[str, str]:
        """Update the sweep's views, and return their URLs by name. The first has the winner."""
        paths, url = save_views(sweep) or {"MLflow": "/"}, self.wait_for_url()
        return {name: url + path for name, path in paths.items()}

    def find_run_url(self, trial: TrialHandle) -> str:
        """Return the URL of the trial's run. Raise InputError if this MLflow has no such run."""
        sweep = trial.sweep
        experiment = MlflowExperiment.find(connect_to_mlflow(), sweep.name, sweep.header.prefix)
        if experiment is None or (run_id := experiment.find_run_id(trial.prefix)) is None:
            raise InputError(f"MLflow at {self._tracking_uri} has no run of {trial.name}")
        return f"{self.wait_for_url()}/{experiment.get_run_url(run_id)}"
