"""A method's per-sample scores, with the artifacts and example images that are stored with them."""

import functools
import io
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import numpy as np
import pandas as pd
from PIL import Image

from dashboards import plots
from ipd.contact_sheet import make_contact_sheet, render_layer_thumbnails
from ipd.evaluation.baselines import DecompositionMethod
from ipd.evaluation.benchmark import BenchmarkItem
from ipd.evaluation.scoring import (
    BenchmarkScores,
    DecompositionCallback,
    create_method_predictor,
    score_items,
)
from ipd.inference.full_size import Decomposition
from ipd.inference.model import Model
from ipd.stacks.dataset import Scene
from ipd.stacks.scoring import (
    compute_group_means,
    compute_scene_weights,
    list_frame_items,
    score_stacks,
)
from ipd.statistics import simulate_test_sets
from sweep.results.records import SearchResult, TrialRecord
from sweep.results.tables import frame_to_csv
from sweep.stages.decomposition.datasets import STACK_ERROR
from sweep.storage.object_store import ObjectStore

MODEL_FILE = "model.safetensors"
LAYERS = ("photo", "albedo", "shading")
MAX_REPORTED_GROUPS = 8
EXAMPLE_SIZE_PX = 256


def load_trusted_model(content: bytes, device: str = "cpu") -> Model:
    """Load a model file from the store or the registry, and run any custom code that it has."""
    return Model.from_bytes(content, device, trust_code=True)


@functools.lru_cache(maxsize=16)
def load_stored_model(store: ObjectStore, key: str, device: str) -> Model:
    """Load the model at `key`. The cache keeps it loaded on a reused actor."""
    return load_trusted_model(store.get_required(key), device)


def read_artifact(
    store: ObjectStore, result: SearchResult, record: TrialRecord, name: str = MODEL_FILE
) -> bytes:
    """Return the content of a trial's artifact, which by default is its model file."""
    return store.get_required(f"{result.get_trial_prefix(record)}/artifacts/{name}")


