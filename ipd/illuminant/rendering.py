"""Synthesis of camera-rendered photos from raw scenes with measured lights.

Each photo is white-balanced, tone-mapped and possibly given a colour cast. The cast is the photo's
ground-truth light. Images in this module are non-negative linear sRGB with shape (H, W, 3).
"""

import colorsys
import contextlib
import dataclasses

import cv2
import numpy as np

from ipd.errors import InputError
from ipd.illuminant.cameras import BUILT_IN_CAMERAS
from ipd.illuminant.colorimetry import (
    D65_UV,
    LMS_TO_XYZ,
    compute_planckian_locus,
    uv_to_srgb,
    uv_to_xyz,
    xyz_to_uv,
)
from ipd.illuminant.filter_training import MAX_TRAINING_IMAGES
from ipd.illuminant.histograms import XYZ_TO_SENSOR
from ipd.illuminant.sampling import SceneView, create_view
from ipd.illuminant.scenes import IlluminantScenes, to_view_array
from ipd.illuminant.settings import PhotoRenderingSettings
from ipd.images import SRGB_TO_XYZ, srgb_to_linear, to_linear, to_srgb8

_D65_MIREDS = 1e6 / 6504
_WARM_RANGE_MIREDS = (165, 350)
"""From the mildest to the strongest warm cast: 6,100 to 2,900 K."""
_COOL_RANGE_MIREDS = (145, 70)
"""From the mildest to the strongest cool cast: 6,900 to 14,000 K."""
_WARM_PROBABILITY = 0.75
_NEUTRAL_SD_UV, _OFF_LOCUS_SD_UV = 0.001, 0.002
_SENSOR_TO_SRGB = np.linalg.inv(XYZ_TO_SENSOR @ SRGB_TO_XYZ)
_LUMINANCE_WEIGHTS = SRGB_TO_XYZ[1]


def _balance_view(view: SceneView, light_uv: np.ndarray) -> np.ndarray:
    """White-balance `view` as a camera does, with gains on the sensor's channels."""
    sensor_rgb = view.lms @ (XYZ_TO_SENSOR @ LMS_TO_XYZ).T
    return (sensor_rgb / (XYZ_TO_SENSOR @ uv_to_xyz(light_uv)) @ _SENSOR_TO_SRGB.T).clip(0)


def _sample_cast_uv(settings: PhotoRenderingSettings, rng: np.random.Generator) -> np.ndarray:
    """Sample a cast. Mild casts are more probable than strong ones."""
    if rng.random() < settings.balanced:
        return D65_UV + rng.normal(0, _NEUTRAL_SD_UV, 2)
    is_warm = rng.random() < _WARM_PROBABILITY
    mildest, strongest = _WARM_RANGE_MIREDS if is_warm else _COOL_RANGE_MIREDS
    mireds = mildest + (strongest - mildest) * rng.beta(1.5, 2.5)
    cast_uv, white_uv = compute_planckian_locus(1e6 / np.array([mireds, _D65_MIREDS]))
    # Interpolate between the Planckian locus and the nearly parallel daylight locus.
    cast_uv += rng.random() * (D65_UV - white_uv)
    # Strong casts deviate more from the locus: indoors they are often yellower than a black body.
    return cast_uv + rng.normal(0, _OFF_LOCUS_SD_UV + 0.07 * np.linalg.norm(cast_uv - D65_UV), 2)


