"""Model registration, and management of the `champion` and `challenger` aliases."""

import contextlib
import functools
import json
import re
import tempfile
import uuid
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import mlflow
from mlflow.entities.model_registry import ModelVersion
from mlflow.exceptions import MlflowException

from ipd.errors import InputError
from sweep import environment
from sweep.errors import RegistryAccessError, ServiceUnavailableError, SweepFailed
from sweep.naming import format_suggestion
from sweep.results.formatting import format_paths
from sweep.storage.locks import create_lock
from sweep.study.storage import call_database
from sweep.tracking.client import call_mlflow, get_or_none, has_error_code, iter_search_results

MAX_DESCRIPTION_LENGTH = 5000


@dataclass(frozen=True)
class PromotionDecision:
    """Whether a challenger becomes the champion, with the reason and the supporting data."""

    should_promote: bool
    reason: str
    evidence: Mapping[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class LoadedVersion:
    """A registered model version that has been downloaded to a temporary directory."""

    version: ModelVersion
    directory: Path
    """The root of the MLflow model."""
    file: Path
    """The file in `directory` from which the model is evaluated."""


VersionDownloader = Callable[[ModelVersion], contextlib.AbstractContextManager[LoadedVersion]]


@dataclass(frozen=True)
class ModelSubmission:
    """A run's model, submitted as a candidate for champion."""

    model_name: str
    run_id: str
    save_model: Callable[[Path], str | None]
    """Saves the files to upload at a path that does not exist yet. It returns the URI of the MLflow
    model, unless that is the uploaded directory itself."""
    evaluate: Callable[[LoadedVersion, LoadedVersion | None], PromotionDecision]
    """Compares the challenger with the champion, if any. It is called under every policy."""
    model_card: str
    """The model card, in Markdown. The version's description is the decision followed by this."""
    tags: Mapping[str, str] = field(default_factory=dict)
    policy: str = "if_better"
    """The spec's `promote`. A version that another policy rejected is evaluated again."""
    is_forced: bool = False
    """Whether to promote the model regardless of the evaluation, which is still recorded."""
    artifact_path: str = "model"
    """The directory of the run's artifacts that the files are uploaded to."""
    model_id: str | None = None
    """The id of the logged model that the version refers to, if any."""
    download: VersionDownloader | None = None
    """Downloads what `evaluate` reads. The default is `ModelRegistry.download_version`."""
    evidence_digest: str | None = None
    """Identifies evidence that can grow. A rejected version is evaluated again if it changes."""


def download_artifacts(uri: str, directory: Path) -> Path:
    """Download a file or directory into `directory`, and return its local path."""
    download = functools.partial(mlflow.artifacts.download_artifacts, uri, dst_path=str(directory))
    return Path(call_mlflow(download))


def parse_model_uri(uri: str) -> tuple[str, str]:
    """Split `models:/NAME@ALIAS` or `models:/NAME/VERSION` into its two parts.

    The alias defaults to `champion`.
    """
    model_name, *suffix = re.split("[@/]", uri.removeprefix("models:/"), maxsplit=1)
    return model_name, suffix[0] if suffix else "champion"


def was_forced(version: ModelVersion) -> bool:
    """Return True if `sweep promote --force` overrode a decision against `version`."""
    if "forced" in version.tags:
        return version.tags["forced"] == "true"
    # Release 0.1 recorded this only in the reason.
    return version.tags.get("reason", "").startswith("Forced by a person")


def _get_number(version: ModelVersion | None) -> int | None:
    return int(version.version) if version else None


@contextlib.contextmanager
def explain_registration_failure(model_name: str) -> Iterator[None]:
    """Say how to retry if the block raises SweepFailed."""
    try:
        yield
    except SweepFailed as error:
        raise type(error)(
            f"{model_name} could not be registered. Run the same command to retry; no trial is "
            f"repeated. Cause: {error}"
        ) from error


class ModelRegistry:
    """MLflow's model registry. A lock per model serialises changes to its aliases."""

    def __init__(self, client: mlflow.MlflowClient) -> None:
        self.client = client

    @contextlib.contextmanager
    def _lock_model(self, model_name: str) -> Iterator[None]:
        lock = create_lock(f"registry {model_name}", environment.get_study_url())
        with contextlib.ExitStack() as stack:
            call_database(lambda: stack.enter_context(lock.hold()))
            yield

    def find_version(
        self, model_name: str, alias_or_version: str = "champion"
    ) -> ModelVersion | None:
        """Return the version with the given alias or number, or None if there is none."""
        if alias_or_version.isdigit():
            return get_or_none(lambda: self.client.get_model_version(model_name, alias_or_version))
        return get_or_none(
            lambda: self.client.get_model_version_by_alias(model_name, alias_or_version)
        )

    def require_version(self, model_name: str, alias_or_version: str = "champion") -> ModelVersion:
        """Return the version with the given alias or number. Raise InputError if there is none."""
        version = self.find_version(model_name, alias_or_version)
        if version is None:
            hint = self._suggest_other_models(model_name) or " Run a sweep first."
            raise InputError(
                f"{model_name} has no version {alias_or_version!r} in the registry.{hint}"
            )
        return version

    def _suggest_other_models(self, model_name: str) -> str:
        """Return a sentence that names other models, unless there are none or this one exists."""
        names = [model.name for model in iter_search_results(self.client.search_registered_models)]
        if model_name in names or not names:
            return ""
        return format_suggestion(model_name, names) or f" Its models: {format_paths(names)}."

    def _create_model_if_absent(self, model_name: str) -> None:
        if self.client.search_registered_models(f"name = '{model_name}'"):
            return
        try:
            self.client.create_registered_model(model_name)
        except MlflowException as error:
            if error.error_code != "RESOURCE_ALREADY_EXISTS":  # It may be hidden from this user.
                raise

    def reserve_model(self, model_name: str) -> None:
        """Create the registered model if it is absent, and apply `check_write_access` to it.

        On a server with authentication, whoever creates a model may add versions to it.
        """
        call_mlflow(lambda: self._create_model_if_absent(model_name))
        self.check_write_access(model_name)

    def check_write_access(self, model_name: str) -> None:
        """Set and delete a tag, which needs the same permission as adding a version or an alias.

        Raises:
            RegistryAccessError: The model exists, and the server denies that permission.
        """
        key = f"check-{uuid.uuid4().hex}"
        try:
            if get_or_none(lambda: self.client.get_registered_model(model_name)):
                call_mlflow(lambda: self.client.set_registered_model_tag(model_name, key, "true"))
                call_mlflow(lambda: self.client.delete_registered_model_tag(model_name, key))
        except SweepFailed as error:
            if has_error_code(error, "PERMISSION_DENIED"):
                raise RegistryAccessError(
                    f"MLflow does not allow this user to add a version to {model_name}"
                ) from error
            raise

    @contextlib.contextmanager
    def download_version(self, version: ModelVersion) -> Iterator[LoadedVersion]:
        """Download `version` for the duration of the `with` block.

        Raises:
            SweepFailed: The version does not have exactly one model file.
        """
        uri = f"models:/{version.name}/{version.version}"
        with tempfile.TemporaryDirectory() as temporary_directory:
            directory = download_artifacts(uri, Path(temporary_directory))
            files = list(directory.glob("artifacts/*"))
            if len(files) != 1:
                raise SweepFailed(f"{uri} has no model file, or was not registered by a sweep")
            yield LoadedVersion(version, directory, files[0])

    def submit(self, submission: ModelSubmission, *, reevaluate: bool = False) -> ModelVersion:
        """Register a run's model, and promote it if its evaluation says so.

        Repeated calls register and evaluate the model only once.

        Args:
            submission: The model and its evaluation function.
            reevaluate: Evaluate the version even if it already has a decision.

        Returns:
            The version, whose tags `promoted`, `reason` and `evidence` record the decision.

        Raises:
            SweepFailed: MLflow is unavailable or rejects a request.
        """
        with (
            self._lock_model(submission.model_name),
            explain_registration_failure(submission.model_name),
        ):
            version = call_mlflow(lambda: self._get_or_create_version(submission))
            promoted = version.tags.get("promoted")
            has_same_inputs = (
                version.tags.get("policy") == submission.policy
                and version.tags.get("evidence_digest") == submission.evidence_digest
            )
            is_decided = promoted == "true" or (promoted == "false" and has_same_inputs)
            if reevaluate or not is_decided:
                self._evaluate_and_record(submission, version)
            return self.require_version(submission.model_name, str(version.version))

    def _evaluate_and_record(self, submission: ModelSubmission, version: ModelVersion) -> None:
        """Evaluate `version` against the champion, again if that is replaced in the meantime.

        The lock does not exclude a user who has another study database.
        """
        champion = self.find_version(submission.model_name)
        while _get_number(champion) != _get_number(version):
            self._set_alias(version, "challenger")
            decision = self._evaluate_challenger(submission, version, champion)
            evaluated_champion, champion = champion, self.find_version(submission.model_name)
            if _get_number(champion) == _get_number(evaluated_champion):
                self._apply_decision(submission, version, champion, decision)
                return
        # The champion was resubmitted, or the driver died just after moving the alias.
        self._set_tags(version, promoted="true")

    def _get_or_create_version(self, submission: ModelSubmission) -> ModelVersion:
        client, model_name, run_id = self.client, submission.model_name, submission.run_id
        for version in client.search_model_versions(
            f"name = '{model_name}' AND run_id = '{run_id}'"
        ):
            return client.get_model_version(model_name, version.version)
        self._create_model_if_absent(model_name)
        with tempfile.TemporaryDirectory() as directory:
            source = submission.save_model(Path(directory, "model"))
            client.log_artifacts(run_id, str(Path(directory, "model")), submission.artifact_path)
        source = source or f"{client.get_run(run_id).info.artifact_uri}/{submission.artifact_path}"
        return client.create_model_version(
            model_name, source, run_id, dict(submission.tags), model_id=submission.model_id
        )

    def _evaluate_challenger(
        self, submission: ModelSubmission, version: ModelVersion, champion: ModelVersion | None
    ) -> PromotionDecision:
        download = submission.download or self.download_version
        with contextlib.ExitStack() as stack:
            challenger = stack.enter_context(download(version))
            try:
                loaded_champion = stack.enter_context(download(champion)) if champion else None
            except ServiceUnavailableError:
                raise
            except SweepFailed as error:
                return PromotionDecision(
                    False, f"The champion cannot be loaded for comparison: {error}."
                )
            return submission.evaluate(challenger, loaded_champion)

    def _apply_decision(
        self,
        submission: ModelSubmission,
        version: ModelVersion,
        champion: ModelVersion | None,
        decision: PromotionDecision,
    ) -> None:
        """Record the decision on `version`, and move the `champion` alias accordingly."""
        is_override = submission.is_forced and not decision.should_promote
        if is_override:
            reason = f"Promotion was forced. {decision.reason}"
            decision = replace(decision, should_promote=True, reason=reason)
        heading = "Promoted" if decision.should_promote else "Not promoted"
        description = f"**{heading}.** {decision.reason}\n\n{submission.model_card}"
        description = description[:MAX_DESCRIPTION_LENGTH]
        call_mlflow(
            lambda: self.client.update_model_version(version.name, version.version, description)
        )
        self._set_tags(version, reason=decision.reason, evidence=json.dumps(decision.evidence))
        self._set_tags(version, forced=str(is_override).lower())
        if decision.should_promote:
            self._set_tags(version, displaced=str(champion.version) if champion else "none")
            self._set_alias(version, "champion")
        self._set_tags(
            version, promoted=str(decision.should_promote).lower(), policy=submission.policy
        )
        if submission.evidence_digest:
            self._set_tags(version, evidence_digest=submission.evidence_digest)

    def roll_back(self, model_name: str) -> ModelVersion:
        """Move the `champion` alias back to the previous champion, and return that version.

        Raises:
            InputError: There is no champion, or no previous champion.
        """
        with self._lock_model(model_name):
            champion = self.require_version(model_name)
            previous_version = champion.tags.get("displaced", "none")
            if previous_version == "none":
                raise InputError(
                    f"version {champion.version} of {model_name} has no previous champion "
                    "to roll back to"
                )
            restored = self.require_version(model_name, previous_version)
            self._set_alias(restored, "champion")
            self._set_alias(champion, "challenger")
            self._set_tags(champion, rolled_back_to=previous_version)
            return restored

    def _set_alias(self, version: ModelVersion, alias: str) -> None:
        set_alias = self.client.set_registered_model_alias
        call_mlflow(lambda: set_alias(version.name, alias, version.version))

    def _set_tags(self, version: ModelVersion, **tags: str) -> None:
        set_tag = functools.partial(
            self.client.set_model_version_tag, version.name, version.version
        )
        for key, value in tags.items():
            call_mlflow(functools.partial(set_tag, key, value))
