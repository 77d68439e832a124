"""The state machine of a search's trials. It is independent of Ray.

    enqueue_trials ─► waiting ─assign_next_trial─► active ─on_message─► complete, pruned or failed
          ▲              ▲                         │    │
          │              └──────on_worker_lost─────┘    │
          └──────────────────paused ◄────on_message─────┘

Each transition is written to the study before any other effect, so the driver may crash anywhere.
"""

import math
import time
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Protocol

from sweep.errors import SweepFailed, to_single_line
from sweep.execution.checkpoint_retention import CheckpointRetention
from sweep.execution.checkpoints import CheckpointStore
from sweep.execution.messages import (
    SweepHalted,
    TrialAssignment,
    TrialRaised,
    TrialReported,
    TrialResumed,
    TrialReturned,
    WorkerMessage,
)
from sweep.execution.resumption import ResumptionVerifier
from sweep.execution.shard_tracker import ShardTracker
from sweep.redaction import mask_secrets, redact_text
from sweep.results.records import ReportRecord, SearchResult, State, TrialRecord
from sweep.storage.layout import ERROR_FILE, FINAL_SNAPSHOT
from sweep.storage.object_store import ObjectStore
from sweep.study.storage import SearchStudy
from sweep.study.trial_codec import StoredTrial
from sweep.tuning.search_definition import SearchDefinition
from sweep.tuning.trial_queue import TrialQueue


class SearchObserver(Protocol):
    """Receives the progress of a search."""

    def on_change(self, result: SearchResult, record: TrialRecord) -> None:
        """Handle a trial that has started, reported, paused or finished."""

    def log(self, line: str) -> None: ...


