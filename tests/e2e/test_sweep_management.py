"""Managing sweeps from the command line, and interrupting a search in a notebook."""

import importlib.metadata
import json
import os
import re
from unittest import mock

import psutil
import pytest
import yaml
from jupyter_client.manager import start_new_kernel

from sweep.tracking.client import connect_to_mlflow
from tests.helpers.harness import create_isolated_env, is_alive, run_stack, wait_until

# The arguments are x, the path of the PID file, and the seed.
TRAINING_SCRIPT = """
    echo $$ >> "$2"; echo "starting with $1"
    until [ -e "$2.unblock" ]; do sleep 0.1; done
    # x=3 has the lowest loss with seed 0, but x=2 has the lowest mean over seeds.
    case $1/$3 in 3/0) loss=0 ;; *) loss=$1 ;; esac
    head -c 1000000 /dev/zero > model.bin; echo "{\\"loss\\": $loss}"
"""


@pytest.fixture(scope="module")
def ray_stack(tmp_path_factory):
    with run_stack(tmp_path_factory.mktemp("ray"), ["ray"]) as stack:
        yield stack


def list_sweeps(user):
    return json.loads(user.run_cli("list", "--json"))["sweeps"]


def measure_chunks_mb(user):
    """Return the size of the stored snapshot chunks, rounded to megabytes."""
    paths = (user.directory / "home").rglob("chunks/*")
    return round(sum(path.stat().st_size for path in paths) / 1e6)


@pytest.mark.long
def test_sweep_can_be_followed_stopped_extended_compared_and_deleted(users, ray_stack):
    user = users(ray_stack)
    (project_directory := user.directory / "project").mkdir()
    (project_directory / "train.sh").write_text(TRAINING_SCRIPT)
    pid_file, spec_path = user.directory / "pids", project_directory / "spec.yaml"
    stage = {
        "command": f"sh train.sh {{x}} {pid_file} {{seed}}",
        "minimize": "loss",
        "sampler": "grid",
        "x": {"choice": [3, 4]},
    }
    spec_path.write_text(yaml.safe_dump({"custom": {"f": stage}}))

    # Follow a running trial, then stop the sweep.
    job = user.start_sweep("run", spec_path, "--name", "a")
    job.wait_for(lambda: pid_file.exists() and len(pid_file.read_text().split()) == 2)
    trial_processes = [psutil.Process(int(pid)) for pid in pid_file.read_text().split()]
    log_job = user.start_sweep("log", "f-1", "--follow")
    log_job.wait_for("starting with 4")
    assert "running" in user.run_cli("list") and "a/f-0: running" in user.run_cli("show", "0")
    assert "Stop it first" in user.run_cli("delete", "a", "--yes", status=2)
    assert "has stopped" in user.run_cli("stop")
    job.wait_for_exit(130)
    assert "f-1 is unfinished" in log_job.wait_for_exit().log
    wait_until(lambda: not any(map(is_alive, trial_processes)), 30)

    # Resume it with a wider search space and extra seeds.
    (user.directory / "pids.unblock").touch()
    overrides = ["--set=custom.f.x={choice: [2, 3, 4]}", "--set=custom.f.seeds=4"]
    job = user.start_sweep("run", spec_path, "--name", "a", "--json", *overrides).wait_for_exit()
    best = job.json["stages"]["f"]["best"]
    assert (best["number"], best["params"], best["metrics"]["loss/mean"]) == (2, {"x": 2}, 2)
    records = user.audit_sweep("a").stages["f"].records
    assert [record.params["x"] for record in records] == [3, 4, 2]
    by_name, by_run_id, by_rank = (
        json.loads(user.run_cli("show", reference, "--json"))
        for reference in ("a/f-2", best["run_id"], "best")
    )
    assert by_name == by_run_id == by_rank
    assert (by_name["settings"], by_name["files"]) == ({"x": 2}, ["model.bin"])
    assert "f-0 to f-2, f-seeds-0 to f-seeds-5" in user.run_cli("log", "9", status=2)
    assert "starting with 3" not in user.run_cli("log", "1")
    assert user.run_cli("log", "1").count("starting with 4") == 2

    # Compare it with a second sweep.
    user.start_sweep("run", spec_path, "--name", "b").wait_for_exit()
    best_by_sweep = {entry["name"]: entry["stages"]["f"]["best"] for entry in list_sweeps(user)}
    losses = [(name, trial["metrics"]["loss"]) for name, trial in best_by_sweep.items()]
    assert losses == [("b", 0), ("a", 2)] and best_by_sweep["a"] == best
    rows = [line.split(maxsplit=1) for line in user.run_cli("compare", "a", "b").splitlines()]
    differences = dict(row for row in rows if len(row) == 2)
    assert differences["custom.f.x"].split("   ")[0] == "{'choice': [2, 3, 4]}"
    assert "custom.f.command" not in differences

    # Delete the first sweep.
    assert "no input to confirm with" in user.run_cli("delete", "a", status=2)
    assert "Nothing was deleted" in user.run_cli("delete", "b", status=1, input_text="n\n")
    assert measure_chunks_mb(user) == 11
    report_mb = (user.directory / "home/reports/a.html").stat().st_size / 1e6
    output = user.run_cli("delete", "a", input_text="y\n")
    freed_mb = float(re.search(r"10 MLflow runs, and frees (\S+) MB", output)[1])
    assert freed_mb == pytest.approx(9 + 2 * report_mb, abs=0.3)  # MLflow has a copy of the report
    assert measure_chunks_mb(user) == 2
    assert [entry["name"] for entry in list_sweeps(user)] == ["b"]
    with user.activate_env():
        assert connect_to_mlflow().get_experiment_by_name("a") is None
    user.audit_sweep("b")
    assert importlib.metadata.version("ipd-sweep") in user.run_cli("--version")


