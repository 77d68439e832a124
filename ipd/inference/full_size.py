"""Edge-aware upsampling of the layers to the photo's size, so that their product is the photo.

All images are linear (H, W, 3) arrays.
"""

from typing import NamedTuple

import cv2
import numpy as np

from ipd.images import compute_max_channel, resize_image, split_into_strips

BRIGHTNESS_OFFSET = 2e-4
"""The offset added to brightness before a logarithm."""
MIN_SHADING_FRACTION = 0.02
"""The lower bound of shading, as a fraction of its 95th percentile. Darker regions are mostly
noise, which dividing by the shading would amplify in the albedo."""
EDGE_VARIANCE = 4e-3
"""The guided filter's regulariser. Log brightness with a much lower variance is treated as texture,
and does not guide the upsampling."""


class Decomposition(NamedTuple):
    """A photo's layers, as linear RGB float32 arrays of shape (H, W, 3).

    `albedo * shading` equals the photo.
    """

    albedo: np.ndarray
    """The surface colour, from 0 to 1."""
    shading: np.ndarray
    """The incident light, including its colour and any `bars`. It can exceed 1."""
    bars: np.ndarray | None = None
    """The fraction of light that thin grooves transmit, if the model separates them."""
    residual: float = 0.0
    """The mean absolute error of the network's product before post-processing, in gamma-encoded
    values."""
    cast: np.ndarray | None = None
    """The light colour, of shape (3,), that the `balance` setting moved into the shading."""


def _compute_log_brightness(image: np.ndarray, white_level: float = 1.0) -> np.ndarray:
    matrix = np.array([[*[1 / (3 * white_level)] * 3, BRIGHTNESS_OFFSET]], np.float32)
    brightness = cv2.transform(image, matrix)
    return cv2.log(brightness, brightness).reshape(image.shape[:2])


def upsample_guided(
    layer: np.ndarray, small_photo: np.ndarray, photo: np.ndarray, white_level: float
) -> np.ndarray:
    """Upsample `layer` to the size of `photo`, sharpening the edges that both have in common.

    The log layer is modelled as locally linear in log brightness (the guided filter of He, Sun and
    Tang). Only the slope is smoothed, so at equal sizes the result equals `layer`.

    Args:
        layer: The low-resolution layer.
        small_photo: The photo at the size of `layer`, divided by `white_level`.
        photo: The full-size photo.
        white_level: The value in `photo` that corresponds to 1 in `small_photo`.
    """
    guide, target = _compute_log_brightness(small_photo), _compute_log_brightness(layer)

    def blur(field: np.ndarray) -> np.ndarray:
        return cv2.blur(field, (3, 3))

    covariance = blur(guide * target) - blur(guide) * blur(target)
    variance = (blur(guide * guide) - blur(guide) ** 2).clip(0)
    slope = (blur(covariance) / (blur(variance) + EDGE_VARIANCE)).clip(0, 1)
    size = photo.shape[:2]
    detail = _compute_log_brightness(photo, white_level)
    detail -= resize_image(guide, *size)
    detail *= resize_image(slope, *size)
    log_layer = resize_image(np.log(layer), *size)
    log_layer += detail[..., None]
    return np.exp(log_layer, out=log_layer)


def reconstruct_full_size(
    photo: np.ndarray,
    white_level: float,
    small_photo: np.ndarray,
    albedo: np.ndarray,
    shading: np.ndarray,
    remainder: str,
) -> tuple[np.ndarray, np.ndarray]:
    """Return full-size albedo and shading whose product is `photo`, with albedo at most 1.

    Args:
        photo: The full-size photo.
        white_level: The value in `photo` that corresponds to 1 in `small_photo` and `shading`.
        small_photo: The photo at the size of the layers.
        albedo: The low-resolution albedo.
        shading: The low-resolution shading.
        remainder: The layer, `albedo` or `shading`, that is `photo` divided by the other.
    """
    scale = max(1.0, float(np.percentile(compute_max_channel(albedo), 99.5)))
    if remainder == "shading":
        albedo = upsample_guided((albedo / scale).clip(1e-3), small_photo, photo, white_level)
        return albedo.clip(1e-4, 1, out=albedo), photo / albedo
    min_shading = max(MIN_SHADING_FRACTION * float(np.percentile(shading[::2, ::2], 95)), 1e-6)
    shading = upsample_guided(
        np.hypot(shading, np.float32(min_shading)) * scale, small_photo, photo, white_level
    )
    albedo = np.empty_like(photo)
    for rows in split_into_strips(photo):
        shading_strip = shading[rows]
        shading_strip *= np.float32(white_level)
        # Highlights would give an albedo above 1. Moving the excess to the shading keeps their hue.
        np.divide(photo[rows], shading_strip, out=albedo[rows])
        excess = compute_max_channel(albedo[rows]).clip(1)[..., None]
        albedo[rows] /= excess
        shading_strip *= excess
    return albedo, shading
