"""A gallery of the images that a search's trials reported."""

import contextlib
import functools
import io

from PIL import Image

from sweep.reporting.trial_table import sort_trials
from sweep.results.formatting import format_progress, format_scores
from sweep.results.gallery import Gallery, GallerySample
from sweep.results.records import SearchResult, TrialRecord
from sweep.storage.layout import IMAGES
from sweep.storage.object_store import ObjectStore

MAX_IMAGE_KEYS, MAX_IMAGES = 9, 450
"""The limits per trial and per search. The second one bounds the size of the report."""
LARGE_IMAGE_TRIAL_COUNT, LARGE_EDGE_PX, SMALL_EDGE_PX = 5, 800, 360
"""The first trials' images are reduced to the large size, and the others' to the small one."""


@functools.lru_cache(4 * MAX_IMAGES)
def _create_thumbnail(
    store: ObjectStore, key: str, report_time: float, max_edge_px: int
) -> bytes | None:
    """Return the image at `key` as a JPEG file, or None if it is missing or invalid.

    `report_time` is part of the cache key, because a restarted trial overwrites its images.
    """
    data = store.get(key)
    with contextlib.suppress(Exception):  # Pillow raises many exception types for invalid files
        image = Image.open(io.BytesIO(data or b"")).convert("RGBA")
        image.thumbnail((max_edge_px, max_edge_px))
        canvas, buffer = Image.new("RGB", image.size, "white"), io.BytesIO()
        canvas.paste(image, mask=image)
        canvas.save(buffer, "JPEG", quality=88, subsampling=0)
        return buffer.getvalue()
    return None


def load_thumbnail(
    store: ObjectStore,
    result: SearchResult,
    record: TrialRecord,
    key: str,
    max_edge_px: int = LARGE_EDGE_PX,
) -> list[bytes]:
    """Return the trial's latest image `key` as one JPEG layer, or no layer if it has none."""
    for report in reversed(record.reports):
        for path in report.files:
            if path.startswith(f"{IMAGES}/") and path.split("/", 2)[2] == key:
                store_key = f"{result.get_trial_prefix(record)}/{path}"
                image = _create_thumbnail(store, store_key, report.time, max_edge_px)
                return [image] if image else []
    return []


def _load_layers(
    store: ObjectStore, result: SearchResult, record: TrialRecord, keys: list[str], max_edge_px: int
) -> list[bytes]:
    """Return the trial's image for each of `keys`, or none if any is missing."""
    layers = [
        image for key in keys for image in load_thumbnail(store, result, record, key, max_edge_px)
    ]
    return layers if len(layers) == len(keys) else []


def _group_into_layers(keys: list[str]) -> tuple[list[str], dict[str, list[str]]]:
    """Return the names of the layers, and the image keys of each sample by its name.

    Keys such as `a/photo`, `a/albedo`, `b/photo` and `b/albedo` are two samples with two layers.
    If the keys do not form such a grid, each is a sample with one layer.
    """
    names = list(dict.fromkeys(key.rpartition("/")[0] for key in keys))
    layers = list(dict.fromkeys(key.rpartition("/")[2] for key in keys))
    grid = {name: [f"{name}/{layer}" for layer in layers] for name in names}
    if min(len(names), len(layers)) > 1 and set().union(*grid.values()) == set(keys):
        return layers, grid
    return ["image"], {key: [key] for key in keys}


def _format_caption(result: SearchResult, record: TrialRecord) -> str:
    scores = format_scores(result, record)
    return scores if record.state == "complete" else f"{scores} {format_progress(result, record)}"


def build_trial_gallery(store: ObjectStore, result: SearchResult) -> Gallery | None:
    """Collect the trials' latest images, or return None if there are none.

    The trials are in the order of the report's table, except that the baseline is second.
    """
    if not any(record.images for record in result.records):
        return None
    best, *others = sort_trials(result)
    baseline = result.get_baseline()
    ordered = {record.number: record for record in (best, baseline, *others) if record}
    candidates = [record for record in ordered.values() if record.images]
    keys = list(candidates[0].images)[:MAX_IMAGE_KEYS]
    records = candidates[: MAX_IMAGES // len(keys)]
    edges_px = [LARGE_EDGE_PX] * LARGE_IMAGE_TRIAL_COUNT + [SMALL_EDGE_PX] * len(records)
    captions = [_format_caption(result, record) for record in records]
    layers, keys_by_sample = _group_into_layers(keys)
    samples = []
    for name, layer_keys in keys_by_sample.items():
        images = [
            _load_layers(store, result, record, layer_keys, edge_px)
            for record, edge_px in zip(records, edges_px, strict=False)
        ]
        if any(images):
            samples.append(GallerySample(name, images, captions))
    if not samples:
        return None
    names = [
        result.format_reference_name(record)
        if record is baseline
        else result.format_trial_name(record)
        for record in records
    ]
    text = "The latest images that the trials reported. Select an image, and a trial for each pane."
    if len(records) < len(candidates):
        text += f" The best {len(records)} of {len(candidates):,} trials are included."
    return Gallery(f"Images of {result.stage}", text, names, layers, samples)
