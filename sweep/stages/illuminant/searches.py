"""The illuminant stage's searches, and the final evaluation of their best trials."""

import functools
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from ipd.illuminant.comparison import (
    CrossValidation,
    EstimatorScore,
    build_paper_models,
    score_baselines,
)
from ipd.illuminant.constancy import AchromaticObservations, analyse_constancy
from ipd.illuminant.estimator import Estimator
from ipd.illuminant.prior import Prior
from ipd.illuminant.settings import FitSettings
from ipd.illuminant.simulate import create_true_prior
from sweep.execution.resources import Resources
from sweep.results.objective_spec import ObjectiveSpec
from sweep.results.records import SearchResult
from sweep.results.stage_summary import ReportSection, StageSummary
from sweep.results.tables import frame_to_csv
from sweep.spec.stage_config import StageConfig
from sweep.stages.illuminant import promotion, report_sections
from sweep.stages.illuminant.inputs import IlluminantInputs
from sweep.stages.illuminant.settings import STAGE
from sweep.stages.illuminant.tasks import IlluminantJob, IlluminantJobNote, load_trial_estimator
from sweep.stages.promotion_policy import create_registry_sections, create_winner_info
from sweep.tuning.search_definition import SearchDefinition

if TYPE_CHECKING:
    from sweep.session import SweepSession

_REFITS_PER_TASK = 10
_SIMULATED_DATA_WARNING = (
    "This prior was fitted to simulated data only. Pass --scenes to fit real scenes."
)


def run_stage(sweep: SweepSession, inputs: IlluminantInputs, policy: str) -> None:
    """Run or resume the searches, then evaluate the best prior and submit it to the registry.

    Args:
        sweep: The running sweep.
        inputs: The stage's validated data.
        policy: The spec's `promote` value.
    """
    if isinstance(inputs.data, AchromaticObservations):
        _run_constancy_analysis(sweep, inputs, inputs.data)
        return
    scenes, config = inputs.data, inputs.search_config
    sweep.log(report_sections.describe_data(scenes))
    job = IlluminantJob.publish(scenes, inputs.surfaces, inputs.resolution, sweep.store)
    sweep.save_metadata(IlluminantJobNote(job=job, folds=len(inputs.splits)))

    def run_search(name: str, stage: str, train_rows: np.ndarray) -> SearchResult:
        search = SearchDefinition(
            name,
            stage,
            config,
            config.create_objective_spec(scenes.metric),
            objective=functools.partial(job.run_trial, train_rows),
            validate=inputs.validate_settings,
            get_shard_requests=functools.partial(job.list_shard_requests, sweep.store, train_rows),
            defaults=FitSettings().to_dict(),
            is_main=stage == STAGE,
        )
        return sweep.run_search(search)

    fold_results = {
        label: run_search(f"{STAGE}-fold{number}", f"{STAGE}-fold", train_rows)
        for number, (label, train_rows) in enumerate(inputs.splits.items(), 1)
    }
    main_result = run_search(STAGE, STAGE, np.arange(len(scenes)))
    # A rerun in a fold can change the cross-validation without changing the main search, so it must
    # also invalidate the stored summary.
    fold_reruns = [
        [label, record.number]
        for label, result in fold_results.items()
        for record in result.records
        if record.rerun_of is not None
    ]
    evaluation = _FinalEvaluation(sweep, inputs, job, main_result, fold_results, policy)
    sweep.save_stage_summary(STAGE, main_result, evaluation.run, *fold_reruns)


def _run_constancy_analysis(
    sweep: SweepSession, inputs: IlluminantInputs, data: AchromaticObservations
) -> None:
    """Record the constancy analysis as a search with one trial, since there is no prior to fit."""
    surfaces = inputs.surfaces
    search = SearchDefinition(
        STAGE,
        STAGE,
        StageConfig(trials=1),
        ObjectiveSpec({"epsilon_a": 1}),
        lambda _: analyse_constancy(data, surfaces).metrics,
    )
    result = sweep.run_search(search)

    def build_summary() -> StageSummary:
        sections = report_sections.build_constancy_sections(
            analyse_constancy(data, surfaces), len(data.achromatic_settings), surfaces
        )
        _log_to_best_run(sweep, result, {}, sections)
        return StageSummary(sections)

    sweep.save_stage_summary(STAGE, result, build_summary)


def _log_to_best_run(
    sweep: SweepSession,
    result: SearchResult,
    metrics: dict[str, float],
    sections: list[ReportSection],
) -> None:
    """Log `metrics`, and the images and tables of `sections`, to the best trial's MLflow run."""
    files = {f"{section.title}.png": section.image for section in sections if section.image}
    files |= {
        f"{section.title}.csv": frame_to_csv(pd.DataFrame(section.table))
        for section in sections
        if section.table
    }
    sweep.mirror.log_to_trial_run(result, result.rank_trials()[0], metrics, files)


