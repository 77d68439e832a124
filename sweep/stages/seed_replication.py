"""Replication of a search's finalists with extra seeds, so that no single seed decides the winner.

The replicas are the baselines of a second search. `train` passes them to `refine`, and a custom
stage ranks its finalists by their mean.
"""

import math
import statistics
from collections.abc import Callable
from dataclasses import replace
from typing import TYPE_CHECKING

from pydantic import Field

from ipd.config.nested_dict import NestedDict
from sweep.objectives.function.signature import SEED_KEY
from sweep.results.formatting import format_count, format_params
from sweep.results.records import SearchResult, TrialRecord
from sweep.results.stage_summary import BestTrialDetails, Improvement, ReportSection, StageSummary
from sweep.spec.custom_config import CustomStageConfig
from sweep.spec.model import TrainStageConfig
from sweep.spec.stage_config import PER_TRIAL_KEYS, StageConfig
from sweep.study.header import StageMetadata, SweepHeader
from sweep.tuning.search_definition import SearchDefinition

if TYPE_CHECKING:
    from sweep.session import SweepSession


class ReplicaMetadata(StageMetadata):
    """The finalist that each replica repeats."""

    KEY = "seed_replicas"
    finalist_numbers: dict[str, dict[str, int]] = Field(default_factory=dict)
    """The finalist's trial number, by the name of the seed search and then the replica's label."""


def get_seed_search_name(stage: str) -> str:
    """Return the name of the search that replicates the finalists of a custom stage."""
    return f"{stage}-seeds"


def _offset_seed(settings: NestedDict, offset: int) -> int:
    return settings.get(SEED_KEY, 0) + offset


def _get_label_prefix(result: SearchResult, finalist: TrialRecord) -> str:
    return f"{result.format_trial_name(finalist)} seed "


def replicate_finalists(
    sweep: SweepSession,
    config: TrainStageConfig | CustomStageConfig,
    result: SearchResult,
    create_search: Callable[[StageConfig], SearchDefinition],
    derive_seed: Callable[[NestedDict, int], int] = _offset_seed,
) -> tuple[SearchResult, dict[int, list[str]]]:
    """Run each of the best `config.finalists` trials with `config.seeds - 1` extra seeds.

    A replica's label is derived from its finalist and its seed, so after a budget increase only
    new finalists are run.

    Args:
        sweep: The running sweep.
        config: The stage's configuration.
        result: The search whose finalists are replicated.
        create_search: Creates the seed search from a configuration with the replicas as baselines.
        derive_seed: Returns a replica's seed from its finalist's settings and an offset from 1.

    Returns:
        The seed search's result, and the replicas' labels by their finalist's trial number.
    """
    _, secrets = config.mask_secrets()
    baselines: dict[str, NestedDict | None] = {}
    labels_by_finalist: dict[int, list[str]] = {}
    for finalist in result.rank_trials()[: config.finalists]:
        seeds = [derive_seed(finalist.settings, offset) for offset in range(1, config.seeds)]
        settings, prefix = secrets.unmask(finalist.settings), _get_label_prefix(result, finalist)
        replicas = {f"{prefix}{seed}": settings | {SEED_KEY: seed} for seed in seeds}
        baselines |= replicas
        labels_by_finalist[finalist.number] = list(replicas)
    per_trial_options = config.model_dump(include=PER_TRIAL_KEYS)
    search = create_search(StageConfig(**per_trial_options, trials=0, baselines=baselines))

    metadata = sweep.header.get_metadata(ReplicaMetadata) or ReplicaMetadata()
    metadata.finalist_numbers.setdefault(search.name, {}).update(
        {label: number for number, labels in labels_by_finalist.items() for label in labels}
    )
    sweep.save_metadata(metadata)
    return sweep.run_search(search), labels_by_finalist


def find_complete_replicas(
    header: SweepHeader, result: SearchResult, finalist: TrialRecord, seed_result: SearchResult
) -> list[TrialRecord]:
    """Return the complete trials of `seed_result` that replicate `finalist`, in trial order."""
    metadata = header.get_metadata(ReplicaMetadata) or ReplicaMetadata()
    finalist_numbers = metadata.finalist_numbers.get(seed_result.name, {})

    def is_replica(label: str) -> bool:
        if label in finalist_numbers:
            return finalist_numbers[label] == finalist.number
        # Sweeps of release 0.1 record the finalist only in the label.
        return label.startswith(_get_label_prefix(result, finalist))

    records = seed_result.filter_by_state("complete")
    return [record for record in records if is_replica(str(record.label))]


