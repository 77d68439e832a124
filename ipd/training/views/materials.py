"""The table of random materials, from which each surface of a view draws one."""

import functools
from typing import NamedTuple

import numpy as np

from ipd.images import GAMMA
from ipd.paradigms.materials import MAX_ALBEDO, sample_surface_colours
from ipd.paradigms.noise import sample_log_uniform_array
from ipd.paradigms.outdoors import SKY_ALBEDO, TYPICAL_COLOURS
from ipd.paradigms.settings import Surfaces, ViewMaterials
from ipd.paradigms.towns import SurfaceType
from ipd.paradigms.views.encoding import PATTERN_PX, SurfaceClass

MATERIALS_PER_CLASS = 8192
MATERIAL_CHANNELS = {
    **{"log_colour": 3, "texture": 1, "texture_transform": 2, "texture_contrast": 1},
    **{"paint": 1, "paint_scale": 1, "paint_log_colour": 3, "paint_opacity": 1},
    **{"relief": 1, "relief_scale": 1, "relief_depth": 1},
    **{"gloss": 1, "gloss_sharpness": 1, "grain": 1},
}
"""`texture`, `paint` and `relief` are pattern indices. Scales are in texels per pixel."""


class ClassPrior(NamedTuple):
    """How a class differs from `ViewMaterials`: factors of its fractions, and its colours."""

    textured: float = 1
    painted: float = 1
    dark: float = 1
    relief: float = 1
    gloss: float = 1
    grain: float = 0.1
    """The maximum log contrast of texture that is finer than a pixel of the patterns."""
    shared: float = 0.45
    """The fraction of objects whose parts all have one material."""
    colours: Surfaces = Surfaces(darkest=0.12, saturation=0.22)
    typical_type: SurfaceType | None = None
    """Most colours are near the typical ones of this type."""


_UNIFORM = ClassPrior(textured=0, painted=0, dark=0, relief=0, gloss=0, grain=0)
_MUTED = Surfaces(darkest=0.2, saturation=0.12)
_OUTDOOR = ClassPrior(textured=0.6, painted=0.2, dark=0, relief=0.4, gloss=0, colours=_MUTED)
CLASS_PRIORS = {
    SurfaceClass.VOID: _UNIFORM,
    SurfaceClass.SKY: _UNIFORM,
    SurfaceClass.GROUND: ClassPrior(2, 0.6, 0.3, 0.15, gloss=0, grain=0.7, colours=_MUTED),
    SurfaceClass.WALL: ClassPrior(0.4, 0.15, 0.1, 0.08, 0.1, 0.04, 0.8, Surfaces(0.5, 0.13)),
    SurfaceClass.PRINT: ClassPrior(1.2, 3, relief=0.1, gloss=0),
    SurfaceClass.OBJECT: ClassPrior(),
    SurfaceClass.FACADE: _OUTDOOR._replace(typical_type=SurfaceType.WALL),
    SurfaceClass.WINDOW: _OUTDOOR._replace(relief=0, typical_type=SurfaceType.WINDOWS),
    SurfaceClass.ROOF: _OUTDOOR._replace(textured=1.6, grain=0.3, typical_type=SurfaceType.ROOF),
    SurfaceClass.FOLIAGE: _OUTDOOR._replace(relief=2, grain=0.3, typical_type=SurfaceType.FOLIAGE),
}


