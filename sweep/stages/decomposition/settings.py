"""The settings of a `refine` trial, and the metrics that the decomposer's trials report."""

from dataclasses import dataclass

from ipd.config.settings import bounded_field
from ipd.inference.settings import Inference

REPORTED_METRICS = (
    *("whdr_ratio", "whdr_difference", "lmse", "albedo_error", "albedo_colour_error"),
    *("stack_error", "light_left", "texture_lost"),
    *("whdr_official", "whdr_equal", "whdr_unequal", "threshold"),
    *("chroma", "indecision", "residual", "seconds"),
)


@dataclass(frozen=True)
class Refinement(Inference):
    finalist: int = bounded_field(0, 0, 99)
    """The index of the finalist, where 0 is the best `train` trial. All finalists are searched
    unless you set it."""
    weights: str = "last"
    """The weight average: `last`, `ema-W` or `mean-K`. All averages in `train.averaging` are
    searched unless you set it."""

    def to_inference(self) -> Inference:
        """Return the inference settings, without `finalist` and `weights`."""
        settings = self.to_dict()
        del settings["finalist"], settings["weights"]
        return Inference(**settings)
