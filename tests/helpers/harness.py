"""Helpers that run the real commands against real servers and read what they recorded."""

import contextlib
import functools
import json
import os
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import time
import urllib.error
import urllib.request
import uuid
from collections import Counter
from pathlib import Path
from unittest import mock

import numpy as np
import psutil
import pytest
import yaml
from typer.testing import CliRunner

from infra.services import find_executable
from infra.stack import LocalStack
from ipd.errors import InputError
from sweep.cli import app
from sweep.reporting.ui_servers import is_responding
from sweep.storage.backends import open_store
from sweep.study.reader import StoredSweep
from sweep.study.storage import StudyStorage
from sweep.tracking.client import connect_to_mlflow

MLFLOW_STATUSES = {
    "paused": "SCHEDULED",
    "complete": "FINISHED",
    "pruned": "KILLED",
    "failed": "FAILED",
    "stopped": "KILLED",
}
ROOT = Path(__file__).parents[2]
FUNCTIONS_FILE = Path(__file__).with_name("functions.py")
_EXCLUDED_ENV_PREFIXES = (
    "SWEEP_STORE",
    "SWEEP_STUDY_DB",
    "SWEEP_HOME",
    "MLFLOW_TRACKING",
    "RAY_ADDRESS",
    "RAY_AUTH",
    "AWS_",
    "CONDA_PREFIX",
    "VIRTUAL_ENV",
)


def skip_unless(value, requirement):
    """Return `value`, or skip the test if it is false. With IPD_TEST_ALL set, fail instead."""
    if not value:
        abort = pytest.fail if os.environ.get("IPD_TEST_ALL") else pytest.skip
        abort(f"{requirement} is not available")
    return value


def find_installed(name):
    """Return the path of the executable `name`, or None if it is not installed."""
    with contextlib.suppress(InputError):
        return find_executable(name, name)


def wait_until(condition, timeout_s=180):
    """Poll `condition` and return its first true value."""
    deadline = time.monotonic() + timeout_s
    while not (value := condition()):
        assert time.monotonic() < deadline, f"timed out after {timeout_s} s"
        time.sleep(0.1)
    return value


def is_alive(process):
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def create_isolated_env(env_vars):
    """Return this process's environment plus `env_vars`, without the developer's server URLs."""
    inherited = {
        name: value
        for name, value in os.environ.items()
        if not name.startswith(_EXCLUDED_ENV_PREFIXES)
    }
    return inherited | {"AWS_EC2_METADATA_DISABLED": "true", "PYTHONPATH": str(ROOT), **env_vars}


@contextlib.contextmanager
def run_stack(home, services, cpus=2, **env_vars):
    """Start `services` on free ports, yield the stack, and stop it."""
    if "s3" in services:
        skip_unless(
            find_installed("weed") and find_installed("postgres"),
            "SeaweedFS with PostgreSQL (`make servers`)",
        )
    stack = LocalStack(home, use_default_ports=False)
    # A fixed CPU count gives the same trial concurrency on every machine.
    env = create_isolated_env({"RAY_OVERRIDE_RESOURCES": json.dumps({"CPU": cpus}), **env_vars})
    with mock.patch.dict(os.environ, env, clear=True):
        stack.start_services(services)
    try:
        yield stack
    finally:
        stack.stop_services()


def copy_rooms(directory, count):
    """Create a benchmark of the first `count` bundled rooms in `directory`."""
    directory.mkdir()
    for file in sorted((ROOT / "ipd/data/rooms").iterdir())[: 2 * count]:
        shutil.copy(file, directory)
    return directory


def find_free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


@contextlib.contextmanager
def serve_model(user, model_uri):
    """Run `mlflow models serve` as the manual describes it, and yield its port."""
    port = find_free_port()
    tracking_uri = f"MLFLOW_TRACKING_URI=sqlite:///{user.directory}/home/mlflow.db"
    options = ("-m", model_uri, "--env-manager=local", "-p", port)
    command = ("mlflow", "models", "serve", *options)
    server = user.start("env", tracking_uri, f"PATH={user.executable_path}", *command)
    try:
        server.wait_for(lambda: is_responding(f"http://127.0.0.1:{port}/ping"))
        yield port
    finally:
        server.stop()


def request_prediction(port, inputs, read=np.array):
    """Return the served model's albedo for `inputs`, or the HTTP status of its error."""
    body, headers = json.dumps({"inputs": inputs}).encode(), {"Content-Type": "application/json"}
    request = urllib.request.Request(f"http://127.0.0.1:{port}/invocations", body, headers)
    try:
        with urllib.request.urlopen(request) as response:
            return read(json.load(response)["predictions"]["albedo"])
    except urllib.error.HTTPError as error:
        return error.code


def _restore_sigint():
    """Restore SIGINT, which is ignored if a shell started the tests in the background."""
    signal.signal(signal.SIGINT, signal.SIG_DFL)


