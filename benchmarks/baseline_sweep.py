"""Baseline sweeps that run in one process and log an MLflow run for each trial.

Usage: python -m benchmarks.baseline_sweep trials|sweep SPEC

The results are written to $SWEEP_HOME/trials.csv.
"""

import copy
import functools
import itertools
import sys
from pathlib import Path

import yaml

from sweep import environment


def _log_run(params, score):
    import mlflow

    with mlflow.start_run():
        mlflow.log_params(params)
        mlflow.log_metric("score", score)
    return params | {"score": score}


def run_trials(spec, home):
    """Run Optuna's TPE sampler with a study in SQLite."""
    import optuna

    from benchmarks.free_trial import compute_score

    def objective(trial):
        x = trial.suggest_float("x", 0, 1)
        rows.append(_log_run({"x": x}, compute_score(x)))
        return rows[-1]["score"]

    rows = []
    sampler = optuna.samplers.TPESampler(seed=0)
    study = optuna.create_study(storage=f"sqlite:///{home}/optuna.db", sampler=sampler)
    study.optimize(objective, spec["custom"]["quick"]["trials"])
    return rows


def _train_averages(recipe, dictionaries):
    """Train once, and return the moving averages of the weights by name."""
    import torch

    from benchmarks import baselines

    averages = {}
    for step, (decomposer, _) in enumerate(baselines.iter_training_steps(recipe, dictionaries), 1):
        averages = averages or {decay: copy.deepcopy(decomposer) for decay in recipe.averaging.ema}
        with torch.no_grad():
            for decay, average in averages.items():
                for mean, value in zip(average.parameters(), decomposer.parameters(), strict=True):
                    mean.lerp_(value, (1 - decay) / (1 - decay**step))
    return {f"ema-{decay:g}": average for decay, average in averages.items()}


def run_sweep(spec, home):
    """Train once per patch size, then score each weight average with each inference setting."""
    import torch

    from benchmarks import baselines
    from ipd.evaluation.benchmark import Benchmark
    from ipd.evaluation.scoring import create_method_predictor, score_items
    from ipd.inference.settings import Inference
    from ipd.paradigms.shards import ShardSources, make_shard, plan_shards
    from ipd.training.dictionaries import Dictionaries
    from ipd.training.settings import Recipe

    train, refine, rows = spec["train"], spec["refine"], []
    fixed_settings = {
        key: train[key] for key in ("images", "batch", "network", "paradigm", "averaging")
    }
    items = Benchmark.open(Path(spec["benchmark"])).get_split("select")
    sources = ShardSources(tuple(sorted(Path(spec["photos"]).iterdir())))
    shards = plan_shards(Recipe.from_dict(fixed_settings).paradigm, real=True)
    dictionaries = Dictionaries(
        shards, lambda shard: make_shard(shard, sources), torch.device("cpu")
    )
    for patch_px in train["discriminator"]["patch_px"]["choice"]:
        averages = _train_averages(
            Recipe.from_dict(fixed_settings | {"discriminator": {"patch_px": patch_px}}),
            dictionaries,
        )
        choices = (refine[key]["choice"] for key in ("weights", "tiles", "scales"))
        for weights, tiles, scales in itertools.product(*choices):
            settings = Inference(working_px=refine["working_px"], tiles=tiles, scales=scales)
            decompose = functools.partial(baselines.decompose, averages[weights], settings=settings)
            scores = score_items(create_method_predictor(decompose), items)
            whdr = scores.to_table("whdr_ratio", scores.find_best_threshold("whdr_ratio"))[
                "whdr_ratio"
            ].mean()
            params = {"patch_px": patch_px, "weights": weights, "tiles": tiles, "scales": scales}
            rows.append(_log_run(params, whdr))
    return rows


def main(kind, spec):
    environment.configure_libraries()
    import mlflow
    import pandas as pd

    home = environment.get_sweep_home()
    home.mkdir()
    mlflow.set_tracking_uri(f"sqlite:///{home}/mlflow.db")
    mlflow.set_experiment("plain")
    pd.DataFrame({"trials": run_trials, "sweep": run_sweep}[kind](spec, home)).to_csv(
        home / "trials.csv"
    )


if __name__ == "__main__":
    main(sys.argv[1], yaml.safe_load(Path(sys.argv[2]).read_text()))
