"""The freeze-thaw scheduler: which trial to train next, and whether a new trial may start.

Every sampled trial runs to the first rung. The surrogate model measures the correlation ρ between
a trial's cost there and its final cost. A fraction 1 - ρ² of the compute, which is the variance
that the first rung leaves unexplained, goes to *promotions*: training trials past a rung. The rest
goes to new trials, unless a trial is predicted to beat the best. The end of the budget goes to
successive halving of the best trials.

Without a surrogate model, the scheduler only enforces the budgets.
"""

import bisect
import math
from collections import Counter
from collections.abc import Callable
from typing import TYPE_CHECKING, Literal

from sweep.results.records import State, TrialRecord
from sweep.spec.stage_config import StageConfig
from sweep.tuning.budget import Budget
from sweep.tuning.rungs import Rungs
from sweep.tuning.stop_guard import StopGuard

if TYPE_CHECKING:
    from sweep.tuning.gp.model import Surrogate

Decision = Literal["running", "paused", "pruned"]

OPTIMISM_STDS = 2
"""A trial's optimistic cost is this many standard deviations below its predicted final cost."""
MIN_EARLY_CORRELATION = 0.75
"""New trials stop at the early rung if it has at least this correlation with the final cost."""
MAX_PROMOTION_RATIO = 2
"""Trials that are predicted to beat the best may take this multiple of the promotions' fraction."""
PHASE_FRACTION = 0.2
"""The fraction of the budget for each of three purposes: at most this much is spent on other trials
before the first one completes, at least this much on new trials, and this much at the end."""
CHECKPOINT_WAIT_FACTOR = 3
"""A trial that is expected to save a checkpoint may run to this multiple of its rung to do so."""
MAX_PAUSED_TRIALS = 20
"""Paused trials retain checkpoints. Above this count, the least promising one is pruned."""


