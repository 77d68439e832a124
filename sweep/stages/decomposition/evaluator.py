"""Scoring and rendering outside the searches, divided into resumable tasks for the workers."""

import functools
import hashlib
import json
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from ipd.contact_sheet import add_caption_row, render_layer_thumbnails
from ipd.devices import set_thread_count
from ipd.evaluation.baselines import BASELINES, DecompositionMethod
from ipd.evaluation.benchmark import BenchmarkItem
from ipd.evaluation.scoring import BenchmarkScores, create_method_predictor, read_photo, score_items
from ipd.images import list_images, read_image
from ipd.inference.model import Model
from ipd.inference.settings import Inference
from ipd.stacks.dataset import Scene
from ipd.stacks.scoring import list_frame_items, score_stacks
from sweep.analysis.importance import subsample_evenly
from sweep.execution.tasks import RunTasks, Task
from sweep.hashing import compute_digest
from sweep.stages.decomposition.datasets import STACK_ERROR, DecomposerData
from sweep.stages.decomposition.scores import (
    SampleScores,
    encode_jpeg,
    load_trusted_model,
)
from sweep.storage.object_store import ObjectStore

GALLERY_SIZE_PX, CONTACT_SHEET_CELL_PX = 480, 300
MAX_USER_PHOTOS = 5
"""The maximum number of the user's photos that are rendered."""
IMAGES_PER_TASK, SCENES_PER_TASK = 8, 3
"""An interruption loses at most one task's work on each worker."""
MethodSource = str | bytes
"""A baseline method's name, or the content of a model file."""
_GALLERY_TASK_TITLE = "Rendering the HTML report's images"

_load_model = functools.lru_cache(maxsize=8)(load_trusted_model)


