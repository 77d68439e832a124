"""Objectives and plugins that tests run on real workers.

They record their events as empty marker objects in the store, which `User.read_marks` lists.
"""

import os
import re
import signal
import subprocess
import time
import uuid
from pathlib import Path

import numpy as np

from sweep import Report


def get_marker_prefix(trial, kind):
    return f"marks/{trial.settings['tag']}/{kind}"


def write_marker(trial, kind, *numbers):
    path = "/".join(map(str, (trial.number, *numbers)))
    trial.store.write(f"{get_marker_prefix(trial, kind)}/{path}/{uuid.uuid4().hex}", b"")


def write_first_marker(trial, kind):
    """Write a marker, and return whether it is the first of its kind for this trial."""
    existing = trial.store.list_sizes(f"{get_marker_prefix(trial, kind)}/{trial.number}")
    write_marker(trial, kind)
    return not existing


def kill_process():
    os.kill(os.getpid(), signal.SIGKILL)


def corrupt_latest_checkpoint(trial):
    key = max(trial.store.list_sizes(f"{trial.prefix}/checkpoints"))
    trial.store.write(key, trial.store.read(key)[:-1])


def count_steps(trial):
    """Keep a step count in the checkpoint, so that a lost or repeated step changes the loss."""
    settings, step_count = trial.settings, int(trial.checkpoint or 0)
    for step in range(trial.reports, settings.get("steps", 4)):
        if step == settings.get("die_at") and write_first_marker(trial, "died"):
            if settings.get("corrupt"):
                corrupt_latest_checkpoint(trial)
            kill_process()
        if trial.store.exists(get_marker_prefix(trial, "enough")):
            return
        if not trial.store.exists(get_marker_prefix(trial, "hurry")):
            time.sleep(settings.get("pause", 0))
        write_marker(trial, "did", step)
        step_count += 1
        checkpoint = str(step_count).encode() + b" " * settings.get("padding", 0)
        yield Report({"loss": settings["x"] + 1 / step_count}, checkpoint=checkpoint)


def inject_failure(trial):
    match trial.settings["failure"]:
        case "nan":
            return float("nan")
        case "infinity":
            return float("-inf")
        case "raises":
            raise ValueError("<b>broken</b> by postgresql://me:hunter2secret@db")
        case "memory":
            return np.ones(2**58, np.uint8).mean()
        case "killed":
            kill_process()
        case "missing_metric":
            return {"accuracy": 1}
    return trial.settings["x"]


def compute_two_objectives(trial):
    x = trial.settings["x"]
    return {"loss": x, "cost": (x - 0.7) ** 2}


def check_shared_gpu(trial):
    """Return 0 if two trials run concurrently on one declared GPU, and otherwise 1."""
    deadline = time.time() + 60
    write_marker(trial, "did", 0)
    prefix = get_marker_prefix(trial, "did")
    while len(trial.store.list_sizes(prefix)) < 2 and time.time() < deadline:
        time.sleep(0.1)
    is_shared = (
        time.time() < deadline
        and (trial.gpus, trial.device) == (0.5, "cpu")  # torch cannot use a declared GPU.
        and os.environ["CUDA_VISIBLE_DEVICES"] == "0"
    )
    return float(not is_shared)


def hang_in_second_trial(trial):
    """In trial 1, start a child process and then hang while holding the GIL."""
    if trial.number == 1:
        write_marker(trial, "child", subprocess.Popen(["sleep", "600"]).pid)
        print("about to hang", flush=True)
        time.sleep(0.5)
        re.match(r"(a+)+b", "a" * 99)
    return trial.settings["x"]


def generate_stripes(rng, count):
    albedo = rng.integers(40, 255, (count, 3, 1, 8), dtype=np.uint8).repeat(16, 3).repeat(128, 2)
    return albedo, np.full((count, 1, 128, 128), 200, np.uint8)


def generate_stripes_after_crash(rng, count):
    """Kill the first shard actor that calls this paradigm."""
    flag_path = Path(os.environ["SWEEP_HOME"], "shard-actor-died")
    if count > 2 and not flag_path.exists():  # The driver validates the paradigm with 2 samples.
        flag_path.touch()
        kill_process()
    return generate_stripes(rng, count)


def compute_offset_loss(predicted, true, image):
    return 1000 + (predicted.albedo - true.albedo).square().mean()


def crash_after_low_losses(trial):
    """Report low losses and crash on the first attempt. Report higher losses on the second."""
    key = get_marker_prefix(trial, "died")
    if not trial.store.exists(key):
        trial.store.put(key, b"")
        yield from (0.8, 0.6, 0.3, 0.1)
        kill_process()
    yield from (0.95, 0.9)
    return 0.85


def report_edge_cases(trial):
    """Print secrets, and report unusual metric names and values."""
    settings = trial.settings
    print("connecting with", settings, flush=True)
    assert settings["since"] == "2024-01-31" and settings["api_key"].endswith("andmore")
    yield Report({"val.loss": 1, "auxiliary": 1e308, "recall/": 1}, images={"plot": b"<svg/>"})
    return {
        "val.loss": len(settings["source"].partition("hunter")[0]) * -1e307,
        "auxiliary": float("nan"),
    }
