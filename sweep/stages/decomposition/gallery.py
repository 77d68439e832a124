"""Example decompositions for the HTML report's gallery and for the finalists' MLflow runs."""

from collections import defaultdict
from typing import TYPE_CHECKING

from sweep.results.formatting import format_value
from sweep.results.gallery import Gallery, GallerySample
from sweep.results.records import SearchResult, TrialRecord
from sweep.stages.decomposition.comparison import Comparator
from sweep.stages.decomposition.scores import LAYERS, read_artifact

if TYPE_CHECKING:
    from sweep.session import SweepSession


def _select_samples(ids_worst_first: list[str]) -> dict[str, str]:
    """Return the labels of the three worst samples, the median and the best, by sample id."""
    labels = {0: "worst", 1: "2nd worst", 2: "3rd worst"}
    labels.setdefault(len(ids_worst_first) - 1, "best")
    labels.setdefault(len(ids_worst_first) // 2, "median")
    return {
        sample_id: labels[rank] for rank, sample_id in enumerate(ids_worst_first) if rank in labels
    }


def create_gallery(
    comparator: Comparator,
    named_models: list[tuple[str, bytes | None]],
    split: str,
    *,
    include_user_photos: bool,
) -> Gallery:
    """Render several models' decompositions of the same samples.

    Args:
        comparator: Scores and renders the samples.
        named_models: Names and model files, starting with the best trial. Identical files are
            merged, and None is skipped.
        split: The split that the samples are selected from.
        include_user_photos: Whether to add some of the photos that `--photos` provided.
    """
    names_by_model = defaultdict(list)
    for name, model in named_models:
        if model:
            names_by_model[model].append(name)
    models, metric = list(names_by_model), comparator.data.objective
    # Only the best trial and its references are scored, so that `test` cannot select a model.
    scores = {
        model: comparator.score(model, metric, split).table[metric]
        for model in (models[0], *comparator.references.values())
    }
    labels = _select_samples(list(scores[models[0]].dropna().sort_values(ascending=False).index))
    evaluator = comparator.evaluator
    photo_names = evaluator.list_user_photo_names() if include_user_photos else []
    rendered = evaluator.draw_layers(models, [*labels, *range(len(photo_names))])

    samples = []
    for (sample_id, label), images in zip(labels.items(), rendered, strict=False):
        captions = [
            f"{metric} {format_value(scores[model][sample_id])}" if model in scores else ""
            for model in models
        ]
        samples.append(GallerySample(sample_id, images, captions, label))
    for photo_name, images in zip(photo_names, rendered[len(labels) :], strict=True):
        samples.append(GallerySample(photo_name, images, [""] * len(models), "your photo"))
    text = (
        f"Samples of the {split} split, starting with the best trial's worst score. Select a "
        "sample and a model for each pane, then move the slider between photo, albedo and shading."
    )
    if photo_names:
        text += " Your photos have no score, and may be part of the training data."
    titles = [" = ".join(names) for names in names_by_model.values()]
    return Gallery("Example decompositions", text, titles, list(LAYERS), samples)


def log_user_photos(
    sweep: SweepSession,
    comparator: Comparator,
    finalist_count: int,
    final_result: SearchResult,
    best_trial: TrialRecord,
) -> None:
    """Log a contact sheet of the user's photos to the runs of `best_trial` and each finalist.

    Each sheet also shows the initial model, or the shipped model if there is none.
    """
    train_result = sweep.load_stored_sweep().stages["train"]
    trials = {final_result.format_trial_name(best_trial): (final_result, best_trial)}
    for record in train_result.rank_trials()[:finalist_count]:
        trials[train_result.format_trial_name(record)] = (train_result, record)
    reference = next(iter(comparator.references.values()))
    reference_name = "initial" if comparator.data.fetch_initial_model(sweep.store) else "shipped"
    for name, (result, record) in trials.items():
        model = read_artifact(sweep.store, result, record)
        # A finalist's file has the cheap `train.scoring` inference, which `refine` replaces.
        same_inference = result.stage != final_result.stage
        image = comparator.evaluator.draw_user_photos(
            model, name, reference, reference_name, same_inference
        )
        sweep.mirror.log_to_trial_run(result, record, {}, {"photos.jpg": image})
