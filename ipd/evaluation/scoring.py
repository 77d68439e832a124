"""Scoring a decomposition method on a benchmark, one image at a time."""

import io
import json
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import numpy as np
import pandas as pd

from ipd.errors import InputError
from ipd.evaluation.baselines import DecompositionMethod
from ipd.evaluation.benchmark import BenchmarkItem, load_judgements
from ipd.evaluation.dense_metrics import compute_albedo_error, compute_colour_error, compute_lmse
from ipd.evaluation.whdr import (
    FIXED_THRESHOLDS,
    PointPairs,
    compute_point_pairs,
    compute_whdr,
    find_optimal_threshold,
)
from ipd.images import GAMMA, list_images, read_image
from ipd.inference.full_size import Decomposition

ItemPredictor = Callable[[BenchmarkItem, np.ndarray], Decomposition]
"""Maps a benchmark item and its linear photo to a decomposition."""
DecompositionCallback = Callable[[BenchmarkItem, np.ndarray, Decomposition], None]
"""Receives each scored decomposition, so that the caller can display it without recomputing it."""
MAX_PHOTO_CACHE_BYTES = 320e6
"""Enough for the 128 photos that a training is scored on, at IIW's resolution."""
_STORED_PAIR_KEYS = ("contrast", "answer", "weight")
"""The keys under which the fields of PointPairs are serialised."""
_photo_cache: dict[BenchmarkItem, np.ndarray] = {}


@dataclass(frozen=True)
class BenchmarkScores:
    """A method's per-image results, from which WHDR can be computed at any threshold."""

    images: pd.DataFrame
    """The metrics that need no threshold, indexed by image id."""
    pairs: dict[str, list[PointPairs]]
    """Each image's point pairs, by mode (`ratio`, `difference`). Empty without judgements."""

    @classmethod
    def concatenate(cls, chunks: Sequence[Self]) -> Self:
        """Join the scores of consecutive subsets of a benchmark."""
        pairs = {
            mode: [image_pairs for chunk in chunks for image_pairs in chunk.pairs[mode]]
            for mode in chunks[0].pairs
        }
        return cls(pd.concat([chunk.images for chunk in chunks]), pairs)

    def to_bytes(self) -> bytes:
        """Serialise the scores losslessly, without pickle."""
        arrays: dict = {
            f"{mode}/{index}/{key}": values
            for mode, pairs_by_image in self.pairs.items()
            for index, pairs in enumerate(pairs_by_image)
            for key, values in zip(_STORED_PAIR_KEYS, pairs, strict=True)
        }
        header = {"images": self.images.to_dict("tight"), "modes": list(self.pairs)}
        np.savez(file := io.BytesIO(), header=json.dumps(header), **arrays)
        return file.getvalue()

    @classmethod
    def from_bytes(cls, data: bytes) -> Self:
        arrays = np.load(io.BytesIO(data))
        header = json.loads(str(arrays["header"]))
        images = pd.DataFrame.from_dict(header["images"], "tight")
        pairs = {
            mode: [
                PointPairs(*(arrays[f"{mode}/{index}/{key}"] for key in _STORED_PAIR_KEYS))
                for index in range(len(images))
            ]
            for mode in header["modes"]
        }
        return cls(images, pairs)

    def find_best_threshold(self, metric: str) -> float | None:
        """Return the threshold that minimises `metric` on these images, or None if it has none."""
        pairs_by_image = self.pairs.get(metric.removeprefix("whdr_"))
        return find_optimal_threshold(pairs_by_image) if pairs_by_image else None

    def to_table(self, metric: str, threshold: float | None) -> pd.DataFrame:
        """Return each image's `metric` at `threshold`, with its breakdown and the diagnostics.

        The WHDR of an image without judgements is NaN.
        """
        table = self.images.copy()
        if self.pairs:
            table["whdr_official"] = [
                compute_whdr(pairs, FIXED_THRESHOLDS["ratio"]) for pairs in self.pairs["ratio"]
            ]
        if threshold is not None:
            pairs_by_image = self.pairs[metric.removeprefix("whdr_")]
            table[metric] = [compute_whdr(pairs, threshold) for pairs in pairs_by_image]
            table["whdr_equal"] = [
                compute_whdr(pairs, threshold, pairs.label == 0) for pairs in pairs_by_image
            ]
            table["whdr_unequal"] = [
                compute_whdr(pairs, threshold, pairs.label != 0) for pairs in pairs_by_image
            ]
        return table


def create_method_predictor(method: DecompositionMethod) -> ItemPredictor:
    """Return a predictor that runs `method` on each photo."""
    return lambda _item, photo: method(photo)


def create_file_predictor(directory: Path, items: Sequence[BenchmarkItem]) -> ItemPredictor:
    """Return a predictor that reads `<id>_albedo` files, and `<id>_shading` files for LMSE.

    Raises:
        InputError: `directory` lacks a file for one of `items`, or has it in several formats.
    """
    paths_by_name: dict[str, list[Path]] = {}
    for path in list_images(directory, recursive=any("/" in item.id for item in items)):
        name = path.relative_to(directory).with_suffix("").as_posix()
        paths_by_name.setdefault(name, []).append(path)
    layers = ("albedo", "shading") if items[0].mask else ("albedo",)
    names = [f"{item.id}_{layer}" for item in items for layer in layers]
    if missing := [name for name in names if name not in paths_by_name]:
        raise InputError(
            f"{directory}: {len(missing)} predictions are missing: {', '.join(missing[:5])}"
        )
    for name in names:
        if len(paths_by_name[name]) > 1:
            file_names = " and ".join(path.name for path in paths_by_name[name])
            raise InputError(f"{directory}: expected one file for {name}, found {file_names}")

    def read_prediction(item: BenchmarkItem, photo: np.ndarray) -> Decomposition:
        images = []
        for path in (paths_by_name[f"{item.id}_{layer}"][0] for layer in layers):
            images.append(image := read_image(path))
            _check_size(path, image, photo)
        return Decomposition(images[0], images[1] if item.mask else photo / images[0].clip(1e-4))

    return read_prediction


