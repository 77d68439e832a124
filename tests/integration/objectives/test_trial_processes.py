"""Each trial of a function runs in a forked process, which must behave like a new interpreter."""

import gzip
import os
import pickle
import signal
import subprocess
import sys
import time
from dataclasses import replace

import psutil
import pytest

from sweep.errors import TrialError
from sweep.execution.messages import TrialAssignment, TrialRaised
from sweep.execution.output_capture import run_attempt_with_capture
from sweep.execution.process_death import TrialProcessDied
from sweep.execution.worker import run_attempt
from tests.helpers.harness import is_alive, wait_until

UNIT_RANGE = {"uniform": [0, 1]}
linux_only = pytest.mark.skipif(sys.platform != "linux", reason="only Linux preloads libraries")


def collect_metrics(project, function="f.py:fit", trials=3):
    records = project.run_search(function=function, x=UNIT_RANGE, trials=trials, sampler="random")
    assert [record.error for record in records if record.state != "complete"] == []
    return [record.metrics for record in records]


def install_libraries(directory, monkeypatch, **sources):
    (site_packages := directory / "site-packages").mkdir()
    for name, source in sources.items():
        (site_packages / f"{name}.py").write_text(source)
    monkeypatch.syspath_prepend(site_packages)
    monkeypatch.setenv("PYTHONPATH", str(site_packages), prepend=os.pathsep)


def is_running(pid):
    return psutil.pid_exists(pid) and is_alive(psutil.Process(pid))


CHANGES_GLOBALS = """
import decimal, os, random, sys
WAS_PRELOADED = "torch" in sys.modules
import numpy as np, torch, library
CALLS = []

def fit(x):
    CALLS.append(x)
    state = decimal.getcontext().prec, np.geterr()["divide"], torch.get_default_dtype()
    assert state == (28, "warn", torch.float32) and "CHANGED" not in os.environ
    draws = {
        "python": random.random(),
        "numpy": np.random.rand(),
        "torch": torch.rand(1, dtype=torch.float64),
        "library_python": library.PYTHON.random(),
        "library_numpy": library.NUMPY.random(),
    }
    decimal.getcontext().prec = 3
    np.seterr(divide="raise")
    torch.set_default_dtype(torch.float64)
    os.environ["CHANGED"] = "1"
    seeded = library.SEEDED[0].random() + library.SEEDED[1].random()
    return {"loss": len(CALLS), "preloaded": WAS_PRELOADED, "seeded": seeded, **draws}
"""
LIBRARY_WITH_GENERATORS = """
import random, numpy as np
PYTHON, NUMPY = random.Random(), np.random.default_rng()
SEEDED = random.Random(1), np.random.default_rng(1)
"""


@linux_only
def test_trials_share_no_globals_or_random_state_but_reuse_imports(project, tmp_path, monkeypatch):
    install_libraries(tmp_path, monkeypatch, library=LIBRARY_WITH_GENERATORS)
    project.write_files({"model.py": CHANGES_GLOBALS})
    monkeypatch.chdir(project.directory)
    trials = collect_metrics(project, "model:fit", trials=4)
    assert [trial["loss"] for trial in trials] == [1] * 4
    assert [trial["preloaded"] for trial in trials] == [0, 1, 1, 1]
    assert len({trial["seeded"] for trial in trials}) == 1
    for name in ("python", "numpy", "torch", "library_python", "library_numpy"):
        assert len({trial[name] for trial in trials}) == 4, name


def test_a_library_sees_the_variables_that_a_trial_sets_before_importing_it(
    project, tmp_path, monkeypatch
):
    install_libraries(tmp_path, monkeypatch, library="import os; VALUE = os.getenv('VALUE', 9)")
    source = "import os\ndef fit(trial):\n os.environ['VALUE'] = str(trial.number)\n"
    project.write_files({"f.py": source + " import library\n return int(library.VALUE)"})
    assert [trial["loss"] for trial in collect_metrics(project)] == [0, 1, 2]


