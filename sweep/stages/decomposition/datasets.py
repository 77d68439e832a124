"""Worker-side access to the stored photos, stacks, benchmark, initial model and shards."""

import functools
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import cv2
import safetensors.numpy

from ipd.errors import InputError
from ipd.evaluation.benchmark import Benchmark, BenchmarkItem, find_render_pairs
from ipd.evaluation.holdout import get_training_fingerprints
from ipd.evaluation.split_history import IndexEntry
from ipd.images import list_images
from ipd.inference.settings import Inference
from ipd.paradigms.shards import PATH_TRACED_FAMILIES, Shard, ShardSources, make_shard
from ipd.paradigms.views.furniture import find_libraries
from ipd.stacks.dataset import Scene, filter_by_split, find_scenes
from ipd.training.fine_tuning import create_recipe
from ipd.training.settings import Recipe
from ipd.usercode.plugins import Plugins
from sweep.hashing import compute_digest
from sweep.stages.decomposition.indexes import ASSET_DATASETS, TRAINING_DATASETS, load_index
from sweep.stages.decomposition.settings import Refinement
from sweep.storage.datasets import StoredDataset
from sweep.storage.object_store import ObjectStore
from sweep.storage.shards import ShardRequest
from sweep.study.header import StageMetadata, SweepHeader

if TYPE_CHECKING:
    from ipd.inference.model import Model

STACK_ERROR = "stack_error"
INITIAL_MODEL_KEY = "start"
"""The initial model's file name in the `extras` dataset."""
_open_benchmark = functools.cache(Benchmark.open)
_find_scenes = functools.cache(find_scenes)


@functools.lru_cache(maxsize=2)
def _load_model(path: Path) -> Model:
    from ipd.inference.model import Model  # most shard actors never need torch

    return Model.load(path, "cpu", trust_code=True)


class DataMetadata(StageMetadata):
    """The benchmark, metric and initial model of a sweep, as stored in its header."""

    KEY = "decomposition"
    benchmark: str
    """The digest of the benchmark dataset."""
    metric: str
    extras: str | None = None
    """The digest of the `extras` dataset. A rescoring uses that of the sweep that it rescores."""
    notes: list[str]
    """Sentences that describe the data, for the HTML report and the model card."""

    @classmethod
    def from_header(cls, header: SweepHeader) -> DataMetadata:
        """Read the metadata, or raise InputError if the sweep has no decomposer stage."""
        metadata = header.get_metadata(cls)
        if metadata is None:
            raise InputError("that sweep has trained no decomposer")
        return metadata