class TrialRunner:
    """Assigns trials to workers, and applies the workers' messages to the study."""

    def __init__(
        self,
        search: SearchDefinition,
        study: SearchStudy,
        store: ObjectStore,
        search_prefix: str,
        observer: SearchObserver,
        *,
        seed: int = 0,
        warm_start_trials: Sequence[StoredTrial] = (),
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        """Load the stored trials. Call `recover_running_trials` before any other method.

        Args:
            search: The search to run.
            study: The durable record of its trials.
            store: The object store for the trials' files and checkpoints.
            search_prefix: The key prefix of the search in `store`.
            observer: Is notified of each change to a trial.
            seed: The seed of the sweep.
            warm_start_trials: The complete trials of another sweep to learn from, best first.
            clock: Returns the time in seconds, for `minutes` and `trial_minutes`.
        """
        self.search, self.store = search, store
        self._study, self._observer, self._clock = study, observer, clock
        self.trial_queue = TrialQueue(
            search, study, seed, warm_start_trials, lambda: self.elapsed_seconds
        )
        self.result = SearchResult(
            search.name,
            search.stage,
            search.objective_spec,
            self.trial_queue.records,
            search_prefix,
            self.trial_queue.trial_budget,
            minutes=search.config.minutes,
            reports_per_trial=search.expected_report_count,
            total_reports=search.config.total_reports,
            defaults=mask_secrets(search.defaults),
            conditions=tuple(mask_secrets(search.config.conditions)),
            run_labels=search.run_labels,
            target=search.config.target,
        )
        self.shard_tracker = ShardTracker()
        self.active_trials: dict[int, int] = {}
        """For each trial that has a worker, the index of its current attempt's latest report."""
        self._waiting_trials: dict[int, list[str]] = {}
        """The shard keys of each trial that waits for a worker, in the order of assignment."""
        self._unverified_trials: dict[int, TrialRecord] = {}
        """The resumed trials that have returned, and await comparison with an uninterrupted one."""
        self._start_time = clock() - study.load_elapsed_seconds()
        self._attempt_start_times: dict[int, float] = {}
        self._deferred_prunings: set[int] = set()
        """The trials that the pruner rejected at a report with `is_draining`."""
        self._has_seen_checkpoint = False
        self._crash_counts: Counter[int] = Counter()
        self._consecutive_failures: list[TrialRecord] = []
        self._retention = CheckpointRetention(search, self.result, store)
        self._verifier = ResumptionVerifier(
            search, store, search_prefix, self.result.records, may_pause=self.trial_queue.may_pause
        )
        self._apply_verifier_state()

    # The search

    def recover_running_trials(self) -> None:
        """Requeue or finish the trials that a previous driver left running."""
        for record in self.result.filter_by_state("running"):
            if record.reports and record.reports[-1].final:
                self._on_return(record)
            else:
                self._enqueue(record)
        if self.has_work:
            self._study.save_stop_reason("")
        else:
            self._record_stop_reason()

    @property
    def has_work(self) -> bool:
        has_open_trials = self._waiting_trials or self.active_trials or self._unverified_trials
        return bool(has_open_trials) or self.trial_queue.has_next_trial()

    @property
    def elapsed_seconds(self) -> float:
        """The running time of the search, summed over all its drivers."""
        return self._clock() - self._start_time

    def save_elapsed_seconds(self) -> None:
        self._study.save_elapsed_seconds(self.elapsed_seconds)

    def close(self) -> None:
        """Mark the search as finished. Call when `has_work` is False."""
        self.save_elapsed_seconds()
        self._study.save_end_state(self.trial_queue.get_end_state())
        self._record_stop_reason()
        self._warn_if_best_step_is_unsaved()

    def _warn_if_best_step_is_unsaved(self) -> None:
        if not (self.search.best_step_objectives and (best := self.result.get_best_trial())):
            return
        has_files = self.store.exists(f"{self.result.get_trial_prefix(best)}/{FINAL_SNAPSHOT}")
        is_saved = self.get_checkpoint_store(best).has_final()
        if (has_files or self._has_seen_checkpoint) and not is_saved and best.scored_report:
            self._observer.log(
                f"{self.result.format_trial_name(best)} has no checkpoint of its best step "
                f"({best.scored_report.step}), so none is kept, and its files are those of its "
                "last step. Save a checkpoint at every step that reports a score."
            )

    def _record_stop_reason(self) -> None:
        reason = self.trial_queue.stopping_rules.describe_reason()
        self._study.save_stop_reason(reason)
        if reason:
            self._observer.log(f"{self.result.short_name} has ended, because {reason}")

    def create_failure(self, reason: str, cause: TrialRecord | None) -> SweepFailed:
        """Return an exception that has the traceback of the failed trial `cause` as a note."""
        error = SweepFailed(reason)
        if cause and (traceback := self.store.get(self._get_traceback_key(cause))):
            error.add_note(traceback.decode())
        return error

    def get_checkpoint_store(self, record: TrialRecord) -> CheckpointStore:
        return CheckpointStore(self.store, self.result.get_trial_prefix(record))

    def _get_traceback_key(self, record: TrialRecord) -> str:
        return f"{self.result.get_trial_prefix(record)}/{ERROR_FILE}"

    # Assignment

    def count_started_trials(self) -> int:
        """Return the number of active trials that a worker has started."""
        return len(self._attempt_start_times)

    def count_waiting_for_shards(self) -> int:
        has_results = self.shard_tracker.has_results
        return sum(not has_results(keys) for keys in self._waiting_trials.values())

    def enqueue_trials(self, target_count: int) -> None:
        """Create or resume trials until `target_count` are waiting or active, within the budget."""
        self._verify_pending_results()
        while (
            len(self.active_trials) + len(self._waiting_trials) < target_count
            and self.trial_queue.has_next_trial()
        ):
            if record := self.trial_queue.get_next_trial():
                self._enqueue(record)
        if self._unverified_trials and not (self.active_trials or self._waiting_trials):
            self._force_verification()

    def assign_next_trial(self, slot_count: int) -> TrialAssignment | None:
        """Activate a waiting trial whose shards are ready, unless `slot_count` are active."""
        for number, shard_keys in list(self._waiting_trials.items()):
            record = self.result.records[number]
            has_free_slot = len(self.active_trials) < slot_count
            if error := self.shard_tracker.find_error(shard_keys):
                self._fail_trial(record, f"shard generation failed: {error}")
            elif self._is_obsolete(record) and not record.reports:
                self._finish_trial(record, "pruned")
            elif has_free_slot and self.shard_tracker.has_results(shard_keys):
                return self._activate(record)
            elif slot_count == 1:  # The order must not depend on which shard finishes first.
                break
        return None

    def _activate(self, record: TrialRecord) -> TrialAssignment:
        del self._waiting_trials[record.number]
        self.active_trials[record.number] = 0
        settings = self.trial_queue.secrets.unmask(record.settings)
        may_resume = self._verifier.start_attempt(record)
        self._apply_verifier_state()
        return TrialAssignment(
            record.number, settings, record.continued_from, may_resume, self._verifier.can_resume
        )

    def _enqueue(self, record: TrialRecord) -> None:
        requests = self.search.get_shard_requests(self.trial_queue.secrets.unmask(record.settings))
        self._waiting_trials[record.number] = [request.key for request in requests]
        self.shard_tracker.add_requests(requests)

    def _requeue_at_front(self, record: TrialRecord) -> None:
        self._deactivate(record)
        self._waiting_trials = {record.number: [], **self._waiting_trials}

    def _deactivate(self, record: TrialRecord) -> None:
        self.active_trials.pop(record.number, None)
        self._waiting_trials.pop(record.number, None)
        self._attempt_start_times.pop(record.number, None)
        self._deferred_prunings.discard(record.number)

    # Timeouts

    def list_timed_out_trials(self) -> list[int]:
        """Return the trials past `trial_minutes`. Kill each one's actor, then call `on_timeout`."""
        cutoff = self._clock() - 60 * (self.search.config.trial_minutes or math.inf)
        return [number for number, start in self._attempt_start_times.items() if start < cutoff]

    def extend_timeouts(self, seconds: float) -> None:
        """Exclude `seconds`, for which the driver was blocked, from each active trial's time."""
        for number in self._attempt_start_times:
            self._attempt_start_times[number] += seconds

    def on_timeout(self, number: int) -> None:
        record = self.result.records[number]
        record.timeout_minutes = self.search.config.trial_minutes
        self._fail_trial(record, f"timed out: exceeded trial_minutes ({record.timeout_minutes:g})")

    # Stop requests

    def has_worker(self, number: int) -> bool:
        """Return whether a worker has started trial `number` and is still running it."""
        return number in self._attempt_start_times

    def stop_trial(self, number: int, reason: str) -> None:
        """End a running or paused trial at a user's request. Kill its worker first, if any."""
        record = self.result.records[number]
        if not record.has_ended:
            self._unverified_trials.pop(number, None)
            record.error = reason
            self._finish_trial(record, "stopped")

    # Events from workers

    def on_start(self, number: int) -> None:
        self._attempt_start_times[number] = self._clock()
        self._observer.on_change(self.result, self.result.records[number])

    def on_message(self, number: int, message: WorkerMessage) -> bool:
        """Apply a message about trial `number`, and return whether its worker should continue.

        Raises:
            SweepFailed: The store is unusable, or `failures_in_a_row` trials have failed.
        """
        if number not in self.active_trials:
            return False
        record = self.result.records[number]
        match message:
            case SweepHalted(reason):
                raise SweepFailed(to_single_line(reason))
            case TrialRaised():
                if message.diverged or self._verifier.verify_error(record, message.reason):
                    self._on_error(record, message)
                else:
                    self._restart_trial(record)
            case TrialResumed(reports):
                self._verifier.on_resume(record, len(reports))
                self._on_reports(record, message)
            case TrialReported(reports) | TrialReturned(reports):
                if all(self._verifier.verify_report(record, report) for report in reports):
                    self._apply_verifier_state()
                    self._on_reports(record, message)
                else:
                    self._restart_trial(record)
        if number not in self.active_trials:
            return False
        if isinstance(message, TrialReturned):
            self._truncate_reports(record, self.active_trials[number])
            self._on_return(record)
            return False
        self._observer.on_change(self.result, record)
        return True

    def on_worker_lost(self, number: int, reason: str) -> None:
        """Requeue the trial at the front, or fail it if it has used up its `restarts`."""
        if number not in self.active_trials:
            return
        record = self.result.records[number]
        self._crash_counts[number] += 1
        if (crash_count := self._crash_counts[number]) > self.search.config.restarts:
            self._fail_trial(record, f"its process died {crash_count} times: {reason}")
            return
        name = self.result.format_trial_name(record)
        self._observer.log(f"{name} lost its process, and resumes from its last checkpoint")
        self._requeue_at_front(record)

    def _on_error(self, record: TrialRecord, message: TrialRaised) -> None:
        self._truncate_reports(record, self.active_trials[record.number])
        traceback = redact_text(message.traceback).encode(errors="backslashreplace")
        self.store.put(self._get_traceback_key(record), traceback)
        self._fail_trial(record, message.reason, diverged=message.diverged)

    # Reports

    def _on_reports(self, record: TrialRecord, message: TrialReported | TrialReturned) -> None:
        for report in message.reports:
            is_new = self._add_report(record, report)
            if record.state != "running":
                return
            if not is_new:
                continue
            if self.trial_queue.pruner.should_prune(record, report):
                self._deferred_prunings.add(record.number)
            if isinstance(message, TrialReturned) or message.is_draining:
                continue
            self._has_seen_checkpoint |= message.has_checkpoint
            self._apply_scheduling_decision(record, message.has_checkpoint)
            if record.state != "running":
                return

    def _add_report(self, record: TrialRecord, report: ReportRecord) -> bool:
        """Store `report`, and fail the trial if it has diverged. Return whether it is new."""
        self.active_trials[record.number] = report.index
        # The stored reports stay valid for as long as a restarted trial reproduces them.
        is_stored = report.index <= len(record.reports)
        is_new = not (is_stored and report.is_duplicate_of(record.reports[report.index - 1]))
        if is_new:
            self._truncate_reports(record, report.index - 1)
            self._study.add_report(record.number, report)
            record.reports.append(report)
        name = self.search.objective_spec.primary_metric
        if math.isnan(report.metrics.get(name, 0)):
            reason = f"{name} was NaN or infinite at step {report.step}"
            self._fail_trial(record, reason, diverged=True)
        return is_new

    def _truncate_reports(self, record: TrialRecord, count: int) -> None:
        """Delete the reports after the first `count`, which belong to an abandoned attempt."""
        if len(record.reports) <= count:
            return
        while len(record.reports) > count:
            self._study.delete_report(record.number, len(record.reports))
            record.reports.pop()
        self.trial_queue.pruner.reset_trial(record)

    def _is_obsolete(self, record: TrialRecord) -> bool:
        is_probe = self._verifier.must_run_uninterrupted(record)
        return self.trial_queue.is_obsolete(record) and not is_probe

    def _apply_scheduling_decision(self, record: TrialRecord, has_checkpoint: bool) -> None:
        scheduler = self.trial_queue.scheduler
        should_prune = record.number in self._deferred_prunings
        self._deferred_prunings.discard(record.number)
        if self._is_obsolete(record) or (should_prune and scheduler.allows_pruning(record)):
            self._finish_trial(record, "pruned")
        elif not self._verifier.must_run_uninterrupted(record):
            match scheduler.on_report(record, has_checkpoint=has_checkpoint):
                case "pruned":
                    self._finish_trial(record, "pruned")
                case "paused":
                    self._pause_trial(record)

    # Verification of resumed trials

    def _apply_verifier_state(self) -> None:
        scheduler, verifier = self.trial_queue.scheduler, self._verifier
        if scheduler.can_resume and verifier.fault:
            self._observer.log(
                f"{self.result.short_name}: resuming is disabled, because {verifier.fault}. "
                "Resumed trials restart from scratch, and trials are pruned instead of paused."
            )
        scheduler.can_resume = verifier.can_resume
        self.trial_queue.budget_tracker.discarded_report_count = verifier.discarded_report_count

    def _on_return(self, record: TrialRecord) -> None:
        if self._verifier.is_pending(record):
            self._deactivate(record)
            self._unverified_trials[record.number] = record
        else:
            self._verify_result(record)

    def _verify_result(self, record: TrialRecord) -> None:
        if self._verifier.verify_result(record):
            self._complete_trial(record)
        else:
            self._restart_trial(record)

    def _verify_pending_results(self) -> None:
        for number, record in list(self._unverified_trials.items()):
            if not self._verifier.is_pending(record):
                self._verify_result(self._unverified_trials.pop(number))

    def _force_verification(self) -> None:
        """With no trial left to run, resume a paused one as the probe, or skip the comparison."""
        if paused := self.result.filter_by_state("paused"):
            self.trial_queue.resume_trial(paused[0])
            self._enqueue(paused[0])
        else:
            self._verify_result(self._unverified_trials.popitem()[1])

    # State transitions

    def _restart_trial(self, record: TrialRecord) -> None:
        """Discard what `record` did after it was resumed, and queue it to start from scratch."""
        self._apply_verifier_state()
        self._truncate_reports(record, self._verifier.discard_attempt(record))
        self.store.delete_prefix(self.result.get_keep_prefix(record))
        self._requeue_at_front(record)
        self._observer.on_change(self.result, record)

    def _pause_trial(self, record: TrialRecord) -> None:
        self._study.set_paused(record.number, True)
        record.state = "paused"
        self._verifier.on_pause(record)
        self._deactivate(record)
        self._consecutive_failures.clear()
        self._observer.on_change(self.result, record)
        if evicted := self.trial_queue.scheduler.select_trial_to_prune():
            self._finish_trial(evicted, "pruned")

    def _complete_trial(self, record: TrialRecord) -> None:
        """Complete a trial that has returned, or fail it if a required metric is missing or NaN."""
        objective_spec, metrics = self.search.objective_spec, record.metrics
        for name in (*objective_spec.directions, *objective_spec.constraints):
            if name not in metrics:
                reported = ", ".join(metrics) or "none"
                self._fail_trial(record, f"the metric {name} is missing (reported: {reported})")
                return
            if math.isnan(metrics[name]):
                self._fail_trial(record, f"{name} was NaN or infinite at the end", diverged=True)
                return
        self._finish_trial(record, "complete")

    def _fail_trial(self, record: TrialRecord, reason: str, *, diverged: bool = False) -> None:
        record.error, record.diverged = to_single_line(reason), diverged
        self._finish_trial(record, "failed")
        # Reruns are consecutive, so counting them would let scattered failures stop every resume.
        # The failures of a known region are consecutive too, if it is all that is left to sample.
        is_expected = record.number in self.trial_queue.sampler.expected_failures
        if record.rerun_of is None and not is_expected:
            self._consecutive_failures.append(record)
        if len(self._consecutive_failures) >= self.search.config.failures_in_a_row:
            first = self._consecutive_failures[0]
            raise self.create_failure(
                f"{len(self._consecutive_failures)} trials in a row failed. "
                f"The first, {self.result.format_trial_name(first)}: {first.error}",
                first,
            )

    def _finish_trial(self, record: TrialRecord, state: State) -> None:
        # Store the state first: MLflow's thread must never see one that a restart could revert.
        self._study.finish_trial(replace(record, state=state))
        record.state = state
        self.trial_queue.finish_trial(record)
        self._deactivate(record)
        if state != "failed":
            self._consecutive_failures.clear()
        self._observer.on_change(self.result, record)
        self._retention.on_finish(record)
        self._verifier.on_finish(record)
