"""Fault tolerance, tested against real Ray, SeaweedFS, PostgreSQL and MLflow servers."""

import os
import re
import shutil
import time
from collections import Counter
from unittest import mock

import psycopg
import pytest

from infra.services import SERVICES
from sweep.errors import SweepFailed
from sweep.execution.processes import kill_session
from sweep.storage.backends import open_store
from sweep.storage.retry import call_with_retry
from sweep.tracking.client import connect_to_mlflow
from tests.helpers.harness import ROOT, create_isolated_env, run_stack
from tests.helpers.proxy import FaultProxy, reserve_closed_port
from tests.helpers.stacks import write_stacks

OUTAGE_S = float(os.environ.get("IPD_TEST_OUTAGE_S", 3))


@pytest.fixture(scope="module")
def stack(tmp_path_factory):
    with run_stack(tmp_path_factory.mktemp("stack"), SERVICES) as stack:
        yield stack


@pytest.fixture
def user(users, stack):
    return users(stack)


def finish_trials(user, name):
    """Write the marker that makes the trials of `count_steps` return."""
    with user.activate_env():
        open_store("s3://sweep").write(f"marks/{name}/enough", b"")


@pytest.mark.parametrize(("corrupt", "repeated_steps"), [(False, []), (True, [(0, 2)])])
def test_killed_worker_resumes_from_its_last_valid_checkpoint_in_the_same_run(
    user, corrupt, repeated_steps
):
    spec, name = user.write_spec("count_steps", trials=1, steps=5, x=0, die_at=3, corrupt=corrupt)
    assert "resumes from its last checkpoint" in user.start_sweep("run", spec).wait_for_exit().log
    (record,) = user.audit_sweep(name).stages["f"].records
    assert [report.metrics["loss"] for report in record.reports] == [1, 1 / 2, 1 / 3, 1 / 4, 1 / 5]
    expected_steps = [(0, step) for step in range(5)] + repeated_steps
    assert sorted(user.read_marks(name)) == sorted(expected_steps)


@pytest.mark.long
def test_sweep_survives_an_outage_of_each_server_without_losing_work(user, stack):
    spec, name = user.write_spec("count_steps", trials=2, steps=5000, pause=0.5, pruner="none")
    job = user.start_sweep("run", spec)
    display_names = {"postgres": "the study database", "mlflow": "MLflow", "s3": "S3"}
    for service, display_name in display_names.items():
        step_count = len(user.read_marks(name))
        job.wait_for(lambda step_count=step_count: len(user.read_marks(name)) > step_count + 1)
        if service == "postgres":
            stack.stop_services([service])
        else:
            kill_session(stack.get_process(service).pid)
        job.wait_for(f"Waiting for {display_name}")
        time.sleep(OUTAGE_S)
        with mock.patch.dict(os.environ, create_isolated_env({}), clear=True):
            stack.start_services([service])
    finish_trials(user, name)
    job.wait_for_exit()
    records = user.audit_sweep(name).stages["f"].records
    assert [record.state for record in records] == ["complete", "complete"]
    assert sorted(user.read_marks(name)) == [
        (record.number, step) for record in records for step in range(len(record.reports))
    ]
    assert not any(secret in job.log for secret in stack.secrets.values())


@pytest.mark.long
def test_sweep_survives_throttling_and_rejected_mlflow_writes(user, stack):
    direct_env_vars = dict(user.env_vars)
    spec, name = user.write_spec("count_steps", trials=2, steps=5000, pause=0.2, pruner="none")
    with FaultProxy(stack.ports["s3"]) as s3, FaultProxy(stack.ports["mlflow"]) as mlflow:
        user.env_vars |= {"AWS_ENDPOINT_URL": s3.url, "MLFLOW_TRACKING_URI": mlflow.url}
        s3.fail_for(999, 400, b"<Error><Code>RequestTimeout</Code></Error>")
        mlflow.fail_for(999, 429)
        job = user.start_sweep("run", spec)
        user.env_vars = direct_env_vars
        for proxy in (s3, mlflow):
            job.wait_for(lambda proxy=proxy: proxy.failure_count > 4)
            proxy.fail_for(0, 200)
        job.wait_for(lambda: (1, 2) in user.read_marks(name))
        mlflow.fail_for(999, 403)
        job.wait_for("In MLflow, skipped")
        finish_trials(user, name)
        job.wait_for_exit()
    user.start_sweep("run", spec).wait_for_exit()
    assert user.audit_sweep(name).stages["f"].count_states()["complete"] == 2


def test_permanent_postgresql_errors_are_not_retried(user, stack):
    url = user.env_vars["SWEEP_STUDY_DB"]
    for action in (
        lambda: psycopg.connect(url.replace(stack.secrets["postgres"], "wrong")),
        lambda: psycopg.connect(f"{url}_absent"),
        lambda: psycopg.connect(url).execute("SELECT * FROM absent"),
    ):
        with pytest.raises(SweepFailed, match="refused a request"):
            call_with_retry("PostgreSQL", action)


