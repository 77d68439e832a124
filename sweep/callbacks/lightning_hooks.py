"""The hooks of the Lightning callback, for both `lightning` and `pytorch_lightning`.

Each package accepts only subclasses of its own `Callback`, so this module imports neither.
"""

import random
from typing import Any, ClassVar

import numpy as np
import torch

from sweep.trial import Trial

CHECKPOINT_NAME = "last.ckpt"
STATE_KEY = "sweep"
"""The entry of a checkpoint with the state that Lightning does not save."""


def _get_rng_states() -> dict[str, Any]:
    """Return the global generators' states, in types that `torch.load` accepts without pickle."""
    name, keys, *remaining = np.random.get_state()
    return {
        "python": random.getstate(),
        "numpy": (name, np.asarray(keys).tolist(), *remaining),
        "torch": torch.get_rng_state(),
        "cuda": torch.cuda.get_rng_state_all() if torch.cuda.is_initialized() else [],
    }


def _set_rng_states(states: dict[str, Any]) -> None:
    random.setstate(states["python"])
    np.random.set_state(states["numpy"])
    torch.set_rng_state(states["torch"])
    torch.cuda.set_rng_state_all(states["cuda"])


def _get_metrics(trainer: Any) -> dict[str, float]:
    metrics = trainer.callback_metrics.items()
    return {name: float(value) for name, value in metrics if torch.as_tensor(value).numel() == 1}


def _is_last_step(trainer: Any) -> bool:
    """Return whether early stopping or `max_steps` ends the training at this step."""
    has_min_steps = trainer.global_step >= (trainer.min_steps or 0)
    has_min_epochs = trainer.current_epoch + 1 >= (trainer.min_epochs or 0)
    is_stopping = trainer.should_stop and has_min_steps and has_min_epochs
    return is_stopping or 0 <= trainer.max_steps <= trainer.global_step


def _step_plateau_schedulers(trainer: Any, epoch: int, metrics: dict[str, float]) -> None:
    """Make the step that Lightning makes after it has saved the checkpoint of `epoch`."""
    if not trainer.lightning_module.automatic_optimization:
        return
    for config in trainer.lr_scheduler_configs:
        is_due = config.interval == "epoch" and (epoch + 1) % config.frequency == 0
        if config.reduce_on_plateau and is_due and config.monitor in metrics:
            config.scheduler.step(metrics[config.monitor])


def _undo_repeated_epoch_end(trainer: Any, state: dict[str, Any]) -> None:
    """With `max_steps`, Lightning ends the restored epoch again, and creates a second iterator.

    Raises:
        RuntimeError: It has also trained on an extra batch.
    """
    if trainer.global_step != state["step"]:
        raise RuntimeError("with max_steps, Lightning resumes exactly only after a validation")
    progress = trainer.fit_loop.epoch_progress
    progress.current.processed = progress.total.processed = state["epoch"] + 1
    _set_rng_states(state["rng_states"])


class LightningHooks:
    """Reports after each validation, with a checkpoint at the end of each epoch.

    Lightning cannot resume exactly within an epoch, so no checkpoint is saved there.
    """

    checkpoint_class: ClassVar[type]
    """The package's `Checkpoint`, whose hooks run after the module's and `EarlyStopping`'s."""

    def __init__(self, trial: Trial) -> None:
        self._trial = trial
        self._late_callback = self.checkpoint_class()
        self._late_callback.on_validation_end = self._report_validation
        self._late_callback.on_train_epoch_end = self._report_epoch
        self._restored_state: dict[str, Any] | None = None
        self._has_unreported_validation = self._has_unsaved_report = False

    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        # Being a `Checkpoint` itself would conflict with `enable_checkpointing=False`.
        if stage == "fit" and self._late_callback not in trainer.callbacks:
            trainer.callbacks.append(self._late_callback)

    def teardown(self, trainer: Any, pl_module: Any, stage: str) -> None:
        self._restored_state = None
        if self._late_callback in trainer.callbacks:
            trainer.callbacks.remove(self._late_callback)

    def on_save_checkpoint(self, trainer: Any, pl_module: Any, checkpoint: dict[str, Any]) -> None:
        checkpoint[STATE_KEY] = {
            "rng_states": _get_rng_states(),
            "epoch": trainer.current_epoch,
            "step": trainer.global_step,
            "metrics": _get_metrics(trainer),
            "should_stop": trainer.should_stop,
        }

    def on_load_checkpoint(self, trainer: Any, pl_module: Any, checkpoint: dict[str, Any]) -> None:
        if self._trial.checkpoint and str(trainer.ckpt_path) == str(self._trial.checkpoint):
            self._restored_state = checkpoint[STATE_KEY]

    def on_fit_start(self, trainer: Any, pl_module: Any) -> None:
        """Restore the generators before the data loader's iterator draws from them."""
        if self._restored_state:
            _set_rng_states(self._restored_state["rng_states"])
            trainer.should_stop = self._restored_state["should_stop"]

    def on_train_start(self, trainer: Any, pl_module: Any) -> None:
        if self._trial.checkpoint and not self._restored_state:
            raise ValueError("to resume, call trainer.fit with ckpt_path=trial.checkpoint")
        if state := self._restored_state:
            _step_plateau_schedulers(trainer, state["epoch"], state["metrics"])

    def _report_validation(self, trainer: Any, pl_module: Any) -> None:
        if trainer.sanity_checking:
            return
        if trainer.is_last_batch or _is_last_step(trainer):
            self._has_unreported_validation = True
        else:
            self._has_unsaved_report = True
            self._trial.report(_get_metrics(trainer), step=trainer.global_step)

    def _report_epoch(self, trainer: Any, pl_module: Any) -> None:
        if (state := self._restored_state) and state["epoch"] == trainer.current_epoch:
            _undo_repeated_epoch_end(trainer, state)
            self._has_unreported_validation = False
            return
        metrics: dict[str, float] = {"epoch": trainer.current_epoch}
        if self._has_unreported_validation or not trainer.enable_validation:
            metrics |= _get_metrics(trainer)
        elif not self._has_unsaved_report:
            return
        self._has_unreported_validation = self._has_unsaved_report = False
        path = self._trial.directory / CHECKPOINT_NAME
        trainer.save_checkpoint(path, weights_only=False)
        is_last = _is_last_step(trainer) or trainer.current_epoch + 1 == trainer.max_epochs
        self._trial.report(metrics, path, step=trainer.global_step, is_draining=is_last)
