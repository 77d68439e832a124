"""The link between a trial runner and a Ray cluster: slot counts, shards and device usage."""

import math
import time
from collections.abc import Callable

from sweep.execution.messages import TrialAssignment, WorkerMessage
from sweep.execution.ray_backend.cluster import Cluster
from sweep.execution.ray_backend.shard_pool import ShardPool
from sweep.execution.resources import Resources
from sweep.execution.runner import TrialRunner
from sweep.storage.shards import Heartbeat
from sweep.timing import UsageMeter

REFRESH_INTERVAL_S = 2
"""The interval at which the slots are counted and the search's elapsed time is stored."""
STALL_THRESHOLD_S = 10
"""A longer gap between polls, as during an outage, does not count toward `trial_minutes`."""


class Dispatcher:
    """Supplies Tune with the runner's trials, once their shards exist and a slot is free."""

    def __init__(
        self,
        runner: TrialRunner,
        cluster: Cluster,
        resources: Resources,
        heartbeat: Heartbeat,
        meter: UsageMeter,
        on_tick: Callable[[str, int], None],
        get_stop_requests: Callable[[], dict[int, str]],
    ) -> None:
        """At each poll, call `on_tick` with the wait reason, or "", and the pending shard count.

        `get_stop_requests` returns the reason for each trial that a user has asked to stop.
        """
        self.runner, self.resources = runner, resources
        self.slot_count = 1
        """The maximum number of concurrent trials, counting nodes that the autoscaler can add."""
        self._cluster, self._heartbeat = cluster, heartbeat
        self._meter, self._on_tick = meter, on_tick
        self.get_stop_requests = get_stop_requests
        self._shard_pool = ShardPool(runner.store, cluster, runner.shard_tracker.set_result)
        self._live_slot_count = 1
        self._refresh_time = -math.inf
        self._poll_time = time.monotonic()

    def poll(self, timeout_s: float = 0) -> None:
        """Advance shard generation, waiting up to `timeout_s` for a shard, and show progress."""
        self._stop_trials_without_worker()
        self._submit_shard_requests()
        self._shard_pool.poll(timeout_s)
        self._update_meter()
        if time.monotonic() - self._refresh_time > REFRESH_INTERVAL_S:
            self._refresh_time = time.monotonic()
            self._update_slot_counts()
            self.runner.save_elapsed_seconds()
        now = time.monotonic()
        gap_s, self._poll_time = now - self._poll_time, now
        if gap_s > STALL_THRESHOLD_S:
            self.runner.extend_timeouts(gap_s)
        if not self._live_slot_count:
            self._on_tick(f"waiting for the autoscaler to add a node with {self.resources}", 0)
        elif self._shard_pool.pending_count:
            self._on_tick("generating shards", self._shard_pool.pending_count)
        else:
            self._on_tick("", 0)

    def _stop_trials_without_worker(self) -> None:
        """Stop the requested trials that are paused or queued. Tune's callback stops the rest."""
        for number, reason in self.get_stop_requests().items():
            if not self.runner.has_worker(number):
                self.runner.stop_trial(number, reason)

    def _submit_shard_requests(self) -> None:
        if requests := self.runner.shard_tracker.pop_requests():
            self._heartbeat.add_keys(request.key for request in requests)
            self._shard_pool.submit(requests)

    def _update_slot_counts(self) -> None:
        self._live_slot_count = self.resources.count_slots(*self._cluster.list_nodes())
        potential_nodes = self._cluster.list_potential_nodes(self.resources)
        potential_count = self.resources.count_slots(*potential_nodes)
        self.slot_count = self.runner.search.config.concurrency or max(1, potential_count)

    def assign_next_trial(self) -> TrialAssignment | None:
        runner = self.runner
        # A GPU's next trial is sampled, and its shards generated, while the current one trains. On
        # a CPU, the surrogate gains more from the latest result than the idle core costs.
        can_prefetch = self.resources.gpus > 0 or runner.trial_queue.surrogate is None
        should_prefetch = can_prefetch and runner.count_started_trials() >= self.slot_count
        runner.enqueue_trials(self.slot_count + int(should_prefetch))
        self._submit_shard_requests()
        assignment = runner.assign_next_trial(self.slot_count)
        self._update_meter()
        return assignment

    def on_message(self, number: int, message: WorkerMessage) -> bool:
        """Pass a worker's message to the runner, and return whether the worker should continue."""
        self._meter.attribute(message.phase_seconds)
        should_continue = self.runner.on_message(number, message)
        self._update_meter()
        return should_continue

    def _update_meter(self) -> None:
        slot_count = min(self.slot_count, self._live_slot_count)
        reserved_count = min(slot_count, len(self.runner.active_trials))
        blocked_count = min(slot_count - reserved_count, self.runner.count_waiting_for_shards())
        self._meter.set_slots(reserved_count, blocked_count)

    def close(self) -> None:
        self._shard_pool.close()
        self.runner.close()
