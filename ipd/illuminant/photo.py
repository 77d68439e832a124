"""Illuminant estimation with uncertainty for a single photo, and white balancing."""

from dataclasses import dataclass

import numpy as np

from ipd.illuminant.calibration import compute_credible_radius
from ipd.illuminant.cameras import BUILT_IN_CAMERAS, CameraProfile
from ipd.illuminant.colorimetry import D65_UV, SRGB_TO_XYZ, compute_colour_temperature, uv_to_xyz
from ipd.illuminant.estimator import Estimator
from ipd.illuminant.sampling import compute_highlight_weight, create_view

CCT_RANGE_K = (1700.0, 50_000.0)
MAX_DUV = 0.05
"""CIE defines no colour temperature further than this from the Planckian locus."""


@dataclass(frozen=True)
class Light:
    """An illuminant estimate. The field names are the keys of `ipd illuminant --json`."""

    uv: list[float]
    """The chromaticity in CIE 1976 u′v′."""
    rgb: list[float]
    """The colour in the photo's linear channels, normalised to a sum of 1."""
    cct_k: float | None
    """The correlated colour temperature, or None where it is undefined."""
    duv: float | None
    """The signed distance from the Planckian locus in CIE 1960 uv. Positive is greenish."""
    cct_interval_k: list[float] | None
    """The 90% credible interval of `cct_k`."""
    radius_90: float
    """The u′v′ distance from `uv` that covers the true light 90% of the time."""
    covariance: list[list[float]]
    """The posterior covariance in u′v′."""


def estimate_light(
    image: np.ndarray, estimator: Estimator, camera: CameraProfile = BUILT_IN_CAMERAS["srgb"]
) -> Light:
    """Estimate the illuminant of a photo. There is no test patch, so no spatial weighting applies.

    Args:
        image: The linear channels of `camera`, shape (H, W, 3). Full scale is 1, and an image with
            higher values is treated as HDR.
        estimator: The prior and likelihood.
        camera: The colour space and white level of `image`.

    Raises:
        InputError: If too few pixels are neither clipped nor masked.
    """
    view = create_view(image, camera, estimator.resolution.working_px)
    tables = estimator.compute_log_likelihoods([view])
    uv, posterior = estimator.estimate_uv(tables)[0], estimator.compute_posterior(tables[0])
    nodes_uv = estimator.grid.uv[: len(posterior)]
    cct_k, duv = map(float, compute_colour_temperature(uv))
    has_cct = CCT_RANGE_K[0] < cct_k < CCT_RANGE_K[1] and abs(duv) <= MAX_DUV
    is_probable = posterior > 1e-4 * posterior.max()
    low_k, high_k = np.quantile(
        compute_colour_temperature(nodes_uv[is_probable])[0],
        [(1 - estimator.credible_mass) / 2, (1 + estimator.credible_mass) / 2],
        weights=posterior[is_probable],
        method="inverted_cdf",
    ).tolist()
    rgb = np.linalg.solve(camera.to_xyz, uv_to_xyz(uv))
    return Light(
        uv=uv.tolist(),
        rgb=(rgb / rgb.sum()).tolist(),
        cct_k=cct_k if has_cct else None,
        duv=duv if has_cct else None,
        cct_interval_k=[min(cct_k, low_k), max(cct_k, high_k)] if has_cct else None,
        radius_90=compute_credible_radius(estimator, posterior, uv),
        covariance=np.cov(nodes_uv.T, aweights=posterior, bias=True).tolist(),
    )


def apply_white_balance(
    image: np.ndarray, uv: np.ndarray, camera: CameraProfile = BUILT_IN_CAMERAS["srgb"]
) -> np.ndarray:
    """Adapt `image` from the illuminant `uv` to D65 with the Bradford transform.

    A clipped highlight has lost its colour and adaptation would tint it, so it is blended to white.

    Args:
        image: The linear channels of `camera`, shape (H, W, 3). Full scale is 1, and an image with
            higher values is treated as HDR, with no clipped pixels.
        uv: The illuminant in u′v′.
        camera: The colour space and white level of `image`.

    Returns:
        Non-negative linear sRGB, shape (H, W, 3). Values can exceed 1.
    """
    import colour  # Takes a second to import.

    source_xyz, target_xyz = uv_to_xyz(np.array([uv, D65_UV]))
    adaptation = colour.adaptation.matrix_chromatic_adaptation_VonKries(
        source_xyz, target_xyz, "Bradford"
    )
    matrix = np.linalg.solve(SRGB_TO_XYZ, adaptation @ camera.to_xyz) / camera.white_level
    balanced = image @ matrix.T.astype(np.float32)
    if image.max() <= 1:
        red, green, blue = np.moveaxis(image, -1, 0)
        # A sensor's green channel clips first, so in raw data one clipped channel is a highlight.
        combine = np.minimum if camera.is_encoded else np.maximum
        weight = compute_highlight_weight(combine(combine(red, green), blue) / camera.white_level)
        is_highlight = weight > 0
        if camera.is_encoded:
            neutral = np.ones(3)
        else:
            light_rgb = np.linalg.solve(camera.to_xyz, source_xyz)
            max_neutral = light_rgb / light_rgb.max() * camera.white_level
            neutral = np.minimum(image[is_highlight], max_neutral) @ matrix.T
        balanced[is_highlight] += weight[is_highlight, None] * (neutral - balanced[is_highlight])
    return np.maximum(balanced, 0, out=balanced)
