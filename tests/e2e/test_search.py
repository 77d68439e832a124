"""Searches run through the command line, on a real Ray cluster with SQLite."""

import contextlib
import csv
import io
import signal
import sys

import psutil
import pytest
import yaml

import sweep
from tests.helpers.harness import (
    FUNCTIONS_FILE,
    ROOT,
    User,
    is_alive,
    run_stack,
    skip_unless,
    wait_until,
)


@pytest.fixture(scope="module")
def ray_stack(tmp_path_factory):
    with run_stack(tmp_path_factory.mktemp("ray"), ["ray"]) as stack:
        yield stack


@pytest.fixture
def user(users, ray_stack):
    return users(ray_stack)


def run_command(user, *arguments, status=0):
    """Run `sweep` in a subprocess, and return its finished job."""
    return user.start_sweep(*arguments).wait_for_exit(status)


def test_documented_example_pauses_resumes_extends_and_rejects_a_changed_spec(user):
    run_example = ("run", ROOT / "examples" / "descent.yaml", "--name")
    summary = run_command(user, *run_example, "d", "--json").json["stages"]["descent"]
    assert summary["trials"]["paused"] > 0 and sum(summary["trials"].values()) == 20
    assert summary["best"]["metrics"]["loss"] < 0.05
    complete_end_times = {
        run.info.run_id: run.info.end_time
        for run in user.list_runs("d")
        if run.data.tags["outcome"] == "complete"
    }
    assert summary["best"]["run_id"] in complete_end_times

    run_command(user, *run_example, "d", "--set", "custom.descent.trials=24")
    records = user.audit_sweep("d").stages["descent"].records
    assert len({tuple(record.settings.values()) for record in records}) == 24
    end_times = {run.info.run_id: run.info.end_time for run in user.list_runs("d")}
    assert complete_end_times.items() <= end_times.items()

    job = run_command(user, *run_example, "d", "--set", "custom.descent.momentum=0.5", status=2)
    assert "descent.momentum: {'uniform': [0, 0.95]} -> 0.5" in job.log

    overrides = ("--set", "learn_from=d", "--set", "custom.descent.trials=2")
    run_command(user, *run_example, "e", *overrides)
    with user.activate_env():
        source_trials, new_trials = sweep.trials("d"), sweep.trials("e")
    best = source_trials[source_trials.state == "complete"].sort_values("metrics.loss").iloc[0]
    assert new_trials["params.rate"][0] == best["params.rate"]


def test_each_kind_of_failure_is_recorded_with_its_reason_and_the_sweep_continues(user):
    expected_errors = {
        "nan": "NaN",
        "infinity": "infinite",
        "raises": "ValueError: <b>broken</b> by postgresql://me:***@db",
        "memory": "MemoryError",
        "killed": "its process died 2 times",
        "missing_metric": "the metric loss is missing",
    }
    failures = {"choice": [*expected_errors, "=none()"]}
    spec, name = user.write_spec(
        "inject_failure", x=0.5, failure=failures, sampler="grid", failures_in_a_row=9, restarts=1
    )
    job = run_command(user, "run", spec, "--json")
    assert job.json["stages"]["f"]["trials"] == {"complete": 1, "pruned": 0, "failed": 6}
    user.audit_sweep(name)
    table = run_command(user, "trials", name).stdout_path.read_text()
    errors = {row["params.failure"]: row["error"] for row in csv.DictReader(io.StringIO(table))}
    assert errors.pop("'=none()") == ""
    assert all(expected_errors[failure] in error for failure, error in errors.items())
    home = user.directory / "home"
    html = (home / "reports" / f"{name}.html").read_text()
    assert "&lt;b&gt;broken" in html and "<b>broken" not in html
    assert "hunter2" not in job.log
    assert not any(b"hunter2" in path.read_bytes() for path in home.rglob("*") if path.is_file())


def test_consecutive_failures_stop_the_sweep_with_the_first_error(user):
    spec, name = user.write_spec("inject_failure", failure="raises", trials=50)
    last_line = run_command(user, "run", spec, status=1).log.splitlines()[-1]
    assert "4 trials in a row failed" in last_line and "ValueError" in last_line
    runs = user.list_runs(name)
    assert len(runs) <= 8 and all(run.info.status != "RUNNING" for run in runs)


def test_search_without_a_usable_trial_raises_with_the_function_traceback(user):
    script = "import sweep\ndef fit(x):\n    return 1 / x\nsweep.search(fit, {'x': 0})"
    error = user.start("python", "-c", script).wait_for_exit(1).log.partition("SweepFailed: ")[2]
    assert "no usable trial" in error and "line 3, in fit" in error


