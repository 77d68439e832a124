"""The attribution of device time to phases."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from sweep.results.device_usage import DeviceUsage
from sweep.timing import PhaseTimer, UsageMeter


class FakeClock:
    seconds = 0.0

    def __call__(self):
        return self.seconds


def test_time_counts_for_the_innermost_phase_only():
    timer = PhaseTimer(clock := FakeClock())
    clock.seconds += 100
    with timer.measure("other"):
        clock.seconds += 1
        with pytest.raises(ValueError), timer.measure("compiling"):
            clock.seconds += 20
            raise ValueError
        clock.seconds += 2
    assert timer.collect_seconds() == {"other": 3, "compiling": 20}
    assert timer.collect_seconds() == {}


def test_two_trials_on_one_gpu_add_up_to_its_wall_time_across_a_resume():
    seconds, clock = {}, FakeClock()
    for _ in range(2):
        meter = UsageMeter(seconds, 0.5, clock)
        meter.set_slots(0, blocked=2)
        clock.seconds += 10
        meter.set_slots(2)
        clock.seconds += 90
        meter.attribute({"training": 70, "compiling": 10})
        meter.attribute({"training": 50, "scoring": 20, "other": 5})
        meter.set_slots(0)
        clock.seconds += 1000
    assert seconds == {"shards": 20, "training": 120, "compiling": 10, "scoring": 20, "other": 30}
    usage = DeviceUsage.from_header({"CPU": {"fit": {"training": 9}}, "GPU": {"train": seconds}})
    assert usage.format_summary() == (
        "GPU time: 3 min (60% training, 5% compiling, 10% waiting for shards, 10% scoring, "
        "15% other)."
    )


@given(st.lists(st.tuples(st.integers(0, 8), st.integers(0, 8), st.floats(0, 1)), max_size=20))
def test_phases_add_up_to_the_reserved_and_blocked_time(intervals):
    meter = UsageMeter(seconds := {}, 2, clock := FakeClock())
    for reserved, blocked, busy_fraction in intervals:
        meter.set_slots(reserved, blocked)
        clock.seconds += 3
        meter.attribute({"training": 3 * reserved * busy_fraction})
    expected = sum(2 * 3 * (reserved + blocked) for reserved, blocked, _ in intervals)
    assert sum(seconds.values()) == pytest.approx(expected)


def test_sweep_without_recorded_time_has_no_usage():
    assert DeviceUsage.from_header({}) is None
    assert DeviceUsage.from_header({"GPU": {"train": {"other": 0}}}) is None
