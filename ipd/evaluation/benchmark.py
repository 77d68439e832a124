"""Benchmarks: directories of photos with ground truth, in the IIW, MIT or dense albedo layout."""

import functools
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from ipd.errors import InputError
from ipd.evaluation.splits import SampleSet, assign_splits, read_pinned_splits
from ipd.evaluation.whdr import Judgements, read_judgements
from ipd.images import list_images, read_image

ROOMS_DIRECTORY = Path(__file__).parent.parent / "data" / "rooms"
SPLITS = ("select", "gate", "test", "all")
MAX_IMAGES = 50_000
IIW_IMAGE_COUNT = 5230
_MIT_EXCLUDED_OBJECTS = ("apple", "pear", "phone", "potato")
_MIT_STEMS = {"photo": "diffuse", "albedo": "reflectance", "shading": "shading", "mask": "mask"}


class NoGroundTruthError(InputError):
    """The directory has no benchmark layout. It may contain stacks, which need no ground truth."""


@dataclass(frozen=True)
class BenchmarkItem:
    """The paths of one photo and of its ground truth."""

    id: str
    photo: Path
    judgements: Path | None = None
    albedo: Path | None = None
    shading: Path | None = None
    mask: Path | None = None

    def list_files(self) -> list[Path]:
        paths = (self.photo, self.judgements, self.albedo, self.shading, self.mask)
        return [path for path in paths if path]

    def read(self, field_name: str = "photo") -> np.ndarray:
        """Read the file in `field_name` as a linear image.

        MIT's files, which are the only ones with a mask, are already linear. All others are sRGB.
        """
        return read_image(getattr(self, field_name), srgb=self.mask is None)


@functools.lru_cache(maxsize=8192)
def load_judgements(item: BenchmarkItem) -> Judgements:
    """Read and cache the judgements of `item`, which must have them."""
    assert item.judgements is not None
    return read_judgements(item.judgements)


def split_ids(
    ids: list[str], known_splits: Mapping[str, str] | None = None
) -> dict[str, list[str]]:
    """Return the sorted ids of each of SPLITS. An id in `known_splits` keeps its split.

    With none known, `test` is every fifth id (IIW's rule), and `gate` a quarter of the rest.
    """
    splits = assign_splits("benchmark", dict.fromkeys(ids, ""), known_splits or {})
    return {name: [id for id, split in splits.items() if name in (split, "all")] for name in SPLITS}


@dataclass(frozen=True)
class Benchmark:
    directory: Path
    items: tuple[BenchmarkItem, ...]
    splits: Mapping[str, str] = field(default_factory=dict, compare=False)
    """The splits that are already assigned, by item id."""

    @classmethod
    def open(cls, directory: Path) -> "Benchmark":
        """List the benchmark in `directory`. No image is opened.

        Raises:
            NoGroundTruthError: The directory has none of the supported layouts.
            InputError: A file is missing or ambiguous, or there are over MAX_IMAGES images.
        """
        root = _find_root(directory)
        items = _list_mit_items(root) or _list_flat_items(root)
        if not items:
            raise NoGroundTruthError(
                f"{directory}: no benchmark found. Expected <id>.png with <id>.json (IIW), "
                "<id>.png with albedo/<id>.png, or <object>/diffuse.png (MIT)."
            )
        if len(items) > MAX_IMAGES:
            raise InputError(
                f"{directory}: {len(items):,} images is over the limit of {MAX_IMAGES:,}"
            )
        pinned_splits = read_pinned_splits(root, "benchmark", {item.id for item in items})
        return cls(root, tuple(items), pinned_splits)

    @property
    def metrics(self) -> list[str]:
        """The metrics that the ground truth supports, with the default first."""
        metrics = []
        if self.items[0].judgements:
            metrics += ["whdr_ratio", "whdr_difference"]
        if self.items[0].mask:
            metrics.append("lmse")
        if all(item.albedo for item in self.items):
            metrics += ["albedo_error", "albedo_colour_error"]
        return metrics

    def resolve_metric(self, metric: str | None) -> str:
        """Return `metric`, or the default if it is None.

        Raises:
            InputError: The ground truth does not support `metric`.
        """
        if metric is not None and metric not in self.metrics:
            raise InputError(
                f"{self.directory}: the ground truth supports {' or '.join(self.metrics)}, "
                f"not {metric}"
            )
        return metric or self.metrics[0]

    def get_split(self, split: str) -> list[BenchmarkItem]:
        """Return the items in `split`, which is one of SPLITS, sorted by id."""
        items_by_id = {item.id: item for item in self.items}
        return [items_by_id[id] for id in split_ids(list(items_by_id), self.splits)[split]]

    def to_sample_set(self) -> SampleSet:
        images = {item.id: [item.photo] for item in self.items}
        is_iiw = len(images) == IIW_IMAGE_COUNT and self.items[0].judgements is not None
        is_standard = is_iiw or self.directory == ROOMS_DIRECTORY
        return SampleSet("benchmark", images, dict.fromkeys(images, ""), self.splits, is_standard)


