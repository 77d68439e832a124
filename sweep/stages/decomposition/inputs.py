"""Driver-side loading of the decomposer's data: validation, removal of held-out images, upload."""

import functools
import itertools
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from ipd.errors import InputError
from ipd.evaluation.benchmark import ROOMS_DIRECTORY, Benchmark, find_render_pairs, load_judgements
from ipd.evaluation.download import find_benchmark
from ipd.evaluation.holdout import HELD_OUT_SPLITS, find_trained_ids, get_training_fingerprints
from ipd.evaluation.split_history import IndexEntry, get_fingerprints, get_splits
from ipd.images.fingerprints import find_copies
from ipd.inference.model import Model
from ipd.paradigms.photos import find_photos
from ipd.paradigms.shards import check_shard_requirements, check_sources_used
from ipd.paradigms.views.furniture import find_libraries
from ipd.paradigms.views.skies import find_skies
from ipd.training.batches import sample_light_colours
from ipd.training.dictionaries import check_dictionaries_fit
from ipd.training.fine_tuning import create_recipe
from ipd.training.plugin_validation import validate_plugins
from ipd.training.settings import Recipe
from ipd.training.trainer import check_initial_model
from ipd.usercode.plugins import Plugins
from sweep import environment
from sweep.execution.resources import estimate_trial_memory
from sweep.hashing import compute_digest
from sweep.spec.code_digest import compute_code_digests
from sweep.spec.model import Spec, TrainStageConfig
from sweep.stages.base import StoredHeaders
from sweep.stages.decomposition.datasets import INITIAL_MODEL_KEY, STACK_ERROR, DecomposerData
from sweep.stages.decomposition.image_conversion import (
    create_original_files,
    create_photo_files,
    index_by_digest,
    match_stored_version,
)
from sweep.stages.decomposition.indexes import ASSET_DATASETS, index_training_images, load_index
from sweep.stages.decomposition.initial_model import resolve_initial_model
from sweep.stages.decomposition.splitting import split_dataset
from sweep.stages.decomposition.stack_inputs import StackInputs
from sweep.stages.devices import find_gpu_error
from sweep.storage.datasets import LocalFiles, resolve_local_directory

if TYPE_CHECKING:
    from sweep.session import SweepSession

MIN_BENCHMARK_IMAGES = 5
"""The minimum number for which every split has an image."""


def _find_copied_files(candidates: list[Path], originals: list[Path]) -> set[Path]:
    """Return the `candidates` that are resized or re-encoded copies of any of `originals`."""
    fingerprints = get_fingerprints([*candidates, *originals])
    copies = find_copies(
        [fingerprints[path] for path in candidates], [fingerprints[path] for path in originals]
    )
    return {path for path, matches in zip(candidates, copies, strict=True) if matches}