def _check_size(path: Path, image: np.ndarray, photo: np.ndarray) -> None:
    if image.shape != photo.shape:
        actual, expected = (f"{array.shape[1]}×{array.shape[0]}" for array in (image, photo))
        raise InputError(f"{path}: expected the photo's size, {expected}, got {actual}")


def compute_diagnostics(
    item: BenchmarkItem, photo: np.ndarray, decomposition: Decomposition
) -> dict[str, float]:
    """Compute the statistics that reveal a good score obtained with a nearly constant albedo.

    Raises:
        FloatingPointError: The albedo contains NaN or infinity.
    """
    if not np.isfinite(decomposition.albedo.sum()):
        raise FloatingPointError(f"the albedo of image {item.id} is not finite")
    stride = max(1, max(photo.shape) // 96)
    photo, albedo, shading = (
        image[::stride, ::stride].reshape(-1, 3) for image in (photo, *decomposition[:2])
    )
    if decomposition.cast is not None:  # removing the light's colour is not a loss of chroma
        albedo = albedo * decomposition.cast
    photo, albedo, shading = (layer ** (1 / GAMMA) for layer in (photo, albedo, shading))

    def compute_chroma(pixels: np.ndarray) -> float:
        return float((pixels.std(axis=1) / (pixels.mean(axis=1) + 0.02)).mean()) + 1e-4

    centred_albedo, centred_shading = (x.mean(axis=1) - x.mean() for x in (albedo, shading))
    norm_product = np.linalg.norm(centred_albedo) * np.linalg.norm(centred_shading)
    return {
        "chroma": compute_chroma(albedo) / compute_chroma(photo),
        "indecision": float(centred_albedo @ centred_shading / (norm_product + 1e-3)),
        "residual": decomposition.residual,
    }


def read_photo(item: BenchmarkItem) -> np.ndarray:
    """Return the item's linear photo, through a cache that never evicts.

    Every trial reads the same photos in order, so an LRU cache that is too small would never hit.
    """
    if (photo := _photo_cache.get(item)) is None:
        photo = item.read()
        cached_bytes = sum(cached.nbytes for cached in _photo_cache.values())
        if photo.nbytes + cached_bytes <= MAX_PHOTO_CACHE_BYTES:
            _photo_cache[item] = photo
    return photo


def decompose_item(
    predictor: ItemPredictor, item: BenchmarkItem, callback: DecompositionCallback | None
) -> tuple[np.ndarray, Decomposition, dict[str, float]]:
    """Return the item's photo, its decomposition, and the diagnostics with the time in seconds."""
    photo = read_photo(item)
    start_time = time.perf_counter()
    decomposition = predictor(item, photo)
    seconds = time.perf_counter() - start_time
    diagnostics = {"seconds": seconds, **compute_diagnostics(item, photo, decomposition)}
    if callback:
        callback(item, photo, decomposition)
    return photo, decomposition, diagnostics


def _compute_dense_metrics(
    item: BenchmarkItem, photo: np.ndarray, decomposition: Decomposition
) -> dict[str, float]:
    def read_ground_truth(field_name: str) -> np.ndarray:
        image = item.read(field_name)
        _check_size(getattr(item, field_name), image, photo)
        return image

    metrics = {}
    true_albedo = read_ground_truth("albedo")
    if item.mask:
        mask = read_ground_truth("mask")[..., 0] > 0
        true_shading = read_ground_truth("shading")
        metrics["lmse"] = compute_lmse(*decomposition[:2], true_albedo, true_shading, mask)
        true_albedo *= mask[..., None]
    metrics["albedo_error"] = compute_albedo_error(decomposition.albedo, true_albedo)
    metrics["albedo_colour_error"] = compute_colour_error(decomposition.albedo, true_albedo)
    return metrics


def score_items(
    predictor: ItemPredictor,
    items: Sequence[BenchmarkItem],
    callback: DecompositionCallback | None = None,
) -> BenchmarkScores:
    """Decompose each item, and compare the result with its ground truth.

    Args:
        predictor: The method to score.
        items: At least one item. All must have the same kind of ground truth.
        callback: Called with each decomposition.

    Raises:
        InputError: A file cannot be read, or has another size than its photo.
        FloatingPointError: An albedo contains NaN or infinity.
    """
    rows = []
    pairs: dict[str, list[PointPairs]] = {
        mode: [] for mode in FIXED_THRESHOLDS if items[0].judgements
    }
    for item in items:
        photo, decomposition, row = decompose_item(predictor, item, callback)
        for mode in pairs:
            judgements = load_judgements(item)
            pairs[mode].append(compute_point_pairs(decomposition.albedo, judgements, mode))
        if item.albedo:
            row |= _compute_dense_metrics(item, photo, decomposition)
        rows.append(row)
    index = pd.Index([item.id for item in items], name="image")
    return BenchmarkScores(pd.DataFrame(rows, index), pairs)
