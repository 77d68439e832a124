"""The objective of a stage with `repeat`, which runs each trial once per seed or fold.

Each run becomes one report, with the mean over the runs so far. The search can therefore pause or
prune a trial between two runs, whether or not the user's code can resume.
"""

import contextlib
import json
import math
import os
import shutil
import statistics
from collections.abc import Generator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from ipd.config.nested_dict import NestedDict, merge_dicts, unflatten_dict
from sweep.errors import TrialError
from sweep.execution.best_step import find_best_checkpoint
from sweep.execution.report_recorder import convert_metrics, to_report
from sweep.results.objective_spec import ObjectiveSpec
from sweep.results.records import ReportRecord, TrialRecord
from sweep.spec.custom_config import CustomStageConfig
from sweep.trial import Checkpoint, Objective, Report, Trial
from sweep.tuning.search_definition import SearchDefinition

_FILE_FIELDS = ("artifacts", "images", "keep")


def _format_run_label(run_settings: NestedDict) -> str:
    return "_".join(f"{path}_{value}" for path, value in run_settings.items())


def _copy_checkpoint(checkpoint: Checkpoint, directory: Path) -> Checkpoint:
    """Copy a file or directory to `directory`, since the user's code may overwrite the original."""
    if not isinstance(checkpoint, str | os.PathLike):
        return checkpoint
    shutil.rmtree(directory, ignore_errors=True)
    directory.mkdir()
    source = Path(checkpoint)
    (shutil.copytree if source.is_dir() else shutil.copy2)(source, directory / source.name)
    return directory / source.name


@dataclass(frozen=True)
class RepeatedObjective:
    """Calls `objective` once for each of `runs`."""

    objective: Objective
    """Must return a generator."""
    runs: dict[str, NestedDict]
    """The settings that each run adds to those of the trial, by the run's label."""
    objective_spec: ObjectiveSpec
    """Its `aggregate` selects the step that scores one run."""

    def _iter_reports(self, trial: Trial) -> Generator[tuple[Report, bool]]:
        """Yield each report of one run, and whether it is the returned one."""
        metric = self.objective_spec.primary_metric
        with contextlib.closing(self.objective(trial)) as values:
            try:
                while True:
                    yield to_report(next(values), metric), False
            except StopIteration as stop:
                if stop.value is not None:
                    yield to_report(stop.value, metric), True

    def _is_scored_checkpoint(self, reports: list[ReportRecord]) -> bool:
        spec = self.objective_spec
        return spec.aggregate == "last" or bool(find_best_checkpoint(reports, [len(reports)], spec))

    def _execute_run(self, trial: Trial, label: str, checkpoint_directory: Path | None) -> Report:
        """Return a run's score and files, and its checkpoint if there is a directory for it."""
        spec = self.objective_spec
        record = TrialRecord(trial.number, {}, {}, objective_spec=spec)
        files: dict[str, Any] = {name: {} for name in _FILE_FIELDS}
        checkpoint, checkpoint_index = None, 0
        with contextlib.closing(self._iter_reports(trial)) as reports:
            for index, (report, is_final) in enumerate(reports, 1):
                metrics = convert_metrics(report)
                step = index if report.step is None else int(report.step)
                if math.isnan(metrics.get(spec.primary_metric, 0)):
                    raise FloatingPointError(
                        f"{spec.primary_metric} was NaN or infinite at step {step} of {label}"
                    )
                record.reports.append(ReportRecord(index, step, 0, 0, metrics, final=is_final))
                for name, contents in files.items():
                    items = getattr(report, name).items()
                    contents.update((f"{label}/{key}", content) for key, content in items)
                if (
                    checkpoint_directory
                    and report.checkpoint is not None
                    and self._is_scored_checkpoint(record.reports)
                ):
                    checkpoint = _copy_checkpoint(report.checkpoint, checkpoint_directory)
                    checkpoint_index = index
        if spec.aggregate == "best" and not find_best_checkpoint(
            record.reports, [checkpoint_index], spec
        ):
            checkpoint = None
        metrics = record.metrics
        for name in (*spec.directions, *spec.constraints):
            if name not in metrics:
                reported = ", ".join(metrics) or "none"
                raise TrialError(f"the metric {name} is missing in {label} (reported: {reported})")
        return Report(metrics, checkpoint=checkpoint, **files)

    def _summarize_runs(self, results: list[dict[str, float]], label: str) -> dict[str, float]:
        """Return each metric's mean over `results`, and the objectives of the latest run."""
        means = {
            name: statistics.mean(metrics[name] for metrics in results)
            for name in results[0]
            if all(name in metrics for metrics in results)
        }
        objectives = self.objective_spec.directions
        return means | {f"{name}/{label}": results[-1][name] for name in objectives}

    def __call__(self, trial: Trial) -> Generator[Report, None, Report]:
        results = json.loads(trial.checkpoint) if isinstance(trial.checkpoint, bytes) else []
        trial.attempt_directory.mkdir(mode=0o700, exist_ok=True)
        run_directory = trial.attempt_directory / "run"
        while True:
            label = list(self.runs)[len(results)]
            is_last = len(results) + 1 == len(self.runs)
            run_trial = replace(
                trial,
                settings=merge_dicts(trial.settings, self.runs[label]),
                checkpoint=None,
                reports=0,
                attempt_directory=run_directory,
            )
            checkpoint_directory = trial.attempt_directory / "final" if is_last else None
            try:
                report = self._execute_run(run_trial, label, checkpoint_directory)
            except Exception:
                print(f"The run {label} failed.", flush=True)  # This goes to the trial's log.
                raise
            shutil.rmtree(run_directory, ignore_errors=True)
            results.append(report.metrics)
            report = replace(report, metrics=self._summarize_runs(results, label))
            if is_last:  # An empty checkpoint prevents `results` from becoming the final one.
                return replace(report, checkpoint=report.checkpoint or b"")
            yield replace(report, checkpoint=json.dumps(results).encode())


def apply_repeat(search: SearchDefinition, config: CustomStageConfig) -> SearchDefinition:
    """Return `search` with each trial repeated as `config.repeat` specifies, if it does."""
    if not config.repeat:
        return search
    runs = {_format_run_label(run): unflatten_dict(run) for run in config.list_runs()}
    run_spec = replace(search.objective_spec, aggregate=config.aggregate)
    return replace(
        search,
        objective=RepeatedObjective(search.objective, runs, run_spec),
        is_resumable=True,
        verifies_resumption=False,
        expected_report_count=len(runs),
        run_labels=tuple(runs),
    )
