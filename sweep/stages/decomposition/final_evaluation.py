"""The final evaluation of the decomposer's best trial: its scores, gallery and registration."""

from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np
from mlflow.entities.model_registry import ModelVersion

from dashboards import plots
from ipd.statistics import bootstrap_mean, simulate_test_sets
from sweep.results.formatting import format_count
from sweep.results.gallery import Gallery
from sweep.results.ranking import rank_leading_first
from sweep.results.records import SearchResult, TrialRecord
from sweep.results.stage_summary import ReportSection, StageSummary
from sweep.spec.model import Spec
from sweep.stages.decomposition import promotion
from sweep.stages.decomposition.comparison import (
    CHAMPION,
    Comparator,
    Comparison,
    describe_difference,
    format_interval,
    summarise_comparisons,
)
from sweep.stages.decomposition.datasets import DataMetadata
from sweep.stages.decomposition.evaluator import MethodSource
from sweep.stages.decomposition.gallery import create_gallery, log_user_photos
from sweep.stages.decomposition.objectives import Finalist
from sweep.stages.decomposition.provenance import find_training_trial
from sweep.stages.decomposition.scores import SampleScores, read_artifact, select_diagnostic_columns
from sweep.stages.model_card import SourceTrial
from sweep.stages.promotion_policy import (
    classify_difference,
    create_registry_sections,
    create_winner_info,
    is_promoted,
)

if TYPE_CHECKING:
    from sweep.session import SweepSession

BENCHMARK_BASELINES = ("constant", "photo", "retinex")
STACK_BASELINES = ("photo", "retinex", "high_pass")
GALLERY_RUNNER_UP_COUNT = 2
"""The number of trials that the gallery shows in addition to the best trial."""
BEST_TRIAL = "best trial"
"""The best trial's label in tables and plots."""
_SELECTION_BIAS_WARNING = (
    "The select split also determined the best trial, so this comparison is biased in its favour."
)


def _create_score_rows(scores_by_method: dict[str, SampleScores]) -> list[dict[str, Any]]:
    rows, best_scores = [], scores_by_method[BEST_TRIAL]
    for method, scores in scores_by_method.items():
        interval = bootstrap_mean(scores.values, weights=scores.weights)
        _, low, high = bootstrap_mean(
            best_scores.values, scores.values, weights=best_scores.weights
        )
        group_scores = scores.compute_group_scores()
        rows.append(
            {
                "method": method,
                f"{scores.metric} (95% CI)": format_interval(interval),
                "best trial is": "" if scores is best_scores else classify_difference(low, high),
                **{f"in {group}": round(score, 3) for group, score in group_scores.items()},
                **select_diagnostic_columns(scores.compute_means()),
            }
        )
    return rows


def _create_effects_section(scores_by_method: dict[str, SampleScores]) -> ReportSection:
    """Plot the best trial's difference from each other method on simulated test sets."""
    set_means = {
        method: simulate_test_sets(scores.values) for method, scores in scores_by_method.items()
    }
    best_means = set_means.pop(BEST_TRIAL)
    effects = {method: best_means - means for method, means in set_means.items()}
    label = f"{scores_by_method[BEST_TRIAL].metric}: best trial minus method"
    text = "On 50 simulated test sets. They overlap, so the notches are not a significance test."
    image = plots.render_box_plot(effects, label, zero=True)
    return ReportSection("evidence", "Treatment effects", text, image=image)


