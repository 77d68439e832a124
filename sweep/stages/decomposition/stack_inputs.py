"""Driver-side loading, validation and splitting of a sweep's stacks."""

from collections.abc import Sequence
from pathlib import Path

from ipd.errors import InputError
from ipd.evaluation.holdout import HELD_OUT_SPLITS
from ipd.evaluation.split_history import get_splits
from ipd.images import list_images
from ipd.paradigms.pools import ensure_pools_dataset
from ipd.stacks.dataset import (
    SPLITS,
    Scene,
    apply_splits,
    check_splittable,
    filter_by_split,
    to_sample_set,
)
from ipd.stacks.validation import open_stacks
from sweep import environment
from sweep.stages.base import StoredHeaders
from sweep.stages.decomposition.image_conversion import create_frame_files
from sweep.stages.decomposition.splitting import split_dataset
from sweep.storage.datasets import LocalFiles, resolve_local_directory


def _get_frame_paths(scene: Scene) -> dict[str, Path]:
    """Return the scene's frames by their names in the stored dataset."""
    return {f"{scene.id}/{index}.png": path for index, path in enumerate(scene.frames)}


def _check_scenes_are_disjoint(scenes: Sequence[Scene], files: LocalFiles) -> None:
    """Raise InputError if two scenes contain the same frame."""
    scenes_by_digest: dict[str, Scene] = {}
    for scene in scenes:
        for name, path in _get_frame_paths(scene).items():
            first_scene = scenes_by_digest.setdefault(files.digests[name], scene)
            if first_scene is not scene:
                raise InputError(
                    f"{path}: this frame is also in the scene {first_scene.id}, "
                    "which may be in another split"
                )


class StackInputs:
    """The usable scenes of the spec's `stacks`, assigned to splits."""

    def __init__(self, source: str, stored_headers: StoredHeaders, store_url: str) -> None:
        is_bundled = source == "pools"
        stacks = open_stacks(
            ensure_pools_dataset(environment.get_sweep_home() / "cache")
            if is_bundled
            else resolve_local_directory(source)
        )
        scenes = stacks.scenes
        try:
            check_splittable(scenes)
        except InputError as error:
            raise InputError("\n".join([*stacks.describe_exclusions(), str(error)])) from error
        frames = {name: path for scene in scenes for name, path in _get_frame_paths(scene).items()}
        masks = {f"{scene.id}/mask.png": scene.mask for scene in scenes if scene.mask}
        files = create_frame_files(frames | masks)
        _check_scenes_are_disjoint(scenes, files)
        samples = to_sample_set(scenes, is_standard=is_bundled)
        self.dataset = split_dataset(samples, files, stored_headers, store_url)
        self.scenes = apply_splits(scenes, get_splits(self.dataset.index))
        name = "the bundled rendered pools" if is_bundled else Path(source).name
        counts = ", ".join(
            f"{len(filter_by_split(self.scenes, split))} {split}" for split in SPLITS
        )
        self.notes = [
            f"Stacks: {name}, {len(self.scenes)} scenes ({counts}).",
            *stacks.describe_exclusions(),
        ]

    def list_held_out_files(self) -> list[Path]:
        """Return every image of the held-out scenes, including unused time-lapse frames."""
        scenes = (scene for scene in self.scenes if scene.split in HELD_OUT_SPLITS)
        return [path for scene in scenes for path in list_images(scene.directory)]