def test_a_library_that_starts_a_thread_has_it_in_every_trial(project, tmp_path, monkeypatch):
    source = "import threading as t; THREAD = t.Thread(target=t.Event().wait, daemon=True)\n"
    install_libraries(tmp_path, monkeypatch, library=source + "THREAD.start()")
    project.write_files({"f.py": "import library\ndef fit(x): return library.THREAD.is_alive()"})
    assert [trial["loss"] for trial in collect_metrics(project)] == [1, 1, 1]


def test_a_library_that_crashes_the_fork_server_fails_no_trial(project, tmp_path, monkeypatch):
    source = "import os, sys\nif 'f' not in sys.modules: os._exit(1)"
    install_libraries(tmp_path, monkeypatch, library=source)
    project.write_files({"f.py": "import library\ndef fit(x): return {'loss': 1, 'absent': None}"})
    assert collect_metrics(project) == [{"loss": 1}] * 3


USES_MULTIPROCESSING = """
import multiprocessing, pickle
SCALE = 3

class Box:
    def __init__(self, value): self.value = value

def scale(box):
    return Box(SCALE * box.value)

def fit(x):
    metrics = {"loss": pickle.loads(b"c__main__\\nBox\\n.") is Box}
    for method in multiprocessing.get_all_start_methods():
        with multiprocessing.get_context(method).Pool(1) as pool:
            metrics[method] = pool.apply_async(scale, [Box(2)]).get(60).value
    return metrics
"""


def test_every_start_method_runs_the_file_as_it_was_when_the_sweep_began(project):
    project.write_files({"my-model.v2.py": USES_MULTIPROCESSING, "sweep.py": "broken("})
    driver = project.start_search(function="my-model.v2.py:fit", x=UNIT_RANGE)
    project.write_files({"my-model.v2.py": "broken("})
    expected = {"loss": 1, "fork": 6, "spawn": 6, "forkserver": 6}
    assert driver.finish().records[0].metrics == expected


HAS_CHILDREN = """
import os, pathlib, subprocess, time, sweep

def fit(trial):
    orphan = subprocess.check_output("sleep 600 >/dev/null & echo $!", shell=True)
    child = subprocess.Popen(["sleep", "600"], start_new_session=True)
    pids = {"trial": os.getpid(), "child": child.pid, "orphan": int(orphan)}
    try:
        yield sweep.Report({"loss": trial.reports, **pids}, checkpoint=b"1")
        pathlib.Path("continued").touch()
        time.sleep(600)
    finally:
        pathlib.Path("cleaned up").touch()
"""


def get_pids(message):
    return [int(message.reports[-1].metrics[name]) for name in ("trial", "child", "orphan")]


@linux_only
def test_a_trial_waits_at_a_report_and_its_processes_end_when_it_is_stopped(project, monkeypatch):
    project.write_files({"f.py": HAS_CHILDREN})
    monkeypatch.chdir(project.directory)
    messages = run_attempt(
        project.start_search(function="f.py:fit").worker_context, TrialAssignment(0, {})
    )
    pids = get_pids(next(messages))
    time.sleep(0.2)
    assert all(map(is_running, pids)) and not (project.directory / "continued").exists()
    messages.close()
    assert not any(map(is_running, pids)) and (project.directory / "cleaned up").exists()


@linux_only
@pytest.mark.parametrize("killed_process", ["trial", "fork server"])
def test_a_killed_process_is_a_lost_worker_and_the_trial_restarts_from_its_checkpoint(
    project, killed_process
):
    source = "import os, sweep\ndef fit(trial):\n if trial.checkpoint: return trial.reports\n"
    source += " yield sweep.Report({'loss': 5, 'pid': os.getpid()}, checkpoint=b'1')"
    project.write_files({"f.py": source})
    driver = project.start_search(function="f.py:fit", x=UNIT_RANGE)
    driver.begin_trial()
    driver.step(0)
    process = psutil.Process(int(driver.result.records[0].reports[0].metrics["pid"]))
    (process if killed_process == "trial" else process.parent()).kill()
    wait_until(lambda: not is_alive(process))
    with pytest.raises(
        TrialProcessDied, match="signal 9" if killed_process == "trial" else killed_process
    ):
        driver.step(0)
    driver.lose_worker(0)
    (record,) = driver.finish().records
    assert (record.state, record.metrics["loss"]) == ("complete", 1)


