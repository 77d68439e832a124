"""Generated scripts and functions give the same results standalone and in a sweep with kills."""

import contextlib
import json
import random
import subprocess
import sys
import time

import psutil
import pytest
import yaml

TRAINING = """
import json, os, pathlib, sys, time
import shared_state

def train(rate, epoch_count, saved):
    shared_state.calls.append(rate)
    weight, momentum, epoch = 1.0 * len(shared_state.calls), 0.0, 0
    if saved:
        {load}
    while epoch < epoch_count:
        time.sleep({epoch_seconds})
        momentum = 0.3 * momentum + weight
        weight, epoch = weight - rate * momentum, epoch + 1
        yield epoch, abs(weight), json.dumps([weight, momentum, epoch])
"""
SCRIPT = """
rate, epoch_count, checkpoint = float(sys.argv[1]), int(sys.argv[2]), pathlib.Path(sys.argv[3], "c")
for epoch, loss, state in train(rate, epoch_count, checkpoint.exists() and checkpoint.read_text()):
    pathlib.Path(f"model-{epoch}.txt").write_text(state)
    checkpoint.write_text(state)
    print(json.dumps({"epoch": epoch, "loss": loss}), flush=True)
print(json.dumps({"latency": rate}))
"""
FUNCTION = """
from sweep import Report

def fit(trial):
    rate = trial.settings["rate"]
    for epoch, loss, state in train(rate, trial.settings["epochs"], trial.checkpoint):
        yield Report({"epoch": epoch, "loss": loss}, checkpoint=state.encode())
    return {"latency": rate}
"""
LOAD = "weight, momentum, epoch = json.loads(saved)"
RESUME_CODE = {
    "exact": LOAD,
    "never_loads": "pass",
    "restarts_epochs": f"{LOAD}; epoch = 0",
    "adds_epochs": f"{LOAD}; epoch_count += epoch",
    "loses_momentum": f"{LOAD}; momentum = 0",
}


def generate_stage(rng, directory, name, *, is_command, resume):
    """Write the stage's program, and the script that gives its expected results."""
    training = TRAINING.format(load=RESUME_CODE[resume], epoch_seconds=0.45 if is_command else 0.05)
    (directory / f"{name}.py").write_text(training + (SCRIPT if is_command else FUNCTION))
    reference = TRAINING.format(load="pass", epoch_seconds=0) + SCRIPT
    (directory / "reference.py").write_text(reference)
    stage = {"minimize": "loss", "trials": 4, "rate": {"log": [0.02, 0.3]}, "restarts": 9}
    stage["epochs"] = {"choice": [5, 8]} if rng.random() < 0.4 else 6
    if rng.random() < 0.4:
        stage["constraints"] = {"latency": {"max": 0.2}}
    if not is_command:
        return stage | {"function": f"{name}.py:fit"}
    command = f"python {name}.py {{rate}} {{epochs}} {{checkpoints}}"
    return stage | {"command": command, "resumable": resume == "exact" or rng.random() < 0.8}


def run_standalone(project, settings, directory):
    (checkpoints := directory / "checkpoints").mkdir(parents=True)
    arguments = map(str, (settings["rate"], settings["epochs"], checkpoints))
    command = [sys.executable, project / "reference.py", *arguments]
    output = subprocess.check_output(command, cwd=directory, text=True)
    return [json.loads(line) for line in output.splitlines()]


def read_tree(directory):
    paths = (path for path in directory.rglob("*") if path.is_file())
    return {str(path.relative_to(directory)): path.read_bytes() for path in paths}


def kill_one_worker(job, rng):
    with contextlib.suppress(psutil.Error):
        children = psutil.Process(job.process.pid).children(recursive=True)
        workers = [child for child in children if "TrialActor.train" in " ".join(child.cmdline())]
        if workers:
            rng.choice(workers).kill()
            return True
    return False


@pytest.mark.long
@pytest.mark.parametrize("seed", range(4))
def test_scores_files_and_best_trials_match_standalone_runs(users, seed):
    rng, user = random.Random(seed), users()
    (project := user.directory / "project").mkdir()
    (project / "shared_state.py").write_text("calls = []")
    resume_faults = rng.sample(sorted(RESUME_CODE.keys() - {"exact"}), 2)
    programs = [
        (True, "exact"),
        (True, resume_faults[0]),
        (False, "exact"),
        (False, resume_faults[1]),
    ]
    stages = {
        f"stage{index}": generate_stage(
            rng, project, f"stage{index}", is_command=is_command, resume=resume
        )
        for index, (is_command, resume) in enumerate(programs)
    }
    (project / "spec.yaml").write_text(yaml.safe_dump({"name": "generated", "custom": stages}))

    job = user.start_sweep("run", "project/spec.yaml")
    job.wait_for(" paused: ")
    job.kill()
    job = user.start_sweep("run", "project/spec.yaml")
    for name in stages:
        job.wait_for(f"{name}: ")
        time.sleep(rng.uniform(1.5, 4))
        kill_one_worker(job, rng)
    job.wait_for_exit()

    for name, result in user.audit_sweep("generated").stages.items():
        assert not result.filter_by_state("failed"), job.log
        feasible_losses = {}
        for record in result.filter_by_state("complete"):
            directory = user.directory / "standalone" / f"{name}-{record.number}"
            expected = run_standalone(project, record.settings, directory)
            assert [report.metrics for report in record.reports if report.metrics] == expected
            if "constraints" not in stages[name] or record.settings["rate"] <= 0.2:
                feasible_losses[record.number] = expected[-2]["loss"]
            if "command" in stages[name]:
                export_directory = user.directory / "saved" / directory.name
                user.run_cli("show", f"generated/{directory.name}", "--save", export_directory)
                assert read_tree(export_directory) == read_tree(directory)
        assert result.rank_trials()[0].number == min(feasible_losses, key=feasible_losses.get)