def _sample_colours(
    rng: np.random.Generator, surface_class: SurfaceClass, settings: ViewMaterials
) -> np.ndarray:
    """Return (MATERIALS_PER_CLASS, 3) linear reflectances."""
    prior, count = CLASS_PRIORS[surface_class], MATERIALS_PER_CLASS
    if surface_class == SurfaceClass.SKY:
        # The lightest albedo keeps most of a skyline's contrast out of the shading.
        return np.tile(SKY_ALBEDO * (MAX_ALBEDO / SKY_ALBEDO.max()), (count, 1))
    if surface_class == SurfaceClass.VOID:
        return np.tile((0.01 + 0.08 * rng.random((count, 1)) ** 2) ** GAMMA, 3)
    colours = sample_surface_colours(rng, count, prior.colours)
    dark_colours = colours / colours.max(1, keepdims=True) * rng.uniform(0.01, 0.07, (count, 1))
    colours = np.where(rng.random((count, 1)) < prior.dark * settings.dark, dark_colours, colours)
    if prior.typical_type is None:
        return colours
    log_jitter = rng.normal(0, 0.3, (count, 1)) + rng.normal(0, 0.07, (count, 3))
    typical_colours = rng.choice(TYPICAL_COLOURS[prior.typical_type], count) * np.exp(log_jitter)
    return np.where(rng.random((count, 1)) < 0.85, typical_colours, colours)


def _sample_class_materials(
    rng: np.random.Generator,
    surface_class: SurfaceClass,
    settings: ViewMaterials,
    mean_log_albedos: np.ndarray,
) -> np.ndarray:
    prior, shape = CLASS_PRIORS[surface_class], (MATERIALS_PER_CLASS, 1)

    def sample_flags(fraction: float) -> np.ndarray:
        return rng.random(shape) < fraction

    sample_log_uniform = functools.partial(sample_log_uniform_array, rng, shape=shape)
    texture, paint, relief = rng.integers(len(mean_log_albedos), size=(3, *shape))
    is_textured = sample_flags(prior.textured * settings.textured)
    contrast = is_textured * sample_log_uniform(0.5, 1.4)
    texture_means = mean_log_albedos[texture[:, 0]]
    keeps_texture_colour = is_textured & sample_flags(0 if prior.typical_type else 0.65)
    log_colours = np.log(_sample_colours(rng, surface_class, settings))
    log_colours = np.where(keeps_texture_colour, texture_means, log_colours)
    right_angles_rad = np.pi / 2 * rng.integers(4, size=shape)
    angles_rad = np.where(sample_flags(0.7), right_angles_rad, rng.uniform(0, 7, shape))
    texture_scale = PATTERN_PX / sample_log_uniform(90, 420)
    # Paint is another colour, or a lighter or darker shade of the surface's own.
    paint_log_colours = np.where(
        sample_flags(0.6),
        np.log(_sample_colours(rng, SurfaceClass.OBJECT, settings)),
        log_colours + rng.normal(-0.5, 0.9, shape),
    )
    columns = {
        "log_colour": log_colours - contrast * texture_means,
        "texture": texture,
        "texture_transform": texture_scale * np.c_[np.cos(angles_rad), np.sin(angles_rad)],
        "texture_contrast": contrast,
        "paint": paint,
        "paint_scale": PATTERN_PX / sample_log_uniform(130, 480),
        "paint_log_colour": paint_log_colours,
        "paint_opacity": sample_flags(prior.painted * settings.painted),
        "relief": relief,
        "relief_scale": PATTERN_PX / sample_log_uniform(150, 420),
        "relief_depth": sample_flags(prior.relief * settings.relief) * rng.uniform(0.2, 1.3, shape),
        "gloss": sample_flags(prior.gloss * settings.gloss) * sample_log_uniform(0.02, 0.4),
        "gloss_sharpness": sample_log_uniform(12, 200),
        "grain": prior.grain * rng.random(shape) ** 2,
    }
    return np.hstack([columns[name] for name in MATERIAL_CHANNELS])


def sample_material_table(
    rng: np.random.Generator, settings: ViewMaterials, mean_log_albedos: np.ndarray
) -> np.ndarray:
    """Return MATERIALS_PER_CLASS rows of MATERIAL_CHANNELS for each `SurfaceClass` in turn.

    `mean_log_albedos` has the mean RGB of each pattern.
    """
    tables = [_sample_class_materials(rng, c, settings, mean_log_albedos) for c in SurfaceClass]
    return np.vstack(tables)
