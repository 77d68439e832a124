"""Benchmark one device with only the libraries of `ipd`, on a GPU if there is one.

Usage: python -m benchmarks.device DIRECTORY

The results are written to `device.json` and `profile.txt` in DIRECTORY.
"""

import argparse
import json
import time
import timeit
from dataclasses import replace
from pathlib import Path

import safetensors.numpy
import torch
from torch.utils.flop_counter import FlopCounterMode

from benchmarks import baselines, kernels
from ipd.devices import choose_device, has_fast_bf16
from ipd.evaluation.benchmark import ROOMS_DIRECTORY, Benchmark
from ipd.evaluation.scoring import create_method_predictor, score_items
from ipd.inference.settings import Inference
from ipd.paradigms.shards import ShardSources, make_shard, plan_shards
from ipd.training.dictionaries import Dictionaries
from ipd.training.settings import Recipe
from ipd.training.trainer import Trainer

SCORING_INFERENCE = Inference(working_px=256, tiles=3, scales=1)


def measure_first_step(recipe):
    """Return the seconds to the first training step, and the loaded dictionaries.

    The `cold` trial loads every shard. The `warm` one changes the rate, a loss and the paradigm.
    """
    overrides = {
        "optimiser": {"rate": 3e-4},
        "loss": {"residual": 0.5},
        "paradigm": {"variant": "dark"},
    }
    trials = {"cold": recipe, "warm": Recipe.from_dict(recipe.to_dict() | overrides)}
    shards = {label: plan_shards(trial.paradigm, real=True) for label, trial in trials.items()}
    sources = ShardSources(kernels.get_sample_photos())
    serialised_shards = {
        shard: safetensors.numpy.save(make_shard(shard, sources))
        for shard in {*shards["cold"], *shards["warm"]}
    }
    dictionaries, seconds = Dictionaries([], serialised_shards.get, choose_device()), {}
    for label, trial in trials.items():
        start_time = time.perf_counter()
        dictionaries.load_shards(
            shards[label], lambda shard: safetensors.numpy.load(serialised_shards[shard])
        )
        Trainer(trial, dictionaries).train_until(1)
        seconds[label] = time.perf_counter() - start_time
    return seconds, dictionaries


def measure_report(recipe, dictionaries):
    """Return the seconds to score the 48 `select` rooms and create a checkpoint."""
    trainer, items = (
        Trainer(recipe, dictionaries),
        Benchmark.open(ROOMS_DIRECTORY).get_split("select"),
    )

    def run_report():
        score_items(
            create_method_predictor(trainer.create_model("last", inference=SCORING_INFERENCE)),
            items,
        )
        trainer.create_checkpoint()

    return min(timeit.repeat(run_report, number=1, repeat=2))


def count_teraflop_per_image(recipe, dictionaries):
    with FlopCounterMode(display=False) as counter:
        next(baselines.iter_training_steps(recipe, dictionaries))
    return counter.get_total_flops() / recipe.batch / 1e12


def measure_peak_teraflops(device):
    """Return the TFLOP/s of a large matrix product, in the precision of training."""
    size = 8192 if device.type == "cuda" else 1024
    dtype = torch.bfloat16 if has_fast_bf16(device) else torch.float32
    matrix = torch.randn((size, size), dtype=dtype, device=device)

    def multiply_ten_times():
        for _ in range(10):
            product = matrix @ matrix
        return product[0, 0].item()

    return 10 * 2 * size**3 / min(timeit.repeat(multiply_ten_times, number=1, repeat=3)) / 1e12


def profile_training(trainer):
    """Return the profiler table of ten training steps."""
    trainer.train_until(2)
    with torch.profiler.profile(acc_events=True) as profiler:
        trainer.train_until(12)
    key = "self_device_time_total" if trainer.device.type == "cuda" else "self_cpu_time_total"
    return profiler.key_averages().table(key, row_limit=80, max_name_column_width=100)


def compare_precisions(recipe, dictionaries):
    """Return the final loss and the WHDR of three seeds in each precision."""
    items, results = Benchmark.open(ROOMS_DIRECTORY).get_split("select"), {"auto": [], "fp32": []}
    for name, runs in results.items():
        for seed in range(3):
            trainer = Trainer(replace(recipe, precision=name, seed=seed), dictionaries)
            trainer.train_until(recipe.step_count * 9 // 10)
            loss = trainer.train_until(recipe.step_count)["loss"]
            scores = score_items(
                create_method_predictor(trainer.create_model("last", inference=SCORING_INFERENCE)),
                items,
            )
            whdr = scores.to_table("whdr_ratio", scores.find_best_threshold("whdr_ratio"))[
                "whdr_ratio"
            ].mean()
            runs.append({"loss": loss, "whdr": whdr})
    return results


def iter_measurements(directory, precision_images):
    """Yield the name and value of each measurement."""
    device = choose_device()
    on_gpu = device.type == "cuda"
    recipe = kernels.PAPER_RECIPE if on_gpu else Recipe()
    yield "device", torch.cuda.get_device_name() if on_gpu else "cpu"
    yield "torch", torch.__version__
    seconds, dictionaries = measure_first_step(recipe)
    yield "first_step_s", seconds
    if on_gpu:
        trainer = Trainer(recipe, dictionaries)
        trainer.prepare()
        if not (trainer.is_compiled and trainer.is_captured):
            raise SystemExit("the paper's recipe fell back to an uncompiled or uncaptured step")
        yield "compiled_gradients_error", trainer.gradient_error
        short_training = Trainer(replace(recipe, images=1000 * recipe.batch), dictionaries)
        short_training.prepare()
        yield "uncompiled_images_per_s", 1000 * recipe.batch / short_training.estimate_seconds()
    yield "train", (row := kernels.measure_training(device.type))
    yield "infer", kernels.measure_inference(device.type)
    yield "minutes_for_32M_images", 32e6 / row["images_per_s"] / 60
    yield (
        "teraflops",
        (teraflops := count_teraflop_per_image(recipe, dictionaries) * row["images_per_s"]),
    )
    yield "peak_teraflops", (peak := measure_peak_teraflops(device))
    yield "share_of_peak", teraflops / peak
    yield "report_s", measure_report(recipe, dictionaries)
    (directory / "profile.txt").write_text(profile_training(Trainer(recipe, dictionaries)))
    if precision_images:
        dictionaries = kernels.create_dictionaries(recipe, device)
        yield (
            "precisions",
            compare_precisions(replace(recipe, images=precision_images), dictionaries),
        )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory", type=Path)
    parser.add_argument(
        "--precisions",
        type=int,
        metavar="IMAGES",
        help="also train on IMAGES images in bf16 and in fp32",
    )
    arguments, results = parser.parse_args(), {}
    arguments.directory.mkdir(parents=True, exist_ok=True)
    for name, value in iter_measurements(arguments.directory, arguments.precisions):
        print(f"{name}: {value}", flush=True)
        results[name] = value
        (arguments.directory / "device.json").write_text(json.dumps(results, indent=1))


if __name__ == "__main__":
    main()