@dataclass(frozen=True)
class SampleScores:
    """One method's metrics on each benchmark image or each scene of the stacks."""

    metric: str
    threshold: float | None
    """The WHDR threshold, if the metric has one."""
    table: pd.DataFrame
    """One row per image or scene, and one column per metric."""
    example_images: dict[str, bytes] = field(default_factory=dict)
    """JPEG files of the example samples' layers."""

    @classmethod
    def compute_on_benchmark(
        cls,
        method: DecompositionMethod,
        items: Sequence[BenchmarkItem],
        metric: str,
        examples: Sequence[BenchmarkItem],
    ) -> SampleScores:
        """Score `items` at their best threshold, and render the subset `examples`."""
        images: dict[str, bytes] = {}
        callback = _create_example_renderer(examples, images)
        scores = score_items(create_method_predictor(method), items, callback)
        return replace(cls.from_benchmark_scores(scores, metric), example_images=images)

    @classmethod
    def compute_on_stacks(
        cls, method: DecompositionMethod, scenes: Sequence[Scene], examples: Sequence[Scene]
    ) -> SampleScores:
        """Score `scenes`, and render the first frame of each scene in the subset `examples`."""
        images: dict[str, bytes] = {}
        first_frames = [list_frame_items(scene)[0] for scene in examples]
        callback = _create_example_renderer(first_frames, images)
        table = score_stacks(create_method_predictor(method), scenes, callback)
        return cls(STACK_ERROR, None, table, images)

    @classmethod
    def from_benchmark_scores(
        cls, scores: BenchmarkScores, metric: str, threshold: float | None = None
    ) -> SampleScores:
        """Tabulate `scores` at `threshold`, or by default at the best one for these images."""
        threshold = scores.find_best_threshold(metric) if threshold is None else threshold
        return cls(metric, threshold, scores.to_table(metric, threshold))

    @classmethod
    def from_trial(
        cls, store: ObjectStore, result: SearchResult, record: TrialRecord
    ) -> SampleScores:
        """Read a complete trial's stored scores on the `select` split."""
        metric = result.objective_spec.primary_metric
        content = read_artifact(store, result, record, _get_table_path(metric))
        table = pd.read_csv(io.BytesIO(content), converters={"image": str, "group": str})
        return cls(metric, None, table.set_index("image"))

    @property
    def values(self) -> np.ndarray:
        """The value of `metric` on each sample."""
        return self.table[self.metric].to_numpy()

    @property
    def weights(self) -> np.ndarray | None:
        """The samples' weights in the mean, or None if they are equal."""
        return compute_scene_weights(self.table) if self.metric == STACK_ERROR else None

    @property
    def sample_noun(self) -> str:
        return "scenes" if self.metric == STACK_ERROR else "images"

    @property
    def mean(self) -> float:
        return self.compute_means()[self.metric]

    def describe_samples(self, split: str) -> str:
        """Return a phrase such as `12 test scenes`."""
        return f"{len(self.table)} {split} {self.sample_noun}"

    def compute_means(self) -> dict[str, float]:
        """Return the mean of each metric, the median of `seconds`, and the threshold."""
        rows = compute_group_means(self.table) if self.metric == STACK_ERROR else self.table
        means = rows.mean().dropna().to_dict() | {"seconds": float(self.table["seconds"].median())}
        return means | ({} if self.threshold is None else {"threshold": self.threshold})

    def compute_group_scores(self) -> dict[str, float]:
        """Return the means of the first MAX_REPORTED_GROUPS scene groups, if there are several."""
        if self.metric != STACK_ERROR or self.table["group"].nunique() < 2:
            return {}
        return compute_group_means(self.table)[self.metric].head(MAX_REPORTED_GROUPS).to_dict()

    def create_artifacts(self) -> dict[str, bytes]:
        """Return the CSV files and the box plot of the scores' distribution, by path."""
        files = {_get_table_path(self.metric): frame_to_csv(self.table.reset_index())}
        if self.metric == STACK_ERROR:
            series = {"each scene": self.values} | {
                group: self.values[self.table["group"] == group]
                for group in self.compute_group_scores()
            }
            box_plot = plots.render_box_plot(series, self.metric)
            return files | {"scores/per_scene_box_plot.png": box_plot}
        set_means = simulate_test_sets(self.values)
        series = {"each image": self.values, "50 simulated test sets": set_means}
        set_table = pd.DataFrame({"set": range(len(set_means)), self.metric: set_means})
        return files | {
            "scores/simulated_test_sets.csv": frame_to_csv(set_table),
            "scores/box_plot.png": plots.render_box_plot(series, self.metric),
        }


def _get_table_path(metric: str) -> str:
    return "scores/per_scene.csv" if metric == STACK_ERROR else "scores/per_image.csv"


def _create_example_renderer(
    examples: Sequence[BenchmarkItem], images: dict[str, bytes]
) -> DecompositionCallback:
    """Return a scoring callback that adds the layers of each of `examples` to `images`."""

    def render(item: BenchmarkItem, photo: np.ndarray, decomposition: Decomposition) -> None:
        if item in examples:
            thumbnails = render_layer_thumbnails(photo, decomposition, EXAMPLE_SIZE_PX)
            for name, thumbnail in zip((*LAYERS, "bars"), thumbnails, strict=False):
                images[f"example-{examples.index(item) + 1}/{name}"] = encode_jpeg([[thumbnail]])

    return render


def encode_jpeg(rows: list[list[np.ndarray]]) -> bytes:
    """Encode a grid of images as one JPEG contact sheet."""
    buffer = io.BytesIO()
    Image.fromarray(make_contact_sheet(rows)).save(buffer, "JPEG", quality=90)
    return buffer.getvalue()


def select_diagnostic_columns(means: dict[str, float]) -> dict[str, float]:
    """Return the secondary metrics that a results table shows next to the objective."""
    if STACK_ERROR in means:
        names = ("light_left", "texture_lost", "whdr_ratio", "whdr_difference", "chroma")
        metrics_by_column = {name: name for name in names}
    else:
        metrics_by_column = {name: f"whdr_{name}" for name in ("equal", "unequal", "official")}
        metrics_by_column |= {name: name for name in ("chroma", "indecision", "residual")}
    return {
        column: round(means[metric], 3)
        for column, metric in metrics_by_column.items()
        if metric in means
    }
