import itertools

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from ipd.stacks.stack_error import LogImages, compute_stack_loss, compute_stack_sums
from tests.helpers.stacks import create_albedo, create_frames


def compute_reference_terms(photos, albedos, mask):
    """Compute `light_left` and `texture_lost` as the manual defines them, one edge at a time."""
    sums = np.zeros(4)
    for channel in range(3):
        photo, albedo = (np.array(images, float)[..., channel] for images in (photos, albedos))
        fields = [
            np.log(photo.clip(1e-4)),
            np.log(albedo.clip(1e-4)),
            (photo > 0.005) & (photo < 0.98) & mask,
        ]
        for level in range(5):
            rows, columns = (length // 2 for length in fields[0].shape[1:])
            fields = [
                field[:, : 2 * rows, : 2 * columns].reshape(-1, rows, 2, columns, 2).mean((2, 4))
                for field in fields
            ]
            for y, x, (dy, dx) in itertools.product(range(rows), range(columns), ((0, 1), (1, 0))):
                if y + dy == rows or x + dx == columns:
                    continue
                photo_0, albedo_0, valid_0 = (field[:, y, x] for field in fields)
                photo_1, albedo_1, valid_1 = (field[:, y + dy, x + dx] for field in fields)
                photo_gradient, albedo_gradient = photo_1 - photo_0, albedo_1 - albedo_0
                valid_frames = np.flatnonzero((valid_0 > 0.9) & (valid_1 > 0.9))
                for i, j in itertools.combinations(valid_frames, 2):
                    if abs(photo_change := photo_gradient[i] - photo_gradient[j]) > 0.2:
                        albedo_change = albedo_gradient[i] - albedo_gradient[j]
                        sums[:2] += 2**level * np.abs([albedo_change, photo_change])
                magnitude = abs(np.median(photo_gradient))
                if magnitude > 0.05 and np.ptp(photo_gradient) < 0.3 * magnitude:
                    terms = np.abs([albedo_gradient - photo_gradient, photo_gradient])
                    sums[2:] += 2**level * terms[:, valid_frames].sum(1)
    return sums[0] / sums[1], sums[2] / sums[3]


def to_tensor(images):
    return torch.from_numpy(np.stack(images)).permute(0, 3, 1, 2)


def compute_terms(photos, albedos, mask=None):
    mask = np.ones(photos[0].shape[:2], bool) if mask is None else mask
    images = LogImages.from_linear(to_tensor(photos), to_tensor(albedos), torch.from_numpy(mask))
    sums = compute_stack_sums(images.downsample())
    return float(sums.light_in_albedo / sums.light), float(sums.texture_missed / sums.texture)


@pytest.mark.parametrize("frame_count", [2, 3, 4])
def test_stack_error_matches_its_definition(frame_count):
    seed, size = frame_count, (45, 71)
    rng = np.random.default_rng(seed)
    photos = [1.25 * frame for frame in create_frames(seed, frame_count, size)]  # some pixels clip
    albedos = [
        (photo**0.7 * rng.uniform(0.6, 1, photo.shape)).astype(np.float32) for photo in photos
    ]
    mask = np.ones(size, bool)
    mask[5:14, 30:41] = False
    expected = compute_reference_terms(photos, albedos, mask)
    assert compute_terms(photos, albedos, mask) == pytest.approx(expected, abs=1e-4)


@given(st.floats(0, 1), st.floats(0.1, 1), st.integers(0, 99))
def test_any_scaled_power_of_the_photo_has_a_stack_error_of_one(power, scale, seed):
    photos = create_frames(seed)
    actual = compute_terms(photos, [scale * photo**power for photo in photos])
    assert actual == pytest.approx((power, 1 - power), abs=1e-3)


def test_true_albedo_has_a_stack_error_near_zero():
    light_left, texture_lost = compute_terms(create_frames(0), [create_albedo(0)] * 3)
    assert light_left == 0 and texture_lost < 0.03


def test_loss_per_pair_is_the_mean_of_the_losses_of_single_pairs():
    photos = torch.stack([to_tensor(create_frames(seed, 2)) for seed in (0, 1)])
    photos[1] **= 0.5  # it has weaker edges, and so a lower weight when they are pooled
    albedos = torch.stack([to_tensor([create_albedo(0)] * 2), photos[1]])
    mask = torch.tensor(True)
    losses = [float(compute_stack_loss(*pair, mask)) for pair in zip(photos, albedos, strict=True)]
    per_pair = compute_stack_loss(photos, albedos, mask, per_pair=True)
    assert per_pair == pytest.approx(np.mean(losses))
    assert losses[0] < compute_stack_loss(photos, albedos, mask) < per_pair - 0.05
