"""The callback for the `lightning` package."""

from lightning.pytorch.callbacks import Callback, Checkpoint

from sweep.callbacks.lightning_hooks import LightningHooks


class LightningCallback(LightningHooks, Callback):
    """Reports a Lightning model's logged metrics after each validation, or else after each epoch.

    A report at the end of an epoch has a checkpoint, which includes the global random generators.

    Example:
        ```python
        trainer = lightning.Trainer(max_epochs=10, callbacks=[LightningCallback(trial)])
        trainer.fit(model, training_loader, validation_loader, ckpt_path=trial.checkpoint)
        ```
    """

    checkpoint_class = Checkpoint
