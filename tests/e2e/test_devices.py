"""Tests of the CPU fallback, resumable final scoring, and unsupported platforms."""

import json
import re
import subprocess
import sys

import pytest

from benchmarks.acceptance import run_steps
from ipd.evaluation.baselines import BASELINES
from ipd.evaluation.benchmark import ROOMS_DIRECTORY, Benchmark
from ipd.evaluation.scoring import create_method_predictor, score_items
from sweep.execution.tasks import run_tasks_locally
from sweep.stages.decomposition.datasets import DecomposerData
from sweep.stages.decomposition.evaluator import Evaluator, ScoringContext
from sweep.stages.decomposition.image_conversion import create_original_files
from sweep.storage.backends import open_store
from tests.helpers.harness import copy_rooms

UNUSABLE_GPU = {"RAY_OVERRIDE_RESOURCES": '{"CPU": 2, "GPU": 1}', "CUDA_VISIBLE_DEVICES": "99"}
SMALL_SWEEP = [
    *("smoke", "--name=toy", "--json", "--set=illuminant=null", "--set=refine.trials=1"),
    *("--set=train.trials=2", "--set=train.images=96", "--set=train.paradigm.dictionary_size=8"),
]


@pytest.mark.long
def test_a_sweep_falls_back_to_the_cpu_and_resumes_its_final_scoring(users):
    user = users()
    user.env_vars |= UNUSABLE_GPU
    arguments = [*SMALL_SWEEP, "--benchmark", copy_rooms(user.directory / "rooms", 10)]
    error_log = user.start_sweep("run", *arguments, "--set=train.gpus=1").wait_for_exit(2).log
    assert "train.gpus is 1, but torch cannot use the cluster's GPU" in error_log

    def list_task_results():
        paths = user.directory.glob("home/store/sweeps/*/.tasks/[0-9a-f]*")
        return {path: path.stat().st_mtime_ns for path in paths}

    job = user.start_sweep("run", *arguments)
    job.wait_for(lambda: len(list_task_results()) >= 4)
    job.kill()
    assert job.log.count("Using the CPU") == 1 and "with 1 CPU per trial" in job.log
    stored_results = list_task_results()

    job = user.start_sweep("run", *arguments)
    job.wait_for(lambda: len(list_task_results()) > len(stored_results) + 1)
    assert stored_results.items() <= list_task_results().items()
    result = job.wait_for_exit().json
    assert not list_task_results()
    assert result["stages"]["train"]["trials"] == {"complete": 2, "pruned": 0, "failed": 0}
    assert result["verdict"]["against"]["the shipped model"]["verdict"] == "worse"

    usage = result["device_usage"]
    assert usage["device"] == "CPU"
    assert all(usage["seconds"][phase] > 0 for phase in ("training", "scoring", "shards", "other"))
    percentages = re.findall(r"(\d+)%", re.search(r"CPU time: .*", job.log)[0])
    assert sum(map(int, percentages)) == pytest.approx(100, abs=3)
    report = (user.directory / "home/reports/toy.html").read_text()
    assert "CPU usage" in report and "final scoring" in report


def test_scoring_in_tasks_equals_scoring_in_one_pass(tmp_path):
    benchmark, store = Benchmark.open(ROOMS_DIRECTORY), open_store(str(tmp_path))
    files = create_original_files(
        [path for item in benchmark.items for path in item.list_files()], ROOMS_DIRECTORY
    )
    context = ScoringContext(DecomposerData(files.upload(store), "whdr_ratio"), store, 1, "cpu")
    task_counts = []

    def run_tasks(title, tasks):
        task_counts.append(len(tasks))
        return run_tasks_locally(title, tasks)

    actual = Evaluator(context, run_tasks).score("photo", "whdr_ratio", "select")
    scores = score_items(create_method_predictor(BASELINES["photo"]), benchmark.get_split("select"))
    expected = scores.to_table("whdr_ratio", scores.find_best_threshold("whdr_ratio"))
    assert max(task_counts) > 1 and actual.threshold == scores.find_best_threshold("whdr_ratio")
    assert actual.table.drop(columns="seconds").equals(expected.drop(columns="seconds"))


@pytest.mark.parametrize(
    "statement", ["sweep.cli.main(['run'])", "sweep.search(abs, {'x': {'uniform': [0, 1]}})"]
)
def test_the_error_on_native_windows_recommends_wsl(statement):
    code = (
        "import sys; sys.modules.update(dict.fromkeys(['pty', 'tty', 'termios', 'fcntl']))\n"
        f"import sweep.cli; sys.platform = 'win32'; {statement}"
    )
    process = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert process.returncode and "Install WSL 2" in process.stderr.splitlines()[-1]


def test_the_acceptance_run_stores_each_result_immediately_and_continues_after_a_failure(tmp_path):
    path = tmp_path / "acceptance.json"
    steps = {
        "raises": lambda: 1 / 0,
        "fails": lambda: {"checks": {"paused": False, "killed": True}},
        "passes": lambda: {
            "checks": {"earlier_results_are_stored": len(json.loads(path.read_text())) == 2}
        },
    }
    assert not run_steps(steps, path)
    results = json.loads(path.read_text())
    assert [result["passed"] for result in results.values()] == [False, False, True]
    assert "ZeroDivisionError" in results["raises"]["error"]
