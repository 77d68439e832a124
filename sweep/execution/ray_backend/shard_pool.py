"""Ray actors that generate shards. They reserve no CPU, so they cannot deadlock with trials."""

import time
from collections import deque
from collections.abc import Callable, Iterable
from typing import Any

import ray

from sweep import environment
from sweep.errors import SweepFailed, format_error
from sweep.execution.messages import ShardResult
from sweep.execution.ray_backend.cluster import NODE_ID_LABEL, Cluster, submit_call
from sweep.execution.resources import Resources
from sweep.storage.object_store import ObjectStore
from sweep.storage.shards import ShardRequest

MAX_ACTORS = 64
IDLE_TIMEOUT_S = 30
"""An idle actor is killed after this long, because it stops the autoscaler removing its node."""


@ray.remote(num_cpus=0, max_restarts=-1, max_task_retries=5, scheduling_strategy="SPREAD")
class ShardActor:
    def generate(self, request: ShardRequest, store: ObjectStore) -> ShardResult:
        environment.configure_libraries()
        try:
            request.load(store)
        except SweepFailed:
            raise
        except Exception as error:
            return ShardResult(request.key, format_error(error))
        return ShardResult(request.key)


class ShardPool:
    """Starts actors on demand, up to one for each core of the cluster, on nodes that have cores."""

    def __init__(
        self, store: ObjectStore, cluster: Cluster, on_result: Callable[[ShardResult], None]
    ) -> None:
        self._store, self._cluster, self._on_result = store, cluster, on_result
        self._queue: deque[ShardRequest] = deque()
        self._running_calls: dict[ray.ObjectRef, tuple[str, Any]] = {}
        """The shard key and the actor of each call."""
        self._idle_actors: deque[tuple[float, Any]] = deque()
        """The time at which each actor became idle, and the actor, the earliest first."""
        self._core_requests: list[ray.ObjectRef] = []
        """Trivial tasks that each need a core, so that the autoscaler adds nodes."""

    @property
    def pending_count(self) -> int:
        return len(self._queue) + len(self._running_calls)

    def submit(self, requests: Iterable[ShardRequest]) -> None:
        """Queue the shards that are not in the store, and report the rest as done."""
        for request in requests:
            if self._store.exists(request.key):
                self._on_result(ShardResult(request.key))
            else:
                self._queue.append(request)

    def poll(self, timeout_s: float = 0) -> None:
        """Wait up to `timeout_s` for one result, and then start queued requests."""
        if self._running_calls:
            finished, _ = ray.wait(list(self._running_calls), timeout=timeout_s)
            for reference in finished:
                self._collect_result(reference)
        elif self._core_requests:
            time.sleep(timeout_s)
        if self._queue:
            self._start_requests()
        while self._idle_actors and time.monotonic() - self._idle_actors[0][0] > IDLE_TIMEOUT_S:
            ray.kill(self._idle_actors.popleft()[1])

    def _start_requests(self) -> None:
        core_count = self._cluster.count_cores()
        if core_count:
            self._cancel_core_requests()
        elif not self._core_requests:
            self._request_cores()
        while self._queue and len(self._running_calls) < min(MAX_ACTORS, core_count):
            actor = self._idle_actors.pop()[1] if self._idle_actors else self._create_actor()
            request = self._queue.popleft()
            self._running_calls[actor.generate.remote(request, self._store)] = request.key, actor

    def _create_actor(self) -> Any:
        node_ids = ",".join(self._cluster.list_coreless_node_ids())
        label_selector = {NODE_ID_LABEL: f"!in({node_ids})"} if node_ids else None
        return ShardActor.options(label_selector=label_selector).remote()  # type: ignore[attr-defined]

    def _request_cores(self) -> None:
        """Ask the autoscaler for one core per queued shard. The actors create no demand."""
        one_core = Resources(1, 0)
        potential_count = one_core.count_slots(*self._cluster.list_potential_nodes(one_core))
        request_count = max(1, min(len(self._queue), potential_count, MAX_ACTORS))
        self._core_requests = [submit_call(bool, num_cpus=1) for _ in range(request_count)]

    def _cancel_core_requests(self) -> None:
        while self._core_requests:
            ray.cancel(self._core_requests.pop())

    def _collect_result(self, reference: ray.ObjectRef) -> None:
        key, actor = self._running_calls.pop(reference)
        self._idle_actors.append((time.monotonic(), actor))
        try:
            self._on_result(ray.get(reference))
        except ray.exceptions.RayTaskError as error:
            raise SweepFailed(format_error(error.cause)) from None
        except ray.exceptions.RayError as error:
            self._on_result(ShardResult(key, f"the actor died repeatedly ({format_error(error)})"))

    def close(self) -> None:
        self._cancel_core_requests()
        for _, actor in [*self._idle_actors, *self._running_calls.values()]:
            ray.kill(actor)
        self._idle_actors, self._running_calls = deque(), {}