CRASH_ON_UNPICKLE_SCRIPT = """
import os, pathlib, sweep

def load_function():
    if not (flag_path := pathlib.Path("worker-died")).exists():
        flag_path.touch()
        os.kill(os.getpid(), 9)
    return lambda x: x

class CrashOnUnpickle:
    def __reduce__(self):
        return load_function, ()

    def __call__(self, x): ...

print("best", sweep.search(CrashOnUnpickle(), {"x": 3}).best.metrics)
"""


def test_trial_is_retried_if_its_worker_dies_while_loading_the_function(user):
    log = user.start("python", "-c", CRASH_ON_UNPICKLE_SCRIPT).wait_for_exit().log
    assert "resumes" in log and "best {'loss': 3.0}" in log


def test_timed_out_trial_is_killed_with_its_children_and_the_sweep_continues(user):
    spec, name = user.write_spec("hang_in_second_trial", trials=4, trial_minutes=0.1)
    run_command(user, "run", spec)
    records = user.audit_sweep(name).stages["f"].records
    assert [record.state for record in records] == ["complete", "failed", "complete", "complete"]
    log = user.run_cli("log", "1")
    assert "about to hang" in log and "exceeded trial_minutes (0.1)" in log
    ((_, child_pid),) = user.read_marks(name, "child")
    wait_until(
        lambda: not (psutil.pid_exists(child_pid) and is_alive(psutil.Process(child_pid))), 20
    )


@pytest.fixture(scope="module")
def finished_stages(tmp_path_factory, ray_stack):
    """Run one sweep with three stages. Return each stage's JSON summary and search result."""
    stage_options = {
        "crash_after_low_losses": {"x": 0},
        "compute_two_objectives": {
            "x": {"choice": [0.1, 0.3, 0.5, 0.7, 0.9]},
            "minimize": ["loss", "cost"],
            "constraints.cost.max": 0.2,
        },
        "count_steps": {
            "x": {"uniform": [0, 1]},
            "trials": 5000,
            "minutes": 0.05,
            "pause": 0.05,
            "baselines": {"worst": {"x": 9}},
        },
    }
    stages = {
        name: {"function": f"{FUNCTIONS_FILE}:{name}", "minimize": "loss", "tag": name} | options
        for name, options in stage_options.items()
    }
    with contextlib.closing(User(tmp_path_factory.mktemp("stages"), ray_stack)) as user:
        (user.directory / "s.yaml").write_text(yaml.safe_dump({"name": "s", "custom": stages}))
        summaries = run_command(user, "run", "s.yaml", "--json").json["stages"]
        results = user.audit_sweep("s").stages
    return {name: (summaries[name], results[name]) for name in stages}


def test_restarted_trial_is_scored_only_by_its_last_attempt(finished_stages):
    summary, result = finished_stages["crash_after_low_losses"]
    assert summary["best"]["metrics"] == {"loss": 0.85}
    (record,) = result.records
    assert [report.metrics["loss"] for report in record.reports] == [0.95, 0.9, 0.85]


def test_two_objectives_give_a_pareto_front_within_the_constraints(finished_stages):
    summary, result = finished_stages["compute_two_objectives"]
    assert summary["best"]["params"] == {"tag": "compute_two_objectives", "x": 0.3}
    assert len(result.records) == 5  # No combination of a finite space runs twice.
    assert [record.params["x"] for record in result.compute_pareto_front()] == [0.3, 0.5, 0.7]


def test_time_budget_ends_the_search_and_baselines_run_first(finished_stages):
    _, result = finished_stages["count_steps"]
    assert (result.records[0].label, result.records[0].state) == ("worst", "complete")
    assert 1 < len(result.records) < 200


@pytest.mark.long
def test_edited_code_changes_the_default_name_and_resumes_only_when_accepted(user):
    def write_helper(offset):
        (user.directory / "helper.py").write_text(f"OFFSET = {offset}")

    def get_default_name():
        return run_command(user, "run", "s.yaml", "--dry-run", "--json").json["name"]

    (user.directory / "f.py").write_text(
        "import pathlib, helper\n"
        "def fit(trial):\n"
        "    pathlib.Path(__file__).with_name('output.py').write_text(str(trial.number))\n"
        "    return helper.OFFSET\n"
    )
    stage = {"function": "f.py:fit", "minimize": "loss", "x": {"uniform": [0, 1]}, "trials": 1}
    (user.directory / "s.yaml").write_text(yaml.safe_dump({"custom": {"data": stage}}))

    write_helper(5)
    name = run_command(user, "run", "s.yaml", "--json").json["name"]
    assert get_default_name() == name
    write_helper(-10)
    assert get_default_name() != name
    resume_arguments = ("run", "s.yaml", "--name", name, "--set=custom.data.trials=2", "--json")
    log = run_command(user, *resume_arguments, status=2).log
    assert "helper in the stage data" in log and "--accept-code-change" in log
    run_command(user, *resume_arguments, "--accept-code-change")
    records = user.audit_sweep(name).stages["data"].records
    assert [record.metrics["loss"] for record in records] == [5, -10]


