import numpy as np

from ipd.evaluation.baselines import decompose_retinex
from ipd.evaluation.dense_metrics import compute_albedo_error


def test_retinex_separates_a_colour_edge_from_a_smooth_ramp():
    is_top_half = np.arange(60)[:, None, None] < 30
    albedo = np.where(is_top_half, [0.8, 0.3, 0.2], [0.1, 0.4, 0.7]).repeat(80, 1)
    photo = (albedo * np.linspace(0.3, 1, 80)[:, None]).astype("f4")
    assert compute_albedo_error(decompose_retinex(photo).albedo, albedo) < 1e-3
