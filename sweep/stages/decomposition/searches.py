"""The decomposer's searches in order: `train`, `seeds` and `refine`, then the final evaluation."""

import functools
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from ipd.config.nested_dict import NestedDict
from ipd.errors import InputError
from ipd.inference.model import SHIPPED_MODEL_PATH
from ipd.inference.settings import Inference
from ipd.training.settings import Recipe
from sweep.errors import SweepFailed
from sweep.execution.resources import count_workers
from sweep.hashing import compute_digest, compute_file_digest
from sweep.results.records import SearchResult
from sweep.spec.model import RETAINED_CHECKPOINT_COUNT, RefineStageConfig, Spec, TrainStageConfig
from sweep.spec.stage_config import StageConfig
from sweep.stages.decomposition.ablations import compare_baselines
from sweep.stages.decomposition.benchmark_constraint import create_constrained_objective_spec
from sweep.stages.decomposition.comparison import Comparator
from sweep.stages.decomposition.datasets import DataMetadata, DecomposerData
from sweep.stages.decomposition.evaluator import Evaluator, ScoringContext
from sweep.stages.decomposition.final_evaluation import FinalEvaluation
from sweep.stages.decomposition.inputs import DecomposerInputs
from sweep.stages.decomposition.objectives import Finalist, RefineObjective, TrainObjective
from sweep.stages.decomposition.provenance import (
    list_sweep_fingerprints,
    load_finalists,
    save_finalists,
)
from sweep.stages.decomposition.settings import Refinement
from sweep.stages.devices import find_gpu_error
from sweep.stages.seed_replication import replicate_finalists
from sweep.study.reader import StoredSweep
from sweep.tuning.search_definition import SearchDefinition

if TYPE_CHECKING:
    from sweep.session import SweepSession

_COMMON_SEARCH_OPTIONS: dict[str, Any] = {
    "can_use_gpu": True,
    "find_gpu_error": find_gpu_error,
    "uses_only_torch": True,
    "is_required": False,  # `_check_has_result` decides instead
}


def _create_comparator(
    sweep: SweepSession, spec: Spec, stage: str, config: StageConfig, data: DecomposerData
) -> Comparator:
    """Return a comparator whose workers have the resources and concurrency that `config` sets."""
    resources = sweep.resolve_torch_resources(stage, config, find_gpu_error)
    worker_count = count_workers(resources, config, sweep.cluster.list_nodes())
    device = "auto" if resources.gpus else "cpu"
    context = ScoringContext(data, sweep.store, resources.cpus, device, worker_count)
    run_tasks = functools.partial(sweep.task_runner.run_tasks, resources, worker_count)
    fingerprints = list_sweep_fingerprints(sweep.load_stored_sweep())
    return Comparator(Evaluator(context, run_tasks), spec.benchmark_margin, fingerprints)


def _create_train_search(
    sweep: SweepSession,
    comparator: Comparator,
    train: TrainStageConfig,
    stage: str,
    config: StageConfig,
) -> SearchDefinition:
    """Return a search over `config` whose trials are scored as `train` specifies."""
    data = comparator.data
    initial_model = data.load_initial_model(sweep.store)
    inference_defaults = initial_model.inference.to_dict() if initial_model else {}
    scoring = Inference.from_dict({**inference_defaults, **train.scoring})
    create_recipe = functools.partial(data.create_recipe, sweep.store)
    return SearchDefinition(
        stage,
        stage,
        config,
        create_constrained_objective_spec(sweep, comparator, config, train.scored_images, scoring),
        TrainObjective(data, scoring, train.reports, train.scored_images),
        validate=create_recipe,
        defaults=create_recipe({}).to_dict(),
        get_shard_requests=lambda settings: list(
            data.create_shard_requests(create_recipe(settings)).values()
        ),
        phase="other",
        expected_report_count=train.reports,
        **_COMMON_SEARCH_OPTIONS,
    )


def _create_refine_search(
    sweep: SweepSession,
    comparator: Comparator,
    config: RefineStageConfig,
    finalists: tuple[Finalist, ...],
    max_benchmark_images: int,
) -> SearchDefinition:
    """Return a search over `config`, the finalists and the weight averages that they all have."""
    data = comparator.data

    def validate(settings: NestedDict) -> Refinement:
        refinement = data.create_refinement(sweep.store, settings)
        index, weights = refinement.finalist, refinement.weights
        if index >= len(finalists) or weights not in finalists[index].weight_names:
            raise InputError(f"finalist {index} with weights {weights} does not exist")
        return refinement

    common_weight_names = [
        name
        for name in finalists[0].weight_names
        if all(name in finalist.weight_names for finalist in finalists)
    ]
    default_space = {
        "finalist": {"choice": list(range(len(finalists)))},
        "weights": {"choice": common_weight_names},
    }
    config = RefineStageConfig.model_validate(default_space | config.model_dump(exclude_unset=True))
    config.check("refine", validate)
    # Different finalists are a different search space, which needs a separate study.
    finalists_digest = compute_digest([finalist.weight_prefixes for finalist in finalists])
    return SearchDefinition(
        f"refine@{finalists_digest[:6]}",
        "refine",
        config,
        create_constrained_objective_spec(sweep, comparator, config, max_benchmark_images, None),
        RefineObjective(data, finalists, max_benchmark_images),
        validate=validate,
        defaults=data.create_refinement(sweep.store, {}).to_dict(),
        phase="scoring",
        **_COMMON_SEARCH_OPTIONS,
    )


