import numpy as np
import pytest

from ipd.evaluation.dense_metrics import compute_albedo_error


def test_albedo_error_is_invariant_only_to_a_global_scale():
    true = np.random.default_rng(0).uniform(0.1, 1, (40, 40, 3))
    assert compute_albedo_error(3 * true, true) == pytest.approx(0, abs=1e-12)
    top_half = true * (np.arange(40) < 20)[:, None, None]
    expected = (true[20:] ** 2).sum() / (true**2).sum()
    assert compute_albedo_error(top_half, true) == pytest.approx(expected)