@dataclass(frozen=True)
class DecomposerData:
    """Picklable references to a sweep's stored datasets, which are fetched on first use."""

    benchmark: StoredDataset
    metric: str
    """The benchmark's metric."""
    photos: StoredDataset | None = None
    renders: StoredDataset | None = None
    textures: StoredDataset | None = None
    furniture: StoredDataset | None = None
    skies: StoredDataset | None = None
    stacks: StoredDataset | None = None
    extras: StoredDataset | None = None
    """The initial model, and each colour prior under the digest of its path in the spec."""
    plugins: Plugins = field(default_factory=Plugins)
    paradigm_digests: tuple[tuple[str, str], ...] = ()
    """The entry point of each custom paradigm, with the digest of its code and local imports."""

    @classmethod
    def from_header(cls, header: SweepHeader) -> DecomposerData:
        """Return a stored sweep's datasets, without its plugins."""
        metadata, digests = DataMetadata.from_header(header), header.identity.data
        extras_digest = metadata.extras or digests.get("extras")
        datasets: dict[str, Any] = {
            name: StoredDataset(digests[name])
            for name in ("stacks", *TRAINING_DATASETS, *ASSET_DATASETS)
            if name in digests
        }
        return cls(
            StoredDataset(metadata.benchmark),
            metadata.metric,
            extras=StoredDataset(extras_digest) if extras_digest else None,
            **datasets,
        )

    @property
    def objective(self) -> str:
        """The metric that the searches minimise."""
        return STACK_ERROR if self.stacks else self.metric

    def list_benchmark_items(self, store: ObjectStore, split: str) -> list[BenchmarkItem]:
        return _open_benchmark(self.benchmark.fetch(store)).get_split(split)

    def list_scenes(self, store: ObjectStore, split: str) -> list[Scene]:
        return filter_by_split(_find_scenes(self.stacks.fetch(store)), split) if self.stacks else []

    def get_index(self, store: ObjectStore, name: str, split: str) -> list[IndexEntry]:
        """Return the index entries in `split` of the dataset `name`, if the sweep has it."""
        dataset = getattr(self, name)
        index = load_index(store, name, dataset) if dataset else []
        return [entry for entry in index if entry.split == split]

    def list_training_fingerprints(self, store: ObjectStore) -> list[str]:
        """Return the fingerprints of this sweep's and the initial model's training images."""
        indexes = (self.get_index(store, name, "train") for name in ("stacks", *TRAINING_DATASETS))
        fingerprints = [entry.fingerprint for index in indexes for entry in index]
        return fingerprints + get_training_fingerprints(self.load_initial_model(store))

    def _fetch_extra_file(self, store: ObjectStore, name: str) -> Path | None:
        path = self.extras.fetch(store) / name if self.extras else None
        return path if path and path.exists() else None

    def fetch_initial_model(self, store: ObjectStore) -> Path | None:
        """Return the local path of the initial model, or None if training starts from scratch."""
        return self._fetch_extra_file(store, INITIAL_MODEL_KEY)

    def load_initial_model(self, store: ObjectStore) -> Model | None:
        path = self.fetch_initial_model(store)
        return _load_model(path) if path else None

    def create_recipe(self, store: ObjectStore, settings: Mapping[str, Any]) -> Recipe:
        """Return the recipe of a `train` trial, with defaults from the initial model."""
        return create_recipe(self.load_initial_model(store), settings)

    def create_refinement(self, store: ObjectStore, settings: Mapping[str, Any]) -> Refinement:
        """Return a `refine` trial's settings, with defaults from the initial model's inference."""
        model = self.load_initial_model(store)
        defaults = (model.inference if model else Inference()).to_dict()
        return Refinement.from_dict({**defaults, **settings})

    def resolve_colour_prior(self, store: ObjectStore, recipe: Recipe) -> Recipe:
        """Return `recipe` with `paradigm.colour.prior` pointing to this node's copy of the file."""
        colour = recipe.paradigm.colour
        if colour.prior is None:
            return recipe
        path = self._fetch_extra_file(store, compute_digest(colour.prior))
        paradigm = replace(recipe.paradigm, colour=replace(colour, prior=str(path)))
        return replace(recipe, paradigm=paradigm)

    def create_shard_requests(self, recipe: Recipe) -> dict[Shard, ShardRequest]:
        """Return a request for each shard that training with `recipe` reads."""
        return {
            shard: ShardRequest(
                self._compute_shard_key(shard), functools.partial(self._generate_shard, shard)
            )
            for shard in recipe.list_shards(has_stacks=self.stacks is not None)
        }

    def _compute_shard_key(self, shard: Shard) -> str:
        datasets = [
            self.extras if name == "initial_model" else getattr(self, name)
            for name in shard.required_sources
        ]
        source_digests = [dataset.digest for dataset in datasets if dataset]
        if shard.family == "custom":
            source_digests.append(dict(self.paradigm_digests)[shard.settings[0]])
        digest = compute_digest([shard.get_identity(), *(source_digests or [None])])
        return f"shards/{shard.family}/{digest}"

    def _load_shard_source(self, store: ObjectStore, name: str) -> Any:
        if name == "initial_model":
            return self.load_initial_model(store)
        if name == "stacks":
            return tuple(self.list_scenes(store, "train"))
        directory = getattr(self, name).fetch(store)
        if name == "renders":
            return find_render_pairs(directory)
        if name == "furniture":
            return tuple(find_libraries(directory))
        return tuple(list_images(directory, recursive=True))

    def _generate_shard(self, shard: Shard, store: ObjectStore) -> bytes:
        cv2.setNumThreads(1)  # there is one shard actor per core
        if shard.family in (*PATH_TRACED_FAMILIES, "relit"):
            from ipd.devices import set_thread_count  # only these families need torch

            set_thread_count(1)
        sources = {name: self._load_shard_source(store, name) for name in shard.required_sources}
        arrays = make_shard(shard, ShardSources(plugins=self.plugins, **sources))
        return safetensors.numpy.save(arrays)
