"""Stopping a sweep or a trial from any process that can connect to the study database.

The request is stored in the study, which the driver polls. Only the driver changes a trial's state.
"""

import getpass
import os
import time

from ipd.errors import InputError
from sweep.errors import SweepFailed
from sweep.slurm.submission import cancel_job
from sweep.study.reader import require_header
from sweep.study.storage import StudyStorage
from sweep.study.trial_lookup import TrialHandle

SWEEP_TIMEOUT_S, TRIAL_TIMEOUT_S = 120, 15
POLL_INTERVAL_S = 0.3


def stop_sweep(storage: StudyStorage, name: str) -> str:
    """Interrupt the sweep `name`, wait for its driver to exit, and return a message for the user.

    If the sweep has a Slurm job, the job is cancelled.

    Raises:
        InputError: There is no such sweep.
        SweepFailed: The driver is still running after `SWEEP_TIMEOUT_S`.
    """
    if message := cancel_job(name):
        return message
    header, deadline = require_header(storage, name), time.monotonic() + SWEEP_TIMEOUT_S
    if not storage.is_running(name):
        return f"The sweep {name} is not running."
    while storage.is_running(name):
        if time.monotonic() > deadline:
            raise SweepFailed(
                f"the sweep {name} is still running {SWEEP_TIMEOUT_S} s after the stop request"
            )
        storage.request_stop(name, header)
        time.sleep(POLL_INTERVAL_S)
        header = require_header(storage, name)
    return f"The sweep {name} has stopped. Run its original command to resume it."


def _get_user_name() -> str:
    try:
        return getpass.getuser()
    except OSError:  # A container's user id may have no name.
        return str(os.getuid())


def stop_trial(trial: TrialHandle) -> str:
    """Stop a running or paused trial permanently, and return a message for the user.

    If no driver applies the request within `TRIAL_TIMEOUT_S`, it stays in the study, and the
    trial's search applies it before it next starts any trial.

    Raises:
        InputError: The trial is complete, pruned or failed.
    """
    sweep, result, record = trial.sweep, trial.result, trial.record
    if not record.has_ended:
        reason = f"stopped by user {_get_user_name()}"
        sweep.storage.request_trial_stop(sweep.name, result.name, record.number, reason)
    deadline = time.monotonic() + TRIAL_TIMEOUT_S
    is_sweep_running = True
    while not record.has_ended and is_sweep_running and time.monotonic() < deadline:
        time.sleep(POLL_INTERVAL_S)
        is_sweep_running = sweep.is_running()
        record = sweep.reload_trial(result, record)
    if record.state == "stopped":
        return f"{trial.name} has stopped, and will not be rerun."
    if record.has_ended:
        raise InputError(f"{trial.name} cannot be stopped: it has already ended as {record.state}")
    return (
        f"The request to stop {trial.name} is stored. The trial will be marked as stopped when "
        f"the stage {result.stage} of {sweep.name} next runs."
    )
