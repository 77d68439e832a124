"""Run the benchmark rows, and print the speed-ups as one line of JSON.

Usage: python -m benchmarks [ROW...]

`OPTIONAL_ROWS` run only when named. `python -m benchmarks.search` measures search efficiency.
"""

import functools
import importlib
import json
import sys

import torch

from benchmarks import kernels
from ipd.devices import has_fast_bf16


def _import_lazily(module, function, *arguments):
    """Defer the import of a row that needs libraries which a bare GPU image may lack."""
    return lambda: getattr(importlib.import_module(f"benchmarks.{module}"), function)(*arguments)


ROWS = {
    "shards": kernels.measure_shards,
    "train_cpu": functools.partial(kernels.measure_training, "cpu", "fp32"),
    "infer_cpu": functools.partial(kernels.measure_inference, "cpu", "fp32"),
    "train_bf16": functools.partial(kernels.measure_training, "cpu"),
    "infer_bf16": functools.partial(kernels.measure_inference, "cpu"),
    "train_gpu": functools.partial(kernels.measure_training, "cuda"),
    "infer_gpu": functools.partial(kernels.measure_inference, "cuda"),
    "prior": _import_lazily("prior", "measure"),
    "start_up": _import_lazily("sweeps", "measure_trials", 10, 5),
    "trials": _import_lazily("sweeps", "measure_trials", 1000, 2),
    "sweep": _import_lazily("sweeps", "measure_sweep"),
}
OPTIONAL_ROWS = ["train_bf16", "infer_bf16"]


def _measure_row(key):
    """Return the measurements of row `key`, or a string that says why it cannot run here."""
    if key.endswith("_gpu") and not torch.cuda.is_available():
        return "there is no GPU"
    if key.endswith("_bf16") and not has_fast_bf16(torch.device("cpu")):
        return "this CPU has no bf16 instructions"
    return ROWS[key]()


def main(keys):
    if unknown := set(keys) - ROWS.keys():
        sys.exit(f"unknown row {unknown.pop()}; expected one of {', '.join(ROWS)}")
    speedups = {}
    for key in keys or [key for key in ROWS if key not in OPTIONAL_ROWS]:
        row = _measure_row(key)
        if isinstance(row, str):
            print(f"{key}: not measured, since {row}", flush=True)
            continue
        speedups[key] = round(float(row["speedup"]), 2)
        measurements = ", ".join(f"{name} {value:.4g}" for name, value in row.items())
        print(f"{key}: {measurements}", flush=True)
    print(json.dumps(speedups))


if __name__ == "__main__":
    main(sys.argv[1:])
