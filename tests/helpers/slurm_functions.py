"""The objective of the Slurm tests. It records each step as a marker object in the store."""

import os
import time
import uuid

import sweep
from sweep import Report


def count_steps(trial):
    """Count steps in the checkpoint. The store's object `gate` limits the number of steps."""
    step_count = int((trial.checkpoint or b"0").split()[0])
    print(f"starting at step {trial.reports}", flush=True)
    for step in range(trial.reports, trial.settings["steps"]):
        while int(trial.store.read("gate") or 0) <= step:
            time.sleep(0.1)
        trial.store.write(f"marks/slurm/did/{trial.number}/{step}/{uuid.uuid4().hex}", b"")
        step_count += 1
        metrics = {
            "loss": trial.settings["x"] + 1 / step_count,
            "node": int(os.environ["SLURMD_NODENAME"].removeprefix("node")),
            "gpus": len(os.environ["CUDA_VISIBLE_DEVICES"].split(",")),
            "has_token": os.environ["RAY_AUTH_MODE"] == "token",
            "has_task_variables": "SLURM_PROCID" in os.environ or "SLURM_NTASKS" in os.environ,
            "is_from_wheel": "site-packages" in sweep.__file__,
        }
        padding = b" " * trial.settings.get("padding", 0)
        yield Report(metrics, checkpoint=str(step_count).encode() + padding)