@pytest.mark.long
def test_ray_job_excludes_a_second_driver_and_resumes_after_it_is_stopped(user):
    spec, name = user.write_spec("count_steps", trials=2, steps=5000, pause=0.5, pruner="none")
    job_arguments = ("--working-dir", ".", "--", "python", "-m", "sweep.run", spec.name)
    job = user.start("ray", "job", "submit", "--submission-id", name, *job_arguments)
    job.wait_for(lambda: (0, 2) in user.read_marks(name))
    assert "already running" in user.start_sweep("run", spec).wait_for_exit(2).log
    assert f"{name}: running" in user.run_cli("status", name)
    with user.activate_env():
        keys = open_store("s3://sweep").list_sizes("sweeps")
    assert 1 <= sum(name in key and "/0/checkpoints/" in key for key in keys) <= 3

    user.start("ray", "job", "stop", name).wait_for_exit()
    outcomes = {(run.info.status, run.data.tags["outcome"]) for run in user.list_runs(name)}
    assert outcomes == {("KILLED", "interrupted")}
    finish_trials(user, name)
    user.start("ray", "job", "submit", *job_arguments).wait_for_exit()
    assert user.audit_sweep(name).stages["f"].count_states()["complete"] == 2
    assert user.read_marks(name).count((0, 0)) == 1


@pytest.mark.long
def test_driver_that_is_killed_and_loses_its_disk_in_every_stage_does_all_work_once(user, stack):
    with user.activate_env():
        store = open_store("s3://sweep")
        for path in sorted((ROOT / "ipd/data/rooms").iterdir())[:20]:
            store.write(f"inputs/rooms/{path.name}", path.read_bytes())
        client = connect_to_mlflow()
    overrides = [
        *("train.images=192", "train.trials=2", "refine.trials=2", "illuminant.trials=2"),
        "train.paradigm.custom=tests.helpers.functions:generate_stripes_after_crash",
        "train.paradigm.mixture.custom=1",
    ]
    command = ["run", "smoke", "--name", "killed", "--json"]
    command += [f"--set={override}" for override in overrides]
    command += ["--benchmark", "s3://sweep/inputs/rooms", "--photos", "s3://sweep/inputs/rooms"]

    def has_key_containing(text):
        with user.activate_env():
            return any("/killed-" in key and text in key for key in store.list_sizes("sweeps"))

    def is_model_registered():
        with user.activate_env():
            return bool(client.search_model_versions("name = 'ipd-decomposer'"))

    logs = []
    for kill_condition in (
        lambda: has_key_containing("checkpoints"),
        lambda: has_key_containing("refine@"),
        is_model_registered,
        lambda: has_key_containing("illuminant"),
    ):
        job = user.start_sweep(*command)
        job.wait_for(kill_condition)
        job.kill()
        logs.append(job.log)
        shutil.rmtree(user.directory / "home")
        if len(logs) == 1:
            with user.activate_env():
                shard_key = next(iter(store.list_sizes("shards/real")))
                valid_shard = store.read(shard_key)
                store.write(shard_key, valid_shard[:1000])
    job = user.start_sweep(*command).wait_for_exit()

    assert (stack.home / "shard-actor-died").exists()
    assert "4 more are gate or test images" in job.log
    stages = job.json["stages"]
    failure_counts = {stage: summary["trials"]["failed"] for stage, summary in stages.items()}
    assert failure_counts == {"train": 0, "refine": 0, "illuminant": 0}
    user.audit_sweep("killed")
    combined_log = "\n".join([*logs, job.log])
    ended_trials = re.findall(r"^(\S+-\d+) (?:complete|pruned)", combined_log, re.MULTILINE)
    assert set(Counter(ended_trials).values()) == {1}
    with user.activate_env():
        assert store.read(shard_key) == valid_shard
        # Each briefly trained model loses to the shipped one, which becomes the champion.
        for model_name in ("ipd-decomposer", "ipd-illuminant-prior"):
            champion = client.get_model_version_by_alias(model_name, "champion")
            assert champion.source.startswith("s3://sweep/")
            versions = client.search_model_versions(f"name = '{model_name}'")
            assert sorted(version.tags["promoted"] for version in versions) == ["false", "true"]


@pytest.mark.long
def test_stacks_have_the_same_identity_in_s3_and_in_a_directory(user):
    directory = write_stacks(user.directory / "stacks", a=4)
    with user.activate_env():
        store = open_store("s3://sweep/inputs")
        for path in directory.rglob("*.png"):
            store.write(f"stacks/{path.relative_to(directory)}", path.read_bytes())
    command = ("run", "smoke", "--set=illuminant=null", "--dry-run", "--json")
    local_plan, s3_plan = (
        user.start_sweep(*command, "--stacks", location).wait_for_exit().json
        for location in (directory, "s3://sweep/inputs/stacks")
    )
    assert local_plan["name"] == s3_plan["name"] and local_plan["spec"] != s3_plan["spec"]


@pytest.fixture
def closed_port():
    with reserve_closed_port() as host_and_port:
        yield host_and_port


@pytest.mark.long
def test_unreachable_server_is_reported_before_any_trial_runs(user, closed_port):
    spec, name = user.write_spec("count_steps")
    invalid_settings = {
        "SWEEP_STORE": ("s3://no-such-bucket", "The store"),
        "SWEEP_STUDY_DB": (f"postgresql://me:hunter2secret@{closed_port}/db", "The study database"),
        "MLFLOW_TRACKING_URI": (f"http://{closed_port}", "MLflow at"),
        "RAY_ADDRESS": (closed_port, "The Ray cluster"),
    }
    valid_env_vars = dict(user.env_vars)
    for variable, (value, expected_message) in invalid_settings.items():
        user.env_vars = valid_env_vars | {variable: value}
        log = user.start_sweep("run", spec).wait_for_exit(2).log
        assert expected_message in log and "hunter2" not in log
    user.env_vars = valid_env_vars
    assert not user.read_marks(name)
