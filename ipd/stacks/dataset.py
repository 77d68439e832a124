"""Finding the scenes in a directory of stacks, and assigning them to splits."""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np

from ipd.errors import InputError
from ipd.evaluation.splits import SampleSet, read_pinned_splits
from ipd.images import list_images, read_image

SPLITS = ("train", "select", "gate", "test")
TOP_GROUP = "(top)"
"""The group of the scenes that are directly under the root directory."""
MAX_SCENES = 20_000
MAX_FRAMES = 10_000


@dataclass(frozen=True)
class Scene:
    """The files of one stack.

    The repr is hashed into the name of an unfinished training's directory, so the class and its
    fields must keep their names.
    """

    id: str
    """The scene's directory, relative to the root."""
    group: str
    frames: tuple[Path, ...]
    mask: Path | None = None
    split: str | None = field(default=None, repr=False)
    """The scene's split, if it is already assigned."""

    @property
    def directory(self) -> Path:
        return self.frames[0].parent

    def list_files(self) -> list[Path]:
        return [*self.frames, *filter(None, [self.mask])]

    def read_mask(self, height: int, width: int) -> np.ndarray:
        """Return an (H, W) array that is False for the pixels to ignore.

        Raises:
            InputError: The mask file has another size than `height` and `width`.
        """
        if self.mask is None:
            return np.ones((height, width), bool)
        mask = read_image(self.mask).any(axis=2)
        if mask.shape != (height, width):
            raise InputError(
                f"{self.directory}: {self.mask.name} is {mask.shape[1]}×{mask.shape[0]}, "
                f"but the frames are {width}×{height}"
            )
        return mask


def _create_scene(root: Path, directory: Path, images: list[Path]) -> Scene:
    masks = [path for path in images if path.stem.lower() == "mask"]
    frames = tuple(path for path in images if path not in masks)
    if len(masks) > 1:
        names = " and ".join(path.name for path in masks)
        raise InputError(f"{directory}: expected at most one mask, found {names}")
    if len(frames) < 2:
        contents = f"a single frame, {frames[0].name}" if frames else "no frame"
        raise InputError(
            f"{directory}: this scene has {contents}; "
            "a stack needs two or more, under different light"
        )
    if len(frames) > MAX_FRAMES:
        raise InputError(
            f"{directory}: {len(frames):,} frames is over the limit of {MAX_FRAMES:,} for a scene"
        )
    relative_path = directory.relative_to(root)
    group = relative_path.parent.as_posix() if len(relative_path.parts) > 1 else TOP_GROUP
    return Scene(relative_path.as_posix(), group, frames, masks[0] if masks else None)


def find_scenes(root: Path) -> tuple[Scene, ...]:
    """Return a scene for each directory under `root` that contains images, sorted by id.

    No image is opened.

    Raises:
        InputError: There is no scene, a scene has under two frames, or a limit is exceeded.
    """
    images_by_directory = defaultdict(list)
    for path in list_images(root, recursive=True):
        if "__MACOSX" not in path.parts:
            images_by_directory[path.parent].append(path)
    if not images_by_directory:
        raise InputError(
            f"{root}: no stacks found. Each scene is a directory of two or more aligned frames."
        )
    if (scene_count := len(images_by_directory)) > MAX_SCENES:
        raise InputError(f"{root}: {scene_count:,} scenes is over the limit of {MAX_SCENES:,}")
    scenes = [_create_scene(root, *entry) for entry in images_by_directory.items()]
    pinned_splits = read_pinned_splits(root, "stacks", {scene.id for scene in scenes})
    return apply_splits(sorted(scenes, key=lambda scene: scene.id), pinned_splits)


def apply_splits(scenes: Sequence[Scene], splits: Mapping[str, str]) -> tuple[Scene, ...]:
    """Return `scenes` with `split` set from `splits`, which is keyed by scene id."""
    return tuple(replace(scene, split=splits.get(scene.id)) for scene in scenes)


def to_sample_set(scenes: Sequence[Scene], *, is_standard: bool = False) -> SampleSet:
    return SampleSet(
        "stacks",
        {scene.id: scene.frames for scene in scenes},
        {scene.id: scene.group for scene in scenes},
        {scene.id: scene.split for scene in scenes if scene.split},
        is_standard,
    )


def filter_by_split(scenes: Sequence[Scene], split: str) -> list[Scene]:
    """Return the scenes in `split`, which is one of SPLITS or `all`, sorted by id."""
    scenes_by_id = {scene.id: scene for scene in scenes}
    splits = to_sample_set(scenes).assign_splits()
    return [scenes_by_id[id] for id, assigned in splits.items() if split in ("all", assigned)]


def check_splittable(scenes: Sequence[Scene]) -> None:
    """Raise InputError unless every group has a scene for each of SPLITS."""
    group_sizes = Counter(scene.group for scene in scenes)
    for scene in scenes:
        if group_sizes[scene.group] < len(SPLITS):
            raise InputError(
                f"{scene.directory.parent}: a sweep needs at least {len(SPLITS)} scenes per group, "
                f"one for each split ({', '.join(SPLITS)}), got {group_sizes[scene.group]}. "
                "Add scenes, or merge two groups."
            )
