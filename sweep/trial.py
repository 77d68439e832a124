"""The input and the output of an objective: `Trial` and `Report`."""

import os
import tempfile
import uuid
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, SupportsFloat

from sweep.storage.object_store import ObjectStore
from sweep.timing import PhaseTimer

Checkpoint = bytes | str | os.PathLike[str]
"""The training state itself, or the path of the file or directory that contains it."""
_report_handlers: dict[int, Callable[[Report], None]] = {}
"""By process id, so that a forked child has none. It is not in `Trial`, which must be picklable."""


class TrialStopped(BaseException):
    """Raised by `Trial.report` to unwind the function of a trial that is paused or pruned.

    It is not an `Exception`, so `except Exception` does not catch it. Code that does catch it must
    re-raise it: the trial's process is terminated after 30 s.
    """


def set_report_handler(handler: Callable[[Report], None]) -> None:
    """Make `Trial.report` call `handler` in this process."""
    _report_handlers[os.getpid()] = handler


def create_attempt_path() -> Path:
    """Return an unused path for `Trial.attempt_directory`, without creating the directory."""
    return Path(tempfile.gettempdir(), f"sweep-attempt-{uuid.uuid4().hex}")


@dataclass(frozen=True)
class Report:
    """The metrics of a trial at one step, with an optional checkpoint and files.

    An objective may yield any number of reports, and may return a final one. A yielded report
    lets the search pause or prune the trial; a returned report never does. A number or a dict of
    metrics is shorthand for a report that has only `metrics`.

    Example:
        ```python
        yield sweep.Report({"loss": loss}, checkpoint=pickle.dumps(model))
        ```

    Attributes:
        metrics: The value of each metric, by name. A trial's result is the latest value of each.
            Infinity is recorded as NaN. The trial fails as diverged if its first objective is NaN
            in any report, or if another objective or a constrained metric is NaN at the end.
        step: The x coordinate of the report in MLflow's charts. The default is the index of the
            report within the trial, starting at 1.
        checkpoint: The complete training state, including that of the optimiser and of random
            generators: bytes, or the path of a file or directory of any size, which is copied to
            the store before the function continues. It becomes `Trial.checkpoint` if the trial
            resumes after a pause or a crash. Only trials that report checkpoints are paused.
        artifacts: The contents of files to add to the MLflow run, by relative path. A later
            report replaces a file that has the same path.
        images: The contents of PNG or JPEG files for MLflow's image charts and the HTML report,
            by key. Keys with a common directory, such as `cat/input` and `cat/output`, share a
            card in MLflow.
        keep: The contents of files for later stages, by relative path. They are saved in the
            object store and are not copied to MLflow.
        distributions: Samples of a value, by name, such as the error on each test image. The
            percentiles of the finite values are stored, and charted across the trials.
        is_draining: Whether further reports are already queued, so that the work may have ended.
            The decision to pause or prune the trial then waits for the last queued report.
            Command stages set it; a function does not need to.
    """

    metrics: Mapping[str, float]
    step: int | None = None
    checkpoint: Checkpoint | None = None
    artifacts: Mapping[str, bytes] = field(default_factory=dict)
    images: Mapping[str, bytes] = field(default_factory=dict)
    keep: Mapping[str, bytes] = field(default_factory=dict)
    distributions: Mapping[str, Sequence[float]] = field(default_factory=dict)
    is_draining: bool = False


@dataclass(frozen=True)
class Trial:
    """The settings, checkpoint and resources of one attempt at a trial.

    A function receives a `Trial` if its first parameter is named `trial` or is annotated with this
    class. It is called again, with the latest checkpoint, whenever the trial resumes after a pause
    or a crash, and must then continue exactly as an uninterrupted run would.

    Example:
        ```python
        def fit(trial):
            rate = trial.settings["rate"]
            model = pickle.loads(trial.checkpoint) if trial.checkpoint else Model(rate)
            for _ in range(trial.reports, trial.settings["epochs"]):
                loss = model.train_one_epoch()
                yield sweep.Report({"loss": loss}, checkpoint=pickle.dumps(model))
        ```

    Attributes:
        number: The index of the trial in its search, starting at 0.
        settings: All the settings of the trial, nested as in the search space, with a sampled
            value in place of each distribution.
        checkpoint: The latest intact `Report.checkpoint` of the trial, or None if the attempt
            starts from scratch. A file or directory is restored under its own name to a temporary
            location, and given as a `Path`.
        reports: The number of reports up to and including the one with `checkpoint`, or 0 if
            there is no checkpoint.
        cpus: The number of CPU cores reserved for the trial.
        device: `"cuda"` if all or part of a GPU is reserved and torch can use it, and otherwise
            `"cpu"`.
        store: The object store of the sweep. Used by the built-in stages.
        gpus: The number of GPUs reserved for the trial. It is a fraction if trials share a GPU.
        prefix: The key prefix of the trial's files in `store`. Used by the built-in stages.
        timer: Attributes blocks of the trial's time to the phases of the device usage summary.
            Used by the built-in stages.
        attempt_directory: The parent of `directory` and of a restored checkpoint. It is created on
            demand, and deleted when the attempt ends.
    """

    number: int
    settings: dict[str, Any]
    checkpoint: bytes | Path | None
    reports: int
    cpus: int
    device: str
    store: ObjectStore
    gpus: float = 0
    prefix: str = ""
    timer: PhaseTimer = field(default_factory=PhaseTimer, repr=False, compare=False)
    attempt_directory: Path = field(default_factory=create_attempt_path, repr=False, compare=False)

    @property
    def directory(self) -> Path:
        """A directory for this attempt alone, in which to write checkpoints. It starts empty, and
        is deleted when the attempt ends."""
        self.attempt_directory.mkdir(mode=0o700, exist_ok=True)
        directory = self.attempt_directory / "files"
        directory.mkdir(exist_ok=True)
        return directory

    def report(
        self,
        metrics: Mapping[str, float] | SupportsFloat,
        checkpoint: Checkpoint | None = None,
        **fields: Any,
    ) -> None:
        """Make an intermediate report from any depth of the call stack, as `yield` would.

        It returns once the report is stored, so the checkpoint's files may then be overwritten.

        Args:
            metrics: The value of each metric by name, or the value of the first objective.
            checkpoint: See `Report.checkpoint`.
            **fields: Other attributes of a `Report`, such as `step` or `images`.

        Raises:
            TrialStopped: The trial is paused or pruned.
            RuntimeError: The caller is not in the trial's own process.
        """
        if (handler := _report_handlers.get(os.getpid())) is None:
            raise RuntimeError(
                "trial.report must be called in the process that runs the trial's function. To "
                "train in several processes, use a `command` stage."
            )
        handler(Report(metrics, checkpoint=checkpoint, **fields))  # type: ignore[arg-type]


Objective = Callable[[Trial], Any]
"""Runs a trial. It may yield intermediate reports, and may return a final one."""
GpuProbe = Callable[[], str | None]
"""Runs on a worker. Returns the reason that torch cannot use the GPU, or None if it can."""
