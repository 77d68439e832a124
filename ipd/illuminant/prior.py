"""The prior over an illuminant's u′v′: a mean, a covariance and a standardised shape."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self

import numpy as np

from ipd.errors import InputError
from ipd.illuminant.colorimetry import D65_UV
from ipd.illuminant.settings import DAYLIGHT

MIN_COMPONENT_SD_UV = 0.002
"""Added in quadrature to every mixture component, so that none collapses onto a few lights."""
OUTLIER_SD_UV = 0.008
_EM_ITERATIONS = 100
_MIXTURE_KEYS = ("shares", "means", "covariances")
"""The JSON keys of the fields of `GaussianMixture`, in order."""


class PrincipalAxes(NamedTuple):
    """A covariance as standard deviations in u′v′. The field names are also metric names."""

    sd_major: float
    sd_minor: float
    angle_deg: float
    """The direction of the major axis, from u′ towards v′, in [0, 180)."""


class GaussianMixture(NamedTuple):
    """Mixture weights (k,), means (k, 2) and covariances (k, 2, 2)."""

    weights: np.ndarray
    means: np.ndarray
    covariances: np.ndarray

    def compute_log_joint(self, points: np.ndarray) -> np.ndarray:
        """Compute log(weight × density) for each component and point, shape (k, points)."""
        offsets = points.T - self.means[:, :, None]
        squared_distances = (offsets * (np.linalg.inv(self.covariances) @ offsets)).sum(axis=1)
        log_peaks = np.log(self.weights / (2 * np.pi * np.sqrt(np.linalg.det(self.covariances))))
        return log_peaks[:, None] - squared_distances / 2


def build_covariance(sd_along: float, sd_across: float, angle_deg: float) -> np.ndarray:
    """Build a (2, 2) covariance from the standard deviations along and across `angle_deg`."""
    cos, sin = math.cos(math.radians(angle_deg)), math.sin(math.radians(angle_deg))
    factor = np.array([[cos, -sin], [sin, cos]]) * (sd_along, sd_across)
    return factor @ factor.T


def _compute_matrix_power(covariance: np.ndarray, exponent: float) -> np.ndarray:
    eigenvalues, eigenvectors = np.linalg.eigh(covariance)
    return eigenvectors * eigenvalues**exponent @ eigenvectors.T


@dataclass(frozen=True, eq=False)
class Prior:
    """A normal, Student's t or Gaussian mixture distribution over u′v′."""

    mean: np.ndarray
    covariance: np.ndarray
    tail_dof: float | None = None
    """If set, the shape is Student's t with these degrees of freedom."""
    mixture: GaussianMixture | None = None
    """If set, the shape is this mixture in whitened coordinates. Without its outlier component, it
    has zero mean and unit covariance."""

    @property
    def shape(self) -> str:
        if self.mixture:
            return "mixture"
        return "student" if self.tail_dof else "normal"

    @property
    def axes(self) -> PrincipalAxes:
        variances, directions = np.linalg.eigh(self.covariance)
        angle_deg = math.degrees(math.atan2(directions[1, 1], directions[0, 1])) % 180
        return PrincipalAxes(math.sqrt(variances[1]), math.sqrt(variances[0]), angle_deg)

    def compute_log_density(self, uv: np.ndarray) -> np.ndarray:
        """Compute the unnormalised log-density (n,) at `uv` (n, 2)."""
        whitened = (uv - self.mean) @ _compute_matrix_power(self.covariance, -0.5)
        if self.mixture:
            log_joint = self.mixture.compute_log_joint(whitened)
            max_log_joint = log_joint.max(axis=0)
            return max_log_joint + np.log(np.exp((log_joint - max_log_joint).clip(-60)).sum(axis=0))
        squared_distances = whitened[:, 0] ** 2 + whitened[:, 1] ** 2
        if self.tail_dof:
            return -(self.tail_dof + 2) / 2 * np.log1p(squared_distances / (self.tail_dof - 2))
        return -squared_distances / 2

    def sample(self, count: int, rng: np.random.Generator) -> np.ndarray:
        """Sample u′v′ chromaticities, shape (count, 2). They can be outside the visible gamut."""
        whitened = rng.standard_normal((count, 2))
        if self.mixture:
            weights, means, covariances = self.mixture
            components = rng.choice(len(weights), count, p=weights / weights.sum())
            whitened = means[components] + np.einsum(
                "nij,nj->ni", np.linalg.cholesky(covariances)[components], whitened
            )
        elif self.tail_dof:
            whitened *= np.sqrt((self.tail_dof - 2) / rng.chisquare(self.tail_dof, (count, 1)))
        return self.mean + whitened @ _compute_matrix_power(self.covariance, 0.5)

    def compute_ellipse(self, mass: float = 0.9, point_count: int = 181) -> np.ndarray:
        """Compute the u′v′ contour (point_count, 2) that encloses the probability `mass`.

        A mixture is approximated by the normal distribution with the same covariance.
        """
        if dof := self.tail_dof:
            squared_radius = (dof - 2) * ((1 - mass) ** (-2 / dof) - 1)
        else:
            squared_radius = -2 * math.log(1 - mass)
        angles_rad = np.linspace(0, 2 * np.pi, point_count)
        circle = math.sqrt(squared_radius) * np.stack([np.cos(angles_rad), np.sin(angles_rad)], 1)
        return self.mean + circle @ _compute_matrix_power(self.covariance, 0.5)

    def to_dict(self) -> dict[str, Any]:
        document: dict[str, Any] = {
            "mean": self.mean.tolist(),
            "covariance": self.covariance.tolist(),
        }
        if self.tail_dof:
            document["tail_dof"] = self.tail_dof
        if self.mixture:
            document["clusters"] = {
                key: array.tolist() for key, array in zip(_MIXTURE_KEYS, self.mixture, strict=True)
            }
        return document

    @classmethod
    def from_dict(cls, document: Mapping[str, Any]) -> Self:
        """Parse the output of `to_dict`, and raise InputError for an invalid value."""
        mean = np.array(document["mean"], float)
        covariance = np.array(document["covariance"], float)
        if mean.shape != (2,) or not ((mean > 0) & (mean < 0.63)).all():
            raise InputError(f"mean: expected a chromaticity [u′, v′], got {document['mean']}")
        _validate_covariances("covariance", covariance, (2, 2))
        tail_dof = document.get("tail_dof")
        if tail_dof is not None and not 2 < tail_dof < math.inf:
            raise InputError(f"tail_dof: expected a number above 2, got {tail_dof}")
        mixture = _parse_mixture(document["clusters"]) if document.get("clusters") else None
        return cls(mean, covariance, tail_dof, mixture)