@dataclass(frozen=True)
class ScoringContext:
    """The task functions, which run on a worker. Each returns bytes that the driver stores."""

    data: DecomposerData
    store: ObjectStore
    cpus: int
    device: str
    worker_count: int = 1

    def _load_method(
        self, source: MethodSource, inference: Inference | None = None
    ) -> DecompositionMethod:
        set_thread_count(self.cpus)
        if isinstance(source, str):
            return BASELINES[source]
        model = _load_model(source, self.device)
        return replace(model, inference=inference or model.inference)

    def _select_samples(
        self, on_stacks: bool, split: str, max_count: int | None
    ) -> list[Scene] | list[BenchmarkItem]:
        if on_stacks:
            return self.data.list_scenes(self.store, split)
        return subsample_evenly(self.data.list_benchmark_items(self.store, split), max_count)

    def count_samples(self, on_stacks: bool, split: str, max_count: int | None) -> bytes:
        return str(len(self._select_samples(on_stacks, split, max_count))).encode()

    def score_samples(
        self,
        source: MethodSource,
        inference: Inference | None,
        selection: tuple[bool, str, int | None],
        indices: range,
    ) -> bytes:
        """Score the samples at `indices` in the list `_select_samples(*selection)`."""
        method = self._load_method(source, inference)
        samples: Any = self._select_samples(*selection)
        if isinstance(method, Model):
            method = method.optimise_for(len(samples) // self.worker_count)
        samples, predictor = samples[indices.start : indices.stop], create_method_predictor(method)
        if isinstance(samples[0], Scene):
            return BenchmarkScores(score_stacks(predictor, samples), {}).to_bytes()
        return score_items(predictor, samples).to_bytes()

    def _list_user_photos(self) -> list[Path]:
        assert self.data.photos is not None
        return subsample_evenly(list_images(self.data.photos.fetch(self.store)), MAX_USER_PHOTOS)

    def list_user_photo_names(self) -> bytes:
        return json.dumps([path.name for path in self._list_user_photos()]).encode()

    def _read_photo(self, photo_id: str | int) -> np.ndarray:
        if isinstance(photo_id, int):
            return read_image(self._list_user_photos()[photo_id])
        items = {item.id: item for item in self.data.list_benchmark_items(self.store, "all")}
        for scene in self.data.list_scenes(self.store, "all"):
            items[scene.id] = list_frame_items(scene)[0]
        return read_photo(items[photo_id])

    def draw_layers(self, model: bytes, photo_id: str | int) -> bytes:
        photo = self._read_photo(photo_id)
        size_px = min(GALLERY_SIZE_PX, max(photo.shape[:2]))
        layers = render_layer_thumbnails(photo, self._load_method(model)(photo), size_px)[:3]
        return json.dumps([encode_jpeg([[layer]]).hex() for layer in layers]).encode()

    def draw_user_photos(
        self, model: bytes, name: str, reference: bytes, reference_name: str, same_inference: bool
    ) -> bytes:
        inference = _load_model(reference, self.device).inference if same_inference else None
        methods = self._load_method(reference), self._load_method(model, inference)
        rows = []
        for photo in map(read_image, self._list_user_photos()):
            thumbnails = (
                render_layer_thumbnails(photo, method(photo), CONTACT_SHEET_CELL_PX)[:3]
                for method in methods
            )
            photos, albedos, shadings = zip(*thumbnails, strict=True)
            rows.append([photos[0], *albedos, *shadings])
        captions = [
            f"{layer}: {model_name}"
            for layer in ("albedo", "shading")
            for model_name in (reference_name, name)
        ]
        return encode_jpeg(add_caption_row(rows, ["photo", *captions]))


def _create_task(function: Callable[..., bytes], *arguments: Any, item_count: int = 1) -> Task:
    """Return a task whose key is a digest of the function's name and arguments."""
    key_parts = [
        hashlib.sha256(argument).hexdigest() if isinstance(argument, bytes) else repr(argument)
        for argument in arguments
    ]
    key = compute_digest([function.__name__, *key_parts])
    return Task(key, functools.partial(function, *arguments), item_count)


@dataclass(frozen=True)
class Evaluator:
    """The driver's interface to `ScoringContext`. It reads no images itself."""

    context: ScoringContext
    run_tasks: RunTasks

    def score(
        self,
        source: MethodSource,
        metric: str,
        split: str,
        threshold: float | None = None,
        *,
        inference: Inference | None = None,
        max_images: int | None = None,
        name: str = "a model",
    ) -> SampleScores:
        """Score a method on the stacks if `metric` is `stack_error`, or else on the benchmark.

        Args:
            source: The method to score.
            metric: The result's primary metric.
            split: The split of the stacks or the benchmark.
            threshold: The WHDR threshold. The default is the best one for `split`.
            inference: Replaces the model's inference settings.
            max_images: Score at most this many evenly spaced images of the benchmark.
            name: The method's name in the progress line.
        """
        on_stacks = metric == STACK_ERROR
        title = f"Scoring {name} on the {split} {'scenes' if on_stacks else 'images'}"
        selection = (on_stacks, split, max_images)
        count_task = _create_task(self.context.count_samples, *selection, item_count=0)
        indices = range(int(self.run_tasks(title, [count_task])[0]))
        chunk_size = SCENES_PER_TASK if on_stacks else IMAGES_PER_TASK
        score_samples = self.context.score_samples
        tasks = [
            _create_task(score_samples, source, inference, selection, chunk, item_count=len(chunk))
            for chunk in (indices[start : start + chunk_size] for start in indices[::chunk_size])
        ]
        chunk_scores = list(map(BenchmarkScores.from_bytes, self.run_tasks(title, tasks)))
        scores = BenchmarkScores.concatenate(chunk_scores)
        if on_stacks:
            return SampleScores(STACK_ERROR, None, scores.images)
        return SampleScores.from_benchmark_scores(scores, metric, threshold)

    def list_user_photo_names(self) -> list[str]:
        """Return the file names of the user's photos that are rendered."""
        task = _create_task(self.context.list_user_photo_names, item_count=0)
        return json.loads(self.run_tasks(_GALLERY_TASK_TITLE, [task])[0])

    def draw_layers(
        self, models: list[bytes], photo_ids: list[str | int]
    ) -> list[list[list[bytes]]]:
        """Return JPEG files of the photo, albedo and shading, indexed by photo and then model.

        A photo's id is that of a benchmark image or a scene, or an index into the user's photos.
        """
        draw = self.context.draw_layers
        tasks = [_create_task(draw, model, photo_id) for photo_id in photo_ids for model in models]
        results = iter(self.run_tasks(_GALLERY_TASK_TITLE, tasks))
        return [
            [list(map(bytes.fromhex, json.loads(next(results)))) for _ in models] for _ in photo_ids
        ]

    def draw_user_photos(
        self, model: bytes, name: str, reference: bytes, reference_name: str, same_inference: bool
    ) -> bytes:
        """Return a JPEG contact sheet of the user's photos, decomposed by `reference` and `model`.

        With `same_inference`, both use the inference settings of `reference`.
        """
        arguments = (model, name, reference, reference_name, same_inference)
        task = _create_task(self.context.draw_user_photos, *arguments)
        return self.run_tasks(f"Decomposing your photos with {name}", [task])[0]
