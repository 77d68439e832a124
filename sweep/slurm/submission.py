"""The login node's side of a Slurm job: submitting it, finding it and cancelling it.

The files of the sweep NAME are in `$SWEEP_HOME/slurm/NAME`. A job is recognised by the path of its
script there, so no job id is stored.
"""

import contextlib
import json
import shlex
import shutil
import sys
import time
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, Self

from ipd.errors import InputError
from ipd.files import write_atomically
from sweep import environment
from sweep.errors import SweepFailed
from sweep.slurm.client import SlurmCommandError, SlurmJob, list_user_jobs, run_slurm_command

SCRIPT_NAME, SUBMISSION_NAME, LOG_NAME = "job.sh", "submission.json", "job.log"
TIME_LIMIT_WARNING_S = 60
"""Slurm signals the job at least this long before its time limit."""
CANCEL_TIMEOUT_S, CANCEL_POLL_INTERVAL_S = 120, 1
SWEEP_COMMAND = (sys.executable, "-P", "-m", "sweep.cli")
"""With -P, a sweep.py in the working directory cannot shadow this package."""


def _get_jobs_directory() -> Path:
    return environment.get_sweep_home() / "slurm"


def get_job_directory(sweep_name: str) -> Path:
    """Return the directory of the sweep's job script, submission and log."""
    return _get_jobs_directory() / sweep_name


@dataclass
class Submission:
    """What every run of a job reads. Later edits of the spec file do not affect it."""

    name: str
    source: str
    spec: dict[str, Any]
    """The spec's explicit settings, including any secrets."""
    identity: dict[str, Any]
    """The `SweepIdentity` at submission, with its secrets masked."""
    accept_code_change: bool
    max_progress: int = 0
    """The highest number of stored reports and ended trials at any time limit so far."""
    stalled_run_count: int = 0
    """The number of consecutive runs that reached the time limit without raising that number."""

    @staticmethod
    def get_path(sweep_name: str) -> Path:
        """Return the path of the file, which exists until the sweep finishes or is stopped."""
        return get_job_directory(sweep_name) / SUBMISSION_NAME

    @classmethod
    def load(cls, sweep_name: str) -> Self:
        """Read the submission of `sweep_name`.

        Raises:
            InputError: There is none.
        """
        path = cls.get_path(sweep_name)
        try:
            return cls(**json.loads(path.read_text()))
        except FileNotFoundError:
            raise InputError(
                f"{path} does not exist. Either the sweep was stopped, or this node does not share "
                "SWEEP_HOME with the login node."
            ) from None

    def save(self) -> None:
        write_atomically(self.get_path(self.name), json.dumps(asdict(self)).encode())


def parse_sbatch_options(text: str) -> list[str]:
    """Split the value of --slurm into arguments.

    Raises:
        InputError: `text` is not a list of options, or it requests a job array.
    """
    try:
        options = shlex.split(text)
    except ValueError as error:
        raise InputError(f"--slurm: cannot parse {text!r}: {str(error).lower()}") from None
    if options and not options[0].startswith("-"):
        raise InputError(f"--slurm: expected sbatch options such as '--nodes=2', got {text!r}")
    if any(option.startswith(("--array", "-a")) for option in options):
        raise InputError("--slurm: a sweep is one job, not an array. Use --nodes instead.")
    return options


def list_submitted_sweeps() -> list[str]:
    """Return the names of the user's submitted sweeps that have not finished or been stopped."""
    return sorted(path.parent.name for path in _get_jobs_directory().glob(f"*/{SUBMISSION_NAME}"))


def list_sweep_jobs() -> dict[str, SlurmJob]:
    """Return the user's jobs by sweep name. Slurm is queried only if one was submitted."""
    directory = _get_jobs_directory()
    if not (directory.exists() and shutil.which("squeue")):
        return {}
    return {
        job.script_path.parent.name: job
        for job in list_user_jobs()
        if job.script_path.parent.parent == directory
    }


def find_sweep_job(sweep_name: str) -> SlurmJob | None:
    """Return the sweep's job if it has not ended."""
    return list_sweep_jobs().get(sweep_name) if get_job_directory(sweep_name).exists() else None


def submit_job(submission: Submission, sbatch_options: list[str]) -> str:
    """Submit the job, and return its id.

    Raises:
        InputError: Slurm rejects the job.
    """
    name, directory = submission.name, get_job_directory(submission.name)
    directory.mkdir(mode=0o700, parents=True, exist_ok=True)
    submission.save()
    command = shlex.join([*SWEEP_COMMAND, "slurm", "job", name])
    # Until Python has installed its handler, the time limit's warning would kill the job.
    (directory / SCRIPT_NAME).write_text(f"#!/bin/sh\ntrap '' USR1\nexec {command}\n")
    log_pattern = str(directory / LOG_NAME).replace("%", "%%")
    # Of two values of an option, sbatch uses the last.
    default_options = [f"--job-name={name}", f"--signal=B:USR1@{TIME_LIMIT_WARNING_S}", "--requeue"]
    required_options = [
        *(f"--output={log_pattern}", f"--error={log_pattern}", "--open-mode=append"),
        *(f"--chdir={Path.cwd()}", "--export=ALL", "--parsable"),
    ]
    arguments = [*default_options, *sbatch_options, *required_options, str(directory / SCRIPT_NAME)]
    try:
        job_id = run_slurm_command("sbatch", *arguments).strip().partition(";")[0]
        if not job_id.isdecimal():  # as with --test-only
            raise SlurmCommandError("sbatch submitted no job with these options")
    except SlurmCommandError as error:
        Submission.get_path(name).unlink()
        raise InputError(f"--slurm: {error}") from None
    return job_id


def cancel_job(sweep_name: str) -> str | None:
    """Cancel the sweep's job, and wait until it has ended.

    Returns:
        A message for the user, or None if the sweep has no job.

    Raises:
        SweepFailed: The job did not end within `CANCEL_TIMEOUT_S`.
    """
    if (cancelled_job := find_sweep_job(sweep_name)) is None:
        return None
    Submission.get_path(sweep_name).unlink(missing_ok=True)  # The job then cannot requeue itself.
    deadline = time.monotonic() + CANCEL_TIMEOUT_S
    while job := find_sweep_job(sweep_name):
        if time.monotonic() > deadline:
            raise SweepFailed(f"{CANCEL_TIMEOUT_S} s after it was cancelled, Slurm {job}")
        with contextlib.suppress(SlurmCommandError):  # The job may have just ended.
            run_slurm_command("scancel", job.id)
        time.sleep(CANCEL_POLL_INTERVAL_S)
    return (
        f"The sweep {sweep_name} has stopped, and its Slurm job {cancelled_job.id} is cancelled. "
        "Run its original command to resume it."
    )


def delete_job_files(sweep_name: str) -> None:
    """Delete the sweep's job script, submission and log, if it has any."""
    with contextlib.suppress(FileNotFoundError):
        shutil.rmtree(get_job_directory(sweep_name))
