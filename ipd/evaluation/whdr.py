"""The weighted human disagreement rate (WHDR) of Bell, Bala and Snavely.

Two points are compared either by the ratio or by the difference of their albedo's lightness.
"""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from ipd.errors import InputError
from ipd.images import linear_to_srgb

FIXED_THRESHOLDS = {"ratio": 0.10, "difference": 0.165}
"""IIW's official threshold for ratios, and the paper's threshold for differences."""
_LABELS = {"1": -1, "E": 0, "2": 1}


class Judgements(NamedTuple):
    """One image's N ground-truth comparisons of lightness."""

    points: np.ndarray
    """(N, 2, 2): each comparison's two points, as fractions (y, x) of the image size."""
    label: np.ndarray
    """(N,): the sign of the first point's lightness minus the second's."""
    weight: np.ndarray


class PointPairs(NamedTuple):
    """One image's judgements, with the contrast that a method predicts for each."""

    contrast: np.ndarray
    """How much lighter the first point is: ±(ratio − 1), or the difference."""
    label: np.ndarray
    weight: np.ndarray


def read_judgements(path: Path) -> Judgements:
    """Read a JSON file in IIW's format, skipping the comparisons that IIW's protocol skips.

    Raises:
        InputError: The file has another format, or a point is outside the image.
    """
    try:
        document = json.loads(path.read_bytes())
        points = {point["id"]: point for point in document["intrinsic_points"]}
        rows = []
        for comparison in document["intrinsic_comparisons"]:
            first, second = points[comparison["point1"]], points[comparison["point2"]]
            label = _LABELS.get(comparison["darker"])
            weight = comparison["darker_score"]
            is_labelled = label is not None and weight is not None and weight > 0
            if is_labelled and first["opaque"] and second["opaque"]:
                rows.append((first["y"], first["x"], second["y"], second["x"], label, weight))
        table = np.array(rows, np.float64).reshape(-1, 6)
    except (ValueError, KeyError, TypeError) as error:
        raise InputError(f"{path}: not a judgement file in IIW's format ({error!r})") from error
    if not ((table[:, :4] >= 0) & (table[:, :4] <= 1)).all():
        raise InputError(f"{path}: each point's x and y must be from 0 to 1")
    return Judgements(table[:, :4].reshape(-1, 2, 2), table[:, 4].astype(np.int8), table[:, 5])


def compute_point_pairs(albedo: np.ndarray, judgements: Judgements, mode: str) -> PointPairs:
    """Compute the contrast of the linear `albedo` between the two points of each judgement.

    The mode `ratio` uses the mean of the linear channels. The mode `difference` uses the mean of
    the sRGB-encoded channels.
    """
    size = np.array(albedo.shape[:2])
    pixels = np.minimum((judgements.points * size).astype(int), size - 1)
    colours = albedo[pixels[..., 0], pixels[..., 1]].astype(np.float64)
    if mode == "difference":
        first, second = linear_to_srgb(colours).mean(axis=2).T
        contrast = first - second
    else:
        first, second = colours.mean(axis=2).clip(1e-10).T
        contrast = np.where(first > second, first / second - 1, 1 - second / first)
    return PointPairs(contrast, judgements.label, judgements.weight)


def compute_whdr(
    pairs: PointPairs, threshold: float, subset: np.ndarray | slice = slice(None)
) -> float:
    """Return one image's WHDR over `subset` of its pairs, or NaN if that is empty."""
    predicted_labels = np.sign(pairs.contrast) * (np.abs(pairs.contrast) > threshold)
    is_wrong = (predicted_labels != pairs.label)[subset]
    if not len(is_wrong):
        return float("nan")
    return float(np.average(is_wrong, weights=pairs.weight[subset]))


def find_optimal_threshold(pairs_by_image: Sequence[PointPairs]) -> float:
    """Return the threshold that exactly minimises the mean WHDR, found by sorting the contrasts."""
    contrast = np.concatenate([pairs.contrast for pairs in pairs_by_image])
    label = np.concatenate([pairs.label for pairs in pairs_by_image])
    weight = np.concatenate([pairs.weight / pairs.weight.sum() for pairs in pairs_by_image])
    magnitudes, bins = np.unique(np.r_[0, np.abs(contrast)], return_inverse=True)
    # The change in error when the threshold reaches a pair's contrast, and so predicts "equal".
    cost = weight * ((label != 0).astype(float) - (np.sign(contrast) != label))
    best_index = int(np.bincount(bins[1:], cost, len(magnitudes)).cumsum().argmin())
    return float(magnitudes[best_index : best_index + 2].mean())