def _check_has_result(result: SearchResult, data: DecomposerData) -> None:
    """Raise SweepFailed if no trial is feasible, unless one exceeded `benchmark_margin`.

    Exceeding the margin is a result that the final evaluation reports, and not a failure.
    """
    violations = (
        result.objective_spec.compute_violations(record.metrics).get(f"{data.metric} max", 0)
        for record in result.filter_by_state("complete")
    )
    exceeded_margin = data.stacks and any(violation > 0 for violation in violations)
    if not result.rank_trials() and not exceeded_margin:
        raise SweepFailed(result.explain_no_best_trial())


def _derive_training_seed(settings: NestedDict, offset: int) -> int:
    return (Recipe.from_dict(settings).seed + offset) % 2**32


def _run_train_stage(
    sweep: SweepSession, spec: Spec, train: TrainStageConfig, comparator: Comparator
) -> SearchResult:
    """Run the `train` search, and then the `seeds` search if `train.seeds` is above 1."""
    create_search = functools.partial(_create_train_search, sweep, comparator, train)
    max_images = max(Recipe.from_dict(settings).images for settings in train.iter_probe_settings())
    search = replace(
        create_search("train", train.convert_image_budget(max_images)),
        finalist_count=train.finalists if spec.refine else 1,
        final_checkpoint_count=max(RETAINED_CHECKPOINT_COUNT, train.finalists),
        continuations=spec.get_continuations("train"),
    )
    result = sweep.run_search(search)
    _check_has_result(result, comparator.data)
    if train.compare_baselines:
        summarise = functools.partial(compare_baselines, sweep, comparator.evaluator, result)
        sweep.save_stage_summary("train", result, summarise)
    if train.seeds > 1 and spec.refine and result.rank_trials():
        create_seed_search = functools.partial(create_search, "seeds")
        replicate_finalists(sweep, train, result, create_seed_search, _derive_training_seed)
    return result


def _load_training_sweep(sweep: SweepSession, refine: RefineStageConfig) -> StoredSweep:
    """Return the sweep that `refine.finalists_from` names, or by default the running sweep."""
    source = sweep.load_stored_sweep(refine.finalists_from)
    if source.store.url != sweep.store.url:
        raise InputError(
            f"refine.finalists_from: the sweep {source.name} keeps its models in "
            f"{source.store.url}, but store is {sweep.store.url}. Use the same store."
        )
    return source


def _run_refine_stage(
    sweep: SweepSession, spec: Spec, refine: RefineStageConfig, comparator: Comparator
) -> tuple[SearchResult, tuple[Finalist, ...]]:
    """Run the `refine` search, and return its result and the finalists that it searched."""
    source = _load_training_sweep(sweep, refine)
    finalists = load_finalists(source)
    max_images = TrainStageConfig.model_validate(source.header.spec["train"]).scored_images
    search = _create_refine_search(sweep, comparator, refine, finalists, max_images)
    save_finalists(sweep, search.name, finalists)
    result = sweep.run_search(search)
    _check_has_result(result, comparator.data)
    if len(refine.baselines) > 1 and spec.train and spec.train.compare_baselines:
        summarise = functools.partial(compare_baselines, sweep, comparator.evaluator, result)
        sweep.save_stage_summary("averaging", result, summarise)
    return result, finalists


def run_searches(
    sweep: SweepSession, spec: Spec, inputs: DecomposerInputs, data: DecomposerData
) -> None:
    """Run or resume the decomposer's searches, then evaluate and register the best trial."""
    train, refine = spec.train, spec.refine
    if refine and not train:  # rescored finalists are compared with their original initial model
        source_data = DecomposerData.from_header(_load_training_sweep(sweep, refine).header)
        data = replace(data, extras=source_data.extras)
    metadata = DataMetadata(
        benchmark=data.benchmark.digest,
        metric=data.metric,
        extras=data.extras.digest if data.extras else None,
        notes=inputs.notes,
    )
    sweep.save_metadata(metadata)

    finalists: tuple[Finalist, ...] = ()
    if train:
        comparator = _create_comparator(sweep, spec, "train", train, data)
        result = _run_train_stage(sweep, spec, train, comparator)
    if refine and (not train or result.rank_trials()):
        comparator = _create_comparator(sweep, spec, "refine", refine, data)
        result, finalists = _run_refine_stage(sweep, spec, refine, comparator)
    evaluation = FinalEvaluation(sweep, spec, comparator, result, finalists)
    shipped_digest = compute_file_digest(SHIPPED_MODEL_PATH)
    sweep.save_stage_summary("winner", result, evaluation.run, shipped_digest)
