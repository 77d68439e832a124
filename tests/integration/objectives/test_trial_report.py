"""`Trial.report`, and checkpoints that are files or directories."""

import os
import pickle
import subprocess
import sys
import tempfile
import tracemalloc
from pathlib import Path

import pytest

from sweep import Report
from sweep.execution.checkpoints import CheckpointStore
from sweep.execution.messages import TrialAssignment
from sweep.execution.worker import run_attempt
from sweep.objectives.function import trial_launcher
from sweep.storage import snapshots
from tests.helpers.driver import get_curve
from tests.helpers.harness import wait_until

# The state is a file or a directory tree, which each step overwrites.
COUNTER = """
import pathlib

def save(path, kind, total):
    if kind == "directory":
        (path / "empty").mkdir(parents=True, exist_ok=True)
        (path / "Küche 1").mkdir(exist_ok=True)
        path = path / "Küche 1" / "total"
    path.write_text(str(total))

def load(path):
    assert path.name == "state.ckpt" and (path.is_file() or (path / "empty").is_dir())
    return int((path if path.is_file() else path / "Küche 1" / "total").read_text())

def fit(trial, kind, steps):
    assert not list(trial.directory.iterdir())
    total = load(trial.checkpoint) if trial.checkpoint else 0
    for step in range(trial.reports + 1, steps + 1):
        total += step
        save(trial.directory / "state.ckpt", kind, total)
        trial.report({"loss": total, "start": trial.reports}, trial.directory / "state.ckpt")
"""
FILE_KINDS = pytest.mark.parametrize("kind", ["file", "directory"])


@pytest.fixture(autouse=True)
def temporary_directory(tmp_path, monkeypatch):
    (directory := tmp_path / "tmp").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(directory))
    return directory


def start_function(project, source, **stage):
    project.write_files({"f.py": source})
    return project.start_search(function="f.py:fit", **stage)


def get_checkpoints(driver, number=0):
    return driver.runner.get_checkpoint_store(driver.result.records[number])


def list_chunks(driver, number=0):
    return list(driver.store.list_sizes(f"{driver.result.prefix}/{number}/checkpoint-files"))


def read_total(path):
    return int((path if path.is_file() else path / "Küche 1" / "total").read_text())


def interrupt_after(driver, report_count):
    driver.begin_trial()
    for _ in range(report_count):
        driver.step(0)
    driver.lose_worker(0)


def test_reports_from_callbacks_and_threads_mix_with_yielded_and_returned_ones(project):
    source = """
import copy, numpy, sweep
from concurrent.futures import ThreadPoolExecutor

def fit(trial):
    trial.report(numpy.float32(5), b"state", step=10, artifacts={"a.txt": b"text"})
    yield sweep.Report({"loss": 4}, step=20)
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(copy.deepcopy(trial).report, [{"loss": 3, "missing": None}] * 40))
    return 2
"""
    (record,) = start_function(project, source).finish().records
    assert (record.state, get_curve(record)) == ("complete", [5, 4, *[3] * 40, 2])
    assert [report.step for report in record.reports[:2]] == [10, 20]
    assert project.export_files(record) == {"a.txt": b"text"}


def test_stopping_a_trial_unwinds_through_except_exception(project, tmp_path):
    source = f"""
def fit(trial):
    with open("{tmp_path}/events", "w") as events:
        try:
            trial.report(1)
            events.write("continued ")
        except Exception:
            events.write("caught ")
        finally:
            events.write("finally")
            trial.report(2)
"""
    driver = start_function(project, source)
    driver.begin_trial()
    driver.step(0)
    driver.attempts[0].close()
    assert (tmp_path / "events").read_text() == "finally"
    assert get_curve(driver.result.records[0]) == [1]


def test_function_that_ignores_the_stop_is_terminated(project, monkeypatch):
    monkeypatch.setattr(trial_launcher, "EXIT_TIMEOUT_S", 0.2)
    source = """
import contextlib, os, time

def fit(trial):
    while True:
        with contextlib.suppress(BaseException):
            trial.report({"loss": 1, "pid": os.getpid()})
        time.sleep(0.01)
"""
    driver = start_function(project, source)
    driver.begin_trial()
    driver.step(0)
    driver.attempts[0].close()
    with pytest.raises(ProcessLookupError):
        os.kill(int(driver.result.records[0].metrics["pid"]), 0)


def test_invalid_report_fails_the_trial_with_its_cause(project):
    expected_errors = {
        "trial.report(1, 'absent.pt')": f"{project.directory}/absent.pt: No such file",
        "trial.report(1, '')": "the checkpoint's path is empty",
        "trial.report(1, '/dev/null')": "is not a regular file or a directory",
        "trial.report(1, {'weights': 1})": "a checkpoint must be bytes or a path, not dict",
        "trial.report([1, 2])": "metrics must be a number or a dict, got [1, 2]",
        "trial.report(1, loss=2)": "unexpected keyword argument 'loss'",
        "get_context('fork').Pool(1).apply(trial.report, [1])": "in the process that runs",
    }
    source = "from multiprocessing import get_context\ndef fit(trial, call): eval(call)"
    project.write_files({"f.py": source})
    options = {"trials": len(expected_errors), "failures_in_a_row": 99, "sampler": "grid"}
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(project.directory)
        records = project.run_search(
            function="f.py:fit", call={"choice": list(expected_errors)}, **options
        )
    assert len(records) == len(expected_errors)
    for record in records:
        assert expected_errors[record.settings["call"]] in record.error


