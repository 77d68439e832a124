"""The callback for the `pytorch_lightning` package."""

from pytorch_lightning.callbacks import Callback, Checkpoint

from sweep.callbacks.lightning_hooks import LightningHooks


class PyTorchLightningCallback(LightningHooks, Callback):
    """The equivalent of `LightningCallback` for code that imports `pytorch_lightning`."""

    checkpoint_class = Checkpoint
