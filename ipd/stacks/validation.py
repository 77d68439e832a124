"""Validation of scenes before they are used, and frame selection for long time-lapses."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import torch

from ipd.errors import InputError
from ipd.images import read_image, rescale_image, resize_image
from ipd.stacks.alignment import find_misaligned_frame
from ipd.stacks.dataset import Scene, find_scenes
from ipd.stacks.stack_error import LIGHT_CHANGE_THRESHOLD, LogImages, compute_stack_sums

MAX_SELECTED_FRAMES = 8
VALIDATION_PX = 512
THUMBNAIL_PX = 64
MIN_FRAME_PX = 16
MIN_CHANGED_FRACTION = 2e-4
"""The lighting is constant unless two frames differ, beyond noise, at this fraction of pixels."""
MAX_THREADS = 4
MAX_REPORTED_SCENES = 10


@dataclass(frozen=True)
class StackDataset:
    """A validated directory of stacks."""

    directory: Path
    scenes: tuple[Scene, ...]
    """The scenes that can be scored, each with its selected frames."""
    exclusion_reasons: dict[str, str]
    """By scene id, why each remaining scene gives no information about albedo."""

    def describe_exclusions(self) -> list[str]:
        """Return one sentence for each excluded scene."""
        return [
            f"The scene {scene_id} is excluded: {reason}."
            for scene_id, reason in self.exclusion_reasons.items()
        ]


def _read_frames(scene: Scene, max_long_edge_px: int) -> tuple[list[np.ndarray], np.ndarray]:
    """Return the scene's frames and mask, downscaled if they exceed `max_long_edge_px`."""
    frames, sizes = [], []
    for path in scene.frames:
        frame = read_image(path)
        sizes.append(size := frame.shape[1::-1])
        if size != sizes[0]:
            raise InputError(
                f"{scene.directory}: the frames differ in size. "
                f"{scene.frames[0].name} is {sizes[0][0]}×{sizes[0][1]}, "
                f"and {path.name} is {size[0]}×{size[1]}."
            )
        if min(size) < MIN_FRAME_PX:
            raise InputError(
                f"{scene.directory}: the frames must be at least {MIN_FRAME_PX} px on each side, "
                f"got {size[0]}×{size[1]}"
            )
        frames.append(rescale_image(frame, min(1, max_long_edge_px / max(size))))
    mask = scene.read_mask(*frame.shape[:2]).astype(np.float32)
    return frames, resize_image(mask, *frames[0].shape[:2]) > 0.5


class _FrameGradients:
    """Each frame's log gradients as one row, for comparing the lighting of frames."""

    def __init__(self, images: LogImages) -> None:
        x_gradients, _, x_is_valid = images.compute_gradients(-1)
        y_gradients, _, y_is_valid = images.compute_gradients(-2)
        self.gradients = torch.cat([x_gradients.flatten(1), y_gradients.flatten(1)], 1)
        self.is_valid = torch.cat([x_is_valid.flatten(1), y_is_valid.flatten(1)], 1)

    def compute_distances(self, index: int) -> torch.Tensor:
        """Return each frame's fraction of gradients whose lighting differs from frame `index`."""
        is_changed = (self.gradients - self.gradients[index]).abs_() > LIGHT_CHANGE_THRESHOLD
        return (is_changed & self.is_valid & self.is_valid[index]).sum(1) / is_changed.shape[1]


def _to_log_images(frames: Sequence[np.ndarray], mask: np.ndarray) -> LogImages:
    photos = torch.from_numpy(np.stack(frames)).permute(0, 3, 1, 2)
    return LogImages.from_linear(photos, photos, torch.from_numpy(mask))


def _select_frames(scene: Scene) -> Scene:
    """Keep at most MAX_SELECTED_FRAMES frames, by farthest-point sampling of their lighting.

    Only valid pixels are compared, so a black or overexposed frame differs from no other frame.
    """
    if len(scene.frames) <= MAX_SELECTED_FRAMES:
        return scene
    gradients = _FrameGradients(_to_log_images(*_read_frames(scene, THUMBNAIL_PX)))
    selected = [int(gradients.is_valid.sum(1).argmax())]
    min_distances = gradients.compute_distances(selected[0])
    while len(selected) < MAX_SELECTED_FRAMES and (min_distances.max() > 0 or len(selected) < 2):
        min_distances[selected] = -1
        selected.append(int(min_distances.argmax()))
        min_distances = min_distances.minimum(gradients.compute_distances(selected[-1]))
    return replace(scene, frames=tuple(scene.frames[index] for index in sorted(selected)))


def _find_exclusion_reason(scene: Scene) -> str | None:
    """Return why `scene` cannot be scored, or None if it can.

    Raises:
        InputError: The frames are too small, differ in size or are not aligned.
    """
    frames, mask = _read_frames(scene, VALIDATION_PX)
    images = _to_log_images(frames, mask).downsample()
    if not (images.valid > 0.9).any():
        return "every pixel is masked, black or clipped"
    # Use grey at a quarter of the size, so that noise and JPEG chroma artefacts are not mistaken
    # for changes of lighting.
    grey_frames = [frame.mean(axis=2, keepdims=True) for frame in frames]
    gradients = _FrameGradients(_to_log_images(grey_frames, mask).downsample().downsample())
    if all(
        gradients.compute_distances(index).max() < MIN_CHANGED_FRACTION
        for index in range(len(frames))
    ):
        return "its light never changes"
    if not compute_stack_sums(images).texture:
        return "its frames have no texture in common; it is untextured, or the camera moved"
    if misalignment := find_misaligned_frame(frames, mask):
        index, shift = misalignment
        problem = (
            "matches no other frame"
            if shift is None
            else f"is shifted by {shift:.1%} of the long edge"
        )
        raise InputError(
            f"{scene.directory}: the camera moved. {scene.frames[index].name} {problem}. "
            "Align the frames, or remove that frame."
        )
    return None


def _validate_scene(scene: Scene) -> Scene | str | InputError:
    """Return the scene with its selected frames, or its exclusion reason, or its error."""
    try:
        scene = _select_frames(scene)
        return _find_exclusion_reason(scene) or scene
    except InputError as error:
        return error


def open_stacks(directory: Path) -> StackDataset:
    """Find and validate every scene under `directory`.

    Raises:
        InputError: A scene is invalid, or every scene is excluded. The message lists up to
            MAX_REPORTED_SCENES scenes, so that one run shows several problems.
    """
    scenes = find_scenes(directory)
    with ThreadPoolExecutor(min(MAX_THREADS, torch.get_num_threads())) as pool:
        results = list(pool.map(_validate_scene, scenes))
    if errors := [str(result) for result in results if isinstance(result, InputError)]:
        lines = errors[:MAX_REPORTED_SCENES]
        if len(errors) > len(lines):
            lines.append(f"{len(errors) - len(lines)} more scenes are invalid.")
        raise InputError("\n".join(lines))
    exclusion_reasons = {
        scene.id: result
        for scene, result in zip(scenes, results, strict=True)
        if isinstance(result, str)
    }
    if len(exclusion_reasons) == len(scenes):
        lines = [f"{directory / id}: {reason}" for id, reason in exclusion_reasons.items()]
        raise InputError("\n".join(lines[:MAX_REPORTED_SCENES]))
    valid_scenes = tuple(result for result in results if isinstance(result, Scene))
    return StackDataset(directory, valid_scenes, exclusion_reasons)
