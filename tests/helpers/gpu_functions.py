"""Objectives for fake GPUs, which are only declared to Ray. Error messages match real ones.

This file imports torch, so its functions get a GPU by default.
"""

import os
from pathlib import Path

from sweep import Report

CUDNN_ERROR = "cuDNN error: CUDNN_STATUS_EXECUTION_FAILED"


def _get_worker_metrics():
    devices = os.environ["CUDA_VISIBLE_DEVICES"].split(",")
    # The parent is the fork server, and each actor has its own.
    return {"loss": 0, "pid": os.getppid(), "visible_gpus": len(list(filter(None, devices)))}


def raise_errors(trial):
    """Raise a non-CUDA error in trial 0, and a cuDNN error in the first attempt of trial 1."""
    if trial.number < 2 and not trial.checkpoint:
        yield Report(_get_worker_metrics(), checkpoint=b"started")
        raise RuntimeError(CUDNN_ERROR if trial.number else "shapes cannot be multiplied")
    return _get_worker_metrics()


def compile_twice(trial):
    """Compile for the CPU. The first attempt fails, so that a new process compile_twice again."""
    import torch
    from torch._dynamo.utils import counters
    from torch._inductor.runtime.cache_dir_utils import cache_dir

    torch.compile(lambda x: x.sin() + 1)(torch.ones(8))
    metrics = {
        "loss": 0,
        "cache_hits": counters["inductor"]["fxgraph_cache_hit"],
        "is_under_home": Path(cache_dir()).is_relative_to(os.environ["SWEEP_HOME"]),
    }
    if not trial.checkpoint:
        yield Report(metrics, checkpoint=b"compiled")
        raise RuntimeError(CUDNN_ERROR)
    return metrics
