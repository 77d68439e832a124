"""Run the `ablations` preset with only the libraries of `ipd`, on a GPU if there is one.

Usage: python -m benchmarks.ablations DIRECTORY

Each training saves its scores in DIRECTORY, and is skipped if they exist.
"""

import argparse
import functools
import json
from pathlib import Path

import numpy as np
import yaml

from ipd.config.nested_dict import merge_dicts
from ipd.devices import choose_device
from ipd.evaluation.benchmark import ROOMS_DIRECTORY, Benchmark
from ipd.evaluation.scoring import create_method_predictor, score_items
from ipd.inference.settings import Inference
from ipd.paradigms.photos import find_photos
from ipd.paradigms.shards import ShardSources, make_shard
from ipd.statistics import bootstrap_mean
from ipd.training.dictionaries import Dictionaries
from ipd.training.settings import Recipe
from ipd.training.trainer import Trainer

PRESET = yaml.safe_load((Path(__file__).parent.parent / "sweep/presets/ablations.yaml").read_text())
TRAINING_VARIANTS, AVERAGING_VARIANTS = (
    PRESET[stage]["baselines"] for stage in ("train", "refine")
)


def create_settings(stage, settings_class, *overrides):
    """Build `settings_class` from the preset's `stage`, without its search keys."""
    settings = {
        key: value
        for key, value in PRESET[stage].items()
        if key in settings_class.__dataclass_fields__
    }
    return settings_class.from_dict(merge_dicts(settings, *overrides))


def score_averaging(trainer, averaging):
    """Return the WHDR of each `select` room for the variant `averaging`."""
    overrides, metric = dict(AVERAGING_VARIANTS[averaging]), PRESET["metric"]
    weights = overrides.pop("weights")
    model = trainer.create_model(weights, inference=create_settings("refine", Inference, overrides))
    scores = score_items(
        create_method_predictor(model), Benchmark.open(ROOMS_DIRECTORY).get_split("select")
    )
    return scores.to_table(metric, scores.find_best_threshold(metric))[metric].tolist()


def print_table(rows):
    base = 100 * np.array(rows["base"])
    for name, scores in rows.items():
        percent = 100 * np.array(scores)
        effect = "{:+.1f} ({:+.1f} to {:+.1f})".format(*bootstrap_mean(percent, base))
        print(f"| `{name}` | {percent.mean():.1f} | {effect} |")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory", type=Path)
    parser.add_argument("--photos", type=Path)
    parser.add_argument("--images", type=int, default=640_000)
    parser.add_argument("--only", nargs="+", choices=TRAINING_VARIANTS, default=TRAINING_VARIANTS)
    arguments = parser.parse_args()
    arguments.directory.mkdir(parents=True, exist_ok=True)
    sources = ShardSources(tuple(find_photos(arguments.photos)))
    load_shard = functools.cache(functools.partial(make_shard, sources=sources))
    paper_settings = {"images": arguments.images, "batch": 128, "averaging": {"every_images": 5000}}
    for name in arguments.only:
        if (file := arguments.directory / f"{name}.json").exists():
            continue
        recipe = create_settings("train", Recipe, paper_settings, TRAINING_VARIANTS[name])
        dictionaries = Dictionaries(
            recipe.list_shards(has_stacks=False), load_shard, choose_device()
        )
        trainer = Trainer(recipe, dictionaries)
        trainer.train_until(recipe.step_count)
        averagings = AVERAGING_VARIANTS if name == "base" else ["base"]
        file.write_text(json.dumps({key: score_averaging(trainer, key) for key in averagings}))
    files = {name: arguments.directory / f"{name}.json" for name in TRAINING_VARIANTS}
    results = {name: json.loads(file.read_text()) for name, file in files.items() if file.exists()}
    if "base" in results:
        print_table({name: scores["base"] for name, scores in results.items()})
        print()
        print_table(results["base"])


if __name__ == "__main__":
    main()
