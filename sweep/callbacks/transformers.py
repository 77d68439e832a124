"""The callback for the Transformers `Trainer`."""

import numbers
import shutil
import tempfile
from pathlib import Path
from typing import Any

from transformers import TrainerCallback, TrainerControl, TrainerState, TrainingArguments
from transformers.trainer_utils import PREFIX_CHECKPOINT_DIR

from sweep.trial import Trial

BEST_DIRECTORY = "best"
"""The subdirectory of a checkpoint with the earlier one that `load_best_model_at_end` needs."""


def _check_arguments(args: TrainingArguments) -> None:
    if args.eval_strategy == "no":
        raise ValueError('TransformersCallback requires eval_strategy="epoch" or "steps"')
    if args.save_strategy == "best" or args.save_only_model:
        raise ValueError(
            "TransformersCallback saves the whole training state at every evaluation, which "
            'save_strategy="best" and save_only_model=True prevent'
        )


class TransformersCallback(TrainerCallback):
    """Reports a `Trainer`'s logged metrics and a checkpoint at each evaluation during training.

    Example:
        ```python
        args = TrainingArguments(trial.directory, eval_strategy="epoch")
        trainer = Trainer(model, args, callbacks=[TransformersCallback(trial)], **datasets)
        trainer.train(resume_from_checkpoint=trial.checkpoint)
        ```
    """

    def __init__(self, trial: Trial) -> None:
        self._trial = trial
        self._metrics: dict[str, Any] = {}
        self._evaluated_step: int | None = None
        self._has_finished = False
        """Whether the attempt resumed from a checkpoint of the training's last step."""

    def on_init_end(self, args: TrainingArguments, *_: Any, **__: Any) -> None:
        args.restore_callback_states_from_checkpoint = True  # as of `EarlyStoppingCallback`

    def on_train_begin(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any
    ) -> None:
        _check_arguments(args)
        if not isinstance(checkpoint := self._trial.checkpoint, Path):
            return
        if state.global_step == 0:
            raise ValueError(
                "to resume, call trainer.train with resume_from_checkpoint=trial.checkpoint"
            )
        callback_states: Any = state.stateful_callbacks
        if len(callback_states) > 1 and not args.restore_callback_states_from_checkpoint:
            raise ValueError("to resume, set restore_callback_states_from_checkpoint=True")
        self._has_finished = callback_states["TrainerControl"]["args"]["should_training_stop"]
        if args.load_best_model_at_end:
            best = checkpoint / BEST_DIRECTORY
            state.best_model_checkpoint = str(best if best.exists() else checkpoint)

    def on_step_begin(self, *_: Any, **__: Any) -> None:
        if self._has_finished:
            raise RuntimeError("the Trainer continued from the checkpoint of its last step")

    def on_log(self, *_: Any, logs: dict[str, Any], **__: Any) -> None:  # type: ignore[override]
        self._metrics |= {name: logs[name] for name in logs if isinstance(logs[name], numbers.Real)}

    def on_evaluate(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any
    ) -> None:
        self._evaluated_step, control.should_save = state.global_step, True

    def on_save(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any
    ) -> None:
        if self._evaluated_step != state.global_step:
            return
        metrics, self._metrics, self._evaluated_step = self._metrics, {}, None
        saved = Path(str(args.output_dir), f"{PREFIX_CHECKPOINT_DIR}-{state.global_step}").resolve()
        best = Path(state.best_model_checkpoint or saved).resolve()
        with tempfile.TemporaryDirectory(dir=self._trial.directory) as directory:
            checkpoint = saved
            if args.load_best_model_at_end and best != saved:
                checkpoint = Path(directory)
                for path in saved.iterdir():
                    (checkpoint / path.name).symlink_to(path)
                (checkpoint / BEST_DIRECTORY).symlink_to(best)
            is_last = control.should_training_stop
            self._trial.report(metrics, checkpoint, step=state.global_step, is_draining=is_last)
        if args.save_strategy == "no":
            shutil.rmtree(saved)
