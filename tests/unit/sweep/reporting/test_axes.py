"""The ticks of logarithmic axes."""

from hypothesis import given
from hypothesis import strategies as st

from sweep.reporting.axes import MAX_X_TICKS, MAX_Y_TICKS, choose_log_ticks


@given(st.floats(1e-100, 1e100), st.floats(3, 1e100), st.sampled_from([MAX_X_TICKS, MAX_Y_TICKS]))
def test_any_wide_range_has_a_few_increasing_ticks_within_it(low, ratio, max_tick_count):
    ticks = choose_log_ticks(low, low * ratio, max_tick_count)
    assert 2 <= len(ticks) <= max_tick_count
    assert ticks == sorted(set(ticks)) and low <= ticks[0] and ticks[-1] <= low * ratio