def _crop_randomly(image: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    height, width = (max(1, round(size_px * rng.uniform(0.6, 1))) for size_px in image.shape[:2])
    top, left = rng.integers(np.subtract(image.shape[:2], (height, width)) + 1)
    return image[top : top + height, left : left + width]


def _denoise(image: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Blur `image` to imitate a camera's noise reduction. Masked pixels stay zero."""
    return cv2.GaussianBlur(image, (0, 0), rng.uniform(0.1, 1)) * image.any(axis=2, keepdims=True)


def _add_dominant_surface(image: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Cover at least 60% of `image` with one coloured surface, such as a wall, a lawn or a table.

    The surface retains some of the scene's shading and a little of its colour variation.
    """
    is_earth_tone = rng.random() < 0.5  # Wood, brick and beige paint resemble a warm cast.
    hue = rng.uniform(0.03, 0.15) if is_earth_tone else rng.random()
    colour = srgb_to_linear(np.array(colorsys.hsv_to_rgb(hue, rng.uniform(0.1, 0.65), 1)))
    luminance = (image @ _LUMINANCE_WEIGHTS)[..., None] + 1e-6
    variation = (image / luminance + 0.05) ** rng.uniform(0, 0.3)
    shading = luminance ** rng.uniform(0.2, 0.8)
    surface = colour / (colour @ _LUMINANCE_WEIGHTS) * shading * variation
    rows, columns = np.indices(image.shape[:2])
    position = rows * rng.normal() + columns * rng.normal()
    is_covered = position <= np.quantile(position, min(1, rng.uniform(0.6, 1.3)))
    return np.where((is_covered & image.any(axis=2))[..., None], surface, image)


def _apply_tone_curve(image: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Expose `image` so that few pixels exceed 1, with random contrast and saturation."""
    luminance = (image @ _LUMINANCE_WEIGHTS)[..., None]
    white_level = np.quantile(luminance, rng.uniform(0.93, 1)) * rng.uniform(1, 1.6) + 1e-6
    saturated = (luminance + rng.uniform(0.9, 1.25) * (image - luminance)).clip(0) / white_level
    contrasted, shoulder = saturated ** rng.uniform(0.9, 1.3), rng.uniform(0, 1.5)
    return contrasted * (1 + shoulder) / (1 + shoulder * contrasted)


def _add_light_sources(image: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Add up to three windows or lamps, which are nearly white regardless of the cast."""
    height, width = image.shape[:2]
    for _ in range(max(0, int(rng.integers(-2, 4)))):
        rows, columns = (round(size_px * rng.uniform(0.03, 0.3)) for size_px in (height, width))
        top, left = rng.integers((height - rows + 1, width - columns + 1))
        mask = np.zeros((height, width))
        mask[top : top + rows, left : left + columns] = rng.uniform(0.6, 1, (rows, columns))
        opacity = cv2.GaussianBlur(mask, (0, 0), rng.uniform(0.3, 1.5))[..., None]
        colour = rng.uniform(0.7, 1.6) * np.exp(rng.uniform(0, 0.2) * np.array([-1, 0, 1]))
        image = image + opacity * (colour - image)
    return image


def _render_photo(
    image: np.ndarray, settings: PhotoRenderingSettings, rng: np.random.Generator
) -> tuple[SceneView, np.ndarray]:
    """Render an 8-bit photo from a white-balanced `image`. Return its view and its cast in u′v′."""
    image = _denoise(_crop_randomly(image, rng), rng)
    if rng.random() < settings.close_ups:
        image = _add_dominant_surface(image, rng)
    gains = uv_to_srgb(_sample_cast_uv(settings, rng)).clip(0.01)
    cast_uv = xyz_to_uv(SRGB_TO_XYZ @ gains)
    # A camera's white balance error precedes the tone curve, and a photo editor's follows it.
    if rng.random() < 0.5:
        image = _apply_tone_curve(image * gains, rng)
    else:
        image = _apply_tone_curve(image, rng) * gains / gains.max() ** rng.random()
    encoded = to_srgb8(_add_light_sources(image, rng))
    return create_view(to_linear(encoded), BUILT_IN_CAMERAS["srgb"], max(encoded.shape)), cast_uv


def render_photos(scenes: IlluminantScenes, settings: PhotoRenderingSettings) -> IlluminantScenes:
    """Render `settings.copies` photos of each scene.

    The photos keep their scene's name and fold, so they are held out together. With `copies=0`, the
    scenes are only marked as rendered.

    Raises:
        InputError: If there would be too many photos, or no photo has enough valid pixels.
    """
    assert scenes.lights is not None
    if (photo_count := len(scenes) * settings.copies) > MAX_TRAINING_IMAGES:
        raise InputError(
            f"rendering.copies={settings.copies} gives {photo_count:,} photos, "
            f"but the limit is {MAX_TRAINING_IMAGES:,}. Decrease rendering.copies."
        )
    if not settings.copies:
        return dataclasses.replace(scenes, rendered=True)
    source_rows, photo_views, casts_uv = [], [], []
    for row, (view, light_uv) in enumerate(zip(scenes.views, scenes.lights, strict=True)):
        image = _balance_view(view, light_uv)
        for copy_index in range(settings.copies):
            rng = np.random.default_rng([settings.seed, row, copy_index])
            with contextlib.suppress(InputError):  # The crop can have too few valid pixels.
                photo_view, cast_uv = _render_photo(image, settings, rng)
                source_rows.append(row)
                photo_views.append(photo_view)
                casts_uv.append(cast_uv)
    if not source_rows:
        raise InputError("cannot render photos: the scenes have too few valid pixels.")
    return dataclasses.replace(
        scenes.select(np.array(source_rows)),
        views=to_view_array(photo_views),
        to_xyz=np.tile(SRGB_TO_XYZ, (len(source_rows), 1, 1)),
        lights=np.array(casts_uv),
        rendered=True,
    )
