"""Sweeps that an installed wheel submits to a real Slurm cluster of two nodes."""

import shutil
import sqlite3
from collections import Counter
from contextlib import closing

import pytest
import yaml

from sweep.study.reader import StoredSweep
from sweep.study.storage import StudyStorage
from tests.helpers.harness import ROOT, wait_until
from tests.helpers.slurm_cluster import NODE_LOCAL_DIRECTORY, run_slurm_cluster

TWO_NODES = "--nodes=2 --ntasks-per-node=2 --gpus-per-task=1"
STEP_COUNT = 4


@pytest.fixture
def slurm():
    with run_slurm_cluster() as cluster:
        yield cluster


@pytest.fixture
def user(users, wheel_env_vars):
    """A user whose spec runs two trials, each of which needs the cores of a whole node."""
    user = users()
    user.env_vars |= wheel_env_vars
    shutil.copy(ROOT / "tests/helpers/slurm_functions.py", user.directory / "train.py")
    (user.directory / "sweep.py").write_text("raise SystemExit('this file must not be imported')")
    stage = {"function": "train.py:count_steps", "minimize": "loss", "pruner": "none", "cpus": 2}
    stage |= {"sampler": "grid", "x": {"choice": [1, 2]}, "steps": STEP_COUNT, "gpus": 0}
    (user.directory / "spec.yaml").write_text(yaml.safe_dump({"custom": {"f": stage}}))
    return user


def submit_sweep(slurm, user, sbatch_options, *arguments):
    """Return the sweep's name, the job's id and the path of its log."""
    command = ("run", "spec.yaml", "--json", "--slurm", sbatch_options, *arguments)
    job = slurm.run_sweep(user, *command).json
    return job["name"], job["job_id"], user.directory / job["log"]


def allow_steps(user, step_count):
    (user.directory / "home/store/gate").write_text(str(step_count))


def wait_for_reports(user, name, log_path, report_count):
    """Allow each of the two trials `report_count` steps, and wait until the study has them."""

    def has_reports():
        log = log_path.read_text() if log_path.exists() else ""
        assert "Traceback" not in log and "Stopped:" not in log, log
        with user.activate_env():
            header = storage.load_header(name)
            search = StoredSweep.open(name, storage).searches.get("f") if header else None
        return search and [len(record.reports) for record in search.records] == [report_count] * 2

    allow_steps(user, report_count)
    with user.activate_env():
        storage = StudyStorage()
    wait_until(has_reports)


def check_finished_sweep(slurm, user, name, log_path):
    """Let the sweep finish, and assert that its scores are exact and its job left nothing."""
    allow_steps(user, STEP_COUNT)
    slurm.wait_for_empty_queue()
    assert f"The sweep {name} has finished" in log_path.read_text(), log_path.read_text()
    records = user.audit_sweep(name).stages["f"].records
    losses = [[report.metrics["loss"] for report in record.reports] for record in records]
    assert losses == [[x + 1 / step for step in range(1, STEP_COUNT + 1)] for x in (1, 2)]
    assert slurm.list_job_processes() == [] and slurm.list_node_local_files() == [[], []]
    assert slurm.count_unroutable_packets() == 0
    return records


def test_job_is_requeued_at_its_time_limit_and_repeats_no_step(slurm, user):
    name, job_id, log_path = submit_sweep(slurm, user, f"{TWO_NODES} --time=10")
    (user.directory / "spec.yaml").write_text("edited: after the submission")
    wait_for_reports(user, name, log_path, 2)
    slurm.run("scontrol", "update", f"JobId={job_id}", "TimeLimit=1")
    status = slurm.run_sweep(user, "status").log
    assert f"{name}: Slurm job {job_id} is" in status and "f-1" in status
    wait_until(lambda: slurm.get_job_field(job_id, "Restarts") == "1")
    slurm.run("scontrol", "update", f"JobId={job_id}", "TimeLimit=10")

    records = check_finished_sweep(slurm, user, name, log_path)
    assert "reached its time limit" in log_path.read_text()
    assert slurm.get_job_field(job_id, "JobState") == "COMPLETED"
    assert set(Counter(user.read_marks("slurm")).values()) == {1}
    first_reports = [record.reports[0].metrics for record in records]
    assert {metrics["node"] for metrics in first_reports} == {1, 2}
    expected = {"has_token": 1, "has_task_variables": 0, "is_from_wheel": 1}
    assert all(expected.items() <= metrics.items() for metrics in first_reports)
    for file_name in ("studies.db", "mlflow.db"):
        with closing(sqlite3.connect(user.directory / "home" / file_name)) as connection:
            assert connection.execute("PRAGMA journal_mode").fetchone() == ("delete",)


