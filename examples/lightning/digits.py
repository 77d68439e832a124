"""Tune a Lightning classifier of scikit-learn's 8×8 digits. See digits.yaml."""

import lightning
import mlflow.pytorch
import torch
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import sweep
from sweep.callbacks.lightning import LightningCallback

TRAINING_COUNT = 1400


class Classifier(lightning.LightningModule):
    def __init__(self, lr, width, dropout):
        super().__init__()
        self.save_hyperparameters()
        self.network = nn.Sequential(
            nn.Linear(64, width), nn.ReLU(), nn.Dropout(dropout), nn.Linear(width, 10)
        )

    def training_step(self, batch):
        images, labels = batch
        return nn.functional.cross_entropy(self.network(images), labels)

    def validation_step(self, batch):
        images, labels = batch
        logits = self.network(images)
        self.log("val_loss", nn.functional.cross_entropy(logits, labels))
        self.log("val_accuracy", (logits.argmax(1) == labels).float().mean())

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), self.hparams.lr)


def fit(trial: sweep.Trial, lr, width, dropout, epochs):
    lightning.seed_everything(trial.settings.get("seed", 0))
    pixels, labels = load_digits(return_X_y=True)
    images, labels = torch.tensor(pixels / 16, dtype=torch.float32), torch.tensor(labels)
    training_set = TensorDataset(images[:TRAINING_COUNT], labels[:TRAINING_COUNT])
    validation_set = TensorDataset(images[TRAINING_COUNT:], labels[TRAINING_COUNT:])

    model = Classifier(lr, width, dropout)
    trainer = lightning.Trainer(
        max_epochs=epochs,
        callbacks=[LightningCallback(trial)],  # reports and checkpoints after each epoch
        devices=1,
        default_root_dir=trial.directory,
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    trainer.fit(
        model,
        DataLoader(training_set, batch_size=128, shuffle=True),
        DataLoader(validation_set, batch_size=512),
        ckpt_path=trial.checkpoint,  # None, unless the trial resumes
    )

    # Only a complete trial gets here. `register` registers the best trial's model.
    mlflow.pytorch.log_model(
        model.network.eval(),
        name="model",
        input_example=images[:2].numpy(),  # a single row would fix the batch size
        pip_requirements=[f"torch=={torch.__version__.partition('+')[0]}"],
    )
