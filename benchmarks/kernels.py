"""Benchmark rows that need only `ipd`: training, inference and shard generation.

The candidate and the baseline run in separate processes, since `ipd` tunes the allocator. Their
rounds alternate, so that drift in machine speed affects both, and the median ratio is reported.
"""

import functools
import itertools
import multiprocessing
import time
import timeit
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace

import numpy as np
import torch

from benchmarks import baselines
from ipd.decomposer import Decomposer
from ipd.devices import set_thread_count
from ipd.images import GAMMA, read_image, resize_image
from ipd.inference.model import Model
from ipd.inference.settings import Inference
from ipd.paradigms import photos
from ipd.paradigms.settings import Paradigm
from ipd.paradigms.shards import ShardSources, make_shard, plan_shards
from ipd.training.dictionaries import Dictionaries
from ipd.training.settings import Recipe
from ipd.training.trainer import Trainer

ROUNDS = 7
PAPER_RECIPE = Recipe.from_dict(
    {
        "images": 32_000_000,
        "batch": 128,
        "network": {"size": "large"},
        "discriminator": {"width": 32},
    }
)


def get_sample_photos():
    from ipd.evaluation.benchmark import ROOMS_DIRECTORY

    return tuple(sorted(ROOMS_DIRECTORY.glob("*.jpg"))[1:5])


def create_dictionaries(recipe, device):
    sources = ShardSources(get_sample_photos())
    shards = plan_shards(recipe.paradigm, real=recipe.real_tile_count > 0)
    return Dictionaries(shards, lambda shard: make_shard(shard, sources), torch.device(device))


def _initialise_worker(benchmark, *arguments):
    global _rounds
    _rounds = benchmark(*arguments)


def _run_next_round():
    return next(_rounds)


def summarise_speedup(seconds):
    """Return the median, minimum and maximum speed-up of (candidate, baseline) times."""
    candidate, baseline = np.transpose(seconds)
    low, median, high = np.quantile(baseline / candidate, [0, 0.5, 1]).tolist()
    times = {"candidate_s": float(np.median(candidate)), "baseline_s": float(np.median(baseline))}
    return {"speedup": median, "low": low, "high": high, **times}


def compare_with_baseline(benchmark, *arguments, tolerance):
    """Time both implementations, and exit if their results differ by more than `tolerance`.

    `benchmark(is_candidate, *arguments)` yields the seconds and the result of each round. The
    first round is a warm-up.
    """
    spawn = multiprocessing.get_context("spawn")
    candidate, baseline = (
        ProcessPoolExecutor(1, spawn, _initialise_worker, (benchmark, is_candidate, *arguments))
        for is_candidate in (True, False)
    )
    with candidate, baseline:
        results = [
            pool.submit(_run_next_round).result() for pool in [candidate, baseline] * (ROUNDS + 1)
        ]
    seconds = np.reshape([seconds for seconds, _ in results[2:]], (ROUNDS, 2))
    result, expected = (np.asarray(result) for _, result in results[-2:])
    difference = float(np.abs(result - expected).mean() / np.abs(expected).mean())
    if not difference < tolerance:
        raise SystemExit(f"{benchmark.__name__}: the results differ by {difference:.2%}")
    return summarise_speedup(seconds) | {"difference": difference}


def _iter_training_rounds(is_candidate, recipe, device):
    """Yield the seconds per image and the mean loss after each segment of one training."""
    dictionaries, steps, losses = (
        create_dictionaries(recipe, device),
        recipe.step_count // (ROUNDS + 1),
        [],
    )
    compiler = "inductor" if device == "cuda" else None  # as for a training of real length
    trainer = (
        Trainer(recipe, dictionaries, compiler=compiler)
        if is_candidate
        else baselines.iter_training_steps(recipe, dictionaries)
    )
    while True:
        start_time = time.perf_counter()
        if is_candidate:
            losses.append(trainer.train_until(trainer.step + steps)["loss"])
        else:
            losses.append(
                torch.stack([loss for _, loss in itertools.islice(trainer, steps)]).mean().item()
            )
        yield (time.perf_counter() - start_time) / steps / recipe.batch, np.mean(losses)


def measure_training(device, precision="auto"):
    recipe = replace(PAPER_RECIPE, images=128 * 400) if device == "cuda" else Recipe(images=32 * 64)
    row = compare_with_baseline(
        _iter_training_rounds, replace(recipe, precision=precision), device, tolerance=0.03
    )
    return row | {
        "images_per_s": 1 / row["candidate_s"],
        "baseline_images_per_s": 1 / row["baseline_s"],
    }


def _iter_inference_rounds(is_candidate, device, precision, network, weights):
    photo, on_gpu = resize_image(read_image(get_sample_photos()[0]), 341, 512), device == "cuda"
    settings = (
        Inference(working_px=512, tiles=15, scales=5, flips="image") if on_gpu else Inference()
    )
    if is_candidate:
        options = {"inference": replace(settings, precision=precision), "compile": on_gpu}
        decompose = Model.from_weights(
            network, weights, bars=False, device=torch.device(device), **options
        )
    else:
        decomposer = Decomposer(network).to(device)
        decomposer.load_state_dict(weights)
        decompose = functools.partial(baselines.decompose, decomposer, settings=settings)
    while True:
        times = timeit.repeat(lambda: decompose(photo), number=1, repeat=3)
        yield np.median(times), decompose(photo).albedo ** (1 / GAMMA)


def measure_inference(device, precision="auto"):
    shipped = Model.load(device="cpu").decomposer
    return compare_with_baseline(
        _iter_inference_rounds,
        device,
        precision,
        shipped.settings,
        shipped.state_dict(),
        tolerance=0.01,
    )


def _iter_shard_rounds(is_candidate):
    """Yield the single-core time and statistics of the samples, which differ between the two."""
    from threadpoolctl import threadpool_limits

    threadpool_limits(1)
    set_thread_count(1)
    sources, paradigm = ShardSources(get_sample_photos()), Paradigm(dictionary_size=4000)
    colours, rng = photos.sample_photo_colours(sources.photos), np.random.default_rng(0)

    def generate_tiles(shard):
        if is_candidate:
            return make_shard(shard, sources)[shard.family]
        if shard.family == "albedo":
            return baselines.generate_albedo(rng, shard.count, shard.settings, colours)
        return baselines.generate_shading(rng, shard.count, shard.settings)

    while True:
        seconds, statistics = 0, []
        for shard in plan_shards(paradigm, real=False):
            start_time = time.perf_counter()
            tiles = generate_tiles(shard)
            seconds += time.perf_counter() - start_time
            rows = tiles[:, :, ::32].astype(np.float32)
            steps = [np.abs(rows[..., lag:] - rows[..., :-lag]).mean() for lag in (1, 4, 16, 64)]
            statistics.append([rows.mean(), rows.std(), *steps])
        yield seconds, np.reshape(statistics, (2, 4, -1)).mean(axis=1)


def measure_shards():
    return compare_with_baseline(_iter_shard_rounds, tolerance=0.03)
