"""The stack error, which is both a metric and a training loss.

It penalises an albedo for retaining gradients that change between frames (lighting), and for
removing gradients that all frames share (texture). Tensors are (..., frames, channels, H, W).
"""

import itertools
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

PYRAMID_LEVELS = 5
LOG_FLOOR = 1e-4
MIN_VALID_VALUE, MAX_VALID_VALUE = 0.005, 0.98
"""The range of valid linear values. Lower values are noise, and higher values may be clipped."""
LIGHT_CHANGE_THRESHOLD = 0.2
"""The lighting has changed where two frames' log gradients differ by more than this."""
MIN_TEXTURE_GRADIENT = 0.05
"""A log gradient is texture only if the magnitude of its median over frames exceeds this."""
MAX_TEXTURE_SPREAD = 0.3
"""It must also have a range over frames below this fraction of that magnitude."""
_FRAME_AXES, _STACK_AXES = (-3, -2, -1), (-4, -3, -2, -1)


class LogImages(NamedTuple):
    """The logarithms of a stack's photos and of their estimated albedo."""

    photo: Tensor
    albedo: Tensor
    valid: Tensor
    """The valid fraction of each pixel. Downsampling gives values between 0 and 1."""

    @classmethod
    def from_linear(cls, photo: Tensor, albedo: Tensor, mask: Tensor) -> "LogImages":
        """Convert linear images. `mask` is False for the pixels to ignore."""
        valid = (photo > MIN_VALID_VALUE) & (photo < MAX_VALID_VALUE) & mask
        return cls(
            photo.clamp(min=LOG_FLOOR).log(), albedo.clamp(min=LOG_FLOOR).log(), valid.float()
        )

    def downsample(self) -> "LogImages":
        """Halve the resolution by average pooling."""
        pooled = (F.avg_pool2d(x.flatten(0, -3), 2).unflatten(0, x.shape[:-2]) for x in self)
        return LogImages(*pooled)

    def compute_gradients(self, axis: int) -> tuple[Tensor, Tensor, Tensor]:
        """Return the finite differences of photo and albedo along `axis`, and their validity."""
        valid, length = self.valid > 0.9, self.valid.shape[axis] - 1
        is_valid = valid.narrow(axis, 0, length) & valid.narrow(axis, 1, length)
        return self.photo.diff(dim=axis), self.albedo.diff(dim=axis), is_valid


class StackErrorSums(NamedTuple):
    """The stack error is `light_in_albedo / light + texture_missed / texture`."""

    light_in_albedo: Tensor
    light: Tensor
    texture_missed: Tensor
    texture: Tensor


def _iterate_pyramid(images: LogImages) -> Iterator[tuple[int, LogImages]]:
    """Yield the weight and the images of each pyramid level."""
    for level in range(PYRAMID_LEVELS):
        yield 2**level, images
        if level == PYRAMID_LEVELS - 1 or min(images.photo.shape[-2:]) < 2:
            return
        images = images.downsample()


def _sum_light_changes(photo: Tensor, albedo: Tensor, is_valid: Tensor) -> tuple[Tensor, Tensor]:
    """Sum the changes of the albedo and photo gradients, wherever two frames' lighting differs."""
    albedo_sum = photo_sum = photo.new_zeros(())
    frames = zip(photo.unbind(-4), albedo.unbind(-4), is_valid.unbind(-4), strict=True)
    frame_pairs = itertools.combinations(frames, 2)
    for (photo_1, albedo_1, is_valid_1), (photo_2, albedo_2, is_valid_2) in frame_pairs:
        change = (photo_1 - photo_2).abs()
        is_changed = is_valid_1 & is_valid_2 & (change > LIGHT_CHANGE_THRESHOLD)
        albedo_sum = albedo_sum + ((albedo_1 - albedo_2).abs() * is_changed).sum(_FRAME_AXES)
        photo_sum = photo_sum + (change * is_changed).sum(_FRAME_AXES)
    return albedo_sum, photo_sum


def _sum_texture(photo: Tensor, albedo: Tensor, is_valid: Tensor) -> tuple[Tensor, Tensor]:
    """Sum the albedo gradient's error and the photo's gradient, wherever the frames agree."""
    frame_count = photo.shape[-4]
    ordered = photo.sort(dim=-4).values.unbind(-4) if frame_count > 2 else photo.unbind(-4)
    abs_median = (ordered[(frame_count - 1) // 2] + ordered[frame_count // 2]).abs() / 2
    spread = (ordered[-1] - ordered[0]).abs()
    is_consistent = (abs_median > MIN_TEXTURE_GRADIENT) & (spread < MAX_TEXTURE_SPREAD * abs_median)
    is_texture = is_consistent.unsqueeze(-4) & is_valid
    error_sum = ((albedo - photo).abs() * is_texture).sum(_STACK_AXES)
    return error_sum, (photo.abs() * is_texture).sum(_STACK_AXES)


def compute_stack_sums(images: LogImages) -> StackErrorSums:
    """Sum each stack's terms over both axes and a pyramid whose base is `images`."""
    totals = images.photo.new_zeros(())
    for weight, level_images in _iterate_pyramid(images):
        for axis in (-1, -2):
            gradients = level_images.compute_gradients(axis)
            sums = [*_sum_light_changes(*gradients), *_sum_texture(*gradients)]
            totals = totals + weight * torch.stack(sums)
    return StackErrorSums(*totals.unbind())


def compute_stack_loss(
    photo: Tensor, albedo: Tensor, mask: Tensor, *, per_pair: bool = False
) -> Tensor:
    """Compute the stack error of a batch of linear tiles.

    Tiles are small, so this omits the initial downsampling that the metric applies. With
    `per_pair`, the result is the mean of each pair's error, and otherwise that of the pooled edges.
    """
    sums = compute_stack_sums(LogImages.from_linear(photo, albedo, mask))
    if not per_pair:
        sums = StackErrorSums(*[values.sum() for values in sums])
    # The offset of 100 stops tiles with few or no edges from dominating the step.
    light_left = sums.light_in_albedo / (sums.light + 100)
    return (light_left + sums.texture_missed / (sums.texture + 100)).mean()
