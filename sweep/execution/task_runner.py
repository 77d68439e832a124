"""Execution of a sweep's tasks on a worker pool, with stored results and a progress display."""

from collections.abc import Callable, Sequence
from typing import Protocol

from sweep.execution.ray_backend.worker_pool import WorkerPool
from sweep.execution.resources import Resources
from sweep.execution.tasks import Task
from sweep.storage.object_store import ObjectStore
from sweep.timing import UsageMeter


class TaskProgress(Protocol):
    """Displays the progress of a batch of tasks."""

    def show_tasks(self, title: str, done_count: int, total_count: int) -> None: ...

    def clear(self) -> None: ...


class TaskRunner:
    """Starts its workers on demand, and reuses them until `release_workers` is called."""

    def __init__(
        self,
        store: ObjectStore,
        prefix: str,
        progress: TaskProgress,
        create_meter: Callable[[Resources], UsageMeter],
        on_tick: Callable[[], None],
    ) -> None:
        """Results are stored under `prefix`. `on_tick` is called often while tasks run."""
        self._store, self._prefix, self._progress = store, prefix, progress
        self._create_meter, self._on_tick = create_meter, on_tick
        self._pool: WorkerPool | None = None
        self._has_results = False

    def run_tasks(
        self, resources: Resources, worker_count: int, title: str, tasks: Sequence[Task]
    ) -> list[bytes]:
        """Return the results of `tasks`, in order. Workers start only if some are not stored."""
        self._has_results = True
        stored = {task.key: self._store.get(f"{self._prefix}/{task.key}") for task in tasks}
        results = {key: result for key, result in stored.items() if result is not None}
        pending = list({task.key: task for task in tasks if task.key not in results}.values())
        total_count = sum(task.item_count for task in tasks)

        def show_progress() -> None:
            self._on_tick()
            done_count = sum(task.item_count for task in tasks if task.key in results)
            self._progress.show_tasks(title, done_count, total_count)

        if pending:
            pool = self._get_pool(resources, worker_count)
            for task, result in pool.run_tasks(pending, show_progress):
                self._store.put(f"{self._prefix}/{task.key}", result)
                results[task.key] = result
            self._progress.clear()
        return [results[task.key] for task in tasks]

    def _get_pool(self, resources: Resources, worker_count: int) -> WorkerPool:
        if self._pool is None or self._pool.resources != resources:
            self.release_workers()
            self._pool = WorkerPool(resources, worker_count, self._create_meter(resources))
        return self._pool

    def release_workers(self) -> None:
        if self._pool is not None:
            self._pool.close()
            self._pool = None

    def delete_results(self) -> None:
        """Delete the stored results. Call after everything derived from them has been stored."""
        if self._has_results:
            self._store.delete_prefix(self._prefix)
            self._has_results = False
