"""Seventeen simulated scenes and a simulated observer. The paper's data are not available.

The design follows the paper's experiment: one set of objects under D65 and eight more lights, then
under those eight again with an equated background, which reflects the same light as under D65.
"""

from dataclasses import replace

import numpy as np

from ipd.illuminant.achromatic import predict_achromatic_settings
from ipd.illuminant.cameras import BUILT_IN_CAMERAS
from ipd.illuminant.colorimetry import D65_UV
from ipd.illuminant.estimator import Estimator
from ipd.illuminant.prior import Prior, create_normal_prior
from ipd.illuminant.sampling import ViewingGeometry, create_view
from ipd.illuminant.scenes import IlluminantScenes, to_view_array
from ipd.illuminant.settings import ResolutionSettings, SamplingSettings, SimulationSettings
from ipd.illuminant.surfaces import SurfaceModel

SIZE_PX = 96
GEOMETRY = ViewingGeometry(fov_deg=24.0, patch_x=0.55, patch_y=0.45, patch_deg=1.5)
LIGHT_OFFSETS_UV = {
    "blue": (-0.020, -0.045),
    "yellow": (0.033, 0.037),
    "red": (0.042, -0.026),
    "green": (-0.021, 0.013),
}
"""Offsets from D65. The green one is half as long, because the feasible region ends there."""
_OBJECT_COUNT = 60


def _fit_flat_reflectance(surfaces: SurfaceModel, reflectance: float) -> np.ndarray:
    """Return the basis weights that best approximate a constant `reflectance`."""
    return np.linalg.lstsq(surfaces.basis, np.full(len(surfaces.basis), reflectance))[0]


def simulate_scenes(surfaces: SurfaceModel, seed: int, working_px: int) -> IlluminantScenes:
    """Simulate matte rectangles from the surface prior on a grey background, smoothly shaded."""
    rng = np.random.default_rng(seed)
    background_weights = _fit_flat_reflectance(surfaces, 0.25)
    weights = np.tile(background_weights, (SIZE_PX, SIZE_PX, 1))
    is_background = np.ones((SIZE_PX, SIZE_PX), bool)
    for object_weights in surfaces.sample(_OBJECT_COUNT, rng):
        top, left = rng.integers(0, SIZE_PX - 8, 2)
        height, width = rng.integers(8, 18, 2)
        weights[top : top + height, left : left + width] = object_weights
        is_background[top : top + height, left : left + width] = False
    y, x = np.indices(is_background.shape) / SIZE_PX
    shading = 0.85 + 0.15 * np.cos(3 * x + rng.uniform(0, 6)) * np.cos(2 * y + rng.uniform(0, 6))

    d65_uv = np.array(D65_UV)
    conditions = {"D65": (d65_uv, False)}
    for hue, offset_uv in LIGHT_OFFSETS_UV.items():
        for strength, fraction in (("weak", 0.5), ("strong", 1.0)):
            light_uv = d65_uv + fraction * np.array(offset_uv)
            conditions[f"{strength} {hue}"] = (light_uv, False)
            conditions[f"{strength} {hue}, equated background"] = (light_uv, True)
    views, camera = [], BUILT_IN_CAMERAS["lms"]
    for light_uv, is_equated in conditions.values():
        lms = weights @ surfaces.compute_transfer_matrix(light_uv).T
        if is_equated:
            lms[is_background] = surfaces.compute_transfer_matrix(d65_uv) @ background_weights
        image = (lms * shading[..., None]).astype(np.float32)
        views.append(create_view(image, camera, working_px, GEOMETRY))
    return IlluminantScenes(
        names=np.array(list(conditions)),
        views=to_view_array(views),
        to_xyz=np.tile(camera.to_xyz, (len(views), 1, 1)),
        lights=np.array([light_uv for light_uv, _ in conditions.values()]),
        simulated=True,
    )


def create_true_prior(simulation: SimulationSettings) -> Prior:
    """Create the simulated observer's prior, which a fit should recover."""
    return create_normal_prior(simulation.sd_along, simulation.sd_across, simulation.angle_deg)


def simulate_experiment(
    simulation: SimulationSettings,
    sampling: SamplingSettings,
    resolution: ResolutionSettings,
    surfaces: SurfaceModel,
) -> IlluminantScenes:
    """Simulate the scenes and the achromatic settings of an observer who follows the model.

    The observer uses the draws of `sampling`, with `simulation.sigma_deg` as the spatial weighting.
    """
    scenes = simulate_scenes(surfaces, simulation.seed, resolution.working_px)
    observer = Estimator(
        create_true_prior(simulation),
        sampling=replace(sampling, sigma_deg=simulation.sigma_deg),
        resolution=resolution,
        surfaces=surfaces,
    )
    estimates = observer.estimate_uv(observer.compute_log_likelihoods(list(scenes.views)))
    settings = predict_achromatic_settings(
        estimates, _fit_flat_reflectance(surfaces, 1.0), surfaces
    )
    rng = np.random.default_rng([simulation.seed, 1])
    noise = rng.normal(0, simulation.setting_noise, settings.shape)
    return replace(scenes, achromatic_settings=settings + noise)