class Scheduler:
    """Decides whether each trial continues, pauses or is pruned, within the search's budgets."""

    def __init__(
        self,
        config: StageConfig,
        rungs: Rungs,
        budget: Budget,
        surrogate: Surrogate | None,
        finalist_count: int,
        has_trials_left: Callable[[], bool],
        guard: StopGuard,
    ) -> None:
        """`finalist_count` is the number of complete trials that the search should end with."""
        self.can_resume = True
        """If False, no trial is paused, and an already paused trial restarts from scratch."""
        self._config = config
        self._rungs = rungs
        self._budget = budget
        self._surrogate = surrogate
        self._finalist_count = finalist_count
        self._has_trials_left = has_trials_left
        self._guard = guard
        self._last_decision_index: dict[int, int] = {}
        """For each unfinished trial that may be paused or pruned here, its report count at the
        last decision."""
        self._saves_checkpoints = False
        self._first_completion_number = -1
        self._complete_count = 0
        self._feasible_count = 0
        self._finished_lengths: Counter[int] = Counter()
        """The number of finished trials with each report count."""

    def add_trial(self, record: TrialRecord) -> None:
        """Add a new or stored trial. The surrogate must have received it already."""
        if self._config.pruner == "auto" and record.label is None and self._is_modelled(record):
            self._last_decision_index[record.number] = len(record.reports)
        if record.state == "paused":
            self._saves_checkpoints = True
        self.update_trial(record)

    def _is_modelled(self, record: TrialRecord) -> bool:
        return self._surrogate is not None and record in self._surrogate

    def update_trial(self, record: TrialRecord) -> None:
        """Account for `record`. Call exactly once when a trial that was added unfinished ends."""
        if record.continued_from is not None:  # Continuations do not count toward the budgets.
            return
        if record.state == "complete":
            self._guard.add_complete(record)
        self._rungs.update(record)
        self._budget.update(record)
        if record.has_ended:
            self._last_decision_index.pop(record.number, None)
            if record.state == "complete" and self._is_modelled(record):
                assert self._surrogate is not None
                self._complete_count += 1
                self._feasible_count += self._surrogate.objective_spec.is_feasible(record.metrics)
            self._finished_lengths[len(record.reports)] += 1

    def _list_unfinished(self, state: State) -> list[TrialRecord]:
        records = self._budget.unfinished_trials.values()
        return [record for record in records if record.state == state]

    def _list_resumable(self) -> list[TrialRecord]:
        """Return the paused trials, except those that lie outside a widened search space."""
        paused = self._list_unfinished("paused")
        return [record for record in paused if record.number in self._last_decision_index]

    def _is_promoted(self, record: TrialRecord) -> bool:
        index = self._last_decision_index.get(record.number)
        return index is None or index > 0 or self._rungs.find_next_rung(0) is None

    def _count_remaining_reports(self, record: TrialRecord) -> int:
        length = self._rungs.trial_lengths.predict_length(record) or self._rungs.max_length
        must_restart = record.state == "paused" and not self.can_resume
        return length if must_restart else max(1, length - len(record.reports))

    def _count_reports_to_rung(self, record: TrialRecord) -> int:
        """Return how many more reports `record` makes before the next decision, if it runs."""
        remaining_count = self._count_remaining_reports(record)
        index = self._last_decision_index.get(record.number)
        if index is None or (index > 0 and not (self._saves_checkpoints and self.can_resume)):
            return remaining_count  # Only a trial that can pause is certain to stop at a rung.
        rung = self._rungs.find_next_rung(index, self._rungs.estimate_length(record))
        return remaining_count if rung is None else max(1, rung - len(record.reports))

    def _count_available_reports(self, running: list[TrialRecord]) -> float:
        """Return the unspent part of `total_reports`, less what is reserved for `running`."""
        reserved_count = sum(map(self._count_reports_to_rung, running))
        return self._budget.total_reports - self._budget.report_count - reserved_count

    def _is_within_startup_budget(self, running: list[TrialRecord], report_count: int) -> bool:
        """Return whether `report_count` more reports are allowed while the length is unknown."""
        committed_count = self._rungs.first_rung * len(running) + report_count
        budget = self._budget
        return budget.spent_fraction + committed_count / budget.total_reports <= PHASE_FRACTION

    def can_start_trial(self) -> bool:
        """Return whether a new trial would leave enough budget to complete the best trials."""
        budget, rungs, running = self._budget, self._rungs, self._list_unfinished("running")
        if not self._has_trials_left():
            return False
        if not (budget.unfinished_trials or budget.report_count):
            return budget.has_time_for(0)
        must_reserve_time = rungs.is_length_known and self._list_resumable()
        if not budget.has_time_for(rungs.max_length if must_reserve_time else 0):
            return False
        if not rungs.is_length_known:
            is_idle = not budget.unfinished_trials and budget.report_count < budget.total_reports
            return is_idle or self._is_within_startup_budget(running, rungs.first_rung)
        missing_count = (
            self._finalist_count - self._feasible_count if self._last_decision_index else 1
        )
        return self._count_available_reports(running) >= rungs.max_length * max(1, missing_count)

    def on_report(self, record: TrialRecord, *, has_checkpoint: bool) -> Decision:
        """Return the next state of `record`. Call exactly once for each new report."""
        if record.number not in self._last_decision_index or record.reports[-1].final:
            return "running"
        self._saves_checkpoints |= has_checkpoint
        if not self.can_resume:
            has_checkpoint = self._saves_checkpoints = False
        assert self._surrogate is not None
        self._rungs.update(record)
        report_count, length = len(record.reports), self._rungs.estimate_length(record)
        rung = self._rungs.find_next_rung(self._last_decision_index[record.number], length)
        if rung is None or not rung <= report_count < length:
            return "running"
        expects_checkpoint = self._saves_checkpoints and not has_checkpoint
        if expects_checkpoint and report_count < CHECKPOINT_WAIT_FACTOR * rung:
            return "running"  # The trial may save a checkpoint before the next rung.
        self._surrogate.update_trial(record)
        if not self._surrogate.has_score(record):
            return "running"
        was_promoted = self._is_promoted(record)
        self._last_decision_index[record.number] = report_count
        if was_promoted and self._claim_first_completion(record):
            return "running"
        paused = self._list_resumable() if has_checkpoint else []
        self._update_first_rung()
        selected = self._select_trial([record, *paused], can_pause=has_checkpoint)
        if selected is record:
            return "running"
        if not has_checkpoint:
            return "pruned" if self.allows_pruning(record) else "running"
        return "paused"

    def allows_pruning(self, record: TrialRecord) -> bool:
        return self._guard.allows_pruning(record, self._budget.unfinished_trials.values())

    def select_trial_to_resume(self) -> TrialRecord | None:
        if not (paused := self._list_resumable()):
            return None
        self._update_first_rung()
        return self._select_trial(paused, can_pause=True)

    def select_trial_to_prune(self) -> TrialRecord | None:
        """Return the least promising paused trial, if there are over `MAX_PAUSED_TRIALS`."""
        paused = self._list_resumable()
        if len(paused) <= MAX_PAUSED_TRIALS:
            return None
        worst = max(paused, key=lambda record: self._predict_cost(record, OPTIMISM_STDS))
        is_protected = self._guard.must_finish(worst) or self._guard.beats_best_trial(worst)
        return None if is_protected else worst

    def _claim_first_completion(self, record: TrialRecord) -> bool:
        """Return whether promoted `record` is the one trial that runs until a trial has completed.

        Its curve then gives the length of a trial, and the first final cost.
        """
        if self._complete_count:
            return False
        claimant = self._budget.unfinished_trials.get(self._first_completion_number)
        if claimant is None or claimant.state != "running":
            self._first_completion_number = record.number
        return self._first_completion_number == record.number

    def _predict_cost(self, record: TrialRecord, optimism_stds: float = 0) -> float:
        assert self._surrogate is not None
        mean, std = self._surrogate.predict_final_cost(record)
        return mean - optimism_stds * std

    def _compute_promotion_ratio(self, running: list[TrialRecord]) -> float:
        """Return the fraction of reports past the first rung, divided by its target."""
        assert self._surrogate is not None
        lengths = self._finished_lengths + Counter(
            [len(record.reports) for record in self._list_unfinished("paused")]
            + [len(record.reports) for record in self._list_unfinished("running")]
        )
        first_rung = self._rungs.first_rung
        for record in running:
            lengths[len(record.reports)] -= 1
            lengths[len(record.reports) + self._count_reports_to_rung(record)] += 1
        total_count = sum(length * count for length, count in lengths.items())
        first_rung_count = sum(min(length, first_rung) * count for length, count in lengths.items())
        explained_fraction = self._surrogate.estimate_correlation(first_rung) ** 2
        target_count = (1 - max(explained_fraction, PHASE_FRACTION)) * total_count
        return (total_count - first_rung_count) / max(1, target_count)

    def _update_first_rung(self) -> None:
        """Move the first rung to the early rung if costs are predictable there, or move it back."""
        assert self._surrogate is not None
        if self._complete_count:
            correlation = self._surrogate.estimate_correlation(self._rungs.early_rung)
            self._rungs.uses_early_rung = correlation >= MIN_EARLY_CORRELATION

    def _select_trial(
        self, candidates: list[TrialRecord], *, can_pause: bool
    ) -> TrialRecord | None:
        """Return the candidate to train next, if any. Only `candidates[0]` may be running."""
        surrogate = self._surrogate
        assert surrogate is not None
        can_start = self.can_start_trial()
        if can_pause and can_start and len(surrogate) < self._config.startup_trial_count:
            return None
        running = [peer for peer in self._list_unfinished("running") if peer is not candidates[0]]
        promoted = [peer for peer in running if self._is_promoted(peer) and peer in surrogate]
        if not (self._complete_count or promoted):
            return min(candidates, key=self._predict_cost)

        candidates, finalist_numbers = self._filter_affordable(candidates, running, can_pause)
        if protected := next(filter(self._guard.must_finish, candidates), None):
            return protected
        if not self._rungs.is_length_known and not self._is_within_startup_budget(running, 0):
            return None
        is_ending = not can_start or self._budget.spent_fraction > 1 - PHASE_FRACTION
        criterion = self._create_criterion(running, promoted, is_ending, can_pause)
        if criterion is None:
            return None
        lacks_finalists = not can_start and self._feasible_count < self._finalist_count
        candidates = [
            record
            for record in candidates
            if criterion(record) or (lacks_finalists and record.number in finalist_numbers)
        ]
        return self._select_by_rank(candidates, is_ending)

    def _create_criterion(
        self,
        running: list[TrialRecord],
        promoted: list[TrialRecord],
        is_ending: bool,
        can_pause: bool,
    ) -> Callable[[TrialRecord], bool] | None:
        """Return the test of whether a trial is worth promoting, or None if no trial is.

        The test is more optimistic while promotions have had less than their part of the compute.
        """
        assert self._surrogate is not None
        has_training_budget = self._config.total_reports or self._config.minutes
        promotion_ratio = self._compute_promotion_ratio(running) if has_training_budget else 1
        needs_promotion = is_ending or promotion_ratio < 1
        if needs_promotion:
            # A trial that cannot pause cannot be ranked against later ones, so it must be better.
            optimism_stds = OPTIMISM_STDS if can_pause else OPTIMISM_STDS // 2
        elif not has_training_budget:
            optimism_stds = OPTIMISM_STDS // 2  # A promotion takes nothing from `trials`.
        elif promotion_ratio < MAX_PROMOTION_RATIO or not can_pause:
            optimism_stds = 0
        else:
            return None
        best_cost = min(self._surrogate.predict_complete_costs(), default=math.inf)
        if not (needs_promotion and can_pause):
            best_cost = min([best_cost, *map(self._predict_cost, promoted)])
        return lambda record: (
            self._predict_cost(record, optimism_stds) < best_cost
            or (needs_promotion and self._guard.beats_best_trial(record))
        )

    def _select_by_rank(self, candidates: list[TrialRecord], is_ending: bool) -> TrialRecord | None:
        """Return the candidate with the lowest product of its rank and its next rung.

        This is successive halving without brackets: the n-th best trial is trained for 1/n as long
        as the best. Until the end, ranks are optimistic and the rung counts only by its square
        root, which favours the uncertain and the long trials that teach the model the most.
        """
        assert self._surrogate is not None
        complete_costs = self._surrogate.predict_complete_costs()
        optimism_stds, exponent = (0, 1.0) if is_ending else (OPTIMISM_STDS, 0.5)
        unfinished = self._budget.unfinished_trials.values()
        costs = sorted(
            complete_costs + [self._predict_cost(record, optimism_stds) for record in unfinished]
        )

        def compute_priority(record: TrialRecord) -> float:
            rank = 1 + bisect.bisect_left(costs, self._predict_cost(record, optimism_stds))
            return rank * (len(record.reports) + self._count_reports_to_rung(record)) ** exponent

        return min(candidates, key=compute_priority, default=None)

    def _filter_affordable(
        self, candidates: list[TrialRecord], running: list[TrialRecord], can_pause: bool
    ) -> tuple[list[TrialRecord], set[int]]:
        """Return the candidates that the budgets allow to continue, and the finalists' numbers.

        The finalists are the best unfinished trials that the budgets allow to complete. Any other
        candidate must be able to complete, and reach its next rung without using their reserve.
        The time budget never stops a trial that cannot be paused.
        """
        available_count = self._count_available_reports(running)

        def can_afford(report_count: int) -> bool:
            has_time = self._budget.has_time_for(report_count) or not can_pause
            return has_time and report_count <= available_count

        required_counts = {
            record.number: self._count_remaining_reports(record) for record in candidates
        } | {
            record.number: self._count_remaining_reports(record)
            - self._count_reports_to_rung(record)
            for record in running
        }
        finalist_numbers: set[int] = set()
        reserved_count = 0
        for record in sorted([*candidates, *running], key=self._predict_cost):
            if len(finalist_numbers) >= max(1, self._finalist_count - self._feasible_count):
                break
            if can_afford(reserved_count + required_counts[record.number]):
                finalist_numbers.add(record.number)
                reserved_count += required_counts[record.number]
        affordable = [
            record
            for record in candidates
            if record.number in finalist_numbers
            or (
                can_afford(required_counts[record.number])
                and can_afford(reserved_count + self._count_reports_to_rung(record))
            )
        ]
        return affordable, finalist_numbers
