"""Hyperparameter sweeps on Ray Tune, Optuna and MLflow."""

# Lets `help` and notebooks show the signatures, whose types are imported only for type checking.
from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

from ipd.errors import InputError as BadInput
from ipd.runtime import require_posix
from sweep.errors import SweepFailed
from sweep.trial import Report, Trial, TrialStopped

if TYPE_CHECKING:
    import pandas

    from sweep.api.result import SearchOutcome

__all__ = ["BadInput", "Report", "SweepFailed", "Trial", "TrialStopped", "search", "trials"]


def search(
    function: Callable[..., Any],
    space: Mapping[str, Any],
    minimize: str | list[str] | None = None,
    trials: int | None = None,
    **options: Any,
) -> SearchOutcome:
    """Search for the settings with which `function` scores best.

    Repeating a call resumes its sweep, and a larger `trials` extends it. The default sweep name is
    a hash of the space, the function's syntax tree, and the code and data that it refers to. The
    sweep and each trial run in separate processes.

    Args:
        function: The objective. It takes the settings as keyword arguments, or a `Trial`. It
            returns a number, a dict of metrics or a `Report`, and may yield intermediate ones or
            pass them to `Trial.report`; at each, an unpromising trial can be paused or pruned. It
            is pickled together with the data that it refers to, up to 1 GB.
        space: A value or a distribution for each setting, such as
            `{"rate": {"log": [1e-4, 1e-1]}, "epochs": 10}`. A value is a number, a string, a
            boolean, None, or a list or dict of those.
        minimize: The metric or metrics to minimise. Defaults to `loss`, unless the option
            `maximize` is given.
        trials: The number of trials. Defaults to 10, or to no limit with `total_reports`.
        **options: Any other stage key, such as `maximize`, `total_reports`, `minutes`, `gpus` or
            `seeds`; the spec keys `name`, `seed`, `store` and `learn_from`; `further`, which maps
            trial numbers to the settings with which to continue them; and `accept_code_change`,
            which resumes the sweep `name` although the function has changed.

    Returns:
        The best trial, a table of all trials, and the path of the HTML report.

    Raises:
        BadInput: An argument is invalid. No trial has run.
        SweepFailed: The search cannot continue, or no trial completed within the constraints.
        KeyboardInterrupt: The search was interrupted. The same call resumes it.
    """
    require_posix("sweep.search")
    from sweep.api.client import run_search  # trial processes import this package, and not that

    if minimize is None and options.get("maximize") is None:
        minimize = "loss"
    return run_search(function, space, {"minimize": minimize, "trials": trials, **options})


def trials(name: str | None = None) -> pandas.DataFrame:
    """Load the trials of a stored sweep, which may still be running.

    Args:
        name: The sweep's name. Defaults to the latest sweep.

    Returns:
        One row per trial, with columns such as `state`, `params.rate` and `metrics.loss`.

    Raises:
        BadInput: There is no such sweep.
    """
    from sweep.api.result import create_trial_frame
    from sweep.study.reader import StoredSweep

    return create_trial_frame(list(StoredSweep.open(name).iter_trial_rows()))
