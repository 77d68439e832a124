"""Measure the residual colour cast after white balancing, for simulated casts and for none.

Usage: python -m benchmarks.casts SCENES PHOTOS

SCENES has measured lights and folds. Each scene is evaluated with a prior fitted to the remaining
folds, and is white-balanced by a different method than the training photos. PHOTOS are evaluated
with the shipped prior and decomposer.
"""

import argparse
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from ipd.illuminant.cameras import BUILT_IN_CAMERAS
from ipd.illuminant.colorimetry import compute_angle_deg, xyz_to_uv
from ipd.illuminant.estimator import Estimator, load_shipped_estimator
from ipd.illuminant.fit import FitProblem
from ipd.illuminant.photo import apply_white_balance, estimate_light
from ipd.illuminant.rendering import render_photos
from ipd.illuminant.scene_loader import load_scene_directory
from ipd.illuminant.scenes import IlluminantScenes
from ipd.illuminant.settings import (
    FilterTrainingSettings,
    FitSettings,
    PhotoRenderingSettings,
    PriorSettings,
)
from ipd.illuminant.surfaces import load_nickerson_model
from ipd.images import SRGB_TO_XYZ, list_images, to_linear, to_srgb8
from ipd.inference.model import Model
from ipd.paradigms.photos import read_training_photo

CAST_GAINS = {
    "none": (1, 1, 1),
    "8° warm": (1.14, 0.98, 0.81),
    "16° warm": (1.3, 0.95, 0.63),
    "28° warm": (1.6, 0.87, 0.35),
    "7° cool": (0.9, 1, 1.21),
}
"""Gains on linear sRGB."""
SHIPPED_FIT_SETTINGS = FitSettings(
    prior=PriorSettings(
        fit_mean=True, shape="mixture", clusters=5, loss="median", as_measured=True
    ),
    likelihood="learned",
    learning=FilterTrainingSettings(smoothness=1e-3),
)


def apply_cast(photo: np.ndarray, gains: Sequence[float]) -> np.ndarray:
    """Apply `gains` to a linear sRGB `photo` in [0, 1], and quantise the result to 8 bits."""
    return to_linear(to_srgb8(photo * np.array(gains, np.float32) / max(gains)))


def evaluate_photo(photo: np.ndarray, estimator: Estimator) -> Iterator[dict[str, Any]]:
    """Yield, for each cast, the residual angle and whether the 90% radius covers the cast."""
    for name, gains in CAST_GAINS.items():
        light = estimate_light(apply_cast(photo, gains), estimator)
        error_uv = np.linalg.norm(light.uv - xyz_to_uv(SRGB_TO_XYZ @ gains))
        yield {
            "cast": name,
            "residual (degrees)": compute_angle_deg(np.divide(gains, light.rgb), np.ones(3)),
            "coverage": error_uv <= light.radius_90,
        }


def evaluate_held_out_scenes(directory: Path) -> Iterator[dict[str, Any]]:
    scenes = load_scene_directory(directory, 64)
    assert isinstance(scenes, IlluminantScenes) and scenes.lights is not None
    photos = render_photos(scenes, PhotoRenderingSettings())
    resolution = load_shipped_estimator("rendered").resolution
    problem = FitProblem(photos, load_nickerson_model(), resolution)
    for fold, train_rows in photos.create_splits(3).items():
        estimator, _ = problem.fit(SHIPPED_FIT_SETTINGS, train_rows)
        for row in np.flatnonzero(scenes.folds == fold):
            lms = 2 * scenes.views[row].lms
            photo = apply_white_balance(lms, scenes.lights[row], BUILT_IN_CAMERAS["lms"])
            yield from evaluate_photo(photo / np.quantile(photo.max(axis=2), 0.99), estimator)


def evaluate_albedos(photos: Sequence[np.ndarray]) -> Iterator[dict[str, Any]]:
    """Yield the fraction of each cast's angle that remains in the decomposer's albedo."""
    shipped_model = Model.load()
    for balance in (0, 1):
        model = replace(shipped_model, inference=replace(shipped_model.inference, balance=balance))
        for photo in photos:
            albedos = (model(apply_cast(photo, gains)).albedo for gains in CAST_GAINS.values())
            neutral_mean, *tinted_means = (albedo.mean(axis=(0, 1)) for albedo in albedos)
            for name, tinted_mean in zip(list(CAST_GAINS)[1:], tinted_means, strict=True):
                tints = np.array([tinted_mean / neutral_mean, CAST_GAINS[name]])
                residual_deg, cast_deg = compute_angle_deg(tints, np.ones(3))
                yield {"cast": name, f"residual fraction, {balance=}": residual_deg / cast_deg}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("scenes", type=Path)
    parser.add_argument("photos", type=Path)
    arguments = parser.parse_args()
    photos = [read_training_photo(path) for path in list_images(arguments.photos)]
    estimator = load_shipped_estimator("rendered")
    tables = {
        "Photos": (row for photo in photos for row in evaluate_photo(photo, estimator)),
        "Albedo of every tenth photo": evaluate_albedos(photos[::10]),
        "Held-out scenes": evaluate_held_out_scenes(arguments.scenes),
    }
    for title, rows in tables.items():
        means = pd.DataFrame(rows).groupby("cast", sort=False).mean()
        print(f"{title}\n{means.round(2)}\n", flush=True)


if __name__ == "__main__":
    main()
