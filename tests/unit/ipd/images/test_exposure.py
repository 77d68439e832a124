"""PNG output of images with a high dynamic range."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

from ipd.images import read_image, srgb_to_linear, write_image


@settings(max_examples=20)
@given(st.floats(1e-4, 1e3), st.floats(1e3, 1e7), st.integers(1, 12))
def test_hdr_png_is_visible_and_reversible(tmp_path_factory, exposure, contrast, bright_row_count):
    image = np.random.default_rng(0).uniform(0.5, 1, (32, 32, 3)).astype(np.float32) * exposure
    image[:bright_row_count] *= contrast
    write_image(path := tmp_path_factory.getbasetemp() / "hdr.png", image, brighten=True)
    assert 64 < np.median(Image.open(path)) < 192
    assert np.allclose(read_image(path), image, rtol=0.03, atol=0)


@pytest.mark.parametrize(("max_value", "is_clipped"), [(0.5, False), (3, False), (5000, True)])
def test_recorded_scale_restores_every_unclipped_pixel(tmp_path, max_value, is_clipped):
    image = np.full((8, 8, 3), 0.1, np.float32)
    image[0, 0] = max_value
    write_image(path := tmp_path / "a.png", image)
    png = Image.open(path)
    restored = srgb_to_linear(np.asarray(png) / 255) * float(png.info["ipd-scale"])
    assert np.allclose(restored[1:], 0.1, rtol=0.03)
    assert np.allclose(restored[0, 0], max_value, rtol=0.03) != is_clipped
