"""The albedo maps, paint masks and reliefs from which a view's materials are drawn."""

from collections.abc import Sequence
from pathlib import Path

import cv2
import numpy as np

from ipd.images import read_image, resize_image
from ipd.paradigms.materials import MIN_ALBEDO, sample_log_pattern, sample_surface_colours
from ipd.paradigms.noise import sample_log_uniform
from ipd.paradigms.settings import Surfaces
from ipd.paradigms.views.encoding import MIN_LOG_ALBEDO, PATTERN_PX, encode_slopes, quantise

RELIEF_SLOPE = 0.5
"""The root mean square slope of a stored relief."""
_SIZE = (PATTERN_PX, PATTERN_PX)
_FREQUENCIES = np.meshgrid(np.fft.fftfreq(PATTERN_PX), np.fft.rfftfreq(PATTERN_PX), indexing="ij")


def _filter_periodic(field: np.ndarray, squared_frequencies: np.ndarray) -> np.ndarray:
    return np.fft.irfft2(np.fft.rfft2(field) * np.exp(-squared_frequencies))


def _blur_periodic(field: np.ndarray, sigma_px: float) -> np.ndarray:
    return _filter_periodic(field, 2 * (np.pi * sigma_px * np.hypot(*_FREQUENCIES)) ** 2)


def _sample_periodic_noise(
    rng: np.random.Generator, sigma_px: float, elongation: float = 1
) -> np.ndarray:
    """Return noise of unit variance that tiles, stretched by `elongation` in a random direction."""
    frequencies = (_FREQUENCIES[0] + 1j * _FREQUENCIES[1]) * np.exp(1j * rng.uniform(0, np.pi))
    squared = frequencies.real**2 + (elongation * frequencies.imag) ** 2
    noise = _filter_periodic(rng.standard_normal(_SIZE), 2 * (np.pi * sigma_px) ** 2 * squared)
    return (noise - noise.mean()) / (noise.std() + 1e-12)


def _sample_log_albedo(
    rng: np.random.Generator, photographed: float, textures: Sequence[Path]
) -> np.ndarray:
    """Return a (PATTERN_PX, PATTERN_PX, 3) log albedo map."""
    if rng.random() < photographed:
        texture = read_image(textures[int(rng.integers(len(textures)))])
        return np.log(resize_image(texture, *_SIZE).clip(MIN_ALBEDO, 1))
    pattern = cv2.resize(sample_log_pattern(rng), _SIZE, interpolation=cv2.INTER_LINEAR)
    return pattern + np.log(0.6 * sample_surface_colours(rng, 1, Surfaces(darkest=0.4))[0])


def _sample_paint_mask(rng: np.random.Generator) -> np.ndarray:
    """Return the opacity of lettering, brush strokes, shapes, stains or speckles."""
    canvas = np.zeros(_SIZE, np.uint8)
    match rng.choice(["text", "strokes", "shapes", "stains"]):
        case "text":
            scale = sample_log_uniform(rng, 0.4, 2.2)
            font, thickness = int(rng.integers(4)), round(scale * rng.uniform(1.3, 3.5))
            for y in range(int(25 * scale), PATTERN_PX, int(scale * rng.uniform(30, 80))):
                text = "".join(map(chr, rng.integers(48, 123, rng.integers(4, 24))))
                origin = (int(rng.integers(40)), y)
                cv2.putText(canvas, text, origin, font, scale, 255, thickness, cv2.LINE_AA)
        case "strokes":
            width_px = round(sample_log_uniform(rng, 1, 14))
            for _ in range(rng.integers(2, 14)):
                angles_rad = rng.uniform(0, 7) + rng.normal(0, rng.uniform(0, 0.4), 24).cumsum()
                steps = rng.uniform(1, 8) * np.c_[np.cos(angles_rad), np.sin(angles_rad)]
                points = (rng.uniform(0, PATTERN_PX, 2) + steps.cumsum(axis=0)).astype(np.int32)
                cv2.polylines(canvas, [points], False, 255, width_px, cv2.LINE_AA)
        case "shapes":
            radius_px = sample_log_uniform(rng, 4, 45)
            for _ in range(rng.integers(2, int(4 + 150 / radius_px))):
                corners = rng.normal(rng.uniform(0, PATTERN_PX, 2), radius_px, (12, 2))
                outline = cv2.convexHull(corners[: rng.integers(3, 13)].astype(np.int32))
                cv2.fillConvexPoly(canvas, outline, 255, cv2.LINE_AA)
        case _:
            sigma_px = sample_log_uniform(rng, 1, 18)
            field = _sample_periodic_noise(rng, sigma_px, sample_log_uniform(rng, 1, 2))
            field += rng.uniform(0, 0.6) * _sample_periodic_noise(rng, sigma_px / 4)
            return ((field - rng.uniform(0, 1.8)) * sample_log_uniform(rng, 0.7, 12)).clip(0, 1)
    return canvas / 255


def _sample_height(rng: np.random.Generator) -> np.ndarray:
    """Return the height field of bumps, folds, engraving or ribs."""
    sigma_px = sample_log_uniform(rng, 2.5, 16)
    height = _sample_periodic_noise(rng, sigma_px, sample_log_uniform(rng, 1, 5))
    match rng.choice(["bumps", "creases", "ridges", "engraving", "ribs"]):
        case "bumps":
            return height + rng.uniform(0, 0.25) * _sample_periodic_noise(rng, sigma_px / 3)
        case "creases":
            return np.abs(height)
        case "ridges":
            return -np.abs(height) - rng.random() * np.abs(_sample_periodic_noise(rng, sigma_px))
        case "engraving":
            return np.tanh(rng.uniform(2, 6) * (height - rng.uniform(-1, 1)))
    row_phases, column_phases = np.indices(_SIZE) * np.pi * rng.integers(4, 22) / PATTERN_PX
    ribs = np.abs(np.sin(row_phases + rng.uniform(0, 0.6) * height))
    return np.rot90(ribs + rng.integers(2) * np.abs(np.sin(column_phases)), rng.integers(2))


def _encode_relief(rng: np.random.Generator) -> np.ndarray:
    """Return the `slope` and `cavity` channels of a random relief."""
    height = _blur_periodic(_sample_height(rng), 0.8)
    slopes = np.array([np.roll(height, -1, axis) - np.roll(height, 1, axis) for axis in (0, 1)])
    slopes *= RELIEF_SLOPE / np.sqrt(np.square(slopes).sum(axis=0).mean())
    cavity = (_blur_periodic(height, 4) - height).clip(0)
    return np.concatenate([encode_slopes(slopes), quantise(cavity / cavity.max())[None]])


def generate_patterns(
    rng: np.random.Generator, count: int, photographed: float, textures: Sequence[Path]
) -> np.ndarray:
    """Return the `patterns` layer. `photographed` of its albedo maps come from `textures`."""

    def sample_pattern() -> np.ndarray:
        log_albedo = _sample_log_albedo(rng, photographed, textures).transpose(2, 0, 1)
        albedo, paint = quantise(1 - log_albedo / MIN_LOG_ALBEDO), quantise(_sample_paint_mask(rng))
        return np.concatenate([albedo, paint[None], _encode_relief(rng)])

    return np.array([sample_pattern() for _ in range(count)], order="C")
