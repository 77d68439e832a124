"""Verification that resumed user code gives the same result as an uninterrupted run.

Each resumed attempt must continue its step sequence, raise no error, and end with as many reports
as an uninterrupted trial. In addition, the first paused trial to be resumed becomes the *probe*: it
makes one report from its checkpoint and then restarts from scratch, which gives the expected value
of that report and the length of an uninterrupted trial. After one fault, resuming is disabled for
the whole search.
"""

import itertools
import math

from pydantic import BaseModel, ConfigDict

from sweep.results.records import ReportRecord, TrialRecord
from sweep.storage.object_store import ObjectStore
from sweep.tuning.search_definition import SearchDefinition
from sweep.tuning.trial_lengths import TrialLengths, count_scored_reports

STATE_FILE = "resumption.json"


class _Probe(BaseModel):
    model_config = ConfigDict(ser_json_inf_nan="constants")

    number: int
    metrics: list[dict[str, float]]
    """The metrics of each report up to the first resumption, and of the first report after it."""


class _VerifierState(BaseModel):
    """The content of `STATE_FILE`, under the search's prefix. The field names are stored keys."""

    fault: str | None = None
    is_probed: bool = False
    probe: _Probe | None = None
    resumed: dict[int, int] = {}
    """For each resumed trial, the report count of the first checkpoint that it resumed from."""
    discarded_report_count: int = 0


