"""Masking of an image's pixels, and the distribution of the sampled points."""

import numpy as np
import pytest

from ipd.errors import InputError
from ipd.illuminant.cameras import BUILT_IN_CAMERAS, CameraProfile
from ipd.illuminant.colorimetry import D65_UV, lms_to_uv
from ipd.illuminant.sampling import ViewingGeometry, create_view, sample_points
from ipd.illuminant.settings import SamplingSettings

LMS_CAMERA = BUILT_IN_CAMERAS["lms"]
COLOUR_LMS = np.array([0.4, 0.2, 0.01], np.float32)


@pytest.mark.parametrize("working_px", [128, 16])
@pytest.mark.parametrize("emphasis", ["none", "bright", "edges"])
def test_masked_and_clipped_pixels_are_neither_sampled_nor_averaged(working_px, emphasis):
    image = np.tile(COLOUR_LMS, (90, 90, 1))
    image[::3, ::2], image[1::3, ::5], image[:30] = (0.9, 0, 0.9), (0.2, 0.5, 0.5), 0
    view = create_view(image, CameraProfile(LMS_CAMERA.to_xyz, white_level=0.5), working_px)
    points = sample_points(view, SamplingSettings(emphasis=emphasis)).reshape(-1, 3)
    assert lms_to_uv(points) == pytest.approx(np.tile(lms_to_uv(COLOUR_LMS), (240, 1)), abs=1e-5)


def test_image_without_valid_pixels_is_rejected():
    with pytest.raises(InputError, match="only 0 pixels"):
        create_view(np.ones((20, 20, 3), np.float32), LMS_CAMERA, 128)


def test_weighted_points_have_standard_deviation_sigma_deg_around_the_patch():
    y, x = np.indices((101, 201)) + 0.5
    # Each pixel's colour encodes its position.
    image = np.stack([x / 300, np.full_like(x, 0.5), y / 300], axis=-1).astype(np.float32)
    view = create_view(image, LMS_CAMERA, 256, ViewingGeometry(10, patch_x=0.6, patch_y=0.5))
    sampling = SamplingSettings(points=400, draws=50, sigma_deg=0.5)
    points = sample_points(view, sampling).reshape(-1, 3)
    positions_px = points[:, ::2] / points[:, 1:2] * 150
    assert positions_px.mean(axis=0) == pytest.approx((0.6 * 201, 50.5), abs=0.3)
    assert positions_px.std(axis=0) == pytest.approx([0.5 * 201 / 10] * 2, rel=0.03)


def test_masked_test_patch_is_sampled_with_one_random_chromaticity_per_draw():
    image = np.tile(COLOUR_LMS, (64, 64, 1))
    image[28:36, 28:36] = 0
    view = create_view(image, LMS_CAMERA, 128, ViewingGeometry(20, 0.5, 0.5, patch_deg=2.5))
    uv = lms_to_uv(sample_points(view, SamplingSettings(sigma_deg=0.2, draws=100)))
    assert np.ptp(uv, axis=1).max() < 1e-9
    assert np.abs(uv[:, 0] - D65_UV).max(axis=0) == pytest.approx([0.029, 0.029], abs=0.001)


def create_step_image():
    """Return an image whose right half is three times as bright as its left half."""
    image = np.tile(COLOUR_LMS / 3, (40, 40, 1))
    image[:, 20:] *= 3
    return image


@pytest.mark.parametrize(
    ("emphasis", "expected_fraction"), [("none", 0.5), ("bright", 0.75), ("edges", 0.5)]
)
def test_emphasis_determines_the_fraction_of_bright_points(emphasis, expected_fraction):
    view = create_view(create_step_image(), LMS_CAMERA, 128)
    (points,) = sample_points(view, SamplingSettings(emphasis=emphasis, pooled=True))
    is_bright = points[:, 0] > view.lms[..., 0].mean()
    assert is_bright.mean() == pytest.approx(expected_fraction, abs=0.06)


def test_edge_emphasis_rarely_samples_uniform_regions():
    image = create_step_image()
    image[:, :10] *= (1, 1, 1.001)  # A slight tint marks the pixels far from the edge.
    view = create_view(image, LMS_CAMERA, 128)
    points = sample_points(view, SamplingSettings(emphasis="edges")).reshape(-1, 3)
    is_tinted = points[:, 2] / points[:, 0] > 1.0005 * COLOUR_LMS[2] / COLOUR_LMS[0]
    assert is_tinted.mean() < 0.02
