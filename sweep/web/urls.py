"""The URL paths of the live pages."""

from urllib.parse import quote

from sweep.reporting.trial_logs import get_trial_key
from sweep.study.trial_lookup import TrialHandle

SWEEP_PREFIX = "/sweeps/"


def get_sweep_path(name: str) -> str:
    return SWEEP_PREFIX + quote(name)


def get_trial_prefix_path(sweep_name: str) -> str:
    """Return the path that precedes the `get_trial_key` of each of the sweep's trials."""
    return f"{get_sweep_path(sweep_name)}/trials/"


def get_trial_path(trial: TrialHandle) -> str:
    key = get_trial_key(trial.result, trial.record)
    return get_trial_prefix_path(trial.sweep.name) + quote(key)
