"""Measurement of device time by phase: a timer on each worker, and a meter on the driver."""

import contextlib
import time
from collections.abc import Callable, Iterator, Mapping

from sweep.results.device_usage import Phase, PhaseSeconds


class PhaseTimer:
    """Attributes a worker's time to the innermost `measure` block."""

    def __init__(self, clock: Callable[[], float] = time.perf_counter) -> None:
        self._clock, self._switch_time = clock, clock()
        self._phase: Phase | None = None
        self._seconds: PhaseSeconds = {}

    def _switch_phase(self, phase: Phase | None) -> None:
        now = self._clock()
        if self._phase is not None:
            self._seconds[self._phase] = self._seconds.get(self._phase, 0) + now - self._switch_time
        self._phase, self._switch_time = phase, now

    @contextlib.contextmanager
    def measure(self, phase: Phase) -> Iterator[None]:
        """Attribute the time of the `with` block to `phase`, excluding nested blocks."""
        outer_phase = self._phase
        self._switch_phase(phase)
        try:
            yield
        finally:
            self._switch_phase(outer_phase)

    def collect_seconds(self) -> PhaseSeconds:
        """Return the time that was measured since the last call."""
        seconds, self._seconds = self._seconds, {}
        return seconds


class UsageMeter:
    """Accumulates the device time of one search, or of the tasks between searches.

    Reserved time that no worker accounts for is `other`: starting a process, waiting for the
    driver, writing to the store, and work that was lost with a worker.
    """

    def __init__(
        self,
        seconds: PhaseSeconds,
        devices_per_slot: float,
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        """`seconds` is updated in place. `devices_per_slot` is a worker's GPUs, or its cores."""
        self._seconds, self._devices_per_slot, self._clock = seconds, devices_per_slot, clock
        self._update_time = clock()
        self._reserved_slots = self._blocked_slots = 0
        self._unattributed_s = seconds.get("other", 0.0)

    def set_slots(self, reserved: int, blocked: int = 0) -> None:
        """Set the number of slots that have a worker, and the number that wait for shards."""
        now = self._clock()
        elapsed_s, self._update_time = now - self._update_time, now
        self._add_seconds("other", elapsed_s * self._reserved_slots)
        self._add_seconds("shards", elapsed_s * self._blocked_slots)
        self._reserved_slots, self._blocked_slots = reserved, blocked

    def attribute(self, worker_seconds: Mapping[Phase, float]) -> None:
        """Move reserved time from `other` to the phases that a worker measured."""
        self.set_slots(self._reserved_slots, self._blocked_slots)
        for phase, seconds in worker_seconds.items():
            self._add_seconds(phase, seconds)
            self._add_seconds("other", -seconds)

    def _add_seconds(self, phase: Phase, slot_seconds: float) -> None:
        device_seconds = slot_seconds * self._devices_per_slot
        if phase == "other":
            self._unattributed_s += device_seconds
            self._seconds["other"] = max(0, self._unattributed_s)
        else:
            self._seconds[phase] = self._seconds.get(phase, 0) + device_seconds