class DecomposerInputs:
    """The validated local data of a sweep's `train` and `refine` stages.

    Attributes:
        files: The files of each dataset, by its key in the data digests of the sweep's identity.
        indexes: The index of each dataset that has splits.
        notes: Sentences that describe the data.
        recipes: Recipes that cover every baseline, choice and range limit of `train`.
    """

    def __init__(self, spec: Spec, stored_headers: StoredHeaders, plugins: Plugins) -> None:
        """Load the data that `spec` names, and raise InputError if it is invalid."""
        self.spec, self.plugins, self._stored_headers = spec, plugins, stored_headers
        self.files: dict[str, LocalFiles] = {}
        self.indexes: dict[str, list[IndexEntry]] = {}
        self.notes: list[str] = []
        self.recipes: list[Recipe] = []
        self.initial_model: Model | None = None
        store_url = environment.resolve_store_url(spec.store)
        self._load_benchmark(store_url)
        self.stacks = StackInputs(spec.stacks, stored_headers, store_url) if spec.stacks else None
        if self.stacks:
            self.files["stacks"] = self.stacks.dataset.files
            self.indexes["stacks"] = self.stacks.dataset.index
            self.notes += self.stacks.notes
        self.notes.append(self._describe_benchmark())
        if spec.train:
            self._load_training_data(spec.train)

    def _load_benchmark(self, store_url: str) -> None:
        source = self.spec.benchmark
        if "://" in source:
            source = str(resolve_local_directory(source))
        benchmark = find_benchmark(source)
        self.metric = benchmark.resolve_metric(self.spec.metric)
        if len(benchmark.items) < MIN_BENCHMARK_IMAGES:
            raise InputError(
                f"{self.spec.benchmark}: a sweep needs at least {MIN_BENCHMARK_IMAGES} images to "
                f"split, got {len(benchmark.items)}"
            )
        paths = [path for item in benchmark.items for path in item.list_files()]
        files = create_original_files(paths, benchmark.directory)
        dataset = split_dataset(benchmark.to_sample_set(), files, self._stored_headers, store_url)
        self.benchmark: Benchmark = replace(benchmark, splits=get_splits(dataset.index))
        self._check_judgements()
        self.files["benchmark"], self.indexes["benchmark"] = dataset.files, dataset.index

    def _describe_benchmark(self) -> str:
        if self.benchmark.directory == ROOMS_DIRECTORY:
            return (
                "Benchmark: the 80 bundled rendered rooms, with judgements from their true albedo."
            )
        return f"Benchmark: {Path(self.spec.benchmark).name}, {len(self.benchmark.items)} images."

    def _check_judgements(self) -> None:
        if not self.benchmark.items[0].judgements:
            return
        for split in ("select", "gate", "test"):
            items = self.benchmark.get_split(split)
            if not sum(len(load_judgements(item).weight) for item in items):
                raise InputError(
                    f"{self.spec.benchmark}: no image of its {split} split has a usable judgement"
                )

    def _load_training_data(self, train: TrainStageConfig) -> None:
        spec = self.spec
        self.files["photos"] = self._load_photos()
        if spec.renders:
            self.files["renders"] = self._load_renders(resolve_local_directory(spec.renders))
        if spec.textures:
            paths = find_photos(resolve_local_directory(spec.textures))
            files = create_photo_files(index_by_digest(paths))
            self.files["textures"] = match_stored_version("textures", files, self._stored_headers)
        for name, find_files in (("furniture", find_libraries), ("skies", find_skies)):
            if source := getattr(spec, name):
                directory = resolve_local_directory(source)
                self.files[name] = create_original_files(find_files(directory), directory)
        extra_paths = {}
        if train.start_from:
            path = self._load_initial_model(train.start_from, train.trust_code)
            extra_paths[INITIAL_MODEL_KEY] = path
        self.recipes = self._create_recipes(train)
        extra_paths |= self._find_colour_priors()
        if extra_paths:
            self.files["extras"] = LocalFiles(extra_paths)
        self._check_recipe_requirements()

    def _check_recipe_requirements(self) -> None:
        """Check that the recipes' data sources and plugins exist, and that every source is used."""
        sources = [*self.files, *(["initial_model"] if self.initial_model else [])]
        for recipe in self.recipes:
            check_shard_requirements(recipe.list_shards(has_stacks=False), sources)
        try:
            validate_plugins(self.recipes, self.plugins)
        except InputError as error:
            raise InputError(f"train.{error}") from error
        check_sources_used((recipe.paradigm for recipe in self.recipes), sources)

    def _get_benchmark_digests(self, *splits: str) -> set[str]:
        """Return the content digests of the benchmark's files in `splits`."""
        digests, root = self.files["benchmark"].digests, self.benchmark.directory
        items = (item for split in splits for item in self.benchmark.get_split(split))
        paths = (path for item in items for path in item.list_files())
        return {digests[path.relative_to(root).as_posix()] for path in paths}

    def _is_resumed_with(self, name: str, files: LocalFiles) -> bool:
        """Return True if a stored sweep has the data loaded so far, and `files` as `name`."""
        files = match_stored_version(name, files, self._stored_headers)
        digests = self.get_digests() | {name: files.dataset.digest}
        headers = self._stored_headers()
        return any(digests.items() <= header.identity.data.items() for header in headers)

    def _find_photos(self) -> tuple[list[Path], str]:
        """Return the candidate training photos, and a description of their source."""
        if self.spec.photos:
            paths = find_photos(resolve_local_directory(self.spec.photos))
            return paths, Path(self.spec.photos).name
        if self.benchmark.directory != ROOMS_DIRECTORY and self.benchmark.items[0].judgements:
            paths = [item.photo for item in self.benchmark.get_split("select")]
            return paths, "the benchmark's select split"
        return find_photos(None), "scikit-image (public domain or CC0)"

    def _load_photos(self) -> LocalFiles:
        """Return the training photos, without held-out images and their copies."""
        paths, source = self._find_photos()
        held_out_frames = self.stacks.list_held_out_files() if self.stacks else []
        held_out_digests = self._get_benchmark_digests(*HELD_OUT_SPLITS)
        held_out_digests |= index_by_digest(held_out_frames).keys()
        candidates = index_by_digest(paths)
        photos = {
            digest: path for digest, path in candidates.items() if digest not in held_out_digests
        }
        held_out_photos = [
            item.photo for split in HELD_OUT_SPLITS for item in self.benchmark.get_split(split)
        ]
        copies = _find_copied_files(list(photos.values()), held_out_photos + held_out_frames)
        # A resumed sweep retains its photos. Evaluation then excludes the images that they copy.
        if copies and not self._is_resumed_with("photos", create_photo_files(photos)):
            photos = {digest: path for digest, path in photos.items() if path not in copies}
        if not photos:
            raise InputError(
                f"{self.spec.photos}: every photo is a gate or test image, "
                "which training must not use"
            )
        note = f"Training photos (real tiles and colour palette): {len(photos)} from {source}"
        if excluded_count := len(candidates) - len(photos):
            note += f"; {excluded_count} more are gate or test images, and are excluded"
        self.notes.append(f"{note}.")
        return match_stored_version("photos", create_photo_files(photos), self._stored_headers)

    def _load_renders(self, directory: Path) -> LocalFiles:
        """Return the renders, or raise InputError if one is a benchmark image or a copy of one."""
        pairs = find_render_pairs(directory)
        files = create_original_files((path for pair in pairs for path in pair), pairs[0][0].parent)
        benchmark_digests = self._get_benchmark_digests("all")
        for name, digest in files.digests.items():
            if digest in benchmark_digests:
                raise InputError(
                    f"{self.spec.renders}: {name} is also in the benchmark, "
                    "which training must not use"
                )
        benchmark_photos = [item.photo for item in self.benchmark.items]
        copies = _find_copied_files([image for image, _ in pairs], benchmark_photos)
        if copies and not self._is_resumed_with("renders", files):
            raise InputError(
                f"{self.spec.renders}: {min(copies).name} is a copy of a benchmark image, "
                "which training must not use"
            )
        return files

    def _load_initial_model(self, source: str, trust_code: bool) -> Path:
        """Set `initial_model` from `train.start_from`, and return the path of its file."""
        path = resolve_initial_model(source, self._stored_headers, self.get_digests())
        is_trusted = trust_code or source.startswith("models:/")
        self.initial_model = Model.load(path, "cpu", trust_code=is_trusted)
        for entry, bundle in self.initial_model.decomposer.get_custom_code().items():
            self.plugins.bundles.setdefault(entry, bundle)
        self._check_held_out_samples_remain(source)
        name = "the shipped model" if source == "shipped" else Path(source).name
        self.notes.append(f"Training fine-tunes {name}.")
        return path

    def _check_held_out_samples_remain(self, source: str) -> None:
        """Raise InputError if the initial model was trained on an entire held-out split."""
        fingerprints = get_training_fingerprints(self.initial_model)
        for (name, index), split in itertools.product(self.indexes.items(), HELD_OUT_SPLITS):
            entries = [entry for entry in index if entry.split == split]
            if find_trained_ids(entries, fingerprints) == {entry.id for entry in entries}:
                raise InputError(
                    f"train.start_from: {source} was trained on the entire {split} split of the "
                    f"{name}, so no held-out sample remains. Add new data, or use another model."
                )

    def _create_recipes(self, train: TrainStageConfig) -> list[Recipe]:
        model = self.initial_model
        recipes = [create_recipe(model, settings) for settings in train.iter_probe_settings()]
        if model:
            for recipe in recipes:
                check_initial_model(recipe, model.decomposer)
        return recipes

    def _find_colour_priors(self) -> dict[str, Path]:
        """Return the recipes' `paradigm.colour.prior` files, by the digests of their paths."""
        paths = {}
        for colour in {recipe.paradigm.colour for recipe in self.recipes}:
            if colour.prior:
                sample_light_colours(colour, 0, 1)  # raises InputError for an invalid file
                paths[compute_digest(colour.prior)] = Path(colour.prior)
        return paths

    def get_digests(self) -> dict[str, str]:
        return {name: files.dataset.digest for name, files in self.files.items()}

    @property
    def objective(self) -> str:
        """The metric that the searches minimise."""
        return STACK_ERROR if self.stacks else self.metric

    def check_cluster(self, sweep: SweepSession) -> None:
        """Raise InputError if the cluster lacks the GPUs or the memory that the trials need."""
        train, refine = self.spec.train, self.spec.refine
        if refine:
            sweep.resolve_torch_resources("refine", refine, find_gpu_error)
        if train is None:
            return
        resources = sweep.resolve_torch_resources("train", train, find_gpu_error)
        if memory := estimate_trial_memory(resources, train, sweep.cluster.list_nodes()):
            for recipe in self.recipes:
                check_dictionaries_fit(recipe.list_shards(has_stacks=bool(self.stacks)), memory)

    def to_stored_data(self) -> DecomposerData:
        """Return the references with which workers read the datasets once they are uploaded."""
        datasets = {name: files.dataset for name, files in self.files.items()}
        entries = {recipe.paradigm.custom for recipe in self.recipes if recipe.paradigm.custom}
        paradigm_digests = tuple(
            (entry, compute_digest(compute_code_digests(self.plugins.get_bundle(entry))))
            for entry in sorted(entries)
        )
        return DecomposerData(
            metric=self.metric, plugins=self.plugins, paradigm_digests=paradigm_digests, **datasets
        )

    def _create_index(self, name: str) -> list[IndexEntry]:
        return self.indexes.get(name) or index_training_images(self.files[name].paths.values())

    def upload(self, sweep: SweepSession) -> DecomposerData:
        """Log the data's description, and upload the datasets and their indexes to the store."""
        for note in self.notes:
            sweep.log(note)
        for name, files in self.files.items():
            dataset = files.upload(sweep.store)
            if name not in ("extras", *ASSET_DATASETS):
                load_index(sweep.store, name, dataset, functools.partial(self._create_index, name))
        return self.to_stored_data()
