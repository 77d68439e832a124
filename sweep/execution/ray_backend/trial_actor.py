"""The Ray actor that runs trials. To start quickly, it imports no driver library such as Optuna."""

import signal
import sys
from pathlib import Path
from typing import Any

import ray
from ray import tune

from ipd.runtime import tune_garbage_collector
from sweep import environment
from sweep.errors import TrialError
from sweep.execution.gpus import hide_gpus, set_inductor_cache_directory
from sweep.execution.messages import TrialReported
from sweep.execution.output_capture import run_attempt_with_capture
from sweep.execution.process_death import TrialProcessDied
from sweep.execution.worker import WorkerContext


class TrialActor(tune.Trainable):
    """Returns one worker message per Tune step. The runner may stop the trial between steps."""

    def setup(self, config: dict[str, Any]) -> None:
        environment.configure_libraries()
        tune_garbage_collector()
        # Ray's handler raises SystemExit in the trial, which would then count as failed. A trial
        # that a preemption terminates must count as lost, so that it resumes.
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        # A function's process inherits this path, on which a user's sweep.py must come last.
        sys.path.sort(key=lambda directory: Path(directory, "sweep.py").is_file())
        if ray.get_gpu_ids():
            set_inductor_cache_directory()
        else:
            hide_gpus()
        self._context: WorkerContext = ray.get(config["context"][0])
        self._messages = run_attempt_with_capture(self._context, config["assignment"])

    def reset_config(self, new_config: dict[str, Any]) -> bool:
        self._messages.close()
        self._messages = run_attempt_with_capture(self._context, new_config["assignment"])
        return True

    def step(self) -> dict[str, Any]:
        try:
            message = next(self._messages)
        except TrialProcessDied as error:
            raise TrialError(str(error)) from None  # Tune reports an actor that raises as lost.
        return {"message": message, "done": not isinstance(message, TrialReported)}

    def cleanup(self) -> None:
        self._messages.close()
