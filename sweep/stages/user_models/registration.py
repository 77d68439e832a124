"""The `register` key of a custom stage: its checks during a search, and the final registration."""

import tempfile
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from mlflow.entities.model_registry import ModelVersion

from sweep.errors import ArtifactUploadError, SweepFailed, format_error
from sweep.reporting.trial_outputs import TrialOutputs
from sweep.results.formatting import format_paths
from sweep.results.records import SearchResult, TrialRecord
from sweep.results.stage_summary import ReportSection, StageSummary
from sweep.stages.promotion import list_winners
from sweep.stages.promotion_policy import create_registry_sections, create_winner_info
from sweep.stages.user_models.comparison import IncomparableScoresError, check_same_objectives
from sweep.stages.user_models.files import download_scores, write_trial_files
from sweep.stages.user_models.metadata import get_summary_name
from sweep.stages.user_models.scores import ModelScores
from sweep.stages.user_models.submission import create_submission
from sweep.storage.transient_errors import ErrorCategory, classify_error
from sweep.study.trial_lookup import TrialHandle
from sweep.tracking.access_checks import check_directory_upload
from sweep.tracking.registry import explain_registration_failure

if TYPE_CHECKING:
    from sweep.session import SweepSession


class StageRegistration:
    """Registers the best trial of the custom stage `stage` as a version of `model_name`."""

    def __init__(self, sweep: SweepSession, stage: str, model_name: str, policy: str) -> None:
        self._sweep, self._stage, self._model_name, self._policy = sweep, stage, model_name, policy
        mirror = sweep.mirror
        uses_http = mirror.client.tracking_uri.startswith("http")
        self._probe_run_id = mirror.get_or_create_report_run() if uses_http else None
        """The run that `check_first_upload` uploads to, or None if there is nothing to check."""

    def warn_if_incomparable(self, directions: dict[str, int]) -> None:
        """Log a warning if no trial with these objectives can be compared with the champion."""
        champion = self._sweep.registry.find_version(self._model_name)
        if champion is None or self._policy != "if_better":
            return
        try:
            with download_scores(champion) as loaded:
                scores = ModelScores.model_validate_json(loaded.file.read_bytes())
            check_same_objectives(directions, scores)
        except (SweepFailed, IncomparableScoresError) as error:
            self._sweep.log(
                f"Warning: {self._stage} cannot be compared with the champion of "
                f"{self._model_name} ({error}), so only `sweep promote --force` can replace it."
            )

    def check_first_upload(self, result: SearchResult, record: TrialRecord) -> None:
        """Upload the first stopped trial's files, whose size was unknown at the start.

        Raises:
            SweepFailed: The tracking server rejects the files.
        """
        run_id = self._probe_run_id
        if not run_id or result.stage != self._stage or record.state not in ("paused", "complete"):
            return
        self._probe_run_id = None
        trial = TrialHandle(self._sweep.load_stored_sweep(), result, record)
        if not TrialOutputs(trial).names:
            return
        with tempfile.TemporaryDirectory() as directory:
            write_trial_files(trial, Path(directory))
            try:
                check_directory_upload(self._sweep.mirror.client, run_id, Path(directory))
            except ArtifactUploadError as error:
                if classify_error(error) is ErrorCategory.PERMANENT:  # An outage may end in time.
                    raise SweepFailed(
                        f"{self._model_name} could not be registered, since MLflow rejects the "
                        f"files of {trial.name}. Raise the upload limit of the server or its "
                        f"proxy, and run the same command to resume. Cause: {format_error(error)}"
                    ) from error
                self._sweep.log(f"Warning: registration may fail later: {format_error(error)}")

    def _submit_trial(self, trial: TrialHandle) -> ModelVersion:
        run_id = self._sweep.mirror.get_or_create_trial_run(trial.result, trial.record)
        self._sweep.log(f"Registering {trial.name} as {self._model_name}")
        with explain_registration_failure(self._model_name):
            submission = create_submission(trial, run_id, self._model_name, self._policy)
        version = self._sweep.registry.submit(submission)
        self._sweep.log(" ".join(section.text for section in create_registry_sections(version)))
        return version

    def _describe_pareto_front(self, result: SearchResult) -> ReportSection:
        names = [f"{result.short_name}-{record.number}" for record in result.compute_pareto_front()]
        text = (
            f"Nothing was registered, since no trial is the best on every objective. Choose from "
            f"{format_paths(names)}, and run `sweep promote {self._sweep.name}/TRIAL`."
        )
        title = f"{self._model_name} in the registry"
        return ReportSection("evidence", title, text, in_summary=True)

    def register_best_trial(self) -> None:
        """Submit the best trial, if there is a single one, and summarise the decision."""
        sweep = self._sweep.load_stored_sweep()
        result, details = sweep.stages[self._stage], None
        best, *other_winners = list_winners(result)
        if other_winners:
            sections = [self._describe_pareto_front(result)]
        else:
            version = self._submit_trial(TrialHandle(sweep, result, best))
            sections = [
                replace(section, in_summary=True) for section in create_registry_sections(version)
            ]
            if not result.finalists:  # Otherwise, the summary of the seeds has the details.
                details = create_winner_info(version)
        summary = StageSummary(sections, stage=self._stage, best_trial=details)
        name = get_summary_name(self._stage)
        self._sweep.save_stage_summary(name, result, lambda: summary, summary.to_bytes().decode())
