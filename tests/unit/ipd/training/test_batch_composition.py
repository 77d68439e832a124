"""Tests of how paradigm settings affect training batches: the mixture and the camera effects."""

import numpy as np
import pytest
import torch

from ipd.training.hashing import hash_to_uniform


@pytest.fixture
def draw_batch(make_trainer):
    """Return a function from overrides of the recipe to the images and targets of step 0."""
    return lambda overrides: make_trainer(overrides).batches.draw(torch.tensor(0))


def test_images_are_products_of_their_layers_and_follow_the_mixture(draw_batch):
    paradigm = {
        "paradigm.custom": "tests.helpers.functions:generate_stripes",
        "paradigm.mixture.custom": 3,
        "paradigm.bars.count": 3,
    }
    images, target = draw_batch({"batch": 400, "images": 400, **paradigm})
    product = target.albedo * target.shading * target.colour * target.bars
    assert torch.allclose(images[:200], product, atol=1e-6)
    assert target.colour.min() > 0  # unclipped, the paper's formula is negative in 40% of samples
    assert (target.shading.std((1, 2, 3)) < 1e-4).float().mean() == pytest.approx(0.75, abs=0.08)


@pytest.mark.parametrize(
    "effect", [{"blur": 1}, {"noise": 0.1}, {"tone": 1}, {"exposure": 1}, {"jpeg": 0.2}]
)
def test_each_camera_effect_changes_the_image_and_stays_close_to_the_target(draw_batch, effect):
    overrides = {"batch": 32, "paradigm.colour.spread": 0}
    original_images, _ = draw_batch(overrides)
    images, target = draw_batch(overrides | {"paradigm.camera": effect})
    assert (images - original_images).abs().max() > 0.02
    assert 0 <= images.min() <= images.max() <= 1
    assert (images[:16] - target.product().clamp(max=1)).abs().mean() < 0.04


def test_in_albedo_attributes_camera_effects_to_the_target_albedo(draw_batch):
    camera = {"noise": 0.05, "jpeg": 0.1, "tone": 0.5, "in_albedo": True}
    images, target = draw_batch({"batch": 32, "paradigm.camera": camera})
    assert (images[:16] - target.product().clamp(max=1)).abs().mean() < 1e-4


def test_hashed_random_numbers_are_uniform_and_uncorrelated_across_steps_and_seeds():
    samples = [
        hash_to_uniform(seed, torch.tensor(step), 20000)
        for seed, step in ((0, 0), (0, 1), (1, 0), (2**31 - 1, 10**9))
    ]
    assert all(np.histogram(values, 10, (0, 1))[0].min() > 1850 for values in samples)
    assert np.abs(np.corrcoef(torch.stack(samples)) - np.eye(4)).max() < 0.03
