"""Detection of camera motion, by correlating edge orientations, which lighting affects least."""

from collections.abc import Sequence

import cv2
import numpy as np
from scipy import fft

MAX_SHIFT_FRACTION = 0.005
"""The largest accepted shift, as a fraction of the long edge: 2.5 px in 512."""
ALIGNED_PEAK_SIGMAS = 3.5
"""The height, in standard deviations, that a correlation peak needs to confirm alignment."""
SHIFTED_PEAK_SIGMAS = 7.0
"""The height, in standard deviations, that a correlation peak needs to confirm a shift."""
MIN_SIZE_PX = 48
"""Smaller frames have too few pixels for a significant peak, and are not checked."""


def _compute_orientation_field(frame: np.ndarray) -> np.ndarray:
    """Return each edge's orientation as a bounded complex number that ignores its polarity."""
    red, green, blue = cv2.split(cv2.GaussianBlur(np.log(frame + 0.01), (0, 0), 1.0))
    field = np.zeros(green.shape, np.complex64)
    # Hue edges remain visible where the lighting pattern hides brightness edges.
    for plane in ((red + green + blue) / 3, red - green, blue - green):
        gradient = cv2.Sobel(plane, cv2.CV_32F, 1, 0) + 1j * cv2.Sobel(plane, cv2.CV_32F, 0, 1)
        field += gradient**2 / (np.abs(gradient) ** 2 + 0.01)
    return field


def _compute_spectrum(field: np.ndarray) -> np.ndarray:
    window = np.outer(*(np.hanning(length) ** 0.5 for length in field.shape)).astype(np.float32)
    return fft.fft2((field - field.mean()) * window)


def _estimate_shift(
    spectrum: np.ndarray, reference_spectrum: np.ndarray, tolerance_px: float
) -> float | None:
    """Return the shift in pixels: 0 if it is within `tolerance_px`, or None if no shift matches."""
    cross_power = spectrum * reference_spectrum.conj()
    correlation = fft.ifft2(cross_power / (np.abs(cross_power) + 1e-9) ** 0.5).real
    offsets = (fft.fftfreq(length, 1 / length) for length in correlation.shape)
    distance = np.hypot(*np.meshgrid(*offsets, indexing="ij"))
    peak, sigma = correlation.max(), correlation.std()
    # A periodic texture matches at many shifts, so the peak at zero need not be the highest.
    if correlation[distance <= tolerance_px].max() > max(ALIGNED_PEAK_SIGMAS * sigma, 0.6 * peak):
        return 0.0
    if peak > SHIFTED_PEAK_SIGMAS * sigma:
        return float(distance.flat[correlation.argmax()])
    return None


def _estimate_shifts(fields: np.ndarray, tolerance_px: float) -> list[float | None]:
    """Return each frame's shift relative to the sum of all the other frames."""
    spectra = np.array([_compute_spectrum(field) for field in fields])
    total = spectra.sum(axis=0)
    return [_estimate_shift(spectrum, total - spectrum, tolerance_px) for spectrum in spectra]


def find_misaligned_frame(
    frames: Sequence[np.ndarray], mask: np.ndarray
) -> tuple[int, float | None] | None:
    """Find the frame that is worst aligned with the others.

    Quadrants are matched separately, to detect rotation and zoom.

    Returns:
        None if all frames are aligned. Otherwise the frame's index, and its shift as a fraction of
        the long edge. The shift is None if the frame matches at no offset.
    """
    if min(mask.shape) < MIN_SIZE_PX:
        return None
    fields = np.array([_compute_orientation_field(frame) * mask for frame in frames])
    quadrants = [
        quadrant for half in np.array_split(fields, 2, 1) for quadrant in np.array_split(half, 2, 2)
    ]
    tolerance_px = max(1.5, MAX_SHIFT_FRACTION * max(mask.shape))
    shifts_by_quadrant = [_estimate_shifts(quadrant, tolerance_px) for quadrant in quadrants]
    shifts = []
    for global_shift, *quadrant_shifts in zip(
        _estimate_shifts(fields, tolerance_px), *shifts_by_quadrant, strict=True
    ):
        matches = sorted(shift for shift in quadrant_shifts if shift is not None)
        if len(matches) < 2:
            # One quadrant can match by chance, and faint texture matches only over the full frame.
            matches = [0.0] if 0 in matches else [np.inf if global_shift is None else global_shift]
        shifts.append(matches[(len(matches) - 1) // 2])
    worst_index = max(reversed(range(len(frames))), key=shifts.__getitem__)
    worst_shift = shifts[worst_index]
    if worst_shift == 0:
        return None
    return worst_index, worst_shift / max(mask.shape) if np.isfinite(worst_shift) else None
