"""Redirection of the MLflow calls in a trial's code to that trial's run.

MLflow is slow to import, so it is patched only if the trial's code imports it.
"""

import functools
import importlib.util
import json
import os
import sys
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from importlib.machinery import ModuleSpec
from typing import Any

from ipd.config.nested_dict import NestedDict, flatten_dict
from sweep import environment
from sweep.errors import TrialError
from sweep.naming import to_safe_name
from sweep.redaction import mask_secrets, register_secrets_from_settings

RUN_CREATION_TIMEOUT_S = 120
"""How long a trial waits for the driver to create its run."""
TRIAL_TAG = "sweep.trial"
"""The tag with the trial's store prefix, on each run and logged model that its code creates."""


def create_tag_env_vars(trial_prefix: str) -> dict[str, str]:
    """Return the variable that makes MLflow add `TRIAL_TAG`, in addition to the user's tags."""
    user_tags = json.loads(os.environ.get("MLFLOW_RUN_CONTEXT") or "{}")
    return {"MLFLOW_RUN_CONTEXT": json.dumps(user_tags | {TRIAL_TAG: trial_prefix})}


@dataclass(frozen=True)
class TrackingConfig:
    """The settings that a worker needs to log to the sweep's MLflow experiment."""

    experiment_id: str
    env_vars: dict[str, str]

    @classmethod
    def from_environment(cls, experiment_id: str) -> TrackingConfig:
        """Capture the driver's MLflow environment variables."""
        return cls(experiment_id, environment.get_tracking_env_vars())

    @property
    def uri(self) -> str:
        return self.env_vars["MLFLOW_TRACKING_URI"]


@dataclass
class _RedirectTarget:
    config: TrackingConfig
    key: str
    settings: NestedDict
    logged_param_names: set[str] = field(default_factory=set)
    """MLflow raises if a parameter is logged twice with different text."""
    run_id: str | None = None

    def wait_for_run(self) -> str:
        """Wait for the driver to create the trial's run, and return its id."""
        from sweep.tracking.client import call_mlflow
        from sweep.tracking.experiment import USER_LOGS_TAG, MlflowExperiment

        if self.run_id:
            return self.run_id
        register_secrets_from_settings(self.settings)
        self.logged_param_names.update(map(to_safe_name, flatten_dict(self.settings)))
        client = sys.modules["mlflow"].MlflowClient()
        experiment = MlflowExperiment(client, self.config.experiment_id)
        deadline = time.monotonic() + RUN_CREATION_TIMEOUT_S
        while (run_id := experiment.find_run_id(self.key)) is None:
            if time.monotonic() > deadline:
                raise TrialError(f"MLflow at {self.config.uri} has no run for this trial")
            time.sleep(0.1)
        call_mlflow(lambda: client.set_tag(run_id, USER_LOGS_TAG, "true"))
        self.logged_param_names |= call_mlflow(lambda: client.get_run(run_id)).data.params.keys()
        self.run_id = run_id
        return run_id


_targets: list[_RedirectTarget] = []
"""The current trial's target. The list has at most one item."""


def _find_target(run_id: str) -> _RedirectTarget | None:
    return next((target for target in _targets if target.run_id == run_id), None)


def _should_redirect() -> bool:
    """Return whether a trial is running that has no active run and uses the sweep's server."""
    mlflow = sys.modules["mlflow"]
    uses_sweep_server = any(mlflow.get_tracking_uri() == target.config.uri for target in _targets)
    return uses_sweep_server and not mlflow.active_run()


def _start_run(
    original: Callable[..., Any], run_id: str | None = None, *args: Any, **kwargs: Any
) -> Any:
    """Resume the trial's run, unless the caller names a run, nests one or uses another server."""
    mlflow = sys.modules["mlflow"]
    if not run_id and _should_redirect():
        file = environment.parse_sqlite_path(_targets[0].config.uri)
        if file and not file.exists():
            raise TrialError(
                f"the trial logs to MLflow, but its node cannot access {file}. "
                "Set MLFLOW_TRACKING_URI to a tracking server."
            )
        run_id = _targets[0].wait_for_run()
        mlflow.set_experiment(experiment_id=_targets[0].config.experiment_id)
        kwargs.pop("run_name", None)
    return original(run_id, *args, **kwargs)


