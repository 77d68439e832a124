"""Decomposition assigns a photo's colour cast to the shading, and surface colour to the albedo."""

from dataclasses import replace

import numpy as np
import pytest

from ipd.evaluation.benchmark import ROOMS_DIRECTORY, Benchmark
from ipd.evaluation.dense_metrics import compute_colour_error
from ipd.evaluation.scoring import compute_diagnostics
from ipd.illuminant.casts import estimate_cast
from ipd.illuminant.colorimetry import compute_angle_deg
from ipd.images import list_images, read_image, to_linear, to_srgb8
from ipd.inference.model import Model
from ipd.paradigms.photos import find_photos, read_training_photo
from sweep.stages.decomposition.promotion import find_guard_violations

WARM_GAINS = np.float32([1.29, 0.95, 0.64])
WARM_ANGLE_DEG = 16
WHITE = np.ones(3)
PHOTO = read_training_photo(find_photos(None)[0])


def apply_warm_cast(photo):
    return to_linear(to_srgb8(photo * WARM_GAINS / WARM_GAINS.max()))


@pytest.fixture(scope="module")
def model():
    shipped_model = Model.load(device="cpu")
    return replace(
        shipped_model, inference=replace(shipped_model.inference, scales=1, flips="none")
    )


def test_cast_is_assigned_to_the_shading_and_the_layers_reconstruct_the_photo(model):
    def measure_residual_fraction(model):
        tinted_photo = apply_warm_cast(PHOTO)
        neutral, tinted = model(PHOTO), model(tinted_photo)
        assert np.allclose(tinted.albedo * tinted.shading, tinted_photo, atol=1e-4)
        albedo_tint = tinted.albedo.mean(axis=(0, 1)) / neutral.albedo.mean(axis=(0, 1))
        return compute_angle_deg(albedo_tint, WHITE) / WARM_ANGLE_DEG

    assert measure_residual_fraction(model) < 0.4
    unbalanced_model = replace(model, inference=replace(model.inference, balance=0))
    assert measure_residual_fraction(unbalanced_model) > 0.6


def test_clipped_highlight_stays_white_in_the_albedo(model):
    photo = apply_warm_cast(PHOTO)
    photo[20:140, 380:500] = 1
    assert compute_angle_deg(model(photo).albedo[80, 440], WHITE) < 4


@pytest.mark.parametrize(
    "albedo",
    [(0.6, 0.25, 0.1), (0.6, 0.45, 0.3), (0.1, 0.3, 0.05), (0.2, 0.35, 0.6), (0.5, 0.05, 0.05)],
)
def test_single_coloured_surface_is_not_estimated_as_a_cast(model, albedo):
    rng = np.random.default_rng(0)
    shading = np.linspace(0.3, 1, 300)[:, None] * rng.normal(1, 0.02, (200, 300, 3))
    assert compute_angle_deg(model(to_linear(to_srgb8(shading * albedo))).cast, WHITE) < 2


@pytest.mark.parametrize("photo", [np.zeros((9, 9, 3)), np.ones((1, 1, 3)), np.ones((40, 40, 3))])
def test_photo_without_valid_pixels_has_no_cast(photo):
    cast, gains = estimate_cast(photo.astype(np.float32), 1)
    assert cast.tolist() == [1, 1, 1] and (gains == 1).all()


def test_real_photos_stay_neutral_and_an_added_warm_cast_is_removed(shared_data):
    photos = [read_training_photo(path) for path in list_images(shared_data / "photos")[::10]]
    false_casts_deg = [compute_angle_deg(estimate_cast(photo, 1)[0], WHITE) for photo in photos]
    residuals_deg = [
        compute_angle_deg(WARM_GAINS / estimate_cast(apply_warm_cast(photo), 1)[0], WHITE)
        for photo in photos
    ]
    assert np.mean(false_casts_deg) < 2 and np.mean(residuals_deg) < 5
    grass_photo = read_image(shared_data / "open-photos/grass.jpg")
    assert compute_angle_deg(estimate_cast(grass_photo, 1)[0], WHITE) < 2


def test_chroma_guard_does_not_count_a_removed_cast_as_lost_colour(model):
    item = Benchmark.open(ROOMS_DIRECTORY).items[0]
    desaturated_photo = (PHOTO + PHOTO.mean(axis=2, keepdims=True)) / 2
    photo = apply_warm_cast(apply_warm_cast(desaturated_photo))

    def find_violations(decomposition):
        diagnostics = compute_diagnostics(item, photo, decomposition)
        return find_guard_violations(diagnostics, {"chroma": 1, "residual": 1}, {})

    decomposition = model(photo)
    assert not find_violations(decomposition)
    assert find_violations(decomposition._replace(cast=None))


def test_colour_error_is_the_angle_and_is_independent_of_lightness():
    true_albedo = np.full((4, 6, 3), 0.5)
    true_albedo[0] = 0  # Zero marks pixels without ground truth.
    lightness = np.random.default_rng(0).uniform(0.1, 1, (4, 6, 1))
    assert compute_colour_error(lightness * true_albedo, true_albedo) == pytest.approx(0, abs=1e-4)
    expected_deg = np.degrees(np.arccos((2 / 3) ** 0.5))
    assert compute_colour_error(lightness * [1, 1, 0], true_albedo) == pytest.approx(expected_deg)
