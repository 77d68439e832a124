"""Tasks for the search benchmarks.

A task has a search `space` in spec syntax and a `length` in steps. `create_trainer` returns the
function that starts a `Training` from settings, for the duration of one search. Each family's
tasks alternate between those on which `auto` was tuned and those that are held out.
"""

import contextlib
import functools
import json
import os
import warnings
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np

MAX_LENGTH = 52
REFERENCE_SAMPLE_COUNT = 20_000
DATA_DIRECTORY = Path(os.environ.get("IPD_TEST_DATA", Path(__file__).parents[3] / "shared/data"))


class Training(NamedTuple):
    losses: Iterator[float]
    compute_regret: Callable[[float], float]
    """Returns the regret of the complete training from its last loss."""


def _compute_regret(loss, best, median):
    """Return 0 for the `best` final loss of a task, and 1 for its `median` or worse."""
    return float(np.clip((loss - best) / (median - best), 0, 1))


class RecordedTask:
    """A table of curves from real trainings. A proposal gets the nearest row not yet used."""

    def __init__(self, path):
        self.name, self.family = path.stem, path.parent.name
        table = np.load(path)
        rows, curves, is_log = table["X"].astype(float), table["curves"], table["log"].astype(bool)
        rows[:, is_log] = np.log(rows[:, is_log])
        self.rows = (rows - rows.min(0)) / np.ptp(rows, axis=0)
        self.space = {str(name): {"uniform": [0, 1]} for name in table["names"]}
        self.length = min(MAX_LENGTH, curves.shape[1])
        steps = np.linspace(0, curves.shape[1] - 1, self.length).round().astype(int)
        diverged_loss = np.nanpercentile(curves[:, 0], 95)
        self.curves = np.where(np.isfinite(curves), curves, diverged_loss)[:, steps].astype(float)

    @classmethod
    def create_tasks(cls, *, held_out=True):
        families = sorted(path for path in (DATA_DIRECTORY / "curves").iterdir() if path.is_dir())
        return [cls(path) for family in families for path in sorted(family.iterdir())[held_out::2]]

    def create_trainer(self, noise):
        final_losses = self.curves[:, -1]
        compute_regret = functools.partial(
            _compute_regret, best=final_losses.min(), median=np.median(final_losses)
        )
        is_used = np.zeros(len(self.rows), bool)

        def start_training(settings):
            if is_used.all():
                is_used.fill(False)
            distances = np.square(self.rows - [settings[name] for name in self.space]).sum(axis=1)
            index = np.where(is_used, np.inf, distances).argmin()
            is_used[index] = True
            return Training(iter(self.curves[index].tolist()), compute_regret)

        return start_training


class GeneratedTask:
    """A task whose learning curves can be computed."""

    length = MAX_LENGTH
    space: dict

    def __init__(self, code):
        self.code, self.family = code, type(self).__name__
        self.name = f"{self.family}-{code}"

    def compute_losses(self, rows, epochs):
        """Return the loss after `epochs` for each row of settings, ordered as in `space`."""
        raise NotImplementedError

    @functools.cached_property
    def _best_and_median(self):
        rng, columns = np.random.default_rng(0), []
        for distribution in self.space.values():
            ((kind, (low, high)),) = distribution.items()
            if kind == "int":
                columns.append(rng.integers(low, high + 1, REFERENCE_SAMPLE_COUNT))
            elif kind == "log":
                columns.append(np.exp(rng.uniform(*np.log([low, high]), REFERENCE_SAMPLE_COUNT)))
            else:
                columns.append(rng.uniform(low, high, REFERENCE_SAMPLE_COUNT))
        epochs = np.full(REFERENCE_SAMPLE_COUNT, self.length)
        final_losses = self.compute_losses(np.transpose(columns), epochs)
        return final_losses.min(), np.median(final_losses)

    def create_trainer(self, noise):
        """`noise` is the standard deviation of each loss in units of regret, which excludes it."""
        best, median = self._best_and_median

        def start_training(settings):
            rows = np.tile([settings[name] for name in self.space], (self.length, 1))
            curve = self.compute_losses(rows, np.arange(1, self.length + 1))
            rng = np.random.default_rng(zlib.crc32(json.dumps(settings, sort_keys=True).encode()))
            losses = curve + noise * (median - best) * rng.normal(size=self.length)
            return Training(
                iter(losses.tolist()), lambda _: _compute_regret(curve[-1], best, median)
            )

        return start_training


@functools.cache
def _load_surrogate():
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 3
    return onnxruntime.InferenceSession(DATA_DIRECTORY / "lcbench/model.onnx", options)


