"""Ray actors that run a sweep's tasks, keeping their imports and GPU context between them."""

import functools
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import cloudpickle
import ray

from sweep.errors import SweepFailed, format_error
from sweep.execution.gpus import hide_gpus
from sweep.execution.ray_backend.cluster import run_pickled_call
from sweep.execution.resources import Resources
from sweep.execution.tasks import Task, run_timed
from sweep.timing import UsageMeter

POLL_INTERVAL_S = 0.5
MAX_TASK_RETRIES = 5


@ray.remote(max_restarts=-1, max_task_retries=MAX_TASK_RETRIES)
class TaskActor:
    def __init__(self) -> None:
        if not ray.get_gpu_ids():
            hide_gpus()

    def run(self, pickled_call: bytes) -> Any:
        return run_pickled_call(pickled_call)


class WorkerPool:
    """A fixed number of actors.

    An actor receives tasks only after it has started, so an actor that a busy cluster cannot
    schedule delays no task.
    """

    def __init__(self, resources: Resources, size: int, meter: UsageMeter) -> None:
        self.resources, self._meter = resources, meter
        actor_class = TaskActor.options(num_cpus=resources.cpus, num_gpus=resources.gpus)  # type: ignore[attr-defined]
        self._actors = [actor_class.remote() for _ in range(size)]
        # A trivial call signals that an actor has started.
        self._starting_actors = {
            actor.run.remote(cloudpickle.dumps(bool)): actor for actor in self._actors
        }
        self._idle_actors: list[Any] = []

    def run_tasks(
        self, tasks: Sequence[Task], on_tick: Callable[[], None]
    ) -> Iterator[tuple[Task, bytes]]:
        """Yield each task with its result as it finishes, and call `on_tick` while waiting.

        Raises:
            SweepFailed: A task's worker died repeatedly. A task's own error is raised unchanged.
        """
        queue = deque(tasks)
        running: dict[ray.ObjectRef, tuple[Task, Any]] = {}
        while queue or running:
            while queue and self._idle_actors:
                task, actor = queue.popleft(), self._idle_actors.pop()
                call = cloudpickle.dumps(functools.partial(run_timed, task))
                running[actor.run.remote(call)] = task, actor
            on_tick()
            finished, _ = ray.wait([*running, *self._starting_actors], timeout=POLL_INTERVAL_S)
            for reference in finished:
                if reference in self._starting_actors:
                    self._idle_actors.append(self._starting_actors.pop(reference))
                    self._meter.set_slots(len(self._actors) - len(self._starting_actors))
                    continue
                task, actor = running.pop(reference)
                self._idle_actors.append(actor)
                result, seconds = _get_result(reference)
                self._meter.attribute({"scoring": seconds})
                yield task, result

    def close(self) -> None:
        """Kill the actors, which frees their cores and their GPUs' memory."""
        self._meter.set_slots(0)
        for actor in self._actors:
            ray.kill(actor)


def _get_result(reference: ray.ObjectRef) -> tuple[bytes, float]:
    try:
        return ray.get(reference)
    except ray.exceptions.RayTaskError as error:
        raise error.cause from None
    except ray.exceptions.RayError as error:
        raise SweepFailed(f"a scoring worker died repeatedly ({format_error(error)})") from None