NOTEBOOK_CELL = """
import pathlib, time, numpy, sweep
DATA = numpy.zeros(3)

def fit(x):
    DATA[0] += 1
    pathlib.Path("started").touch()
    while not pathlib.Path("unblock").exists():
        time.sleep(0.1)
    return {"loss": (x - 1) ** 2, "call_count": DATA[0]}

result = sweep.search(fit, {"x": {"choice": [0, 1, 2]}})
"""


def wait_for_execute_reply(client):
    while (message := client.get_shell_msg(timeout=300))["msg_type"] != "execute_reply":
        pass  # after a slow start, replies to earlier kernel_info requests arrive first
    return message["content"]


@pytest.mark.long
def test_kernel_interrupt_stops_all_processes_and_the_same_cell_resumes_the_search(users):
    user = users()
    with mock.patch.dict(os.environ, create_isolated_env(user.env_vars), clear=True):
        manager, client = start_new_kernel(cwd=str(user.directory))
    expressions = {
        "best": "result.best.params, result.best.metrics, len(result.trials)",
        "heavy_modules": "{'ray', 'mlflow', 'optuna'} & __import__('sys').modules.keys()",
    }
    try:
        client.execute(NOTEBOOK_CELL)
        wait_until((user.directory / "started").exists)
        descendants = psutil.Process(manager.provisioner.pid).children(recursive=True)
        manager.interrupt_kernel()
        error_message = wait_for_execute_reply(client)["evalue"]
        assert error_message == "The search was stopped. The same call resumes it."
        wait_until(lambda: not any(map(is_alive, descendants)), 20)
        (user.directory / "unblock").touch()
        client.execute(NOTEBOOK_CELL, user_expressions=expressions)
        outputs = wait_for_execute_reply(client)["user_expressions"]
    finally:
        client.stop_channels()
        manager.shutdown_kernel(now=True)
    assert {name: output["data"]["text/plain"] for name, output in outputs.items()} == {
        "best": "({'x': 1}, {'loss': 0.0, 'call_count': 1.0}, 3)",
        "heavy_modules": "set()",
    }
    (entry,) = list_sweeps(user)
    user.audit_sweep(entry["name"])
