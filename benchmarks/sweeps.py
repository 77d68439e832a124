"""Benchmark rows that time complete sweeps, each as one command in an empty directory."""

import os
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import pandas as pd
import yaml

from benchmarks.kernels import summarise_speedup
from ipd.evaluation.benchmark import ROOMS_DIRECTORY
from ipd.paradigms.photos import find_photos

ROOT = Path(__file__).parent.parent


def create_private_env(home):
    """Return an environment without the user's cluster, store or servers."""
    inherited = {
        name: value
        for name, value in os.environ.items()
        if not name.startswith(("SWEEP_", "MLFLOW_TRACKING", "RAY_ADDRESS"))
    }
    return inherited | {"SWEEP_HOME": str(home), "PYTHONPATH": str(ROOT)}


def time_command(home, *arguments):
    start_time = time.perf_counter()
    process = subprocess.run(
        [sys.executable, *map(str, arguments)],
        env=create_private_env(home),
        cwd=home.parent,
        capture_output=True,
    )
    if process.returncode:
        raise SystemExit(process.stderr.decode()[-3000:])
    return time.perf_counter() - start_time


def _run_both_sweeps(directory, kind, spec):
    """Return the times of the candidate and the baseline, and the trial table of each."""
    (file := directory / "spec.yaml").write_text(yaml.safe_dump(spec))
    candidate = time_command(directory / "candidate", "-m", "sweep.run", file)
    baseline = time_command(directory / "baseline", "-m", "benchmarks.baseline_sweep", kind, file)
    time_command(
        directory / "candidate", "-c", "import sweep; sweep.trials().to_csv('candidate/trials.csv')"
    )
    tables = (pd.read_csv(directory / side / "trials.csv") for side in ("candidate", "baseline"))
    return (candidate, baseline), *tables


def create_trials_spec(count):
    search = {"minimize": "score", "sampler": "tpe", "trials": count, "x": {"uniform": [0, 1]}}
    return {"custom": {"quick": {"function": "benchmarks.free_trial:compute_score", **search}}}


def measure_trials(count, rounds):
    seconds = []
    for _ in range(rounds):
        with tempfile.TemporaryDirectory() as directory:
            pair, candidate, baseline = _run_both_sweeps(
                Path(directory), "trials", create_trials_spec(count)
            )
        seconds.append(pair)
        for scores in (candidate["metrics.score"], baseline["score"]):
            if scores.count() != count or scores.min() > 10 / count**2:
                raise SystemExit("trials: a sweep lost a trial or missed the optimum")
    return summarise_speedup(seconds)


def create_sweep_spec(directory):
    """Return a spec in which one baseline training costs about as much as 20 scorings."""
    for name, files in (
        ("rooms", sorted(ROOMS_DIRECTORY.iterdir())[:14]),
        ("photos", find_photos(None)),
    ):
        (directory / name).mkdir()
        for file in files:
            shutil.copy(file, directory / name)
    train = {
        **{
            "trials": 4,
            "finalists": 4,
            "reports": 1,
            "sampler": "grid",
            "images": 1920,
            "batch": 16,
        },
        "network": {"size": "medium"},
        "paradigm": {"dictionary_size": 500},
        "averaging": {"ema": [0.8, 0.95, 0.99], "every_images": 16},
        "discriminator": {"patch_px": {"choice": [10, 22, 29, 48]}},
    }
    refine = {
        **{"trials": 48, "sampler": "grid", "working_px": 256},
        "weights": {"choice": ["ema-0.8", "ema-0.95", "ema-0.99"]},
        "tiles": {"choice": [5, 6]},
        "scales": {"choice": [2, 3]},
    }
    return {
        "benchmark": str(directory / "rooms"),
        "photos": str(directory / "photos"),
        "train": train,
        "refine": refine,
    }


def _compute_whdr_difference(candidate, baseline):
    """Return the mean difference in WHDR between trials that have the same settings."""
    finalists = candidate[candidate.stage == "train"].sort_values(
        "metrics.whdr_ratio", kind="stable"
    )
    candidate = candidate[candidate.stage == "refine"].copy()
    candidate["params.patch_px"] = finalists["params.discriminator.patch_px"].to_numpy()[
        candidate["params.finalist"].astype(int)
    ]
    keys = ["patch_px", "weights", "tiles", "scales"]
    pairs = candidate.merge(baseline, left_on=[f"params.{key}" for key in keys], right_on=keys)
    if len(pairs.dropna(subset=["metrics.whdr_ratio", "score"])) != 48:
        raise SystemExit("sweep: the sweeps did not both score all 48 combinations")
    return float(np.abs(pairs["metrics.whdr_ratio"] - pairs["score"]).mean())


def measure_sweep():
    with tempfile.TemporaryDirectory() as directory:
        seconds, candidate, baseline = _run_both_sweeps(
            Path(directory), "sweep", create_sweep_spec(Path(directory))
        )
    if (difference := _compute_whdr_difference(candidate, baseline)) > 0.015:
        raise SystemExit(f"sweep: the sweeps' WHDRs differ by {difference:.3f}")
    trainings = candidate[candidate.stage == "train"]
    return summarise_speedup([seconds]) | {
        "warm_start_up_s": trainings["metrics.time/start_up_s"].iloc[-1],
        "training_share": (trainings["metrics.time/training_share"]).median(),
        "difference": difference,
    }