def _compute_seed_statistics(result: SearchResult, runs: list[TrialRecord]) -> dict[str, float]:
    """Return the mean and standard deviation of each objective over `runs`."""
    metrics: dict[str, float] = {}
    for metric in result.objective_spec.directions:
        scores = [run.metrics[metric] for run in runs]
        metrics[f"{metric}/mean"] = statistics.fmean(scores)
        metrics[f"{metric}/sd"] = statistics.stdev(scores) if len(scores) > 1 else 0.0
    return metrics


def compute_gain_over_seeds(
    result: SearchResult, runs_by_finalist: list[list[TrialRecord]]
) -> Improvement | None:
    """Compare the baseline with the best finalist that is not the baseline.

    Args:
        result: The search that has the finalists.
        runs_by_finalist: Each finalist followed by its replicas, with the best finalist first.

    Returns:
        The two mean scores, with a Student's t interval from the finalists' pooled variance between
        seeds. None if there is no baseline, no other finalist or no replica.
    """
    from scipy.special import stdtrit  # validating a spec must not load SciPy

    baseline, metric = result.get_baseline(), result.objective_spec.primary_metric
    if baseline is None:
        return None
    scores = {runs[0].number: [run.metrics[metric] for run in runs] for runs in runs_by_finalist}
    degrees_of_freedom = sum(len(values) - 1 for values in scores.values())
    candidate = next((scores[number] for number in scores if number != baseline.number), None)
    if not (candidate and degrees_of_freedom):
        return None
    reference = scores.get(baseline.number, [baseline.metrics[metric]])
    sum_of_squares = sum(len(values) * statistics.pvariance(values) for values in scores.values())
    pooled_variance = sum_of_squares / degrees_of_freedom
    standard_error = math.sqrt(pooled_variance * (1 / len(candidate) + 1 / len(reference)))
    quantile = (1 + Improvement.confidence_level) / 2
    half_width = float(stdtrit(degrees_of_freedom, quantile)) * standard_error
    score, reference_score = statistics.fmean(candidate), statistics.fmean(reference)
    difference = score - reference_score
    return Improvement(
        score,
        result.format_reference_name(baseline),
        reference_score,
        f"averaged over {format_count(len(candidate), 'seed')} (baseline: {len(reference)})",
        [difference - half_width, difference + half_width],
        reference_is_baseline=True,
    )


def rank_finalists_by_seeds(
    sweep: SweepSession, search: SearchDefinition, config: CustomStageConfig, result: SearchResult
) -> None:
    """Replicate a custom stage's finalists, and save their ranking by mean score.

    Args:
        sweep: The running sweep.
        search: The stage's main search.
        config: The stage's configuration.
        result: The result of `search`.
    """
    name = get_seed_search_name(search.name)

    def create_search(seed_config: StageConfig) -> SearchDefinition:
        return replace(
            search,
            name=name,
            stage=name,
            config=seed_config,
            is_main=False,
            is_required=False,
            finalist_count=1,
            final_checkpoint_count=0,
            continuations={},
        )

    seed_result, labels_by_finalist = replicate_finalists(sweep, config, result, create_search)
    feasible = {record.label: record for record in seed_result.rank_trials()}
    runs = {
        number: [result.records[number], *filter(None, map(feasible.get, labels))]
        for number, labels in labels_by_finalist.items()
    }
    seed_metrics = {number: _compute_seed_statistics(result, runs[number]) for number in runs}
    metric = result.objective_spec.primary_metric
    direction = result.objective_spec.directions[metric]

    def get_sort_key(number: int) -> tuple[int, float]:
        """Rank a finalist lower for each seed that failed or violated a constraint."""
        return -len(runs[number]), direction * seed_metrics[number][f"{metric}/mean"]

    ranking = sorted(runs, key=get_sort_key)
    sweep.header.searches[result.name].finalist_metrics = seed_metrics
    sweep.save_finalist_ranking(result, ranking)
    table = [
        {
            "trial": result.format_trial_name(result.records[number]),
            "seeds": len(runs[number]),
            **seed_metrics[number],
            "settings": format_params(result.records[number]),
        }
        for number in ranking
    ]
    text = "Ranked by the mean over seeds. `sd` is the standard deviation between seeds."
    section = ReportSection(
        "evidence", f"{search.name}: the finalists", text, table, in_summary=True
    )
    improvement = compute_gain_over_seeds(
        replace(result, finalists=tuple(ranking)), [runs[number] for number in ranking]
    )
    summary = StageSummary(
        [section], seed_metrics[ranking[0]], search.stage, best_trial=BestTrialDetails(improvement)
    )
    sweep.save_stage_summary(name, seed_result, lambda: summary, table)
    sweep.mirror.log_to_trial_run(result, result.records[ranking[0]], summary.metrics, {})
