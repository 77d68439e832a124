"""Preprocessing of an image into a `SceneView`, and sampling of the points for the likelihood."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from ipd.errors import InputError
from ipd.illuminant.cameras import CameraProfile
from ipd.illuminant.colorimetry import D65_UV, LMS_TO_XYZ, XYZ_TO_LMS, uv_to_lms, xyz_to_uv
from ipd.illuminant.settings import SamplingSettings
from ipd.images import resize_image

CLIPPING_THRESHOLD = 0.99
"""A pixel is clipped if a channel reaches this fraction of the white level."""
_HIGHLIGHT_RAMP_START = 0.85
MIN_VALID_PIXELS = 24
_D65_LMS = uv_to_lms(np.array(D65_UV))


@dataclass(frozen=True)
class ViewingGeometry:
    """An observer's viewing geometry: a flat image, seen from a point in front of its centre."""

    fov_deg: float
    """The visual angle between the image's left and right edges."""
    patch_x: float
    """The test patch's centre, as a fraction of the width from the left."""
    patch_y: float
    """The test patch's centre, as a fraction of the height from the top."""
    patch_deg: float = 0.0
    """The side length of the square test patch, as a visual angle."""

    def locate_patch(self, height: int, width: int) -> tuple[np.ndarray, np.ndarray]:
        """Return each pixel's visual angle in degrees from the patch centre, and the patch mask."""
        distance_px = width / 2 / math.tan(math.radians(self.fov_deg / 2))
        y, x = np.indices((height, width)) + 0.5
        rays = np.stack([x - width / 2, y - height / 2, np.full_like(x, distance_px)], axis=-1)
        patch_ray = np.array(
            [(self.patch_x - 0.5) * width, (self.patch_y - 0.5) * height, distance_px]
        )
        cosines = rays @ patch_ray / np.linalg.norm(rays, axis=-1) / np.linalg.norm(patch_ray)
        half_size_px = np.linalg.norm(patch_ray) * math.tan(math.radians(self.patch_deg / 2))
        patch_mask = np.abs(rays - patch_ray).max(axis=-1) < half_size_px
        return np.degrees(np.arccos(cosines.clip(-1, 1))), patch_mask


@dataclass(frozen=True, eq=False)
class SceneView:
    """An image as the estimator uses it: downsampled, masked and converted to cone responses."""

    lms: np.ndarray
    """Float32 LMS (H, W, 3) with a mean luminance of 1. Masked and clipped pixels are zero."""
    mean_uv: np.ndarray
    """The grey-world estimate: the u′v′ of the mean over all pixels of the original image."""
    geometry: ViewingGeometry | None = None

    @property
    def valid_mask(self) -> np.ndarray:
        return self.lms[..., 0] > 0

    def downsample(self, working_px: int) -> "SceneView":
        """Reduce the longer side to `working_px`, unless too few valid pixels would remain."""
        lms, valid_mask = _downsample_masked(self.lms, self.valid_mask, working_px)
        if valid_mask.sum() < MIN_VALID_PIXELS:
            return self
        return SceneView(lms * valid_mask[..., None], self.mean_uv, self.geometry)


def compute_highlight_weight(level: Any) -> Any:
    """Map `level`, a fraction of the white level, to a ramp from 0 (at 0.85) to 1 (clipped)."""
    ramp_width = CLIPPING_THRESHOLD - _HIGHLIGHT_RAMP_START
    return ((level - _HIGHLIGHT_RAMP_START) / ramp_width).clip(0, 1)


def _downsample_masked(
    image: np.ndarray, valid_mask: np.ndarray, working_px: int
) -> tuple[np.ndarray, np.ndarray]:
    """Average only the valid pixels. An output pixel is valid if over half of its area is."""
    if (scale := working_px / max(valid_mask.shape)) >= 1:
        return image, valid_mask
    shape = [max(1, round(size_px * scale)) for size_px in valid_mask.shape]
    valid_fraction = resize_image(valid_mask.astype(np.float32), *shape)
    masked_mean = resize_image(image * valid_mask[..., None], *shape)
    return masked_mean / np.maximum(valid_fraction, 0.5)[..., None], valid_fraction > 0.5


