"""Synthetic images and scene directories with known illuminants."""

from pathlib import Path
from typing import NamedTuple

import numpy as np
import pytest

from ipd.illuminant.cameras import CameraProfile
from ipd.illuminant.colorimetry import (
    LMS_TO_XYZ,
    SRGB_TO_XYZ,
    compute_light_spectrum,
    load_cone_sensitivities,
    uv_to_xyz,
)
from ipd.illuminant.histograms import XYZ_TO_SENSOR
from ipd.illuminant.prior import create_normal_prior
from ipd.illuminant.sampling import create_view
from ipd.illuminant.scenes import IlluminantScenes, to_view_array
from ipd.illuminant.settings import FitSettings, PriorSettings
from ipd.illuminant.simulate import simulate_scenes
from ipd.illuminant.surfaces import load_nickerson_model

SENSOR_CAMERA = CameraProfile(np.linalg.inv(XYZ_TO_SENSOR))
LEARNED_FIT = FitSettings(
    prior=PriorSettings(
        fit_mean=True, shape="mixture", clusters=5, loss="median", outliers=0.2, as_measured=True
    ),
    likelihood="learned",
)
MINIMAL_PRIOR_DOCUMENT = {
    "format": 1,
    "mean": [0.22, 0.49],
    "covariance": [[2e-4, 1e-4], [1e-4, 1.5e-4]],
}


class SceneDirectory(NamedTuple):
    directory: Path
    lights: np.ndarray


def render_surfaces(light_uv, seed=0, size_px=24):
    """Render a linear sRGB image, in (0, 0.9], with one random matte surface per pixel."""
    surfaces = load_nickerson_model()
    weights = surfaces.sample(size_px * size_px, np.random.default_rng(seed))
    lms = weights @ surfaces.compute_transfer_matrix(np.asarray(light_uv)).T
    rgb = (lms @ np.linalg.solve(SRGB_TO_XYZ, LMS_TO_XYZ).T).clip(1e-3)
    return (0.9 * rgb / rgb.max()).reshape(size_px, size_px, 3).astype(np.float32)


def sample_cone_responses(light_uv, count, seed):
    """Return the LMS responses (count, 3) of random surfaces, integrated from their spectra."""
    surfaces = load_nickerson_model()
    reflectances = surfaces.sample(count, np.random.default_rng(seed)) @ surfaces.basis.T
    return reflectances * compute_light_spectrum(np.array(light_uv)) @ load_cone_sensitivities().T


def sample_reddish_image(rng):
    """Return sensor RGB surfaces whose mean is reddish, so that grey world has a 10° error."""
    return np.exp(rng.normal((0.3, 0, -0.15), 0.3, (16, 16, 3))).astype(np.float32) / 20


def create_lit_views(images, lights):
    """Return the views of the sensor RGB `images`, each multiplied by its u′v′ light."""
    gains = (uv_to_xyz(lights) @ XYZ_TO_SENSOR.T).astype(np.float32)
    pairs = zip(images, gains, strict=True)
    return to_view_array([create_view(image * gain, SENSOR_CAMERA, 64) for image, gain in pairs])


def create_reddish_scenes():
    """Return 90 scenes of reddish surfaces with measured lights."""
    rng = np.random.default_rng(0)
    lights = create_normal_prior(0.02, 0.008, 50).sample(90, rng)
    views = create_lit_views([sample_reddish_image(rng) for _ in lights], lights)
    to_xyz = np.tile(SENSOR_CAMERA.to_xyz, (90, 1, 1))
    return IlluminantScenes(np.arange(90).astype(str), views, to_xyz, lights)


def write_two_fold_scenes(directory):
    """Write 17 scenes with measured lights in the folds A and B, and return `directory`."""
    scenes = simulate_scenes(load_nickerson_model(), 1, 32)
    rows = ["image,camera,fold,illuminant_u,illuminant_v"]
    for index, (view, (u, v)) in enumerate(zip(scenes.views, scenes.lights, strict=True)):
        np.save(directory / f"{index}.npy", view.lms)
        rows.append(f"{index}.npy,lms,{'AB'[index // 2 % 2]},{u},{v}")
    (directory / "scenes.csv").write_text("\n".join(rows))
    return directory


@pytest.fixture
def measured_scenes(tmp_path):
    """Return a directory of 12 scenes with measured lights."""
    lights = np.random.default_rng(1).normal((0.22, 0.49), 0.008, (12, 2)).round(4)
    rows = ["image,illuminant_u,illuminant_v"]
    for index, (u, v) in enumerate(lights):
        np.save(tmp_path / f"{index}.npy", render_surfaces((u, v), index))
        rows.append(f"{index}.npy,{u},{v}")
    (tmp_path / "scenes.csv").write_text("\n".join(rows) + "\n")
    return SceneDirectory(tmp_path, lights)
