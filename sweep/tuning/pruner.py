"""Applies one of Optuna's pruners, or `ParetoHalving`, to the reports of a search."""

from dataclasses import replace

import optuna
from optuna.trial import TrialState

from sweep.results.objective_spec import ObjectiveSpec, clip_value
from sweep.results.records import ReportRecord, TrialRecord
from sweep.spec.stage_config import StageConfig
from sweep.study.trial_codec import get_primary_score
from sweep.tuning.in_memory_study import InMemoryStudy
from sweep.tuning.optuna_factories import create_pruner
from sweep.tuning.pareto_halving import ParetoHalving


class TrialPruner:
    """Compares the learning curves of all trials, including baselines. It ignores settings."""

    def __init__(self, config: StageConfig, objective_spec: ObjectiveSpec) -> None:
        pruner = create_pruner(config)
        self._objective_spec = objective_spec
        has_one_objective = len(objective_spec.directions) == 1
        self._uses_optuna = pruner is not None and has_one_objective
        self._pareto_halving = None
        if pruner is not None and not has_one_objective:
            self._pareto_halving = ParetoHalving(objective_spec, config.grace, config.reduction)
        self._unused_sampler = optuna.samplers.RandomSampler(0)
        self._study = InMemoryStudy(objective_spec, self._unused_sampler, pruner)

    def add_trial(self, record: TrialRecord) -> None:
        """Add a new trial, or a stored trial with its reports."""
        if self._uses_optuna:
            self._study.start_trial(record.number)
        self._replay_reports(record)
        if record.has_ended:
            self.finish_trial(record)

    def _replay_reports(self, record: TrialRecord) -> None:
        for report in record.reports:
            self.should_prune(record, report)

    def should_prune(self, record: TrialRecord, report: ReportRecord) -> bool:
        """Record `report` and return the pruner's decision. Call exactly once for each report."""
        # A continuation repeats its parent's learning curve, which must not count twice.
        if report.final or record.continued_from is not None:
            return False
        # Baselines are compared too, since that records their scores at each rung.
        if self._pareto_halving:
            return self._pareto_halving.should_prune(record, report) and record.label is None
        if not self._uses_optuna or get_primary_score(report, self._objective_spec) is None:
            return False
        if self._objective_spec.aggregate == "best":
            report = replace(report, metrics=record.get_metrics_at(report.index))
        score = get_primary_score(report, self._objective_spec)
        assert score is not None
        trial = self._study.running_trials[record.number]
        trial.report(clip_value(score), report.index)
        return trial.should_prune() and record.label is None

    def reset_trial(self, record: TrialRecord) -> None:
        """Forget the reports that were deleted from `record`, so that they affect no decision."""
        if self._pareto_halving:
            self._pareto_halving.forget_trial(record.number)
        if self._uses_optuna:
            self._clear_optuna_trial(record)
        self._replay_reports(record)

    def _clear_optuna_trial(self, record: TrialRecord) -> None:
        empty_trial = optuna.create_trial(state=TrialState.RUNNING)
        empty_trial.number = self._study.running_trials[record.number].number
        trials = [
            empty_trial if trial.number == empty_trial.number else trial
            for trial in self._study.get_trials()
        ]
        self._study.rebuild(trials, self._unused_sampler)

    def finish_trial(self, record: TrialRecord) -> None:
        if not self._uses_optuna:
            return
        self._study.finish_trial(record)
        if self._study.needs_truncation:
            self._study.truncate(self._unused_sampler)
