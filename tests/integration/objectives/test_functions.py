"""`function:` stages, whose files must behave as they do under `python f.py`."""

import os
import pickle
import random
import shutil
import sys
from dataclasses import replace

import numpy as np
import pytest

import sweep
from ipd.errors import InputError
from sweep.objectives.directory_snapshot import DirectorySnapshot
from sweep.stages.continuation import _check_length_increases

UNIT_RANGE = {"uniform": [0, 1]}


@pytest.mark.parametrize(
    ("source", "expected_message"),
    [
        ("def fit(*, rat): ...", "no parameter rate. Did you mean rat?"),
        ("def fit(rate, data): ...", "the function requires data"),
        ("fit = 3", "expected a function, got int"),
        ("import absent", "cannot load the function (ModuleNotFoundError"),
        ("import os; os._exit(4)", "exited with status 4"),
    ],
)
def test_an_uncallable_function_is_rejected_before_the_sweep_starts(
    project, source, expected_message
):
    project.write_files({"f.py": source})
    with pytest.raises(InputError) as error:
        project.create_pipeline(function="f.py:fit", rate=UNIT_RANGE)
    assert expected_message in str(error.value)


def test_command_keys_are_ordinary_settings_of_a_function(project):
    project.write_files({"f.py": "def fit(trial): return 0"})
    settings = {"command": "ls", "pattern": "(", "folder": "a", "shared": 1, "settings": 2}
    assert project.run_search(function="f.py:fit", **settings)[0].settings == settings
    assert project.identity.settings["custom"]["f"].items() >= settings.items()
    assert not project.create_pipeline(function="f.py:fit", **settings).warnings


def test_a_setting_with_the_name_of_a_stage_key_is_passed_from_under_settings(project):
    project.write_files({"f.py": "def fit(seeds, trials): return seeds + trials"})
    records = project.run_search(function="f.py:fit", settings={"seeds": 3, "trials": 4})
    assert [record.metrics for record in records] == [{"loss": 7}]


MODELS = {"model": {"gb": {"depth": 3}, "rf": {}, "linear": None}}


@pytest.mark.parametrize(
    ("parameters", "space", "expected"),
    [
        ("model, depth=0", {}, ["gb", "linear", "rf"]),
        ("model='gb', depth=0", {}, ["gb", "linear", "rf"]),
        ("trial, model", {}, ["gb", "linear", "rf"]),
        ("model, depth=0", {"baselines": {"a": {"model": "x"}}}, ["gb", "linear", "rf", "x"]),
        ("model", {"cases": {"model": {"a": {}, "b": {}}}}, ["a", "b"]),
        (
            "model='-'",
            {"cases": {"size": {"s": {"cases": {"model": {"a": {}}}}, "l": {}}}},
            [*"-a"],
        ),
        ("model='-'", {"cases": {"model": {"with": {"model": "a"}, "without": {}}}}, ["-", "a"]),
        ("model, depth=0", {"model": "x"}, ["x", "x"]),
    ],
)
def test_a_parameter_named_like_a_case_gets_its_label_unless_a_setting_has_that_name(
    project, parameters, space, expected
):
    project.write_files({"f.py": f"def fit({parameters}): return {{'loss': 0, model: 1}}"})
    records = project.run_search(
        function="f.py:fit", trials=9, sampler="grid", **{"cases": MODELS} | space
    )
    assert (
        sorted(name for record in records for name in record.metrics if name != "loss") == expected
    )


def test_keyword_settings_get_no_label(project):
    project.write_files({"f.py": "def fit(**settings): return len(settings)"})
    records = project.run_search(function="f.py:fit", trials=9, sampler="grid", cases=MODELS)
    assert [record.metrics["loss"] for record in records] == [1, 0]


SCRIPT = """
from __future__ import annotations
import argparse, dataclasses, importlib, multiprocessing, os, pathlib, pickle, random, threading
import numpy as np
import helper
from kit import part

np.random.seed(0)
random.seed(1)
DATA, LOCK = np.arange(100.0), threading.Lock()
ARGS = argparse.ArgumentParser().parse_args()
OFFSET = float(pathlib.Path(__file__).with_name("offset.txt").read_text())
assert "SET_AT_THE_TOP" not in os.environ
os.environ["SET_AT_THE_TOP"] = "1"

@dataclasses.dataclass
class Box:
    value: int

def double(x):
    return 2 * x

def fit(x):
    import late
    unseen = importlib.import_module("un" + "seen")
    DATA[0] += 1
    for module in (helper, part, late, unseen):
        module.CALLS.append(x)
    with multiprocessing.get_context("fork").Pool(1) as pool:
        (four,) = pool.map(double, [2])
    os.chdir("/")
    return {
        "loss": OFFSET + DATA[0] + four + pickle.loads(pickle.dumps(Box(10))).value,
        "calls": sum(len(module.CALLS) for module in (helper, part, late, unseen)),
        "numpy": np.random.rand(),
        "random": random.random(),
    }

if __name__ == "__main__":
    raise SystemExit("the main block must not run")
"""
FILES = {"f.py": SCRIPT, "offset.txt": "100"}
FILES |= dict.fromkeys(("helper.py", "kit/part.py", "late.py", "unseen.py"), "CALLS = []")
FIRST_DRAWS = {"numpy": np.random.RandomState(0).rand(), "random": random.Random(1).random()}
EXPECTED_METRICS = {"loss": 115, "calls": 4, **FIRST_DRAWS}


