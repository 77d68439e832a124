"""Download of a trial's files, for `sweep show --save` and for `sweep.search`'s result."""

import logging
from dataclasses import replace
from pathlib import Path

from ipd.errors import InputError
from sweep.reporting.trial_outputs import CHECKPOINT_FILE, TrialOutputs
from sweep.storage.exports import create_output_directory
from sweep.study.trial_lookup import TrialHandle

logger = logging.getLogger(__name__)


def is_checkpoint_deleted(trial: TrialHandle) -> bool:
    """Return whether `trial` lacks a checkpoint although the best trial of its search has one."""
    best = trial.result.get_best_trial()
    return (
        best is not None
        and CHECKPOINT_FILE not in TrialOutputs(trial).names
        and CHECKPOINT_FILE in TrialOutputs(replace(trial, record=best)).names
    )


def download_trial(trial: TrialHandle, directory: Path) -> None:
    """Write the trial's files and checkpoint to `directory`, completely or not at all.

    Raises:
        InputError: The trial has no stored files, or `directory` is neither new nor empty.
        SweepFailed: A stored file is missing or corrupt.
    """
    outputs = TrialOutputs(trial)
    if not outputs.names:
        raise InputError(
            f"{trial.name} is {trial.record.state} and has no stored files. A command's "
            "files are stored when it completes, and a function's checkpoint is retained while "
            "its trial is unfinished or among the stage's best."
        )
    with create_output_directory(directory) as temporary_directory:
        outputs.write_to(temporary_directory)
    if is_checkpoint_deleted(trial):
        logger.warning("%s has no checkpoint: only a stage's best trials retain one.", trial.name)
