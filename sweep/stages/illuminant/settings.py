"""The `illuminant` section of a spec, with its default search spaces and baselines."""

import math
from dataclasses import dataclass, field, fields
from typing import Any

from ipd.config.nested_dict import flatten_dict, merge_dicts, unflatten_dict
from ipd.config.settings import Settings, added_field, bounded_field
from ipd.errors import InputError
from ipd.illuminant.settings import (
    FitSettings,
    ImageKind,
    PhotoRenderingSettings,
    ResolutionSettings,
    SimulationSettings,
)
from sweep.spec.distributions import is_distribution, is_group
from sweep.spec.stage_config import StageConfig
from sweep.stages.base import check_single_gpu

STAGE = "illuminant"
FITTED_METRICS = ("sd_major", "sd_minor", "angle_deg", "mean_u", "mean_v")
DEFAULT_FOLDS, MAX_FOLDS = 3, 20

_COVARIANCE_SPACE = {
    "start.sd_along": {"log": [0.005, 0.1]},
    "start.sd_across": {"log": [0.002, 0.05]},
    "start.angle_deg": {"uniform": [0, 180]},
}
OBSERVER_SPACE: dict[str, Any] = _COVARIANCE_SPACE | {
    "sampling.sigma_deg": {"choice": [0, 2, 4, 8]}
}
"""The space for achromatic settings, which is the paper's."""
MEASURED_SPACE = _COVARIANCE_SPACE | {
    "sampling.pooled": True,
    "sampling.emphasis": {"choice": ["none", "bright", "edges"]},
    "sampling.flatten": {"choice": [0, 0.75]},
    "sampling.fit_surfaces": {"choice": [False, True]},
    "prior.shape": {"choice": ["normal", "student", "mixture"]},
    "prior.loss": {"choice": ["map", "mean"]},
    "prior.fit_mean": True,
    "prior.fit_evidence": True,
}
"""The space for measured lights, where the goal is accuracy rather than a model of perception."""
_LEARNED_SETTINGS = {
    "likelihood": "learned",
    "prior.shape": "mixture",
    "prior.clusters": 5,
    "prior.fit_mean": True,
    "prior.as_measured": True,
    "prior.fit_evidence": False,
    "prior.loss": "median",
}
LEARNED_SPACES: dict[ImageKind, dict[str, Any]] = {
    "raw": _LEARNED_SETTINGS
    | {"learning.smoothness": {"choice": [1e-3, 3e-3, 1e-2]}, "prior.outliers": 0.2},
    "rendered": _LEARNED_SETTINGS | {"learning.smoothness": {"choice": [1e-3, 3e-3]}},
}
"""By default, raw scenes use both likelihoods, and rendered photos only the learned likelihood."""
MEASURED_GRID_STEP = 0.004
"""Errors on real scenes are several times this u′v′ step, so a finer grid only costs time."""
_ALL_EXTENSIONS = {
    path: value["choice"][-1]
    for path, value in MEASURED_SPACE.items()
    if isinstance(value, dict) and "choice" in value
}


@dataclass(frozen=True)
class IlluminantSetup(Settings):
    """The settings that all trials share, and that cannot be searched."""

    folds: int = bounded_field(DEFAULT_FOLDS, 0, MAX_FOLDS)
    """The number of outer cross-validation folds, each with a separate search. A `fold` column in
    the scene table overrides it. 0 disables cross-validation, but only for achromatic settings."""
    resamples: int = bounded_field(40, 0, 2000)
    """The number of bootstrap refits of the best prior. 0 disables the bootstrap."""
    reflectances: str | None = None
    """The path of a reflectance table from which to derive the surface model. The default is
    Nickerson's Munsell papers."""
    simulation: SimulationSettings = field(default_factory=SimulationSettings)
    resolution: ResolutionSettings = field(default_factory=ResolutionSettings)
    kind: ImageKind = added_field("raw")
    """`rendered` fits the prior for photos that a camera has already white-balanced, and registers
    it as `ipd-rendered-prior`. It requires scenes with measured lights."""
    rendering: PhotoRenderingSettings = added_field(PhotoRenderingSettings())

    def check(self) -> None:
        if self.kind == "raw" and self.rendering != PhotoRenderingSettings():
            raise InputError("rendering has no effect without `kind: rendered`")
        if self.folds == 1:
            raise InputError("folds: expected 0 or at least 2, got 1")
        if 0 < self.resamples < 10:
            raise InputError(f"resamples: expected 0 or at least 10, got {self.resamples}")