def create_view(
    image: np.ndarray,
    camera: CameraProfile,
    working_px: int,
    geometry: ViewingGeometry | None = None,
) -> SceneView:
    """Create a view of `image` that excludes masked pixels (a zero channel) and clipped pixels.

    Args:
        image: The linear channels of `camera`, shape (H, W, 3). Full scale is 1, and an image with
            higher values is treated as HDR, with no clipped pixels.
        camera: The colour space and white level of `image`.
        working_px: The maximum length of the view's longer side.
        geometry: The observer's viewing geometry, if there is an observer.

    Raises:
        InputError: If fewer than `MIN_VALID_PIXELS` pixels are valid.
    """
    first, second, third = np.moveaxis(image, -1, 0)
    valid_mask = np.minimum(np.minimum(first, second), third) > 0
    channel_sums = np.array([channel.sum(dtype=float) for channel in (first, second, third)])
    if image.max() <= 1:
        max_channel = np.maximum(np.maximum(first, second), third)
        valid_mask &= max_channel < CLIPPING_THRESHOLD * camera.white_level
    image, valid_mask = _downsample_masked(image, valid_mask, working_px)
    lms = image @ (XYZ_TO_LMS @ camera.to_xyz).T
    valid_mask &= (lms > 0).all(axis=-1)
    if valid_mask.sum() < MIN_VALID_PIXELS:
        raise InputError(
            f"only {valid_mask.sum()} pixels are valid, and at least {MIN_VALID_PIXELS} are "
            "required. The remaining pixels are clipped, or masked by a zero channel"
        )
    lms = np.where(valid_mask[..., None], lms / (lms[valid_mask] @ LMS_TO_XYZ[1]).mean(), 0)
    return SceneView(lms.astype(np.float32), xyz_to_uv(camera.to_xyz @ channel_sums), geometry)


def _compute_edge_strength(brightness: np.ndarray, valid_mask: np.ndarray) -> np.ndarray:
    """Sum each pixel's absolute differences from its valid 4-connected neighbours."""
    vertical = np.abs(np.diff(brightness, axis=0)) * (valid_mask[1:] & valid_mask[:-1])
    horizontal = np.abs(np.diff(brightness, axis=1)) * (valid_mask[:, 1:] & valid_mask[:, :-1])
    strength = np.zeros_like(brightness)
    strength[1:] += vertical
    strength[:-1] += vertical
    strength[:, 1:] += horizontal
    strength[:, :-1] += horizontal
    return strength


def _compute_sampling_weights(
    view: SceneView, sampling: SamplingSettings
) -> tuple[np.ndarray, np.ndarray]:
    """Return each pixel's unnormalised probability, and the mask of the test patch."""
    valid_mask = view.valid_mask
    weights = valid_mask.astype(float)
    if sampling.emphasis != "none":
        emphasis = (view.lms / _D65_LMS).mean(axis=-1)
        if sampling.emphasis == "edges":
            emphasis = _compute_edge_strength(emphasis, valid_mask)
        weights *= 1e-9 + emphasis
    if not view.geometry:
        return weights, np.zeros_like(valid_mask)
    angles_deg, patch_mask = view.geometry.locate_patch(*valid_mask.shape)
    # The observer saw the test patch there, even if the file's pixels are masked.
    weights[patch_mask] = weights[valid_mask].mean()
    if sampling.sigma_deg:
        exponents = np.where(weights > 0, -0.5 * (angles_deg / sampling.sigma_deg) ** 2, -np.inf)
        weights *= np.exp(exponents - exponents.max())
    return weights, patch_mask


def sample_points(view: SceneView, sampling: SamplingSettings) -> np.ndarray:
    """Sample pixels from `view`, deterministically for `sampling.seed`.

    Returns:
        Positive LMS cone responses of shape (draws, points, 3), or (1, draws × points, 3) if
        `sampling.pooled` is set.
    """
    weights, patch_mask = _compute_sampling_weights(view, sampling)
    rng = np.random.default_rng(sampling.seed)
    quantiles = rng.random((sampling.draws, sampling.points))
    if sampling.pooled:
        # Stratified sampling has a lower variance than independent sampling.
        strata = np.arange(quantiles.size).reshape(quantiles.shape)
        quantiles = (quantiles + strata) / quantiles.size
    cumulative_weights = weights.cumsum()
    indices = np.searchsorted(cumulative_weights, quantiles * cumulative_weights[-1], side="right")
    patch_uv = D65_UV + sampling.patch_jitter * rng.uniform(-1, 1, (sampling.draws, 1, 2))
    points = np.where(
        patch_mask.ravel()[indices, None], uv_to_lms(patch_uv), view.lms.reshape(-1, 3)[indices]
    )
    points /= np.linalg.norm(points / _D65_LMS, axis=-1, keepdims=True) ** sampling.flatten
    return points.reshape(1, -1, 3) if sampling.pooled else points


def estimate_white_patch(view: SceneView, to_xyz: np.ndarray) -> np.ndarray:
    """Estimate the illuminant's u′v′ from the maximum valid value of each camera channel."""
    camera_rgb = view.lms[view.valid_mask] @ np.linalg.solve(to_xyz, LMS_TO_XYZ).T
    return xyz_to_uv(to_xyz @ camera_rgb.max(axis=0))