@FILE_KINDS
def test_trial_resumes_and_continues_from_its_files(project, tmp_path, temporary_directory, kind):
    driver = start_function(project, COUNTER, kind=kind, steps=6)
    interrupt_after(driver, 4)
    assert len(list_chunks(driver)) == 2
    assert get_checkpoints(driver).download(tmp_path / "interrupted")
    (record,) = driver.finish().records
    assert get_curve(record) == [1, 3, 6, 10, 15, 21]
    assert get_curve(record, "start") == [0, 0, 0, 0, 4, 4]
    assert len(list_chunks(driver)) == 1

    driver = start_function(project, COUNTER, kind=kind, steps=6, further={0: {"steps": 7}})
    assert get_curve(driver.finish().records[1])[-2:] == [21, 28]
    get_checkpoints(driver, 0).delete_final()
    assert not list_chunks(driver, 0)
    assert get_checkpoints(driver, 1).download(tmp_path / "final")
    assert [read_total(tmp_path / name) for name in ("interrupted", "final")] == [10, 28]
    assert not list(temporary_directory.glob("sweep-attempt-*"))


@FILE_KINDS
def test_corrupt_chunk_falls_back_to_the_previous_checkpoint(project, kind):
    driver = start_function(project, COUNTER, kind=kind, steps=4)
    interrupt_after(driver, 3)
    (latest_key,) = (key for key in list_chunks(driver) if driver.store.get(key) == b"6")
    driver.store.write(latest_key, b"truncated")
    (record,) = driver.finish().records
    assert get_curve(record) == [1, 3, 6, 10]
    assert get_curve(record, "start") == [0, 0, 2, 2]


def test_concurrent_trials_must_not_share_a_checkpoint_path(project, tmp_path):
    source = f"""
import pathlib

def fit(trial):
    path = pathlib.Path("{tmp_path}/model.pt")
    path.write_text(str(trial.number))
    trial.report(1, path)
"""
    stage = {"x": {"uniform": [0, 1]}, "sampler": "random"}
    driver = start_function(project, source, trials=2, **stage)
    assert [record.state for record in driver.finish().records] == ["complete"] * 2
    driver = start_function(project, source, trials=4, **stage)
    driver.begin_trial(2)
    driver.step(2)
    driver.begin_trial(2)
    driver.step(3)
    assert "Save it under trial.directory" in driver.result.records[3].error
    assert driver.finish().records[2].state == "complete"


def test_checkpoint_is_streamed_with_the_content_of_its_links(project, tmp_path, monkeypatch):
    monkeypatch.setattr(snapshots, "CHUNK_BYTES", 2**18)
    (source := tmp_path / "source").mkdir()
    (tmp_path / "weights").write_bytes(content := os.urandom(2**25))
    (source / "link").symlink_to(tmp_path / "weights")
    driver = start_function(project, "def fit(trial): pass")
    driver.set_objective(lambda trial: Report({"loss": 1}, checkpoint=source))
    tracemalloc.start()
    try:
        driver.finish()
        (tmp_path / "weights").unlink()
        assert get_checkpoints(driver).download(tmp_path / "copy")
        _, peak_bytes = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert (tmp_path / "copy/link").read_bytes() == content
    assert peak_bytes < len(content) / 4


def test_checkpoint_that_keeps_changing_is_refused(project, tmp_path, monkeypatch):
    (path := tmp_path / "weights").write_bytes(b".")
    driver = start_function(project, "def fit(trial): pass")
    driver.set_objective(lambda trial: Report({"loss": 1}, checkpoint=path))
    original_put = driver.store.put

    def put_and_append(key, payload):
        original_put(key, payload)
        path.write_bytes(path.read_bytes() + b".")

    monkeypatch.setattr(driver.store, "put", put_and_append)
    *_, message = run_attempt(driver.worker_context, TrialAssignment(0, {}))
    assert "is still being written" in message.reason
    assert not CheckpointStore(driver.store, f"{driver.result.prefix}/0").exists()


def test_attempt_directory_is_deleted_when_the_worker_is_killed(project):
    source = "def fit(trial): trial.report(1, artifacts={'path': bytes(trial.directory)})"
    driver = start_function(project, source)
    worker_script = """
import pickle, sys, time
from sweep.execution.messages import TrialAssignment
from sweep.execution.worker import run_attempt
messages = run_attempt(pickle.load(sys.stdin.buffer), TrialAssignment(0, {}))
next(messages)
print("reported", flush=True)
time.sleep(100)
"""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", worker_script], **pipes) as worker:
        pickle.dump(driver.worker_context, worker.stdin)
        worker.stdin.flush()
        assert worker.stdout.readline() == b"reported\n"
        directory = Path(driver.store.get(f"{driver.result.prefix}/0/artifacts/path").decode())
        assert directory.is_dir()
        worker.kill()
    wait_until(lambda: not directory.parent.exists(), 30)


def test_best_step_keeps_its_directory_through_a_crash(project, tmp_path):
    driver = start_function(project, COUNTER, kind="directory", steps=6, aggregate="best")
    interrupt_after(driver, 4)
    assert driver.finish().records[0].metrics["loss"] == 1
    assert get_checkpoints(driver).download(tmp_path / "best")
    assert read_total(tmp_path / "best") == 1