class FinalEvaluation:
    """Scores the last search's best trial against the reference models, and registers it."""

    def __init__(
        self,
        sweep: SweepSession,
        spec: Spec,
        comparator: Comparator,
        result: SearchResult,
        finalists: tuple[Finalist, ...],
    ) -> None:
        """`finalists` is empty unless `result` is a `refine` search."""
        self._sweep, self._spec, self._comparator = sweep, spec, comparator
        self._result, self._finalists, self._data = result, finalists, comparator.data
        self._split = "test" if spec.score_test else "select"
        if self._split == "test" and not comparator.has_unseen_samples("test"):
            sweep.log("The entire test split was used as training data, so select is scored")
            self._split = "select"

    def _get_finalist_index(self, record: TrialRecord) -> int:
        if not self._finalists:
            return 0
        return self._data.create_refinement(self._sweep.store, record.settings).finalist

    def _score_seeds(self, record: TrialRecord) -> list[SampleScores]:
        """Return the scores of a trial on `select` for each training seed."""
        store = self._sweep.store
        seed_scores = [SampleScores.from_trial(store, self._result, record)]
        if self._finalists:
            refinement = self._data.create_refinement(store, record.settings)
            finalist = self._finalists[refinement.finalist]
            seed_scores += [
                self._comparator.evaluator.score(
                    store.get_required(key),
                    self._data.objective,
                    "select",
                    inference=refinement.to_inference(),
                    name=f"another seed of {finalist.name}",
                )
                for key in finalist.list_model_keys(refinement.weights)[1:]
            ]
        return seed_scores

    def _compare_with_runners_up(self) -> list[ReportSection]:
        """Compare the best trial with the next in its table, and the best of another finalist."""
        best, *others = rank_leading_first(self._result)
        if not others:
            return []
        best_scores, best_finalist = self._score_seeds(best), self._get_finalist_index(best)
        sections = [self._compare_with_trial(best_scores, others[0], "the runner-up")]
        rivals = (record for record in others if self._get_finalist_index(record) != best_finalist)
        if (rival := next(rivals, others[0])) is not others[0]:
            role = "the best trial of another finalist"
            sections.append(self._compare_with_trial(best_scores, rival, role))
        return sections

    def _compare_with_trial(
        self, candidate: list[SampleScores], record: TrialRecord, role: str
    ) -> ReportSection:
        """Compare the best trial's scores for each seed, `candidate`, with those of `record`."""
        reference = self._score_seeds(record)
        difference = bootstrap_mean(
            np.array([scores.values for scores in candidate]),
            np.array([scores.values for scores in reference]),
            weights=candidate[0].weights,
        )
        text = (
            f"Best trial minus {self._result.format_trial_name(record)}, on "
            f"{candidate[0].describe_samples('select')} "
            f"and {format_count(len(candidate), 'seed')}: "
            f"{describe_difference(difference)}. {_SELECTION_BIAS_WARNING}"
        )
        return ReportSection("evidence", f"Comparison with {role}", text)

    def _compare_with_references(self, model: bytes) -> dict[str, Comparison]:
        self._comparator.add_candidate(model)
        return {
            name: self._comparator.compare(model, reference, self._split)
            for name, reference in self._comparator.references.items()
        }

    def _create_comparison_section(
        self, trial_name: str, comparisons: dict[str, Comparison]
    ) -> ReportSection:
        sentences = [
            comparison.describe(name, self._split) for name, comparison in comparisons.items()
        ]
        if self._split == "select":
            sentences.append(_SELECTION_BIAS_WARNING)
        title = f"Comparison of {trial_name} with the reference models"
        return ReportSection("evidence", title, " ".join(sentences))

    def _create_score_sections(self, model: bytes) -> list[ReportSection]:
        """Score `model`, the references and the baseline methods. The first section is a table."""
        comparator, metric = self._comparator, self._data.objective
        baselines = STACK_BASELINES if self._data.stacks else BENCHMARK_BASELINES
        methods: dict[str, MethodSource] = {BEST_TRIAL: model, **comparator.references}
        methods |= {name: name for name in baselines}
        scores_by_method = {
            name: comparator.score(source, metric, self._split) for name, source in methods.items()
        }
        samples = scores_by_method[BEST_TRIAL].describe_samples(self._split)
        text = f"{DataMetadata.from_header(self._sweep.header).notes[0]} Lower is better."
        if metric.startswith("whdr"):
            text += " Each method's threshold was fitted on the select images."
        box_plot = plots.render_box_plot(
            {name: scores.values for name, scores in scores_by_method.items()}, metric
        )
        rows = _create_score_rows(scores_by_method)
        sections = [
            ReportSection("evidence", f"Scores on the {samples}", text, rows),
            ReportSection("evidence", f"Score distribution on the {samples}", image=box_plot),
        ]
        if not self._data.stacks:
            sections.append(_create_effects_section(scores_by_method))
        return sections

    def _log_final_scores(self, record: TrialRecord, model: bytes) -> dict[str, float]:
        """Log the scores on the final split to the trial's MLflow run, and return their means."""
        split = self._split
        metrics: dict[str, float] = {}
        files: dict[str, bytes] = {}
        for metric in dict.fromkeys((self._data.metric, self._data.objective)):
            scores = self._comparator.score(model, metric, split)
            metrics |= {f"{split}/{name}": mean for name, mean in scores.compute_means().items()}
            files |= {f"{split}/{path}": file for path, file in scores.create_artifacts().items()}
        self._sweep.mirror.log_to_trial_run(self._result, record, metrics, files)
        return metrics

    def _register_placeholder(self) -> ModelVersion | None:
        """Register the initial or shipped model as the champion, if there is no champion yet."""
        sweep = self._sweep
        if self._spec.promote == "never" or sweep.registry.find_version(promotion.MODEL_NAME):
            return None
        run_id = sweep.mirror.get_or_create_report_run()
        submission = promotion.create_placeholder_submission(self._comparator, run_id)
        return sweep.registry.submit(submission)

    def _create_gallery(self, best: TrialRecord, champions: dict[str, bytes | None]) -> Gallery:
        """Render `best`, the references, `champions` (model files by name) and the runners-up."""
        sweep, result, train = self._sweep, self._result, self._spec.train
        has_user_photos = bool(train and self._spec.photos)
        if train and has_user_photos:
            log_user_photos(sweep, self._comparator, train.finalists, result, best)
        runners_up = [record for record in result.rank_trials() if record is not best]
        # The best trial of each finalist precedes the second-best trial of any finalist.
        best_numbers = {
            self._get_finalist_index(record): record.number
            for record in reversed([best, *runners_up])
        }
        runners_up.sort(key=lambda record: record.number not in best_numbers.values())
        best_model, *runner_up_models = (
            (result.format_trial_name(record), read_artifact(sweep.store, result, record))
            for record in (best, *runners_up[:GALLERY_RUNNER_UP_COUNT])
        )
        references = [*self._comparator.references.items(), *champions.items()]
        return create_gallery(
            self._comparator,
            [best_model, *references, *runner_up_models],
            self._split,
            include_user_photos=has_user_photos,
        )

    def _evaluate_infeasible_trial(self) -> StageSummary:
        """Evaluate the trial with the best objective, when every trial violates a constraint."""
        result, metric = self._result, self._data.metric
        best = min(result.filter_by_state("complete"), key=result.compute_costs)
        name, model = result.format_trial_name(best), read_artifact(self._sweep.store, result, best)
        comparisons = self._compare_with_references(model)
        bound = result.objective_spec.constraints[metric]["max"]
        text = (
            f"No trial beat {next(iter(comparisons))}: the benchmark's {metric} must be at most "
            f"{bound:.4f}, and {name} has {best.metrics[metric]:.4f}. "
            "Lower optimiser.rate or loss.stack, or raise benchmark_margin."
        )
        comparison = summarise_comparisons(name, comparisons, self._split)
        sections = [self._create_comparison_section(name, comparisons)]
        if version := self._register_placeholder():
            sections += create_registry_sections(version)
        champion = promotion.download_champion(self._sweep.registry)
        return StageSummary(
            sections,
            stage=result.stage,
            comparison=replace(comparison, improved=False, text=text),
            gallery=self._create_gallery(best, {CHAMPION: champion}),
        )

    def run(self) -> StageSummary:
        """Evaluate the best trial, submit it to the registry, and return the stage's summary."""
        sweep, result = self._sweep, self._result
        if not result.rank_trials():
            return self._evaluate_infeasible_trial()
        best = result.rank_trials()[0]
        name, model = result.format_trial_name(best), read_artifact(sweep.store, result, best)
        sweep.log(f"Scoring {name} and the reference models on the {self._split} split")
        comparisons = self._compare_with_references(model)
        score_sections = self._create_score_sections(model)
        metrics = self._log_final_scores(best, model)

        self._register_placeholder()
        run_id = sweep.mirror.get_or_create_trial_run(result, best)
        stored_sweep = sweep.load_stored_sweep()
        trial = SourceTrial.from_record(stored_sweep, result, best)
        training_trial = find_training_trial(stored_sweep, result, best)
        card = promotion.create_decomposer_card(trial, training_trial, score_sections[0])
        champions = {CHAMPION: promotion.download_champion(sweep.registry)}
        version = sweep.registry.submit(
            promotion.create_submission(model, run_id, card, self._comparator, self._spec.promote)
        )
        if is_promoted(version):
            champions = {CHAMPION: model, "the previous champion": champions[CHAMPION]}

        details = create_winner_info(version)
        if training_trial.prefix != trial.prefix:
            settings = training_trial.resolved_settings
            details = replace(
                details, training_trial=training_trial.name, training_settings=settings
            )
        sections = [
            self._create_comparison_section(name, comparisons),
            *score_sections,
            *self._compare_with_runners_up(),
            *create_registry_sections(version),
        ]
        return StageSummary(
            sections,
            metrics,
            result.stage,
            summarise_comparisons(name, comparisons, self._split),
            details,
            self._create_gallery(best, champions),
        )
