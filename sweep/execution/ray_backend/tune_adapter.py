"""The searcher, scheduler and callback that connect Ray Tune to a trial runner.

They only forward events. Resuming a search needs none of Tune's state.
"""

import tempfile
import time
from typing import Any

import ray
from ray import tune
from ray.tune.schedulers import FIFOScheduler, TrialScheduler
from ray.tune.search import Searcher

from sweep.errors import format_error
from sweep.execution.ray_backend import ray_internals
from sweep.execution.ray_backend.dispatcher import Dispatcher
from sweep.execution.ray_backend.trial_actor import TrialActor
from sweep.execution.worker import WorkerContext

MAX_TRIALS_PER_TUNE_RUN = 2000
"""Tune retains every trial in memory, so it is restarted after this many per two slots."""
IDLE_POLL_TIMEOUT_S = 0.1


class _Adapter:
    def __init__(self, dispatcher: Dispatcher) -> None:
        super().__init__()
        self.dispatcher, self.runner = dispatcher, dispatcher.runner

    def __getstate__(self) -> dict[str, Any]:
        """Return no state for Tune to pickle, since the study is the only record."""
        return {}


def _get_trial_number(tune_trial: Any) -> int:
    return tune_trial.config["assignment"].number


def _kill_latest_attempt(tune_trials: Any, number: int) -> None:
    attempts = [trial for trial in tune_trials if _get_trial_number(trial) == number]
    ray_internals.kill_trial_actor(attempts[-1])


class _SearcherAdapter(_Adapter, Searcher):
    def __init__(self, dispatcher: Dispatcher, context_reference: ray.ObjectRef) -> None:
        super().__init__(dispatcher)
        self._context_reference = context_reference
        self._assigned_count = 0

    def suggest(self, trial_id: str) -> Any:
        max_trials = MAX_TRIALS_PER_TUNE_RUN * max(1, self.dispatcher.slot_count // 2)
        while self.runner.has_work and self._assigned_count < max_trials:
            if assignment := self.dispatcher.assign_next_trial():
                self._assigned_count += 1
                # Ray does not resolve a reference inside a list, so each actor fetches it once.
                return {"assignment": assignment, "context": [self._context_reference]}
            if self.runner.active_trials:
                return None
            # With no trial running, Tune would sleep for seconds after a return of None.
            self.dispatcher.poll(IDLE_POLL_TIMEOUT_S)
        return Searcher.FINISHED

    def on_trial_complete(self, *_arguments: Any, **_options: Any) -> None:
        pass

    def save(self, checkpoint_path: str) -> None:
        pass


class _SchedulerAdapter(_Adapter, FIFOScheduler):
    def choose_trial_to_run(self, tune_controller: Any) -> Any:
        """Return the newest pending trial.

        If an older trial reused a free actor, Tune would kill the actor that is starting for it.
        """
        trials = reversed(tune_controller.get_trials())
        return next((trial for trial in trials if trial.status == trial.PENDING), None)

    def on_trial_result(self, tune_controller: Any, trial: Any, result: dict[str, Any]) -> str:
        should_continue = self.dispatcher.on_message(_get_trial_number(trial), result["message"])
        return TrialScheduler.CONTINUE if should_continue else TrialScheduler.STOP


class _CallbackAdapter(_Adapter, tune.Callback):
    def on_step_begin(self, iteration: int, trials: Any, **_info: Any) -> None:
        self.dispatcher.poll()
        for number in self.runner.list_timed_out_trials():
            _kill_latest_attempt(trials, number)
            self.runner.on_timeout(number)
        for number, reason in self.dispatcher.get_stop_requests().items():
            if self.runner.has_worker(number):
                _kill_latest_attempt(trials, number)
                self.runner.stop_trial(number, reason)

    def on_trial_start(self, iteration: int, trials: Any, trial: Any, **_info: Any) -> None:
        if (number := _get_trial_number(trial)) in self.runner.active_trials:
            self.runner.on_start(number)
        else:  # A user stopped the trial while its actor was starting.
            ray_internals.kill_trial_actor(trial)

    def on_trial_result(
        self, iteration: int, trials: Any, trial: Any, result: dict[str, Any], **_info: Any
    ) -> None:
        if result["done"]:  # Tune does not pass a trial's last result to the scheduler.
            self.dispatcher.on_message(_get_trial_number(trial), result["message"])

    def on_trial_error(self, iteration: int, trials: Any, trial: Any, **_info: Any) -> None:
        # Tune's `max_failures` would not retry an actor that dies during startup.
        error = ray_internals.get_trial_error(trial)
        reason = format_error(error) if error else "unknown error"
        self.runner.on_worker_lost(_get_trial_number(trial), reason)


def _run_tune(dispatcher: Dispatcher, context_reference: ray.ObjectRef, storage_path: str) -> None:
    resources = dispatcher.resources
    try:
        tune.run(
            TrialActor,
            name=f"round-{time.time_ns()}",
            storage_path=storage_path,
            search_alg=_SearcherAdapter(dispatcher, context_reference),
            scheduler=_SchedulerAdapter(dispatcher),
            callbacks=[_CallbackAdapter(dispatcher)],
            num_samples=-1,
            resources_per_trial={"cpu": resources.cpus, "gpu": resources.gpus},
            reuse_actors=True,
            raise_on_failed_trial=False,
            trial_dirname_creator=lambda trial: trial.trial_id,
            verbose=0,
        )
    except tune.TuneError as error:  # Tune wraps the exceptions of callbacks.
        raise error.__cause__ or error.__context__ or error from None


def run_trials(dispatcher: Dispatcher) -> None:
    """Run trials on Tune until the dispatcher's runner has no work left."""
    ray_internals.configure_tune()
    runner, resources = dispatcher.runner, dispatcher.resources
    search = runner.search
    context = WorkerContext(
        objective=search.objective,
        primary_metric=search.objective_spec.primary_metric,
        store=runner.store,
        search_prefix=runner.result.prefix,
        cpus=resources.cpus,
        gpus=resources.gpus,
        find_gpu_error=search.find_gpu_error,
        phase=search.phase,
        echo_output=search.echo_output,
        saves_final_checkpoint=search.final_checkpoint_count > 0,
        best_by=search.best_step_objectives,
    )
    context_reference = ray.put(context)
    dispatcher.poll()
    while runner.has_work:
        with tempfile.TemporaryDirectory(prefix="tune-", ignore_cleanup_errors=True) as directory:
            _run_tune(dispatcher, context_reference, directory)
    dispatcher.close()
