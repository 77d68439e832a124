"""Cone sensitivities, the CIE daylight basis and colour space conversions.

`uv` is CIE 1976 u′v′ with shape (..., 2). `xyz` is CIE 1931 and `lms` is cone responses, both with
shape (..., 3). SciPy and colour-science are imported on first use, because every worker imports
this module and they would slow its start-up.
"""

import functools
import json
from pathlib import Path

import numpy as np

from ipd.images import SRGB_TO_XYZ

DATA_DIRECTORY = Path(__file__).parent / "data"
WAVELENGTHS_NM = np.arange(400, 701, 10)
D65_UV = (0.19783, 0.46834)
XYZ_TO_LMS = np.array(
    [[0.15514, 0.54312, -0.03286], [-0.15514, 0.45684, 0.03286], [0.0, 0.0, 0.01608]]
)
"""Smith and Pokorny's (1975) cones, applied to CIE 1931 values so that LMS maps exactly to u′v′."""
LMS_TO_XYZ = np.linalg.inv(XYZ_TO_LMS)
UV1_TO_XYZ = np.array([[9.0, 0, 0], [0, 4, 0], [-3, -20, 12]])
"""The matrix from homogeneous (u′, v′, 1) to XYZ, up to scale."""


def uv_to_xyz(uv: np.ndarray) -> np.ndarray:
    """Convert chromaticities to XYZ with Y = 1."""
    xyz = uv @ UV1_TO_XYZ[:, :2].T + UV1_TO_XYZ[:, 2]
    return xyz / xyz[..., 1:2]


def xyz_to_uv(xyz: np.ndarray) -> np.ndarray:
    return xyz[..., :2] * (4, 9) / (xyz @ (1, 15, 3))[..., None]


def uv_to_lms(uv: np.ndarray) -> np.ndarray:
    """Convert chromaticities to cone responses of unit luminance."""
    return uv_to_xyz(uv) @ XYZ_TO_LMS.T


def lms_to_uv(lms: np.ndarray) -> np.ndarray:
    return xyz_to_uv(lms @ LMS_TO_XYZ.T)


def uv_to_srgb(uv: np.ndarray) -> np.ndarray:
    """Convert to linear sRGB of unit luminance. A channel is negative outside the sRGB gamut."""
    return uv_to_xyz(uv) @ np.linalg.inv(SRGB_TO_XYZ).T


@functools.cache
def _load_spectra(name: str) -> np.ndarray:
    # These are stored in a file because importing colour-science takes a second.
    text = (DATA_DIRECTORY / "spectra.json").read_text(encoding="utf-8")
    return np.array(json.loads(text)[name])


def load_cone_sensitivities() -> np.ndarray:
    """Return the L, M and S sensitivities (the paper's T), shape (3, wavelengths)."""
    return _load_spectra("cones")


def load_daylight_basis() -> np.ndarray:
    """Return the CIE daylight basis (wavelengths, 3), transformed so that its weights are XYZ."""
    return _load_spectra("daylight_basis")


def compute_light_spectrum(uv: np.ndarray) -> np.ndarray:
    """Compute the spectrum (..., wavelengths) of unit luminance in the daylight basis.

    The power can be negative.
    """
    return uv_to_xyz(uv) @ load_daylight_basis().T


def has_no_negative_power(uv: np.ndarray) -> np.ndarray:
    return (compute_light_spectrum(uv) >= -1e-12).all(axis=-1) & (uv[..., 1] > 0)


@functools.cache
def compute_feasible_polygon() -> np.ndarray:
    """Compute the u′v′ vertices (n, 2), anticlockwise, of the region with no negative power.

    Each wavelength contributes one half-plane.
    """
    from scipy.spatial import ConvexHull, HalfspaceIntersection

    half_planes = -load_daylight_basis() @ UV1_TO_XYZ
    vertices = HalfspaceIntersection(half_planes, np.array(D65_UV)).intersections
    return vertices[ConvexHull(vertices).vertices]


def is_visible(uv: np.ndarray) -> np.ndarray:
    """Return whether each chromaticity is inside the spectral locus and the line of purples."""
    from scipy.spatial import ConvexHull

    half_planes = ConvexHull(lms_to_uv(load_cone_sensitivities().T)).equations
    return (uv @ half_planes[:, :2].T + half_planes[:, 2] <= 0).all(axis=-1)


def compute_daylight_locus(temperature_k: np.ndarray) -> np.ndarray:
    """Compute the u′v′ of CIE daylights, which are defined from 4,000 to 25,000 K."""
    import colour

    return colour.xy_to_Luv_uv(colour.temperature.CCT_to_xy_CIE_D(temperature_k))


def compute_planckian_locus(temperature_k: np.ndarray) -> np.ndarray:
    """Compute the u′v′ of black bodies, by Krystek's approximation for 1,000 to 15,000 K."""
    import colour

    return colour.temperature.CCT_to_uv_Krystek1985(temperature_k) * (1, 1.5)


def compute_colour_temperature(uv: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Compute the correlated colour temperature in kelvin and Duv, by Robertson's method.

    A positive Duv is greenish.
    """
    import colour

    cct_and_duv = colour.temperature.uv_to_CCT_Robertson1968(uv * (1, 2 / 3))
    return cct_and_duv[..., 0], cct_and_duv[..., 1]


def compute_angle_deg(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Compute the angle between colours (..., 3) in the same linear space: the angular error."""
    return np.degrees(
        np.arctan2(np.linalg.norm(np.cross(first, second), axis=-1), (first * second).sum(-1))
    )