@dataclass(frozen=True)
class _FinalEvaluation:
    """Compares the best prior with reference models, and submits it to the registry."""

    sweep: SweepSession
    inputs: IlluminantInputs
    job: IlluminantJob
    main_result: SearchResult
    fold_results: dict[str, SearchResult]
    policy: str

    def run(self) -> StageSummary:
        sweep, inputs, result = self.sweep, self.inputs, self.main_result
        sweep.log("Comparing the illuminant models")
        record = result.rank_trials()[0]
        problem = self.job.load_problem(sweep.store)
        scenes, estimator = problem.scenes, load_trial_estimator(sweep.store, result, record)
        validation, paper_scores, refits = self._evaluate_on_workers(
            estimator, FitSettings.from_dict(record.settings)
        )
        scores = [*score_baselines(problem, inputs.splits), *paper_scores, validation.score]

        metrics = report_sections.compute_held_out_metrics(scenes, validation.score)
        metrics |= report_sections.compute_coverage_metrics(scenes, validation)
        true_prior = create_true_prior(inputs.setup.simulation) if scenes.simulated else None
        card_sections = [
            report_sections.build_prior_section(scenes, estimator, refits, true_prior),
            report_sections.build_comparison_section(scenes, scores, metrics),
        ]
        sections = card_sections + report_sections.build_figure_sections(
            problem, estimator.prior, refits, true_prior, validation.estimates
        )
        _log_to_best_run(sweep, result, metrics, sections)

        run_id = sweep.mirror.get_or_create_trial_run(result, record)
        card = promotion.create_prior_card(sweep, result, record, scenes, card_sections)
        submission = promotion.create_submission(
            problem, inputs.splits, validation.score, run_id, card, self.policy
        )
        if self.policy != "never":
            promotion.register_shipped_prior(sweep, scenes.kind)
        version = sweep.registry.submit(submission)
        best_trial = replace(
            create_winner_info(version), improvement=report_sections.compute_gain(scenes, scores)
        )
        if scenes.simulated:
            best_trial = replace(best_trial, warning=_SIMULATED_DATA_WARNING)
        sections += create_registry_sections(version)
        return StageSummary(sections, metrics, best_trial=best_trial)

    def _evaluate_on_workers(
        self, estimator: Estimator, settings: FitSettings
    ) -> tuple[CrossValidation, list[EstimatorScore], list[Prior]]:
        """Cross-validate and bootstrap the best `estimator`, and score the paper's models."""
        job, store, splits = self.job, self.sweep.store, self.inputs.splits
        fold_estimators = {
            label: load_trial_estimator(store, result, result.rank_trials()[0])
            for label, result in self.fold_results.items()
        }
        label = report_sections.WINNER_LABEL
        validation_task = functools.partial(
            job.cross_validate, store, splits, label, estimator, fold_estimators
        )
        scoring_tasks = [
            functools.partial(job.score_model, store, splits, label, candidates)
            for label, candidates in self._prepare_paper_models().items()
        ]
        seeds = range(self.inputs.setup.resamples)
        refit_tasks = [
            functools.partial(
                job.refit_resamples,
                store,
                estimator,
                settings,
                seeds[offset : offset + _REFITS_PER_TASK],
            )
            for offset in seeds[::_REFITS_PER_TASK]
        ]
        validation, *results = self._run_tasks([validation_task, *scoring_tasks, *refit_tasks])
        paper_scores, refit_batches = results[: len(scoring_tasks)], results[len(scoring_tasks) :]
        return validation, paper_scores, [prior for batch in refit_batches for prior in batch]

    def _prepare_paper_models(self) -> dict[str, list[FitSettings]]:
        """Return the paper's models, after building the likelihood tables that they share."""
        inputs, job, store = self.inputs, self.job, self.sweep.store
        if inputs.setup.kind == "rendered":  # The paper models scene illuminants, not casts.
            return {}
        polish_steps = inputs.base_settings.polish_steps or FitSettings().polish_steps
        models = build_paper_models(inputs.base_settings.sampling, inputs.sigmas_deg, polish_steps)
        samplings = {
            candidate.sampling for candidates in models.values() for candidate in candidates
        }
        requests = [
            job.create_table_request(store, sampling, inputs.surfaces) for sampling in samplings
        ]
        self.sweep.heartbeat.add_keys(request.key for request in requests)
        missing = [request for request in requests if not store.exists(request.key)]
        self._run_tasks([functools.partial(job.build_shard, store, request) for request in missing])
        return models

    def _run_tasks(self, tasks: Sequence[Callable[[], Any]]) -> list[Any]:
        """Run `tasks` concurrently on the cluster, one core each. Return their results in order."""
        cluster = self.sweep.cluster
        pool = ThreadPoolExecutor(max(1, cluster.count_cores()))
        try:
            return list(pool.map(functools.partial(cluster.run_function, Resources(1, 0)), tasks))
        finally:
            pool.shutdown(wait=False, cancel_futures=True)
