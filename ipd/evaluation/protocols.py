"""A method's scores under every WHDR protocol: fixed, held-out and oracle thresholds."""

import pandas as pd

from ipd.errors import InputError
from ipd.evaluation.scoring import BenchmarkScores
from ipd.evaluation.whdr import FIXED_THRESHOLDS


def evaluate_protocols(
    scores: BenchmarkScores, held_out_scores: BenchmarkScores | None
) -> tuple[dict[str, float], pd.DataFrame]:
    """Compute every metric that `scores` supports.

    Args:
        scores: The method's scores on the images to evaluate.
        held_out_scores: Its scores on other images, for fitting the `held_out` thresholds.

    Returns:
        The mean of each metric together with the fitted thresholds, and the per-image table.

    Raises:
        InputError: The images have judgement files, but no usable judgement.
    """
    columns, fitted_thresholds = {}, {}
    for mode, pairs_by_image in scores.pairs.items():
        if not any(len(pairs.weight) for pairs in pairs_by_image):
            raise InputError("none of these images has a usable judgement")
        metric = f"whdr_{mode}"
        thresholds = {
            "fixed": FIXED_THRESHOLDS[mode],
            "held_out": held_out_scores.find_best_threshold(metric) if held_out_scores else None,
            "oracle": scores.find_best_threshold(metric),
        }
        for protocol, threshold in thresholds.items():
            if threshold is None:
                continue
            table = scores.to_table(metric, threshold)
            is_official = (mode, protocol) == ("ratio", "fixed")
            columns["whdr" if is_official else f"{metric}_{protocol}"] = table[metric]
            if protocol != "fixed":
                fitted_thresholds[f"threshold_{mode}_{protocol}"] = threshold
            if (mode, protocol) == ("ratio", "oracle"):
                for subset in ("equal", "unequal"):
                    columns[f"{metric}_oracle_{subset}"] = table[f"whdr_{subset}"]
    table = pd.DataFrame(columns | dict(scores.images.items()))
    return table.mean().dropna().to_dict() | fitted_thresholds, table