def _set_terminated(
    original: Callable[..., Any], client: Any, run_id: str, *args: Any, **kwargs: Any
) -> None:
    """Ignore the call for the trial's run, whose status follows the trial's outcome."""
    if not _find_target(run_id):
        original(client, run_id, *args, **kwargs)


def _log_param(
    original: Callable[..., Any], client: Any, run_id: str, key: str, value: Any, **kwargs: Any
) -> Any:
    target = _find_target(run_id)
    if target and key in target.logged_param_names:
        return value
    logged_value = mask_secrets({key: value})[key] if target else value
    return original(client, run_id, key, logged_value, **kwargs)


def _log_batch(
    original: Callable[..., Any],
    client: Any,
    run_id: str,
    metrics: Iterable[Any] = (),
    params: Iterable[Any] = (),
    *args: Any,
    **kwargs: Any,
) -> Any:
    if target := _find_target(run_id):
        new_params = {
            param.key: param.value for param in params if param.key not in target.logged_param_names
        }
        params = [
            sys.modules["mlflow"].entities.Param(*item) for item in mask_secrets(new_params).items()
        ]
    return original(client, run_id, metrics, params, *args, **kwargs)


def _log_model(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Start the trial's run first. MLflow would otherwise log to its default experiment."""
    mlflow = sys.modules["mlflow"]
    if _should_redirect() and not kwargs.get("run_id"):
        with mlflow.start_run():
            return original(*args, **kwargs)
    return original(*args, **kwargs)


def _patch_attribute(owner: Any, name: str, wrapper: Callable[..., Any]) -> None:
    original = getattr(owner, name)

    @functools.wraps(original)
    def call_wrapper(*args: Any, **kwargs: Any) -> Any:
        return wrapper(original, *args, **kwargs)

    setattr(owner, name, call_wrapper)


def _patch_mlflow(mlflow: Any) -> None:
    _patch_attribute(mlflow.tracking.fluent, "start_run", _start_run)
    mlflow.start_run = mlflow.tracking.fluent.start_run
    _patch_attribute(mlflow.MlflowClient, "set_terminated", _set_terminated)
    _patch_attribute(mlflow.MlflowClient, "log_param", _log_param)
    _patch_attribute(mlflow.MlflowClient, "log_batch", _log_batch)
    _patch_attribute(mlflow.models.Model, "log", _log_model)


class _MlflowImportHook:
    """Defers importing wrapt, whose own imports would make every fork of this process slower."""

    _is_registered = False

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if name != "mlflow" or self._is_registered:
            return None
        import wrapt

        self._is_registered = True
        wrapt.register_post_import_hook(_patch_mlflow, name)
        return importlib.util.find_spec(name)


def configure_mlflow(config: TrackingConfig) -> None:
    """Point MLflow at `config`. Call once per process, before MLflow is imported."""
    os.environ.update(config.env_vars)
    os.environ.pop("MLFLOW_HTTP_REQUEST_MAX_RETRIES", None)  # Restore MLflow's default retries.
    sys.meta_path.insert(0, _MlflowImportHook())


def redirect_to_run(config: TrackingConfig, key: str, settings: NestedDict) -> None:
    """Send this process's MLflow calls to the run of the trial whose store prefix is `key`."""
    _targets[:] = [_RedirectTarget(config, key, settings)]
    os.environ.update(create_tag_env_vars(key))


def end_active_runs() -> None:
    """End the runs that the trial left open, which also flushes their asynchronous logs."""
    mlflow = sys.modules.get("mlflow")
    while mlflow and mlflow.active_run():
        mlflow.end_run()
