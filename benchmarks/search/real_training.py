"""Compare searches on a real training, through `sweep run`, with real pausing and checkpoints."""

import tempfile
from pathlib import Path

import pandas as pd
import yaml

from benchmarks.sweeps import time_command
from ipd.statistics import bootstrap_mean

EPOCH_COUNT = 26
SPACE = {
    "rate": {"log": [1e-3, 1]},
    "momentum": {"uniform": [0, 0.98]},
    "weight_decay": {"log": [1e-6, 1e-1]},
    "width": {"int": [8, 96], "log": True},
    "depth": {"int": [1, 4]},
}
SEARCHES = {
    "auto_5": (5, {}),
    "auto_10": (10, {}),
    "gp_10": (10, {"sampler": "gp", "pruner": "none"}),
    "tpe_halving_10": (10, {"sampler": "tpe", "pruner": "halving"}),
}
"""Each search's budget in trainings, and its keys in the spec."""


def _create_stage(training_count, options):
    return {
        "function": "benchmarks.search.spirals:train",
        "minimize": "loss",
        "total_reports": training_count * EPOCH_COUNT,
        "concurrency": 1,
        "settings": SPACE | {"epochs": EPOCH_COUNT},
        **options,
    }


def _run_searches(directory, seed):
    """Return the best validation loss of each search."""
    stages = {name: _create_stage(*search) for name, search in SEARCHES.items()}
    (spec_path := directory / "spec.yaml").write_text(yaml.dump({"seed": seed, "custom": stages}))
    time_command(directory / "home", "-m", "sweep.run", spec_path)
    time_command(directory / "home", "-c", "import sweep; sweep.trials().to_csv('trials.csv')")
    trials = pd.read_csv(directory / "trials.csv")
    return trials[trials.state == "complete"].groupby("stage")["metrics.loss"].min()


def print_table(seed_count):
    with tempfile.TemporaryDirectory() as directory:
        losses = pd.DataFrame([_run_searches(Path(directory), seed) for seed in range(seed_count)])
    print("\nreal_training: mean validation loss of the best trial\n")
    for name in SEARCHES:
        print(
            "| {} | {:.4f} ({:.4f} to {:.4f}) |".format(name, *bootstrap_mean(losses[name].values))
        )
