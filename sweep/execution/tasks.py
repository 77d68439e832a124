"""Tasks: resumable units of work outside a search, such as final scoring."""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass


@dataclass(frozen=True)
class Task:
    key: str
    """Identifies the result within a sweep. A task whose result is stored does not run again."""
    run: Callable[[], bytes]
    """Must be picklable, because it is sent to a worker."""
    item_count: int = 1
    """The number of items that the task adds to the progress count."""


RunTasks = Callable[[str, Sequence[Task]], list[bytes]]
"""Takes a title for the progress line, and returns the tasks' results in order."""


def run_tasks_locally(title: str, tasks: Sequence[Task]) -> list[bytes]:
    """Run `tasks` in this process, for a command that has no cluster."""
    return [task.run() for task in tasks]


def run_timed(task: Task) -> tuple[bytes, float]:
    """Return the result of `task`, and its duration in seconds."""
    start_time = time.perf_counter()
    return task.run(), time.perf_counter() - start_time