class Job:
    """A subprocess whose output is written to files."""

    def __init__(self, command, env_vars, directory):
        self.stdout_path = directory / f"{uuid.uuid4().hex}.out"
        self.stderr_path = self.stdout_path.with_suffix(".err")
        with self.stdout_path.open("w") as stdout, self.stderr_path.open("w") as stderr:
            self.process = subprocess.Popen(
                list(map(str, command)),
                preexec_fn=_restore_sigint,
                env=create_isolated_env(env_vars),
                cwd=directory,
                stdout=stdout,
                stderr=stderr,
            )

    @property
    def log(self):
        return self.stderr_path.read_text() + self.stdout_path.read_text()

    @property
    def json(self):
        return json.loads(self.stdout_path.read_text())

    def wait_for(self, condition):
        """Wait until `condition` returns a true value or, if it is a string, is in the log."""

        def check_condition():
            is_running = self.process.poll() is None
            value = condition in self.log if isinstance(condition, str) else condition()
            assert value or is_running, self.log
            return value

        return wait_until(check_condition)

    def wait_for_exit(self, status=0):
        assert self.process.wait(500) == status, self.log
        return self

    def kill(self):
        self.process.kill()
        self.process.wait()

    def stop(self):
        """Terminate the process and all its descendants."""
        if self.process.poll() is not None:
            return
        descendants = psutil.Process(self.process.pid).children(recursive=True)
        self.process.terminate()
        with contextlib.suppress(subprocess.TimeoutExpired):
            self.process.wait(10)
        self.kill()
        for process in descendants:
            with contextlib.suppress(psutil.Error):
                process.kill()


@functools.cache
def _create_template_home():
    """Create a home with empty databases. Copying it is seconds faster than creating tables."""
    directory = tempfile.TemporaryDirectory()
    env = create_isolated_env({"SWEEP_HOME": directory.name})
    with mock.patch.dict(os.environ, env, clear=True):
        StudyStorage()
        connect_to_mlflow()
    return directory


class User:
    """A user's shell: a working directory, a SWEEP_HOME, and optionally a stack's variables."""

    def __init__(self, directory, stack=None):
        directory.mkdir(parents=True, exist_ok=True)
        self.directory, self.jobs = directory, []
        self.executable_path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
        stack_env_vars = stack.get_env_vars() if stack else {}
        self.env_vars = stack_env_vars | {"SWEEP_HOME": str(directory / "home")}

    def start(self, program, *arguments):
        """Start `program`, from this virtual environment if it is installed there."""
        path = Path(sys.executable).with_name(program)
        job = Job([path if path.exists() else program, *arguments], self.env_vars, self.directory)
        self.jobs.append(job)
        return job

    def start_sweep(self, *arguments):
        """Start the `sweep` command in a subprocess."""
        home = self.directory / "home"
        is_first_run = arguments[0] == "run" and "--dry-run" not in arguments and not home.exists()
        is_local = self.env_vars.keys().isdisjoint({"MLFLOW_TRACKING_URI", "SWEEP_STUDY_DB"})
        if is_first_run and is_local and self.env_vars["SWEEP_HOME"] == str(home):
            shutil.copytree(_create_template_home().name, home)
        return self.start("sweep", *arguments)

    def run_cli(self, *arguments, status=0, input_text=""):
        """Run a `sweep` command that needs no Ray in this process, and return its output."""
        with self.activate_env(), contextlib.chdir(self.directory):
            result = CliRunner().invoke(app, list(map(str, arguments)), input=input_text)
        if isinstance(result.exception, InputError):
            assert status == 2, result.exception
            return f"{result.output}{result.exception}"
        assert isinstance(result.exception, SystemExit | None), result.exception
        assert result.exit_code == status, result.output
        return result.output

    def write_spec(self, function, **settings):
        """Write a spec whose stage `f` runs a function of functions.py; return (path, name)."""
        name = f"{function}-{uuid.uuid4().hex[:6]}"
        stage = {
            "function": f"{FUNCTIONS_FILE}:{function}",
            "minimize": "loss",
            "tag": name,
            "x": {"uniform": [0, 1]},
        }
        path = self.directory / f"{name}.yaml"
        path.write_text(yaml.safe_dump({"name": name, "custom": {"f": stage | settings}}))
        return path, name

    @contextlib.contextmanager
    def activate_env(self):
        """Give this process the user's environment variables."""
        with mock.patch.dict(os.environ, create_isolated_env(self.env_vars), clear=True):
            open_store.cache_clear()
            yield

    def read_marks(self, name, kind="did"):
        """Return the markers that functions.py wrote to the store, as tuples of integers."""
        store_url = self.env_vars.get("SWEEP_STORE") or f"{self.env_vars['SWEEP_HOME']}/store"
        with self.activate_env():
            keys = open_store(store_url).list_sizes(f"marks/{name}/{kind}")
        return [tuple(map(int, key.split("/")[3:-1])) for key in keys]

    def list_runs(self, name):
        """Return the MLflow runs of the trials of sweep `name`."""
        with self.activate_env():
            client = connect_to_mlflow()
            runs = client.search_runs([client.get_experiment_by_name(name).experiment_id])
            return [run for run in runs if run.data.tags["stage"] != "report"]

    def audit_sweep(self, name):
        """Assert that each trial has ended and has one MLflow run with its state and curve."""
        runs = self.list_runs(name)
        run_counts = Counter(run.data.tags["sweep.key"] for run in runs)
        runs_by_key = {run.data.tags["sweep.key"]: run for run in runs}
        with self.activate_env():
            sweep, client = StoredSweep.open(name), connect_to_mlflow()
            trials = {
                search.get_trial_prefix(record): (search, record)
                for search in sweep.searches.values()
                for record in search.records
            }
            assert run_counts == dict.fromkeys(trials, 1)
            for key, (search, record) in trials.items():
                run, metric = runs_by_key[key], search.objective_spec.primary_metric
                status = MLFLOW_STATUSES[record.state]
                assert (run.info.status, run.data.tags["outcome"]) == (status, record.state)
                history = client.get_metric_history(run.info.run_id, metric)
                assert sorted(f"{point.step} {point.value}" for point in history) == sorted(
                    f"{report.step} {report.metrics[metric]}"
                    for report in record.reports
                    if metric in report.metrics
                )
            return sweep

    def close(self):
        for job in self.jobs:
            job.stop()