class LcBench(GeneratedTask):
    """Zimmer, Lindauer and Hutter's networks (2021), by YAHPO Gym's surrogate (Pfisterer 2022)."""

    space = {  # noqa: RUF012
        "batch_size": {"log": [16, 512]},
        "learning_rate": {"log": [1e-4, 0.1]},
        "momentum": {"uniform": [0.1, 0.99]},
        "weight_decay": {"uniform": [1e-5, 0.1]},
        "num_layers": {"int": [1, 5]},
        "max_units": {"log": [64, 1024]},
        "max_dropout": {"uniform": [0, 1]},
    }

    @classmethod
    def create_tasks(cls, *, held_out=True):
        encoding = json.loads((DATA_DIRECTORY / "lcbench/encoding.json").read_text())
        codes = encoding["OpenML_task_id"]
        valid_codes = [code for name, code in codes.items() if name not in ("#na#", "167083")]
        return [cls(code) for code in valid_codes[held_out::2]]

    def compute_losses(self, rows, epochs):
        inputs = np.column_stack([epochs, rows]).astype(np.float32)
        inputs[:, [1, 6]] = inputs[:, [1, 6]].round()  # the batch size and the units
        tasks = np.full((len(rows), 1), self.code, np.int32)
        (outputs,) = _load_surrogate().run(None, {"x_cat": tasks, "x_cont": inputs})
        return -outputs[:, 1].astype(float)


class SteadyRanks(GeneratedTask):
    """Curves that seldom cross, which favours successive halving.

    The final loss is quadratic in 4 of 8 settings, plus high-frequency oscillations.
    """

    space = {f"x{index}": {"uniform": [0, 1]} for index in range(8)}  # noqa: RUF012

    def __init__(self, seed):
        super().__init__(seed)
        rng = np.random.default_rng(seed)
        self.centre = rng.uniform(0.1, 0.9, 4)
        self.waves = rng.normal(0, 25, (8, 32))
        self.phases = rng.uniform(0, 2 * np.pi, 32)
        self.roughness = rng.uniform(0.1, 0.6)

    @classmethod
    def create_tasks(cls, *, held_out=True):
        return [cls(seed) for seed in range(held_out, 34, 2)]

    def compute_losses(self, rows, epochs):
        oscillations = np.cos(rows @ self.waves + self.phases)
        quadratic = np.square(rows[:, :4] - self.centre).sum(axis=1)
        final = np.exp(quadratic + self.roughness * oscillations.sum(axis=1) / 4)
        return final * (1 + (2 + 0.1 * oscillations[:, 0]) / np.sqrt(epochs))


class SlowStarters(GeneratedTask):
    """Curves that cross: a higher rate lowers the early losses and raises the final one."""

    space = {  # noqa: RUF012
        "rate": {"log": [0.002, 1]},
        **{name: {"uniform": [0, 1]} for name in ("size", "decay", "idle")},
    }

    def __init__(self, seed):
        super().__init__(seed)
        rng = np.random.default_rng(seed)
        self.jitter, self.best_decay = np.exp(rng.uniform(-2.5, 0)), rng.uniform(0.1, 0.9)

    @classmethod
    def create_tasks(cls, *, held_out=True):
        return [cls(seed) for seed in range(held_out, 20, 2)]

    def compute_losses(self, rows, epochs):
        rate, size, decay, _ = rows.T
        floor = self.jitter * rate + 0.2 * (1 - size) ** 2 + 0.5 * (decay - self.best_decay) ** 2
        return floor + np.exp(-rate * epochs / (1 + 2 * size))


class Digits:
    """A small network trained by SGD on scikit-learn's 8×8 digits.

    Each task has another train/test split. Regret is the held-out cross-entropy.
    """

    family, length = "Digits", MAX_LENGTH
    space = {  # noqa: RUF012
        "batch": {"log": [16, 512]},
        "rate": {"log": [1e-4, 1]},
        "momentum": {"uniform": [0.1, 0.99]},
        "decay": {"log": [1e-5, 1]},
        "layers": {"int": [1, 3]},
        "units": {"log": [8, 128]},
    }

    def __init__(self, seed):
        self.seed, self.name = seed, f"Digits-{seed}"

    @classmethod
    def create_tasks(cls, *, held_out=True):
        return [cls(seed) for seed in range(held_out, 10, 2)]

    def create_trainer(self, noise):
        from sklearn.datasets import load_digits

        images, labels = load_digits(return_X_y=True)
        images = (images / 16).astype(np.float32)
        order = np.random.default_rng(self.seed).permutation(len(labels))
        splits = [(images[indices], labels[indices]) for indices in np.array_split(order, 2)]
        return lambda settings: Training(
            self._iter_losses(settings, *splits), lambda loss: min(loss, 1.0)
        )

    def _iter_losses(self, settings, train_split, test_split):
        from sklearn.neural_network import MLPClassifier

        network = MLPClassifier(
            [round(settings["units"])] * settings["layers"],
            solver="sgd",
            alpha=settings["decay"],
            batch_size=round(settings["batch"]),
            learning_rate_init=settings["rate"],
            momentum=settings["momentum"],
            random_state=np.random.RandomState(self.seed),
        )
        images, labels = test_split
        for _ in range(self.length):
            probabilities = 0.0  # used if the weights have overflowed
            with warnings.catch_warnings(action="ignore"), contextlib.suppress(ValueError):
                network.partial_fit(*train_split, classes=range(10))
                probabilities = network.predict_proba(images)[np.arange(len(labels)), labels]
            yield float(-np.log(np.nan_to_num(probabilities) + 1e-9).mean())