def test_each_trial_reruns_the_file_as_it_was_when_the_sweep_started(project):
    project.write_files(FILES)
    initial_state = os.getcwd(), list(sys.path), list(sys.argv)  # noqa: PTH109
    driver = project.start_search(function="f.py:fit", x=UNIT_RANGE, trials=3)
    project.write_files({"f.py": "broken(", "helper.py": "broken("})
    assert [record.metrics for record in driver.finish().records] == [EXPECTED_METRICS] * 3
    assert (os.getcwd(), sys.path, sys.argv) == initial_state  # noqa: PTH109


def test_a_node_without_the_project_directory_gets_a_copy(project):
    project.write_files(FILES)
    driver = project.start_search(function="f.py:fit", x=UNIT_RANGE)
    snapshot = pickle.loads(
        pickle.dumps(DirectorySnapshot.read(project.directory, must_be_complete=False))
    )
    shutil.rmtree(project.directory)
    driver.set_objective(replace(driver.worker_context.objective, fetch_snapshot=lambda: snapshot))
    assert driver.finish().records[0].metrics == EXPECTED_METRICS


@pytest.mark.parametrize("name", ["random", "sweep", "numpy", "my-model.v2"])
def test_a_file_may_have_any_name(project, name):
    project.write_files({f"{name}.py": "async def fit(x): return 2"})
    libraries = sys.modules["random"], sys.modules["sweep"], sys.modules["numpy"]
    assert project.run_search(function=f"{name}.py:fit", x=UNIT_RANGE)[0].metrics == {"loss": 2}
    assert libraries == (sys.modules["random"], sys.modules["sweep"], sys.modules["numpy"])


LOGGING = """
import mlflow
mlflow.set_experiment("user experiment")

def fit(trial):
    mlflow.log_params({**trial.settings, "extra": 1, "password": "hunter2"})
    mlflow.end_run()
    with mlflow.start_run(run_name="user run"):
        mlflow.log_param("flag", "another spelling")
        mlflow.log_text("text", "notes.txt")
        for step in range(3):
            mlflow.log_metric("user_metric", trial.number, step)
            yield trial.number + __import__("random").random() / 2
"""


def test_mlflow_calls_in_a_function_log_to_the_trials_run_and_survive_a_restart(project):
    project.write_files({"f.py": LOGGING})
    driver = project.start_search(
        mirrored=True, function="f.py:fit", x=UNIT_RANGE, flag=True, trials=2
    )
    driver.begin_trial()
    driver.step(0)
    driver.mirror.flush()
    first_id = driver.get_runs()[0].info.run_id
    driver.attempts[0].close()
    driver.lose_worker(0)
    assert [record.state for record in driver.finish().records] == ["complete", "pruned"]
    runs = driver.get_runs()
    assert runs[0].info.run_id == first_id
    assert [runs[number].info.status for number in (0, 1)] == ["FINISHED", "KILLED"]
    for number, run in runs.items():
        assert (run.data.metrics["user_metric"], run.info.run_name) == (number, f"f-{number}")
        assert run.data.params.items() >= {"extra": "1", "password": "***", "flag": "true"}.items()
        assert [file.path for file in driver.client.list_artifacts(run.info.run_id)] == [
            "notes.txt"
        ]
    user_experiment_id = driver.client.get_experiment_by_name("user experiment").experiment_id
    assert not driver.client.search_runs(["0", user_experiment_id])
    assert not list(project.directory.glob("ml*"))


def test_continuing_a_trial_with_fewer_epochs_is_rejected(project):
    project.write_files(
        {"t.py": "def fit(epochs):\n    yield from (1 / (1 + n) for n in range(epochs))"}
    )
    (record,) = project.run_search(function="t.py:fit", epochs=10)
    _check_length_increases("f-0", record, {"epochs": 11})
    with pytest.raises(sweep.BadInput, match="f-0 has already trained for 10; got 2"):
        _check_length_increases("f-0", record, {"epochs": 2})
