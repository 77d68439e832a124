"""Synthesis of rendered photos from scenes with measured lights."""

from dataclasses import replace

import numpy as np
import pytest

from ipd.errors import InputError
from ipd.illuminant.calibration import group_by_cast
from ipd.illuminant.colorimetry import compute_angle_deg, lms_to_uv, uv_to_srgb
from ipd.illuminant.rendering import render_photos
from ipd.illuminant.settings import PhotoRenderingSettings
from tests.helpers.illuminant_fixtures import create_lit_views, create_reddish_scenes


@pytest.fixture(scope="module")
def grey_photos():
    """Return three photos of each of 90 scenes that contain only grey surfaces."""
    scenes = create_reddish_scenes()
    grey_ramp = np.linspace(0.1, 0.8, 256, dtype=np.float32).reshape(16, 16, 1)
    views = create_lit_views([grey_ramp] * len(scenes), scenes.lights)
    return render_photos(
        replace(scenes, views=views), PhotoRenderingSettings(copies=3, close_ups=0)
    )


def test_light_of_a_rendered_photo_is_its_cast(grey_photos):
    median_uv = [
        np.median(lms_to_uv(view.lms[view.valid_mask]), axis=0) for view in grey_photos.views
    ]
    errors_deg = compute_angle_deg(uv_to_srgb(np.array(median_uv)), uv_to_srgb(grey_photos.lights))
    groups = group_by_cast(grey_photos)
    # Light sources and tone curves shift the median colour slightly.
    assert all(np.median(errors_deg[rows]) < 1.5 for rows in groups.values())
    assert 0.4 < len(groups["balanced"]) / 270 < 0.6


def test_photos_of_one_scene_are_held_out_together(grey_photos):
    names = grey_photos.names
    for train_rows in grey_photos.create_splits(3).values():
        assert set(names[train_rows]).isdisjoint(np.delete(names, train_rows))


def test_photo_count_above_the_limit_is_rejected():
    scenes = create_reddish_scenes().select(np.arange(450) % 90)
    with pytest.raises(InputError, match=r"14,400 photos.*Decrease rendering\.copies"):
        render_photos(scenes, PhotoRenderingSettings(copies=32))
