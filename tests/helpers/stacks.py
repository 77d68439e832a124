"""Small synthetic stacks with known albedo."""

import itertools

import cv2
import numpy as np
from PIL import Image

from ipd.images import to_srgb8


def create_albedo(seed, size=(96, 128)):
    """Return a linear albedo of randomly coloured cells, each about 5 px wide."""
    cells = np.random.default_rng(seed).uniform(0.15, 0.85, (size[0] // 5, size[1] // 5, 3))
    return cv2.resize(cells.astype(np.float32), size[::-1], interpolation=cv2.INTER_NEAREST)


def create_shadow(seed, size=(96, 128)):
    """Return (H, W, 1) shading with one elliptical shadow."""
    rng = np.random.default_rng(seed)
    light = np.ones(size, np.float32)
    centre = (rng.uniform(0.2, 0.8, 2) * size[::-1]).astype(int).tolist()
    cv2.ellipse(light, centre, (size[1] // 4, size[0] // 6), rng.uniform(0, 180), 0, 360, 0.25, -1)
    return cv2.GaussianBlur(light, (0, 0), 1)[..., None]


def create_frames(seed, count=3, size=(96, 128)):
    """Return `count` frames of `create_albedo(seed)`, each with a different shadow."""
    albedo = create_albedo(seed, size)
    return [albedo * create_shadow([seed, index], size) for index in range(count)]


def write_scene(directory, frames, suffix=".png"):
    directory.mkdir(parents=True)
    for index, frame in enumerate(frames):
        Image.fromarray(to_srgb8(frame)).save(directory / f"{index:03}{suffix}")
    return directory


def write_stacks(directory, **scene_counts):
    """Write a group of two-frame scenes for each keyword, which gives its name and size."""
    seeds = itertools.count()
    for group, scene_count in scene_counts.items():
        for index in range(scene_count):
            write_scene(directory / group / f"{index:02}", create_frames(next(seeds), 2))
    return directory