def test_every_output_handles_unusual_names_and_values_and_masks_secrets(user):
    user.env_vars["SWEEP_HOME"] = str(home := user.directory / "it's 100%41 {a}?b#c;d é")
    (user.directory / "s.yaml").write_text(f"""
custom:
  winner: &stage
    function: {FUNCTIONS_FILE}:report_edge_cases
    minimize: val.loss
    constraints: {{val.loss: {{max: 2}}}}
    trials: "2"
    trails: 50
    since: 2024-01-31
    source: {{choice: ["postgresql://me:hunter2a@db/a", "postgresql://me:hunter2b@db/a"]}}
    api_key: hunter2andmore
  train: *stage
""")
    job = run_command(user, "run", "s.yaml", "--name", "n", "--json")
    hint = "custom.winner.trails is passed to your function as a setting. Did you mean trials?"
    assert hint in job.log
    for stage in job.json["stages"].values():
        assert stage["trials"]["complete"] == 2 and stage["best"]["metrics"]["auxiliary"] == "NaN"
    assert list(job.json["stages"]) == ["winner", "train"] and "me:***@db" in job.log
    table = run_command(user, "trials").log
    assert {row["metrics.auxiliary"] for row in csv.DictReader(io.StringIO(table))} == {"NaN"}
    commands = [("status",), ("status", "--json"), ("run", "s.yaml", "--dry-run", "--json")]
    outputs = [job.log, table, *(run_command(user, *command).log for command in commands)]
    file_contents = [path.read_bytes() for path in home.rglob("*") if path.is_file()]
    assert "hunter2" not in "".join(outputs) and b"hunter2" not in b"".join(file_contents)
    assert [path for path in user.directory.iterdir() if path.is_dir()] == [home]
    assert list(home.glob("store/mlflow/n/*/artifacts/report.html"))
    run_id = job.json["stages"]["train"]["best"]["run_id"]
    assert "registers no model" in user.run_cli("promote", run_id, status=2)


def test_unusable_home_is_an_input_error(user):
    spec, _ = user.write_spec("count_steps")
    (home := user.directory / "home").write_text("")
    assert f"{home} is a file" in run_command(user, "run", spec, status=2).log
    home.unlink()
    home.mkdir()
    (home / "studies.db").write_bytes(b"x" * 4096)
    assert "file is not a database" in run_command(user, "status", status=2).log


def test_gpu_request_is_rejected_by_a_cluster_without_gpus(user):
    spec, _ = user.write_spec("count_steps", gpus=1)
    assert "no GPU" in run_command(user, "run", spec, status=2).log


@pytest.mark.long
def test_full_disk_gives_a_clear_error_and_the_sweep_resumes(users):
    user = users()  # The sweep starts a private Ray cluster, which shares its mount namespace.
    unshare = ("unshare", "--map-root-user", "--mount")
    skip_unless(user.start(*unshare, "true").process.wait() == 0, "a mount namespace")
    spec, name = user.write_spec("count_steps", trials=2, padding=3_000_000, pruner="none")
    command = f"$0 -m sweep.run {spec}"
    script = (
        f"mount -t tmpfs -o size=5m t $1 && {command}; echo first=$?; "
        f"mount -o remount,size=50m $1 && {command}"
    )
    (store := user.directory / "home" / "store").mkdir(parents=True)
    log = user.start(*unshare, "sh", "-c", script, sys.executable, store).wait_for_exit().log
    assert "first=1" in log and "A disk is full" in log and "Traceback" not in log
    assert user.audit_sweep(name).stages["f"].count_states()["complete"] == 2


@pytest.mark.parametrize("stop_signal", [signal.SIGINT, signal.SIGKILL])
def test_stopped_driver_leaves_no_process_and_resumes(users, stop_signal):
    user = users()
    spec, name = user.write_spec(
        "count_steps", trials=2, steps=10, pause=0.4, pruner="none", concurrency=1
    )
    job = user.start_sweep("run", spec)
    job.wait_for(lambda: (0, 3) in user.read_marks(name))
    descendants = psutil.Process(job.process.pid).children(recursive=True)
    assert len(descendants) > 4
    job.process.send_signal(stop_signal)
    job.wait_for_exit(130 if stop_signal == signal.SIGINT else -9)
    wait_until(lambda: not any(map(is_alive, descendants)), 20)
    assert "stopped" in user.run_cli("status")
    if stop_signal == signal.SIGINT:  # test_sweep_management.py covers resuming after SIGINT.
        assert {run.data.tags["outcome"] for run in user.list_runs(name)} == {"interrupted"}
        return
    run_command(user, "run", spec, "--set=custom.f.concurrency=2")
    assert user.audit_sweep(name).stages["f"].count_states()["complete"] == 2
    assert user.read_marks(name).count((0, 0)) == 1
