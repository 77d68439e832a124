"""Objectives whose models can be checked: each one's error is its setting `offset`."""

import random
import statistics
import tempfile
from pathlib import Path

import sweep

SAMPLE_COUNT = 50


def _sample_errors(offset, seed):
    """Return errors that vary far more between samples than between models."""
    noise = random.Random(f"{offset} {seed}")
    return [index + offset + noise.gauss(0, 0.1) for index in range(SAMPLE_COUNT)]


def _create_model(offset):
    from sklearn.dummy import DummyRegressor

    return DummyRegressor(strategy="constant", constant=offset).fit([[0]], [0])


def fit(offset, seed=0, size_bytes=0):
    errors = _sample_errors(offset, seed)
    return sweep.Report(
        {"loss": statistics.fmean(errors), "speed": offset},
        checkpoint=str(offset).encode() + bytes(size_bytes),
        artifacts={"logs/epoch=3.txt": b"log"},
        distributions={"gradient norm": [1, 2], "error": errors},
    )


def fit_and_log_models(offset):
    """Log a model in each epoch, without starting a run. The second epoch is the best."""
    import mlflow.sklearn

    for epoch_offset in (offset + 2, offset, offset + 1):
        mlflow.sklearn.log_model(_create_model(epoch_offset), name="net", pip_requirements=[])
        yield sweep.Report({"loss": epoch_offset}, distributions={"loss": [epoch_offset] * 2})


def fit_and_save_model(offset):
    import mlflow.sklearn

    directory = Path(tempfile.mkdtemp(), "net")
    mlflow.sklearn.save_model(_create_model(offset), directory, pip_requirements=[])
    return sweep.Report({"loss": offset}, checkpoint=directory)
