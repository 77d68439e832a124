"""The `--dry-run` plan of the decomposer's searches: their trial, image and shard counts."""

import statistics

from ipd.stacks.dataset import filter_by_split
from sweep.spec.model import Spec
from sweep.stages.base import Cost
from sweep.stages.decomposition.inputs import DecomposerInputs

SECONDS_PER_SAMPLE = {
    **{"scenes": 0.08, "outdoors": 0.05, "objects": 0.03, "relit": 0.03},
    **{"shapes": 0.008, "sun": 0.008, "renders": 0.005, "stacks": 0.005, "real": 0.001},
    **{"room_views": 1.7, "object_views": 0.65, "street_views": 1.6, "ground_views": 0.65},
    "patterns": 0.025,
}
"""Core-seconds to generate one sample of each slow family, as measured on an AMD EPYC."""
DEFAULT_SECONDS_PER_SAMPLE = 1e-4


def _estimate_shard_cost(inputs: DecomposerInputs) -> Cost:
    has_stacks = inputs.stacks is not None
    shards = {
        shard for recipe in inputs.recipes for shard in recipe.list_shards(has_stacks=has_stacks)
    }
    seconds = sum(
        shard.count * SECONDS_PER_SAMPLE.get(shard.family, DEFAULT_SECONDS_PER_SAMPLE)
        for shard in shards
    )
    return Cost("shards", 0, seconds, f"at least {len(shards)} shards, if none is stored yet")


def _count_refine_images(spec: Spec, inputs: DecomposerInputs) -> int:
    """Return the number of images on which a `refine` trial scores one model."""
    scenes = filter_by_split(inputs.stacks.scenes, "select") if inputs.stacks else []
    frame_count = sum(len(scene.frames) for scene in scenes)
    benchmark_count = len(inputs.benchmark.get_split("select"))
    if frame_count and spec.train:  # the benchmark only checks benchmark_margin
        benchmark_count = min(benchmark_count, spec.train.scored_images)
    return frame_count + benchmark_count


def estimate_costs(spec: Spec, inputs: DecomposerInputs) -> list[Cost]:
    """Return the plan's rows. Training and scoring times depend on the device, so they are None."""
    train, refine = spec.train, spec.refine
    costs = []
    if train:
        mean_images = statistics.fmean(recipe.images for recipe in inputs.recipes)
        trial_count = train.trial_budget if train.has_trial_limit else 0
        costs.append(_estimate_shard_cost(inputs))
        costs.append(Cost("train", trial_count, None, f"{mean_images:,.0f} images per trial"))
        if replica_count := train.finalists * (train.seeds - 1):
            costs.append(Cost("seeds", replica_count, None, "the finalists with extra seeds"))
    if refine:
        workload = f"{_count_refine_images(spec, inputs)} scored images per trial and seed"
        costs.append(Cost("refine", refine.max_trials, None, workload))
    return costs
