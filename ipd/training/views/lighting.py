"""The table of random mixtures of two of a view's lights."""

import functools
from collections.abc import Sequence

import numpy as np

from ipd.paradigms.noise import sample_log_uniform_array
from ipd.paradigms.sun import WARM_TO_COOL

MIXTURES_PER_FAMILY = 4096
MIXTURE_CHANNELS = {"lights": 2, "gains": 6, "indirect_gain": 1, "haze": 1}
"""Both lights' indices and linear RGB gains; a factor of their indirect light; and the optical
depth of the air at the view's median depth."""
_SHAPE = (MIXTURES_PER_FAMILY, 1)


def _sample_family_mixtures(rng: np.random.Generator, family: str) -> np.ndarray:
    def sample_flags(fraction: float) -> np.ndarray:
        return rng.random(_SHAPE) < fraction

    sample_log_uniform = functools.partial(sample_log_uniform_array, rng, shape=_SHAPE)
    key_light = rng.integers(1, 3, _SHAPE)
    fill_light, haze = np.zeros(_SHAPE), np.zeros(_SHAPE)
    indirect_gain = sample_log_uniform(0.5, 1.5)
    # `fill_level` and `blueness` are those of the fill light, relative to the key light.
    match family:
        case "room_views":
            fill_light = np.where(sample_flags(0.25), 3 - key_light, 0)
            fill_level, blueness = sample_log_uniform(0.15, 6), rng.normal(0.1, 0.15, _SHAPE)
        case "object_views":
            fill_light = np.where(sample_flags(0.1), 3 - key_light, 0)
            is_studio = sample_flags(0.55)
            fill_level = np.where(
                is_studio, sample_log_uniform(0.01, 0.2), sample_log_uniform(0.2, 4)
            )
            blueness = rng.normal(0.04, 0.12, _SHAPE)
        case "street_views":
            is_overcast = sample_flags(0.25)
            fill_level = np.where(is_overcast, 30, sample_log_uniform(0.08, 0.6))
            blueness = rng.uniform(0, 0.45, _SHAPE)
            haze = 0.2 * rng.random(_SHAPE) ** 3
        case _:
            fill_level = np.where(sample_flags(0.07), 30, sample_log_uniform(0.06, 1))
            clear_sky_blueness = rng.uniform(0.05, 0.5, _SHAPE)
            blueness = np.where(sample_flags(0.7), clear_sky_blueness, rng.normal(0, 0.09, _SHAPE))
    tint = blueness * WARM_TO_COOL + rng.normal(0, 0.03, (MIXTURES_PER_FAMILY, 3))
    key_gains, fill_gains = np.ones_like(tint), fill_level * np.exp(tint)
    white = key_gains + fill_gains  # the camera balances the sum of both lights
    gains = [key_gains / white, fill_gains / white]
    return np.hstack([key_light, fill_light, *gains, indirect_gain, haze])


def sample_mixture_table(rng: np.random.Generator, families: Sequence[str]) -> np.ndarray:
    """Return MIXTURES_PER_FAMILY rows of MIXTURE_CHANNELS for each of `families` in turn."""
    return np.vstack([_sample_family_mixtures(rng, family) for family in families])