@dataclass(frozen=True)
class IlluminantSettings(FitSettings, IlluminantSetup):
    """The keys of the `illuminant` section, apart from those that every stage has."""


_SETUP_KEYS = [setup_field.name for setup_field in fields(IlluminantSetup)]


def read_setup(config: StageConfig) -> IlluminantSetup:
    """Validate the section as far as possible without the scenes, and return the shared settings.

    Raises:
        InputError: If a setting is invalid, or is searched but must be fixed.
    """
    config.check(STAGE, IlluminantSettings.from_dict)
    check_single_gpu(STAGE, config)
    subspaces = list(config.space.iter_subspaces())
    sampled = [item for space in [config.space, *subspaces] for item in space.sampled.items()]
    conditional_paths = [path for space in subspaces for path in space.fixed]
    for path in [*(path for path, _ in sampled), *conditional_paths]:
        if path.partition(".")[0] in _SETUP_KEYS:
            raise InputError(f"{STAGE}.{path} is shared by all trials, and cannot be searched")
    for path, distribution in sampled:
        if path.startswith(("sampling.", "learning.")) and distribution.size == math.inf:
            raise InputError(
                f"{STAGE}.{path}: a continuous distribution is not supported, because each value "
                "needs separate likelihood tables. List the values with `choice`."
            )
    settings = config.space.get_baseline_settings({})
    return IlluminantSetup.from_dict({key: settings[key] for key in settings if key in _SETUP_KEYS})


def _omit_paths(values: dict[str, Any], paths: set[str]) -> dict[str, Any]:
    return {path: value for path, value in values.items() if path not in paths}


def _build_combined_space(learned_space: dict[str, Any], user_paths: set[str]) -> dict[str, Any]:
    """Build a space with one case per likelihood. The spec's `user_paths` are not overridden."""
    defaults = flatten_dict(FitSettings().to_dict())
    # The learned case fixes these, so that it does not sample parameters that it ignores.
    paper_defaults = {
        path: defaults[path] for path, value in MEASURED_SPACE.items() if is_distribution(value)
    }
    learned_case = _omit_paths(paper_defaults | learned_space, user_paths)
    return MEASURED_SPACE | {"cases": {"model": {"paper": {}, "learned": learned_case}}}


def build_search_config(
    config: StageConfig, *, has_observer: bool, kind: ImageKind = "raw"
) -> StageConfig:
    """Add the default space and baselines to `config`, and remove the shared settings.

    Args:
        config: The spec's section. Its values override the defaults.
        has_observer: Whether the scenes have achromatic settings rather than only measured lights.
        kind: The kind of the scenes' images.
    """
    user_settings = {
        key: value for key, value in config.user_settings.items() if key not in _SETUP_KEYS
    }
    user_values = flatten_dict(user_settings, is_group)
    user_paths = set(user_values)
    likelihood = user_settings.get("likelihood", "learned" if kind == "rendered" else None)
    # A baseline's label is a stored key, by which a resumed sweep recognises its trial.
    baselines: dict[str, dict[str, Any]] = {"every extension": _ALL_EXTENSIONS}
    if has_observer:
        # There is one baseline per `sigma_deg`, so that even a small budget tries each value.
        default_space = OBSERVER_SPACE
        sigma_entry = (default_space | user_values)["sampling.sigma_deg"]
        sigmas_deg = (
            sigma_entry.get("choice", []) if is_distribution(sigma_entry) else [sigma_entry]
        )
        baselines = {
            f"width {float(sigma_deg):g}": {"sampling.sigma_deg": sigma_deg}
            for sigma_deg in sigmas_deg
        }
        user_paths.discard("sampling.sigma_deg")
    elif likelihood == "learned":
        default_space, baselines = LEARNED_SPACES[kind], {}
    elif likelihood is None:
        default_space = _build_combined_space(LEARNED_SPACES[kind], user_paths)
        baselines["learned likelihood"] = LEARNED_SPACES[kind] | {"learning.smoothness": 3e-3}
    else:
        default_space = MEASURED_SPACE
    baselines = {label: _omit_paths(values, user_paths) for label, values in baselines.items()}
    stage_keys = config.model_dump(include=set(StageConfig.model_fields), exclude_unset=True)
    space = merge_dicts(unflatten_dict(default_space), user_settings, is_group=is_group)
    return StageConfig.model_validate({"baselines": baselines} | stage_keys | space)
