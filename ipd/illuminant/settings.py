"""The settings of the illuminant model. The defaults are the paper's, where it specifies them."""

from dataclasses import dataclass
from typing import Literal

from ipd.config.settings import Settings, added_field, bounded_field

PointEstimate = Literal["map", "mean", "median"]
ImageKind = Literal["raw", "rendered"]
"""`raw` is sensor data without white balance. `rendered` is a photo after white balance."""
SD_RANGE_UV = (0.001, 0.2)
"""The minimum and maximum standard deviation along a prior's principal axes."""


@dataclass(frozen=True)
class SamplingSettings(Settings):
    """Pixel sampling for the paper's likelihood. Each distinct value needs new tables."""

    points: int = bounded_field(24, 4, 400)
    """The number of pixels in each draw (a random sample from one image)."""
    draws: int = bounded_field(10, 1, 100)
    """The number of draws per image. Their estimates are averaged."""
    sigma_deg: float = bounded_field(0.0, 0, 90)
    """The standard deviation of the Gaussian weighting around the test patch, in degrees of visual
    angle. 0 samples uniformly."""
    emphasis: Literal["none", "bright", "edges"] = "none"
    """Sample pixels in proportion to their brightness (`bright`) or to their brightness difference
    from neighbouring pixels (`edges`)."""
    flatten: float = bounded_field(0.0, 0, 0.9)
    """Divide each point by this power of its brightness, which removes most of the shading."""
    pooled: bool = False
    """Compute one estimate from the points of all draws, weighted as a single draw."""
    fit_surfaces: bool = False
    """Fit the surface prior's mean and covariance to the training scenes. Requires measured
    lights."""
    noise: float = bounded_field(0.01, 0.001, 0.5)
    """The standard deviation of each cone's noise, as a fraction of that cone's mean response."""
    patch_jitter: float = bounded_field(0.03, 0, 0.06)
    """The maximum offset from D65, in u′ and in v′, of the test patch's random chromaticity in each
    draw."""
    seed: int = bounded_field(0, 0, 2**32 - 1)
    """The random seed of the draws, which are the same for every prior."""


@dataclass(frozen=True)
class FilterTrainingSettings(Settings):
    """Training of the learned likelihood. Each distinct value needs a training run in each fold."""

    smoothness: float = bounded_field(3e-3, 1e-7, 1)
    """The L2 penalty on differences between neighbouring filter weights."""
    shrinkage: float = bounded_field(1e-5, 1e-9, 1)
    """The L2 penalty on the filter weights."""
    steps: int = bounded_field(25, 1, 500)
    """The maximum number of L-BFGS iterations."""


@dataclass(frozen=True)
class Ellipse(Settings):
    """A covariance in u′v′, parametrised so that it is always positive definite."""

    sd_along: float = bounded_field(0.03, *SD_RANGE_UV)
    """The standard deviation along the direction `angle_deg`."""
    sd_across: float = bounded_field(0.02, *SD_RANGE_UV)
    """The standard deviation perpendicular to that direction."""
    angle_deg: float = bounded_field(60.0, 0, 180)
    """The direction, measured from the u′ axis towards the v′ axis."""


DAYLIGHT = Ellipse(0.01719, 0.001766, 60.85)
"""The covariance of 2,600 daylights measured in Granada by Hernández-Andrés et al. (2001)."""


@dataclass(frozen=True)
class PriorSettings(Settings):
    """The form of the illuminant prior, and the point estimate."""

    fit_mean: bool = False
    """Fit the prior's mean. Otherwise the mean is D65."""
    shape: Literal["normal", "student", "mixture"] = "normal"
    """The distribution family. `student` has heavy tails. `mixture` is a Gaussian mixture fitted to
    the training scenes' measured lights."""
    tail_dof: float = bounded_field(3.0, 2.1, 100)
    """The degrees of freedom of the `student` shape. Lower values give heavier tails."""
    clusters: int = bounded_field(3, 2, 10)
    """The number of components in the `mixture` shape."""
    loss: PointEstimate = "map"
    """The point estimate: the posterior's mode (`map`), mean or geometric median."""
    fit_evidence: bool = False
    """Fit an exponent for the likelihood, because a real scene's points are not independent. It is
    ignored with `loss: map`, where it would only rescale the prior."""
    outliers: float = bounded_field(0.0, 0, 0.9, added=True)
    """The weight of an extra broad component in a `mixture`, for unseen lamps and cameras."""
    as_measured: bool = added_field(False)
    """Use the covariance of the training scenes' lights instead of `start`, and with `fit_mean`
    their mean. The local search then fits only the likelihood's exponent."""


@dataclass(frozen=True)
class FitSettings(Settings):
    """The settings of one trial."""

    sampling: SamplingSettings = SamplingSettings()
    prior: PriorSettings = PriorSettings()
    start: Ellipse = Ellipse()
    """The initial covariance of the trial's local search."""
    polish_steps: int = bounded_field(120, 0, 5000)
    """The maximum number of priors that the local search evaluates. With 0, the covariance stays at
    `start`."""
    likelihood: Literal["paper", "learned"] = added_field("paper")
    """`paper` is the surface model of Brainard et al., configured by `sampling`. `learned` is a
    filter over log-chroma histograms, configured by `learning`, and requires measured lights."""
    learning: FilterTrainingSettings = added_field(FilterTrainingSettings())


@dataclass(frozen=True)
class PhotoRenderingSettings(Settings):
    """Synthesis of camera-rendered photos from scenes with measured lights."""

    copies: int = bounded_field(8, 0, 32)
    """The number of photos per scene. With 0, the scenes are already rendered photos, and their
    lights are the casts."""
    balanced: float = bounded_field(0.45, 0, 1)
    """The fraction of photos that are nearly neutral. Of the remainder, 75% have a warm cast."""
    close_ups: float = bounded_field(0.25, 0, 1)
    """The fraction of photos dominated by one coloured surface, which must not be mistaken for a
    cast."""
    seed: int = bounded_field(0, 0, 2**32 - 1)
    """The random seed of the crops, tone curves and casts."""


@dataclass(frozen=True)
class SimulationSettings(Settings):
    """The simulated observer, used without `--scenes`: the paper's model with a known prior."""

    sd_along: float = bounded_field(0.020, *SD_RANGE_UV)
    """The true prior's standard deviation in u′v′ along the direction `angle_deg`."""
    sd_across: float = bounded_field(0.012, *SD_RANGE_UV)
    """The true prior's standard deviation perpendicular to that direction."""
    angle_deg: float = bounded_field(40.0, 0, 180)
    """The direction, measured from the u′ axis towards the v′ axis."""
    sigma_deg: float = bounded_field(4.0, 0, 90)
    """The observer's true `sampling.sigma_deg`. 0 samples uniformly."""
    setting_noise: float = bounded_field(0.001, 0, 0.02)
    """The standard deviation, in u′ and in v′, of the noise in each achromatic setting."""
    seed: int = bounded_field(0, 0, 2**32 - 1)
    """The random seed of the scenes and the noise."""


@dataclass(frozen=True)
class ResolutionSettings(Settings):
    """The numerical resolution of the model."""

    grid_step: float = bounded_field(0.0025, 0.001, 0.008)
    """The u′v′ spacing of the grid on which the likelihood is computed. A sweep on measured lights
    defaults to 0.004."""
    working_px: int = bounded_field(128, 16, 512)
    """The longer side to which images are downsampled before sampling."""