class ResumptionVerifier:
    """Checks the reports, errors and results of resumed attempts, and persists its findings."""

    def __init__(
        self,
        search: SearchDefinition,
        store: ObjectStore,
        search_prefix: str,
        records: list[TrialRecord],
        *,
        may_pause: bool,
    ) -> None:
        """`may_pause` is whether the search pauses trials, and can therefore have a probe."""
        self._search, self._may_pause = search, may_pause
        self._store, self._key = store, f"{search_prefix}/{STATE_FILE}"
        objective_spec = search.objective_spec
        self._metric_names = [*objective_spec.directions, *objective_spec.constraints]
        payload = store.get(self._key) if search.verifies_resumption else None
        self._state = _VerifierState.model_validate_json(payload) if payload else _VerifierState()
        self._checkpoint_indices: dict[int, int] = {}
        """For each attempt that is running from a checkpoint, the checkpoint's report count."""
        self._paused_numbers = {record.number for record in records if record.state == "paused"}
        self._lengths = TrialLengths()
        """The lengths of the complete trials that were never resumed."""
        for record in records:
            if record.has_ended:
                self.on_finish(record)

    def _save_state(self) -> None:
        self._store.put(self._key, self._state.model_dump_json().encode())

    @property
    def fault(self) -> str | None:
        """The first evidence that the code does not resume correctly."""
        return self._state.fault

    @property
    def can_resume(self) -> bool:
        return self._search.is_resumable and self.fault is None

    @property
    def discarded_report_count(self) -> int:
        return self._state.discarded_report_count

    def _is_probe(self, record: TrialRecord) -> bool:
        return self._state.probe is not None and self._state.probe.number == record.number

    def must_run_uninterrupted(self, record: TrialRecord) -> bool:
        """Return whether `record` is the probe, and its comparison or length is still needed."""
        return self._is_probe(record) and not (self._lengths.is_known and self._state.is_probed)

    def on_pause(self, record: TrialRecord) -> None:
        self._paused_numbers.add(record.number)

    def start_attempt(self, record: TrialRecord) -> bool:
        """Register a new attempt at `record`, and return whether it may load a checkpoint."""
        self._checkpoint_indices.pop(record.number, None)
        state, was_paused = self._state, record.number in self._paused_numbers
        was_resumed = record.number in state.resumed
        must_restart = self._is_probe(record) and (was_resumed or not state.is_probed)
        if self.can_resume and not must_restart:
            return True
        if self._search.verifies_resumption and (was_paused or was_resumed):
            self._paused_numbers.discard(record.number)
            state.resumed.pop(record.number, None)
            state.discarded_report_count += len(record.reports)
            self._save_state()
        return False

    def on_resume(self, record: TrialRecord, report_count: int) -> None:
        """Register that the attempt has loaded a checkpoint with `report_count` reports."""
        if not self._search.verifies_resumption:
            return
        self._checkpoint_indices[record.number] = report_count
        self._state.resumed.setdefault(record.number, report_count)
        if self._is_probe(record):  # The probe has crashed, so its run is no longer uninterrupted.
            self._state.probe = None
        self._save_state()

    def discard_attempt(self, record: TrialRecord) -> int:
        """Return the number of reports that stay valid: those before the first resumption."""
        if record.continued_from is not None:  # Continuations do not count toward the budgets.
            return 0
        valid_count = self._state.resumed[record.number]
        self._state.discarded_report_count += max(0, len(record.reports) - valid_count) + 1
        return valid_count

    def _record_fault(self, fault: str) -> None:
        if self._state.fault is None:
            self._state.fault, self._state.probe = fault, None
            self._save_state()

    def verify_report(self, record: TrialRecord, report: ReportRecord) -> bool:
        """Check `report` before it is stored. Return False if the attempt must be discarded."""
        if record.number not in self._state.resumed:
            if self._is_probe(record):
                self._compare_with_probe(record, report)
            return True
        previous_count = report.index - 1
        if previous_count == self._checkpoint_indices.get(record.number):
            previous_reports = record.reports[:previous_count]
            if fault := _find_repeated_step(previous_reports, report):
                self._record_fault(fault)
            elif self._should_probe(record):
                self._start_probe(record, [*previous_reports, report])
                return False
        max_length = max(self._list_expected_lengths(record), default=math.inf)
        if report.metrics and report.index > max_length:
            self._record_fault(f"a resumed trial exceeded the expected {max_length} reports")
        return self.fault is None

    def _list_expected_lengths(self, record: TrialRecord) -> set[int]:
        if record.continued_from is not None:
            return set()
        return self._lengths.list_plausible_lengths(record, self._state.resumed[record.number])

    def _should_probe(self, record: TrialRecord) -> bool:
        was_paused = record.number in self._paused_numbers
        self._paused_numbers.discard(record.number)
        needs_probe = not (self._state.is_probed and self._lengths.is_known)
        return was_paused and needs_probe and self._state.probe is None

    def _start_probe(self, record: TrialRecord, reports: list[ReportRecord]) -> None:
        # The trial may have resumed from an earlier checkpoint, after a crash.
        first_resume_index = self._state.resumed[record.number]
        metrics = [report.metrics for report in reports[: first_resume_index + 1]]
        self._state.probe = _Probe(number=record.number, metrics=metrics)
        self._save_state()

    def _compare_with_probe(self, record: TrialRecord, report: ReportRecord) -> None:
        """Compare the restarted probe with its resumed run, on the metrics it has reproduced."""
        assert self._state.probe is not None
        *before_pause, after_pause = self._state.probe.metrics
        if report.index != len(before_pause) + 1:
            return
        repeated_reports = record.reports[: len(before_pause)]
        for name in self._metric_names:
            first_run = [metrics.get(name) for metrics in before_pause]
            second_run = [repeated.metrics.get(name) for repeated in repeated_reports]
            is_reproducible = first_run == second_run and len(set(first_run) - {None}) > 0
            actual, expected = after_pause.get(name), report.metrics.get(name)
            if not is_reproducible or actual is None or expected is None:
                continue
            if not math.isclose(actual, expected, rel_tol=1e-6):
                self._record_fault(
                    f"{name} at report {report.index} was {actual:.6g} after a resume and "
                    f"{expected:.6g} without one, so the checkpoint lacks some state, such as that "
                    "of the optimiser or a random generator"
                )
                return
        self._state.is_probed = True
        self._save_state()

    def verify_error(self, record: TrialRecord, reason: str) -> bool:
        """Return True if the error fails the trial, or False if resuming may have caused it."""
        if record.number not in self._state.resumed:
            return True
        self._record_fault(f"a resumed trial failed ({reason})")
        return False

    def is_pending(self, record: TrialRecord) -> bool:
        """Return whether `record`, which has returned, must wait for an uninterrupted trial."""
        state = self._state
        if record.number not in state.resumed or record.continued_from is not None or state.fault:
            return False
        return not self._lengths.is_known or (self._may_pause and not state.is_probed)

    def verify_result(self, record: TrialRecord) -> bool:
        """Check a trial that has returned. Return False if it must restart from scratch."""
        if record.number not in self._state.resumed:
            return True
        length = count_scored_reports(record)
        if record.continued_from is not None:
            if length <= self._state.resumed[record.number]:
                self._record_fault("a trial that was trained further made no new report")
        elif (lengths := self._list_expected_lengths(record)) and length not in lengths:
            expected = " or ".join(map(str, sorted(lengths)[-3:]))
            self._record_fault(f"a resumed trial made {length} reports instead of {expected}")
        return self.fault is None

    def on_finish(self, record: TrialRecord) -> None:
        self._checkpoint_indices.pop(record.number, None)
        self._paused_numbers.discard(record.number)
        was_resumed = record.number in self._state.resumed or record.continued_from is not None
        if record.state == "complete" and not was_resumed and self._search.verifies_resumption:
            self._lengths.add_complete(record)
        if self._is_probe(record):
            self._state.probe = None
            self._save_state()


def _find_repeated_step(previous_reports: list[ReportRecord], report: ReportRecord) -> str | None:
    """Return the evidence, if any, that `report`, the first after a resumption, repeats a step."""
    if not previous_reports:
        return None
    first, last = previous_reports[0], previous_reports[-1]
    if report.metrics == first.metrics != last.metrics:
        return "a resumed trial repeated its first report"
    has_explicit_step = report.step != report.index
    step_pairs = list(itertools.pairwise(previous.step for previous in previous_reports))
    if has_explicit_step and all(before <= after for before, after in step_pairs):
        must_advance = not report.final and all(before < after for before, after in step_pairs)
        min_step = last.step + 1 if must_advance else last.step
        if report.step < min_step:
            return f"a resumed trial went from step {last.step} to step {report.step}"
    return None