WORKER = """
import pickle, sys
from sweep.execution.worker import run_attempt
from sweep.execution.messages import TrialAssignment
messages = run_attempt(pickle.load(sys.stdin.buffer), TrialAssignment(0, {}))
pickle.dump(next(messages), sys.stdout.buffer)
sys.stdout.flush()
next(messages)
"""


@linux_only
def test_a_trials_processes_end_when_its_worker_is_killed(project, monkeypatch):
    project.write_files({"f.py": HAS_CHILDREN})
    monkeypatch.chdir(project.directory)
    context = project.start_search(function="f.py:fit").worker_context
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", WORKER], **pipes) as worker:
        pickle.dump(context, worker.stdin)
        worker.stdin.close()
        pids = get_pids(pickle.load(worker.stdout))
        pids.append(psutil.Process(pids[0]).ppid())
        wait_until((project.directory / "continued").exists)
        os.kill(worker.pid, signal.SIGKILL)
    wait_until(lambda: not any(map(is_running, pids)), 20)


LEAVES_FILES_OPEN = """
import atexit, gzip, os, pathlib, threading

def fit(x):
    global PLAIN, COMPRESSED
    directory = pathlib.Path(__file__).parent
    PLAIN, COMPRESSED = open(directory / "plain", "w"), gzip.open(directory / "compressed", "wt")
    COMPRESSED.write("text")
    atexit.register(PLAIN.write, " atexit")
    threading.Timer(0.1, PLAIN.write, ["thread"]).start()
    print("from Python", x)
    os.system("echo from a child >&2")
    return 0
"""


def test_output_reaches_each_trials_log_and_open_files_are_written_at_exit(project):
    project.write_files({"f.py": LEAVES_FILES_OPEN})
    context = replace(
        project.start_search(function="f.py:fit", x=UNIT_RANGE).worker_context, echo_output=False
    )
    for number in range(2):
        list(run_attempt_with_capture(context, TrialAssignment(number, {"x": number})))
        log = b"".join(
            map(
                context.store.read,
                sorted(context.store.list_sizes(context.get_trial_prefix(number))),
            )
        )
        assert log.count(b"from ") == 2 and b"from Python %d\nfrom a child\n" % number in log
    assert (project.directory / "plain").read_text() == "thread atexit"
    assert gzip.decompress((project.directory / "compressed").read_bytes()) == b"text"


RAISES_ERRORS = """
import sweep
class CustomError(FloatingPointError): ...

def fit(kind):
    match kind:
        case "diverges": raise CustomError("overflow")
        case "exits": raise SystemExit(3)
        case "metric": return {"loss": [1, 2]}
        case "file": return sweep.Report({"loss": 1}, artifacts={"a": CustomError()})
        case "cuda": raise ValueError("step failed") from RuntimeError("CUDA error: assert")
"""


def test_errors_are_classified_as_if_the_worker_had_raised_them(project):
    project.write_files({"f.py": RAISES_ERRORS})
    context = replace(project.start_search(function="f.py:fit", kind="").worker_context, gpus=1)
    expected_reasons = {
        "diverges": "CustomError: overflow",
        "exits": "SystemExit: 3",
        "metric": "TypeError: the metric loss must be a number, not [1, 2]",
        "file": "TypeError: the file a must be bytes, not CustomError",
    }
    for kind, reason in expected_reasons.items():
        (message,) = run_attempt(context, TrialAssignment(0, {"kind": kind}))
        assert isinstance(message, TrialRaised)
        assert (message.reason, message.diverged) == (reason, kind == "diverges")
        assert ('raise CustomError("overflow")' in message.traceback) == (kind == "diverges")
    with pytest.raises(TrialError, match="step failed"):  # which makes Tune replace the actor
        list(run_attempt(context, TrialAssignment(0, {"kind": "cuda"})))
