"""The `ipd evaluate` command."""

import enum
import json
import logging
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from ipd.cli.decompose import (
    DeviceOption,
    ModelOption,
    OverridesOption,
    TrustCodeOption,
    load_model,
)
from ipd.cli.stacks import open_stacks_with_warnings, print_summary, summarise_scores
from ipd.errors import InputError
from ipd.files import check_suffix, write_atomically

if TYPE_CHECKING:
    import pandas as pd

    from ipd.evaluation.baselines import DecompositionMethod
    from ipd.evaluation.benchmark import Benchmark, BenchmarkItem
    from ipd.evaluation.scoring import ItemPredictor
    from ipd.evaluation.splits import SampleSet

logger = logging.getLogger(__name__)

SplitChoice = enum.StrEnum("SplitChoice", "test all select gate train")
BaselineChoice = enum.StrEnum("BaselineChoice", "constant photo retinex high_pass")


def evaluate(
    benchmark: Annotated[
        str,
        typer.Argument(
            help="rooms, iiw, pools, a directory of stacks, or a benchmark's directory or zip file."
        ),
    ],
    model_path: ModelOption = None,
    predictions: Annotated[
        Path | None, typer.Option(help="A directory of <id>_albedo files from any method.")
    ] = None,
    baseline: Annotated[
        BaselineChoice | None, typer.Option(help="Score a method that needs no training.")
    ] = None,
    split: Annotated[
        SplitChoice | None,
        typer.Option(help="The default is test, or all for stacks and MIT's 16 standard objects."),
    ] = None,
    per_image: Annotated[
        Path | None, typer.Option(help="Also write each image's scores to this JSON file.")
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print one JSON document.")] = False,
    overrides: OverridesOption = None,
    device: DeviceOption = "auto",
    trust_code: TrustCodeOption = False,
) -> None:
    """Score a model, a baseline or another method's predictions on a benchmark or on stacks."""
    if sum(option is not None for option in (model_path, predictions, baseline)) > 1:
        raise InputError("--model, --predictions and --baseline are mutually exclusive")
    if overrides and (predictions or baseline):
        raise InputError(
            "--set overrides a model's inference settings, "
            "but no model is run with --predictions or --baseline"
        )
    if per_image:
        check_suffix(per_image, ".json")
    from ipd.evaluation.baselines import BASELINES
    from ipd.evaluation.benchmark import NoGroundTruthError
    from ipd.evaluation.download import find_benchmark, get_cache_directory
    from ipd.paradigms.pools import ensure_pools_dataset

    method: DecompositionMethod | None = None
    if baseline:
        method = BASELINES[baseline]
    elif not predictions:
        method = load_model(model_path, device, overrides, trust_code)
    request = _EvaluationRequest(method, predictions, split and str(split), per_image, as_json)
    is_pools = benchmark == "pools"
    location = str(ensure_pools_dataset(get_cache_directory())) if is_pools else benchmark
    try:
        dataset = find_benchmark(location)
    except NoGroundTruthError as error:
        directory = Path(location).expanduser()
        if not directory.is_dir():
            raise
        _evaluate_stacks(directory, request, error, is_standard=is_pools)
    else:
        _evaluate_benchmark(benchmark, dataset, request)


@dataclass(frozen=True)
class _EvaluationRequest:
    """The command's options. Exactly one of `method` and `predictions_directory` is set."""

    method: "DecompositionMethod | None"
    predictions_directory: Path | None
    split: str | None
    per_image_path: Path | None
    as_json: bool

    def create_predictor(self, items: list["BenchmarkItem"]) -> "ItemPredictor":
        from ipd.evaluation.scoring import create_file_predictor, create_method_predictor
        from ipd.inference.model import Model

        if isinstance(self.method, Model):
            return create_method_predictor(self.method.optimise_for(len(items)))
        if self.method:
            return create_method_predictor(self.method)
        assert self.predictions_directory is not None
        return create_file_predictor(self.predictions_directory, items)

    def assign_splits(self, samples: "SampleSet", split: str) -> dict[str, str]:
        """Return each id's split. A held-out `split` loses the ids that the model trained on."""
        from ipd.evaluation import holdout, split_history
        from ipd.inference.model import Model

        splits = samples.assign_splits()
        if split != "all" and not samples.is_standard:
            index = split_history.assign_stable_splits(samples)
            split_history.save_history(samples.kind, index)
            splits = split_history.get_splits(index)
        model = self.method if isinstance(self.method, Model) else None
        fingerprints = holdout.get_training_fingerprints(model)
        if not fingerprints or split not in ("all", *holdout.HELD_OUT_SPLITS):
            return splits
        scored_splits = {id: name for id, name in splits.items() if split in (name, "all")}
        index = split_history.create_index(samples.images, scored_splits)
        trained_ids = holdout.find_trained_ids(index, fingerprints)
        if not trained_ids:
            return splits
        overlap = f"the model was trained on {len(trained_ids)} of the {len(scored_splits)} samples"
        if split == "all":
            logger.warning("Warning: %s; --split test excludes them.", overlap)
            return splits
        if trained_ids == scored_splits.keys():
            raise InputError(f"{overlap} of the {split} split, so none is left to score")
        logger.warning("Warning: %s, which are excluded.", overlap)
        return {id: name for id, name in splits.items() if id not in trained_ids}

    def save_scores(self, table: "pd.DataFrame") -> None:
        if self.per_image_path:
            write_atomically(self.per_image_path, table.to_json(orient="index", indent=1).encode())


def _evaluate_stacks(
    directory: Path, request: _EvaluationRequest, benchmark_error: InputError, *, is_standard: bool
) -> None:
    """Score `directory` as stacks. `benchmark_error` explains why it is not a benchmark."""
    from ipd.evaluation.baselines import decompose_high_pass
    from ipd.evaluation.scoring import create_method_predictor
    from ipd.images import list_images
    from ipd.stacks.dataset import to_sample_set
    from ipd.stacks.scoring import list_frame_items, score_stacks

    if not list_images(directory, recursive=True):
        raise InputError(
            f"{benchmark_error} Stacks need a directory of two or more frames for each scene."
        )
    split = request.split or "all"
    dataset = open_stacks_with_warnings(directory)
    splits = request.assign_splits(to_sample_set(dataset.scenes, is_standard=is_standard), split)
    scenes = [scene for scene in dataset.scenes if split in ("all", splits.get(scene.id))]
    if not scenes:
        raise InputError(f"{directory}: the {split} split has no scenes")
    frames = [item for scene in scenes for item in list_frame_items(scene)]
    table = score_stacks(request.create_predictor(frames), scenes)
    high_pass_table = score_stacks(create_method_predictor(decompose_high_pass), scenes)
    summary = {**summarise_scores(table), "high_pass": summarise_scores(high_pass_table)}
    request.save_scores(table)
    if request.as_json:
        document = {"split": split, "scenes": len(scenes), **summary}
        print(json.dumps(document | {"left_out": dataset.exclusion_reasons}))
    else:
        print_summary(len(scenes), split, summary)


def _evaluate_benchmark(name: str, benchmark: "Benchmark", request: _EvaluationRequest) -> None:
    from ipd.evaluation.protocols import evaluate_protocols
    from ipd.evaluation.scoring import score_items

    split = request.split or ("all" if "lmse" in benchmark.metrics else "test")
    splits = request.assign_splits(benchmark.to_sample_set(), split)
    remaining_items = tuple(item for item in benchmark.items if item.id in splits)
    benchmark = replace(benchmark, items=remaining_items, splits=splits)
    items = [] if split == "train" else benchmark.get_split(split)
    if not items:
        raise InputError(f"{name}: the {split} split has no images")
    # The held-out threshold is fitted on `select`, so it exists only for the other splits.
    has_held_out_threshold = split in ("test", "gate") and items[0].judgements
    fitting_items = benchmark.get_split("select") if has_held_out_threshold else []
    if request.predictions_directory:
        stems = {path.stem for path in request.predictions_directory.glob("*")}
        if not all(f"{item.id}_albedo" in stems for item in fitting_items):
            fitting_items = []
    predictor = request.create_predictor(items + fitting_items)
    scores = score_items(predictor, items)
    held_out_scores = score_items(predictor, fitting_items) if fitting_items else None
    summary, table = evaluate_protocols(scores, held_out_scores)
    request.save_scores(table)
    if request.as_json:
        print(json.dumps({"split": split, "images": len(items), **summary}))
        return
    caveat = " (these rooms are rendered)" if name == "rooms" else ""
    print(f"{len(items)} images of the {split} split{caveat}")
    for key, value in summary.items():
        print(f"{key:32}{value:.2%}" if key.startswith("whdr") else f"{key:32}{value:.4f}")