def _find_root(directory: Path) -> Path:
    """Descend into the directories that archives wrap their files in, such as iiw-dataset/data."""
    if not directory.is_dir():
        raise InputError(f"{directory}: no such directory")
    for candidate in (directory / "data", *sorted(directory.glob("*/data"))):
        if candidate.is_dir():
            return candidate
    children = [path for path in directory.iterdir() if not path.name.startswith((".", "__MACOSX"))]
    is_wrapper = (
        len(children) == 1 and children[0].is_dir() and not (children[0] / "diffuse.png").exists()
    )
    return children[0] if is_wrapper else directory


def _list_mit_items(root: Path) -> list[BenchmarkItem]:
    items = []
    for directory in sorted(path.parent for path in root.glob("*/diffuse.png")):
        if directory.name in _MIT_EXCLUDED_OBJECTS:
            continue
        paths = {name: directory / f"{stem}.png" for name, stem in _MIT_STEMS.items()}
        for path in paths.values():
            if not path.exists():
                raise InputError(f"{path}: no such file")
        items.append(BenchmarkItem(directory.name, **paths))
    return items


def _index_by_stem(paths: list[Path]) -> dict[str, Path]:
    for stem, count in Counter(path.stem for path in paths).items():
        if count > 1:
            raise InputError(f"{paths[0].parent}: {count} files have the id {stem}; keep only one")
    return {path.stem: path for path in paths}


def _list_flat_items(root: Path) -> list[BenchmarkItem]:
    """List the photos directly in `root`, with their `<id>.json` or `albedo/<id>` ground truth."""
    photos = _index_by_stem(list_images(root))
    albedos = _index_by_stem(list_images(root / "albedo")) if (root / "albedo").is_dir() else {}
    judgements = _index_by_stem(
        [path for path in root.iterdir() if path.suffix.lower() == ".json" and path.stem in photos]
    )
    ground_truth = judgements or albedos
    if ground_truth and (missing_ids := sorted(photos.keys() - ground_truth.keys())):
        name = f"{missing_ids[0]}.json" if judgements else f"albedo/{missing_ids[0]}.png"
        raise InputError(
            f"{root}: {name} is missing; {len(missing_ids)} of the photos have no ground truth"
        )
    for path in root.glob("*.json"):
        if path.stem not in photos and b"intrinsic_points" in path.read_bytes():
            raise InputError(f"{path}: its photo is missing")
    if not ground_truth:
        return []
    return [
        BenchmarkItem(id, photo, judgements.get(id), albedos.get(id))
        for id, photo in photos.items()
    ]


def find_render_pairs(directory: Path) -> tuple[tuple[Path, Path], ...]:
    """Return the (image, true albedo) paths in a directory of renders.

    Raises:
        InputError: The directory does not have the dense albedo layout.
    """
    items = Benchmark.open(directory).items
    pairs = tuple((item.photo, item.albedo) for item in items if item.albedo and not item.mask)
    if not pairs:
        raise InputError(f"{directory}: renders need <id>.png with albedo/<id>.png")
    return pairs
