"""The benchmark constraint that stops a trial from lowering `stack_error` with a flat albedo."""

import math
from dataclasses import replace
from typing import TYPE_CHECKING

from ipd.inference.settings import Inference
from sweep.hashing import compute_digest
from sweep.results.objective_spec import ObjectiveSpec
from sweep.spec.stage_config import StageConfig
from sweep.stages.decomposition.comparison import INITIAL_MODEL, Comparator
from sweep.study.header import StageMetadata

if TYPE_CHECKING:
    from sweep.session import SweepSession


class InitialModelScores(StageMetadata):
    """The initial model's benchmark scores, stored so that a resume has the same constraint."""

    KEY = "start_scores"
    scores: dict[str, float]
    """The scores, by a digest of the image count and the inference settings."""


def create_constrained_objective_spec(
    sweep: SweepSession,
    comparator: Comparator,
    config: StageConfig,
    max_images: int,
    inference: Inference | None,
) -> ObjectiveSpec:
    """Return the objectives of `config`, with an upper bound on the benchmark's metric.

    The bound is the initial model's score times `1 + benchmark_margin`. It is added only if the
    sweep has both stacks and an initial model.

    Args:
        sweep: The running sweep.
        comparator: Provides the data, the margin and the evaluator.
        config: The stage's configuration. A tighter bound in its `constraints` is retained.
        max_images: The maximum number of benchmark images that the trials are scored on.
        inference: The trials' inference settings, or None to use the initial model's.
    """
    data = comparator.data
    objective_spec = config.create_objective_spec(data.objective)
    model_path = data.fetch_initial_model(sweep.store)
    if not (data.stacks and model_path):
        return objective_spec
    metadata = sweep.header.get_metadata(InitialModelScores) or InitialModelScores(scores={})
    key = compute_digest([max_images, inference and inference.to_identity_dict()])
    if key not in metadata.scores:
        metadata.scores[key] = comparator.evaluator.score(
            model_path.read_bytes(),
            data.metric,
            "select",
            inference=inference,
            max_images=max_images,
            name=INITIAL_MODEL,
        ).mean
        sweep.save_metadata(metadata)
    user_bounds = objective_spec.constraints.get(data.metric, {})
    bound = min(metadata.scores[key] * (1 + comparator.margin), user_bounds.get("max", math.inf))
    constraints = {**objective_spec.constraints, data.metric: {**user_bounds, "max": bound}}
    return replace(objective_spec, constraints=constraints)
