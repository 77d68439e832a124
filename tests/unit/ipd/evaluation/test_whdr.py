import json

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from ipd.evaluation.whdr import (
    PointPairs,
    compute_point_pairs,
    compute_whdr,
    find_optimal_threshold,
    read_judgements,
)


def test_judgements_are_filtered_and_weighted_as_in_the_official_protocol(tmp_path):
    points = [
        {"id": i, "x": x, "y": 1.0, "opaque": i != 3} for i, x in enumerate([0.0, 0.4, 1.0, 0.0])
    ]
    rows = [
        (0, 1, "E", 1),
        (0, 2, "2", 3),
        (0, 2, "X", 9),
        (0, 2, None, 9),
        (0, 2, "E", None),
        (0, 2, "E", -1),
        (3, 2, "E", 9),
    ]
    keys = ("point1", "point2", "darker", "darker_score")
    comparisons = [dict(zip(keys, row, strict=True)) for row in rows]
    path = tmp_path / "a.json"
    path.write_text(json.dumps({"intrinsic_points": points, "intrinsic_comparisons": comparisons}))
    judgements = read_judgements(path)
    albedo = np.array([[0.5, 0.54, 0.9]])[..., None].repeat(3, 2)
    ratio_pairs = compute_point_pairs(albedo, judgements, "ratio")
    assert compute_whdr(ratio_pairs, 0.1) == 0.75
    assert compute_whdr(ratio_pairs, 0.05) == 1
    difference_pairs = compute_point_pairs(albedo, judgements, "difference")
    assert difference_pairs.contrast[1] == pytest.approx(0.7354 - 0.9547, abs=1e-3)


@given(st.integers(0, 10**6))
def test_optimal_threshold_matches_an_exhaustive_search(seed):
    rng = np.random.default_rng(seed)
    pairs_by_image = [
        PointPairs(rng.normal(size=count).round(1), rng.integers(-1, 2, count), rng.random(count))
        for count in (7, 0, 30)
    ]

    def compute_mean_whdr(threshold):
        return np.nanmean([compute_whdr(pairs, threshold) for pairs in pairs_by_image])

    expected = min(map(compute_mean_whdr, np.arange(0.05, 5, 0.1)))
    assert compute_mean_whdr(find_optimal_threshold(pairs_by_image)) == pytest.approx(expected)