def _parse_mixture(document: Mapping[str, Any]) -> GaussianMixture:
    weights, means, covariances = (np.array(document[key], float) for key in _MIXTURE_KEYS)
    _validate_covariances("clusters.covariances", covariances, (len(weights), 2, 2))
    if not ((weights > 0) & (weights <= 1)).all():
        raise InputError(
            f"clusters.shares: expected numbers above 0 and at most 1, got {weights.tolist()}"
        )
    if means.shape != (len(weights), 2) or not np.isfinite(means).all():
        raise InputError(
            f"clusters.means: expected {len(weights)} pairs of finite numbers, got {means.tolist()}"
        )
    return GaussianMixture(weights, means, covariances)


def _validate_covariances(key: str, matrices: np.ndarray, shape: tuple[int, ...]) -> None:
    is_well_formed = matrices.shape == shape and np.isfinite(matrices).all()
    is_symmetric = is_well_formed and np.allclose(matrices, matrices.swapaxes(-1, -2), atol=1e-12)
    if not is_symmetric or np.linalg.eigvalsh(matrices).min() <= 0:
        raise InputError(
            f"{key}: a covariance must be a symmetric, positive definite 2×2 matrix, "
            f"got {matrices.tolist()}"
        )


def create_normal_prior(sd_along: float, sd_across: float, angle_deg: float) -> Prior:
    """Create the paper's form of prior: a normal distribution centred on D65."""
    return Prior(np.array(D65_UV), build_covariance(sd_along, sd_across, angle_deg))


def create_daylight_prior() -> Prior:
    """Create the normal prior with the covariance of measured daylights."""
    return create_normal_prior(**DAYLIGHT.to_dict())


def add_outlier_component(prior: Prior, weight: float) -> Prior:
    """Add a mixture component that is broader than `prior` itself and has the given `weight`.

    It accounts for lamps that the scenes lack, and for errors in another camera's matrix.
    """
    weights, means, covariances = prior.mixture or (np.ones(1), np.zeros((1, 2)), np.eye(2)[None])
    outlier_covariance = 2 * np.eye(2) + OUTLIER_SD_UV**2 * np.linalg.inv(prior.covariance)
    mixture = GaussianMixture(
        np.r_[(1 - weight) * weights, weight],
        np.r_[means, [(0, 0)]],
        np.r_[covariances, [outlier_covariance]],
    )
    return replace(prior, mixture=mixture)


def fit_mixture_prior(lights: np.ndarray, component_count: int = 1) -> Prior:
    """Fit a Gaussian mixture to u′v′ `lights` (n, 2) by expectation–maximisation.

    The components are initialised as equal-sized slices along the first principal axis, so the
    result is deterministic. A single component gives a normal prior.
    """
    component_count = min(component_count, len(lights))
    centred = lights - lights.mean(axis=0)
    ranks = (centred @ np.linalg.svd(centred, full_matrices=False)[2][0]).argsort().argsort()
    initial_components = ranks * component_count // len(lights)
    responsibilities = (initial_components == np.arange(component_count)[:, None]).astype(float)
    regulariser = MIN_COMPONENT_SD_UV**2 * np.eye(2)
    for _ in range(_EM_ITERATIONS if component_count > 1 else 1):
        counts = responsibilities.sum(axis=1)
        means = responsibilities @ centred / counts[:, None]
        offsets = centred - means[:, None]
        covariances = (
            (offsets * responsibilities[..., None]).swapaxes(1, 2) @ offsets / counts[:, None, None]
        )
        mixture = GaussianMixture(counts / len(lights), means, covariances + regulariser)
        log_joint = mixture.compute_log_joint(centred)
        responsibilities = np.exp((log_joint - np.logaddexp.reduce(log_joint)).clip(-60))
    covariance = centred.T @ centred / len(lights) + regulariser
    whitening = _compute_matrix_power(covariance, -0.5)
    whitened = GaussianMixture(
        mixture.weights, mixture.means @ whitening, whitening @ mixture.covariances @ whitening
    )
    return Prior(lights.mean(axis=0), covariance, mixture=whitened if component_count > 1 else None)
