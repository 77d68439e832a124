"""The main process of a Slurm job. It starts Ray, runs the driver, and decides whether to requeue.

Each run resumes from the study, as after any other interruption. The driver is a subprocess, so
that the job is requeued even if the driver hangs.
"""

import contextlib
import logging
import os
import signal
import subprocess
from types import FrameType

from sweep.errors import SweepFailed
from sweep.slurm.allocation import start_cluster
from sweep.slurm.client import get_fields, run_slurm_command
from sweep.slurm.submission import SWEEP_COMMAND, Submission
from sweep.storage.sqlite import prepare_shared_databases

logger = logging.getLogger(__name__)

DRIVER_EXIT_TIMEOUT_S = 15
"""By default, Slurm sends SIGKILL 30 s after SIGTERM."""
MAX_STALLED_RUNS = 3
_INTERRUPT_SIGNALS = (signal.SIGUSR1, signal.SIGTERM)
"""The warning of the time limit, and the end of the job for any reason."""


class _JobInterrupted(BaseException):
    """The first of `_INTERRUPT_SIGNALS` has arrived."""

    def __init__(self, signal_number: int) -> None:
        self.is_time_warning = signal_number == signal.SIGUSR1


def _raise_interrupt(signal_number: int, _frame: FrameType | None) -> None:
    for number in _INTERRUPT_SIGNALS:
        signal.signal(number, signal.SIG_IGN)
    raise _JobInterrupted(signal_number)


def _run_driver(sweep_name: str) -> int:
    driver = subprocess.Popen([*SWEEP_COMMAND, "slurm", "driver", sweep_name])
    try:
        exit_status = driver.wait()
    except _JobInterrupted as interrupt:
        if interrupt.is_time_warning:  # Slurm's SIGTERM goes to the driver as well.
            driver.terminate()
        with contextlib.suppress(subprocess.TimeoutExpired):
            driver.wait(DRIVER_EXIT_TIMEOUT_S)
        driver.kill()
        raise
    if exit_status < 0:
        raise SweepFailed(
            f"the driver was killed by {signal.Signals(-exit_status).name}. If it ran out of "
            "memory, raise --mem. Submit the sweep again to resume it."
        )
    return exit_status


def _measure_progress(sweep_name: str) -> int:
    """Return the number of the sweep's stored reports plus the number of its ended trials."""
    from sweep.study.reader import StoredSweep
    from sweep.study.storage import StudyStorage

    storage = StudyStorage()
    if storage.load_header(sweep_name) is None:
        return 0
    searches = StoredSweep.open(sweep_name, storage).searches.values()
    records = (record for search in searches for record in search.records)
    return sum(len(record.reports) + record.has_ended for record in records)


def record_time_limit(submission: Submission, progress: int) -> None:
    """Update `submission` after a run that ended at its time limit with `progress`.

    Raises:
        SweepFailed: `MAX_STALLED_RUNS` consecutive runs have made no progress.
    """
    is_stalled = progress <= submission.max_progress
    submission.stalled_run_count = submission.stalled_run_count + 1 if is_stalled else 0
    submission.max_progress = max(progress, submission.max_progress)
    if submission.stalled_run_count >= MAX_STALLED_RUNS:
        raise SweepFailed(
            f"{MAX_STALLED_RUNS} runs in a row reached the time limit without progress, so the job "
            "is not requeued. Raise --time, or make the trials save checkpoints."
        )
    submission.save()


def _requeue_if_resumable(
    submission: Submission, job_id: str, restart_count: int, is_time_warning: bool
) -> None:
    """Requeue the job after a time limit or a preemption, but not after a cancellation."""
    if not Submission.get_path(submission.name).exists():
        return
    job = get_fields("job", job_id)
    if int(job["Restarts"]) > restart_count:
        logger.info("Slurm has requeued job %s, which will resume the sweep.", job_id)
        return
    if job["Reason"] == "TimeLimit" or (is_time_warning and job["JobState"] == "RUNNING"):
        record_time_limit(submission, _measure_progress(submission.name))
        cause = "reached its time limit"
    elif job.get("PreemptTime", "None") != "None":
        cause = "was preempted"
    else:
        return
    logger.info("Job %s %s. Requeuing it to resume the sweep.", job_id, cause)
    run_slurm_command("scontrol", "requeue", job_id)


def run_job(sweep_name: str) -> int:
    """Run the submitted sweep in the current allocation, and return the job's exit status."""
    submission = Submission.load(sweep_name)
    job_id = os.environ["SLURM_JOB_ID"]
    restart_count = int(os.environ.get("SLURM_RESTART_COUNT", 0))
    logger.info(
        "Slurm job %s, run %d, on %s", job_id, restart_count + 1, os.environ["SLURM_JOB_NODELIST"]
    )
    try:
        for number in _INTERRUPT_SIGNALS:
            signal.signal(number, _raise_interrupt)
        prepare_shared_databases()
        with start_cluster(sweep_name, job_id):
            exit_status = _run_driver(sweep_name)
            if exit_status == 0:
                Submission.get_path(sweep_name).unlink(missing_ok=True)
    except _JobInterrupted as interrupt:
        _requeue_if_resumable(submission, job_id, restart_count, interrupt.is_time_warning)
        return 130
    return exit_status
