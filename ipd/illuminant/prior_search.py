"""The initial points and the parametrisation of a trial's local search over priors.

A point of the search is an offset from an estimator: three values for the covariance, then two for
the mean, then one for the likelihood exponent. Parameters that are not fitted are omitted.
"""

import math
from dataclasses import replace

import numpy as np

from ipd.illuminant.colorimetry import D65_UV
from ipd.illuminant.estimator import Estimator
from ipd.illuminant.prior import Prior, add_outlier_component, build_covariance, fit_mixture_prior
from ipd.illuminant.scenes import IlluminantScenes
from ipd.illuminant.settings import SD_RANGE_UV, FitSettings, PriorSettings

_MEAN_STEP_UV = 0.01
_LIKELIHOOD_EXPONENT_RANGE = (0.01, 10.0)


def _get_tail_dof(settings: PriorSettings) -> float | None:
    return settings.tail_dof if settings.shape == "student" else None


def fit_empirical_prior(lights: np.ndarray, settings: PriorSettings) -> Prior:
    """Fit a prior of `settings.shape` that has the covariance of the u′v′ `lights` (n, 2)."""
    is_mixture = settings.shape == "mixture"
    prior = fit_mixture_prior(lights, settings.clusters if is_mixture else 1)
    if is_mixture and settings.outliers:
        prior = add_outlier_component(prior, settings.outliers)
    mean = prior.mean if settings.fit_mean else np.array(D65_UV)
    return replace(prior, mean=mean, tail_dof=_get_tail_dof(settings))


def create_initial_priors(
    start_prior: Prior, scenes: IlluminantScenes, candidate: FitSettings
) -> list[Prior]:
    """Create the priors at which the local search can start.

    `start_prior` is the normal prior that `candidate.start` defines.
    """
    settings = candidate.prior
    needs_lights = settings.shape == "mixture" or settings.as_measured
    if scenes.achromatic_settings is not None and not needs_lights:
        return [replace(start_prior, tail_dof=_get_tail_dof(settings))]
    assert scenes.lights is not None
    empirical_prior = fit_empirical_prior(scenes.lights, settings)
    if settings.as_measured:
        return [empirical_prior]
    sampled_prior = replace(empirical_prior, covariance=start_prior.covariance)
    return [sampled_prior, empirical_prior] if candidate.polish_steps else [sampled_prior]


def should_fit_exponent(settings: PriorSettings) -> bool:
    return settings.fit_evidence and settings.loss != "map"


def count_free_parameters(settings: PriorSettings) -> int:
    """Return the length of an offset."""
    prior_parameter_count = 0 if settings.as_measured else 3 + 2 * settings.fit_mean
    return prior_parameter_count + should_fit_exponent(settings)


def apply_offset(estimator: Estimator, offset: np.ndarray, settings: PriorSettings) -> Estimator:
    """Return `estimator` with `offset` applied to its free parameters, clipped to their bounds."""
    exponent = 1.0
    if should_fit_exponent(settings):
        unclipped = estimator.likelihood_exponent * np.exp(offset[-1])
        exponent = float(np.clip(unclipped, *_LIKELIHOOD_EXPONENT_RANGE))
    prior = estimator.prior
    if not settings.as_measured:
        prior = _apply_prior_offset(prior, offset, settings)
    return replace(estimator, prior=prior, likelihood_exponent=exponent)


def _apply_prior_offset(prior: Prior, offset: np.ndarray, settings: PriorSettings) -> Prior:
    """Offset the mean and the matrix logarithm of the covariance.

    The covariance stays positive definite, and the parametrisation favours no angle.
    """
    sd_major, sd_minor, angle_deg = prior.axes
    log_scale, stretch, shear = offset[:3]
    double_angle_rad = math.radians(2 * angle_deg)
    direction = complex(math.cos(double_angle_rad), math.sin(double_angle_rad))
    elongation = math.log(sd_major / sd_minor) / 2 * direction + complex(stretch, shear) / 2
    log_sds = math.log(sd_major * sd_minor) / 2 + log_scale + abs(elongation) * np.array([1, -1])
    sd_along, sd_across = np.exp(log_sds.clip(*np.log(SD_RANGE_UV)))
    covariance = build_covariance(sd_along, sd_across, float(np.angle(elongation, deg=True)) / 2)
    mean = prior.mean
    if settings.fit_mean:
        mean = (mean + _MEAN_STEP_UV * offset[3:5]).clip(0.05, 0.6)
    return replace(prior, mean=mean, covariance=covariance)
