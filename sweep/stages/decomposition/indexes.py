"""The index of a stored dataset, which has the fingerprint and split of each image."""

from collections.abc import Callable, Iterable
from pathlib import Path

from ipd.evaluation.benchmark import Benchmark
from ipd.evaluation.split_history import IndexEntry, create_index, parse_index, serialize_index
from ipd.images import list_images
from ipd.stacks.dataset import find_scenes, to_sample_set
from sweep.storage.datasets import StoredDataset
from sweep.storage.object_store import ObjectStore

TRAINING_DATASETS = ("photos", "renders", "textures")
"""The datasets that have no splits, since training may use all their images."""
ASSET_DATASETS = ("furniture", "skies")
"""The datasets from which scenes are rendered. They contain no photos, and so have no index."""


def index_training_images(paths: Iterable[Path]) -> list[IndexEntry]:
    """Return an index that assigns every image in `paths` to the `train` split."""
    images = {str(index): [path] for index, path in enumerate(paths)}
    return create_index(images, dict.fromkeys(images, "train"))


def _index_directory(name: str, directory: Path) -> list[IndexEntry]:
    if name in TRAINING_DATASETS:
        return index_training_images(list_images(directory, recursive=True))
    samples = (
        to_sample_set(find_scenes(directory))
        if name == "stacks"
        else Benchmark.open(directory).to_sample_set()
    )
    return create_index(samples.images, samples.assign_splits())


def load_index(
    store: ObjectStore,
    name: str,
    dataset: StoredDataset,
    create: Callable[[], list[IndexEntry]] | None = None,
) -> list[IndexEntry]:
    """Return the index of `dataset`, and store it if it is not stored yet.

    Args:
        store: The store that has `dataset`.
        name: The dataset's key in the data digests of the sweep's identity.
        dataset: The dataset to index.
        create: Creates the index from the original files. The default reads the stored copies.
    """
    key = f"{dataset.prefix}/index"
    if content := store.get(key):
        return parse_index(content)
    index = create() if create else _index_directory(name, dataset.fetch(store))
    store.put(key, serialize_index(index))
    return index