@pytest.mark.long
@pytest.mark.parametrize("partition", ["requeue", "cancel"])
def test_preempted_job_resumes_under_either_preemption_mode(slurm, user, partition):
    name, job_id, log_path = submit_sweep(slurm, user, f"{TWO_NODES} --partition={partition}")
    wait_for_reports(user, name, log_path, 2)
    slurm.run("sbatch", "--partition=urgent", "--nodes=2", "--exclusive", "--wait", "--wrap=true")
    check_finished_sweep(slurm, user, name, log_path)
    assert slurm.get_job_field(job_id, "Restarts") == "1"
    assert set(Counter(user.read_marks("slurm")).values()) == {1}


@pytest.mark.long
def test_login_node_follows_and_stops_a_running_job(slurm, user):
    name, job_id, log_path = submit_sweep(slurm, user, TWO_NODES, "--set=custom.f.gpus=2")
    wait_for_reports(user, name, log_path, 1)
    assert f"{name}: running" in slurm.run_sweep(user, "status", name).log
    log = slurm.run_sweep(user, "log", "f-0").log
    assert "starting at step 0" in log and "f-0 is running" in log
    assert "has stopped" in slurm.run_sweep(user, "stop").log
    assert slurm.get_job_field(job_id, "JobState") == "CANCELLED"
    assert slurm.list_job_processes() == [] and slurm.list_node_local_files() == [[], []]
    assert f"{name}: stopped: it was interrupted" in slurm.run_sweep(user, "status").log

    assert submit_sweep(slurm, user, "--cpus-per-task=2")[0] == name
    records = check_finished_sweep(slurm, user, name, log_path)
    first_reports = [record.reports[0].metrics for record in records]
    assert {(metrics["node"], metrics["gpus"]) for metrics in first_reports} == {(1, 2), (2, 2)}


@pytest.mark.long
def test_queued_job_is_shown_and_stopped_and_refuses_changed_code(slurm, user):
    log = slurm.run_sweep(user, "run", "spec.yaml", "--slurm=--partition=absent", status=2).log
    assert "--slurm: sbatch: error: invalid partition" in log
    name, job_id, _ = submit_sweep(slurm, user, "--hold")
    assert f"job {job_id} is pending (JobHeld" in slurm.run_sweep(user, "status").log
    log = slurm.run_sweep(user, "run", "spec.yaml", "--slurm=", status=2).log
    assert f"the sweep {name} is submitted to Slurm" in log
    assert "is cancelled" in slurm.run_sweep(user, "stop", name).log

    _, job_id, _ = submit_sweep(slurm, user, "--hold")
    with (user.directory / "train.py").open("a") as file:
        file.write("EDITED = True\n")
    slurm.run("scontrol", "release", job_id)
    slurm.wait_for_empty_queue()
    assert "changed after its submission (train" in slurm.run_sweep(user, "status", name).log
    assert slurm.get_job_field(job_id, "JobState") == "FAILED"


@pytest.mark.long
def test_job_fails_before_any_trial_if_its_nodes_do_not_share_the_store_or_locks(slurm, user):
    name, _, log_path = submit_sweep(slurm, user, TWO_NODES, f"--set=store={NODE_LOCAL_DIRECTORY}")
    slurm.wait_for_empty_queue()
    assert "cannot read and write the driver's store" in log_path.read_text()

    shutil.rmtree(user.directory / "home/locks")
    (user.directory / "home/locks").symlink_to(NODE_LOCAL_DIRECTORY)
    submit_sweep(slurm, user, TWO_NODES)
    slurm.wait_for_empty_queue()
    assert "node2 does not see another node's lock" in log_path.read_text()
    assert name not in slurm.run_sweep(user, "list").log
