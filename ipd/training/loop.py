"""Resumable training of one model in the current process, without Ray or MLflow."""

import hashlib
import json
import math
import shutil
import time
from collections.abc import Callable
from pathlib import Path
from typing import NoReturn

import joblib
import numpy as np
import safetensors.numpy
import torch

from ipd.devices import set_thread_count
from ipd.files import write_atomically
from ipd.inference.model import Model
from ipd.paradigms.shards import (
    PATH_TRACED_FAMILIES,
    Shard,
    ShardSources,
    check_shard_requirements,
    check_sources_used,
    make_shard,
)
from ipd.training.dictionaries import Dictionaries, check_dictionaries_fit, get_device_memory
from ipd.training.plugin_validation import validate_plugins
from ipd.training.settings import Recipe
from ipd.training.trainer import Trainer, check_initial_model
from ipd.usercode.plugins import serialize_bundle

CHECKPOINT_COUNT = 20
DEADLINE_EXIT_STATUS = 75
"""The exit status of a command that stopped at its deadline, and resumes when it is run again."""


def compute_deadline(minutes: float | None) -> float:
    """Return the `time.monotonic()` value `minutes` from now, or infinity for None."""
    return math.inf if minutes is None else time.monotonic() + 60 * minutes


def exit_at_deadline() -> NoReturn:
    print("The time limit was reached. Run the same command to resume.")
    raise SystemExit(DEADLINE_EXIT_STATUS)


def _compute_training_digest(recipe: Recipe, sources: ShardSources) -> str:
    """Return the digest in the name of an unfinished training's directory.

    It must not change between releases, or such a training would start again.
    """
    inputs = [f"Sources(photos={sources.photos}, renders={sources.renders})"]
    optional_files = (sources.textures, sources.stacks, sources.furniture, sources.skies)
    inputs += [str(files) for files in optional_files if files]
    inputs += [json.dumps(serialize_bundle(bundle)) for bundle in sources.plugins.bundles.values()]
    content = json.dumps([recipe.to_identity_dict(), *inputs]).encode()
    if sources.initial_model:
        content += sources.initial_model.to_identity_bytes()
    return hashlib.sha256(content).hexdigest()[:8]


def _get_shard_path(directory: Path, shard: Shard) -> Path:
    return directory / f"{shard.family}-{shard.index}"


def _write_shard(shard: Shard, sources: ShardSources, directory: Path, is_parallel: bool) -> Shard:
    if is_parallel:
        set_thread_count(1)
    content = safetensors.numpy.save(make_shard(shard, sources))
    write_atomically(_get_shard_path(directory, shard), content)
    return shard


def find_missing_shards(shards: list[Shard], directory: Path) -> list[Shard]:
    return [shard for shard in shards if not _get_shard_path(directory, shard).exists()]


def write_shards(
    shards: list[Shard],
    sources: ShardSources,
    directory: Path,
    log: Callable[[str], None],
    deadline: float = math.inf,
) -> bool:
    """Generate the shards that `directory` lacks, in parallel if several are path-traced.

    No shard except the first is started after `deadline`, a `time.monotonic()` value.

    Returns:
        True if `directory` now contains every shard.
    """
    missing = find_missing_shards(shards, directory)
    path_traced_count = sum(shard.family in PATH_TRACED_FAMILIES for shard in missing)
    worker_count = max(1, min(joblib.cpu_count(), path_traced_count // 2))
    tasks = (
        joblib.delayed(_write_shard)(shard, sources, directory, worker_count > 1)
        for shard in missing
        if shard is missing[0] or time.monotonic() < deadline
    )
    parallel = joblib.Parallel(
        worker_count, return_as="generator_unordered", batch_size=1, pre_dispatch="n_jobs"
    )
    for number, shard in enumerate(parallel(tasks), 1):
        log(f"Generated shard {number} of {len(missing)} ({shard.family})")
    return not find_missing_shards(missing, directory)


def _run_training(
    trainer: Trainer, checkpoint_path: Path, log: Callable[[str], None], deadline: float
) -> bool:
    """Train from the checkpoint, if it exists. Return True if the last step was reached."""
    recipe = trainer.recipe
    if checkpoint_path.exists():
        trainer.restore_checkpoint(checkpoint_path.read_bytes())
        log(f"Resuming at image {trainer.step * recipe.batch:,}")
    for step in trainer.list_report_steps(CHECKPOINT_COUNT):
        loss = trainer.train_until(step, deadline)["loss"]
        log(f"{trainer.step * recipe.batch:,} of {recipe.images:,} images: loss {loss:.4f}")
        write_atomically(checkpoint_path, trainer.create_checkpoint())
        if time.monotonic() > deadline:
            break
    return trainer.step == recipe.step_count


def train_model(
    recipe: Recipe,
    sources: ShardSources,
    output_path: Path,
    device: torch.device,
    log: Callable[[str], None] = print,
    *,
    deadline: float = math.inf,
    work_directory: Path | None = None,
) -> Model | None:
    """Generate the shards, train a model and save it. Repeating an interrupted call resumes it.

    Args:
        recipe: The training's settings.
        sources: The input files, the initial model and the custom code.
        output_path: The model file to write.
        device: The device to train on.
        log: Receives each line of progress.
        deadline: The `time.monotonic()` value at which to stop.
        work_directory: Holds the shards and the latest checkpoint, and is deleted on completion.
            By default it is next to `output_path`.

    Returns:
        The trained model, or None if `deadline` was reached first.

    Raises:
        InputError: The recipe does not match `sources`, or does not fit in the device's memory.
        FloatingPointError: The loss became NaN or infinite.
    """
    shards = recipe.list_shards(has_stacks=bool(sources.stacks))
    initial_decomposer = sources.initial_model.decomposer if sources.initial_model else None
    check_sources_used([recipe.paradigm], sources.list_available())
    if initial_decomposer:
        check_initial_model(recipe, initial_decomposer)
        sources.plugins.bundles.update(initial_decomposer.get_custom_code())
    validate_plugins([recipe], sources.plugins)
    if work_directory is None:
        digest = _compute_training_digest(recipe, sources)
        work_directory = output_path.with_name(f"{output_path.name}.{digest}.partial")
    check_shard_requirements(find_missing_shards(shards, work_directory), sources.list_available())
    check_dictionaries_fit(shards, get_device_memory(device))
    work_directory.mkdir(parents=True, exist_ok=True)

    def load_shard(shard: Shard) -> dict[str, np.ndarray]:
        return safetensors.numpy.load_file(_get_shard_path(work_directory, shard))

    if not write_shards(shards, sources, work_directory, log, deadline):
        return None
    dictionaries = Dictionaries(shards, load_shard, device, thread_count=torch.get_num_threads())
    trainer = Trainer(recipe, dictionaries, initial_decomposer, plugins=sources.plugins)
    if not _run_training(trainer, work_directory / "checkpoint", log, deadline):
        return None
    model = trainer.create_model("last", metadata={"recipe": recipe.to_dict(), "weights": "last"})
    write_atomically(output_path, model.to_bytes())
    shutil.rmtree(work_directory)
    return model
