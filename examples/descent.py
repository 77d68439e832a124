"""Tune a Python function: sweep run examples/descent.yaml"""

import numpy as np

import sweep


def fit(trial: sweep.Trial):
    rng = np.random.default_rng(0)
    x = rng.normal(size=(256, 8)) * np.linspace(0.2, 2, 8)
    y = x @ rng.normal(size=8)
    # A resumed trial receives its last checkpoint, and the number of reports up to that point.
    weights, velocity = np.frombuffer(trial.checkpoint or bytes(128)).reshape(2, 8).copy()
    for _epoch in range(trial.reports, 8):
        for _ in range(10):
            velocity = trial.settings["momentum"] * velocity + x.T @ (x @ weights - y) / len(x)
            weights -= trial.settings["rate"] * velocity
        loss = np.mean((x @ weights - y) ** 2)
        # Each report is tracked and checkpointed. The trial can be paused at any report.
        yield sweep.Report({"loss": loss}, checkpoint=np.stack([weights, velocity]).tobytes())
