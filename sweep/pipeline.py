"""The steps of a sweep, from validating its spec to writing its HTML report.

Every check that can reject the spec runs before any trial. Modules that import Optuna, Ray or
MLflow are imported late, so that an invalid spec fails quickly and Ray starts in parallel.
"""

import contextlib
import functools
import importlib.metadata
import re
import subprocess
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING

from ipd.errors import InputError
from sweep import environment
from sweep.doctor.remedies import append_remedy
from sweep.execution.processes import install_sigterm_handler
from sweep.execution.ray_backend.local_cluster import LocalCluster
from sweep.naming import check_name
from sweep.redaction import register_secrets_from_settings
from sweep.results.formatting import format_paths
from sweep.spec.identity import SweepIdentity
from sweep.spec.model import OptunaSource, Spec
from sweep.stages import get_stage_types
from sweep.stages.base import SUMMARY_SPEC_KEYS
from sweep.stages.continuation import check_further_section, check_further_trials
from sweep.storage.backends import open_store

if TYPE_CHECKING:
    from sweep.execution.ray_backend.cluster import Cluster
    from sweep.reporting.progress import ProgressDisplay
    from sweep.session import SweepSession
    from sweep.storage.object_store import ObjectStore
    from sweep.study.header import SweepHeader
    from sweep.study.reader import StoredSweep
    from sweep.study.storage import StudyStorage
    from sweep.tracking.client import MlflowClient
    from sweep.tuning.external_study import ExternalStudy


def get_release() -> str:
    """Return the package's version, with the commit appended if it runs from a git checkout."""
    version = importlib.metadata.version("ipd-sweep")
    root = Path(__file__).parent.parent
    if (root / ".git").exists():
        with contextlib.suppress(OSError, subprocess.CalledProcessError):
            command = ["git", "describe", "--always", "--dirty"]
            version += "+" + subprocess.check_output(command, cwd=root, text=True).strip()
    return version


@dataclass(frozen=True)
class FinishedSweep:
    """The result of `Pipeline.run`."""

    stored: StoredSweep
    find_run_id: Callable[[str], str | None]
    """Returns the id of the MLflow run for a trial's store prefix."""


class Pipeline:
    """A validated spec and its stages, ready to run.

    Args:
        spec: The sweep's spec.
        source: The preset or spec file, which is used in error messages and the default name.
        legacy_code: `SweepIdentity.code` as an earlier release computed it, if that differs.

    Raises:
        InputError: The spec is invalid.
    """

    def __init__(self, spec: Spec, source: str, legacy_code: dict[str, str] | None = None) -> None:
        self.spec, self.source, self._legacy_code = spec, source, legacy_code
        self._changed_input_notice: str | None = None
        register_secrets_from_settings(spec.dump_explicit_settings())
        stage_types = get_stage_types()
        try:
            if spec.name is not None:
                check_name(spec.name, "name")
            if spec.name == "Default":  # Its artifacts would be written to the working directory.
                raise InputError("name cannot be Default, which is MLflow's default experiment")
            check_further_section(spec)
            self.stages = [
                stage_type(spec) for stage_type in stage_types if stage_type.is_enabled(spec)
            ]
            if not self.stages:
                sections = ", ".join(stage_type.SPEC_SECTION for stage_type in stage_types)
                raise InputError(f"there is no stage to run; add one of these sections: {sections}")
            self.warnings = [
                warning
                for stage_type in stage_types
                for warning in stage_type.check_unused_keys(spec)
            ]
        except ValueError as error:
            raise InputError(f"{source}: {error}") from error
        self.warnings += [warning for stage in self.stages for warning in stage.list_warnings()]

    @functools.cached_property
    def identity(self) -> SweepIdentity:
        """The sweep's identity. The first access loads the user's code and validates the data."""
        code_digests: dict[str, str] = {}
        data_digests: dict[str, str] = {}
        for stage in self.stages:
            code_digests |= stage.load_code()
        settings = self.spec.get_identity_settings()
        partial_identity = SweepIdentity(settings=settings, data={}, code=code_digests)
        partial_identity = self._find_legacy_identity(partial_identity) or partial_identity
        list_candidates = functools.cache(lambda: self._list_resumable_headers(partial_identity))
        for stage in self.stages:
            data_digests |= stage.load_data(list_candidates)
        identity = partial_identity.model_copy(update={"data": data_digests})
        if identity != identity.omit_legacy_defaults():
            for header in list_candidates():
                if self.spec.name or header.identity.data == data_digests:
                    return header.to_stored_identity(identity)
        return identity

    @functools.cached_property
    def name(self) -> str:
        """The spec's `name`, or else a name derived from the identity.

        Sweeps that have the same identity, but whose trials read different input files, get the
        suffixes -2, -3 and so on. A stored sweep whose input files are unchanged is resumed.
        """
        default_name = self.identity.compute_default_name(self.source)
        if self.spec.name or not self.spec.custom:
            return self.spec.name or default_name
        max_suffix = 0
        for name, header in self._iter_headers(default_name):
            if match := re.fullmatch(rf"{re.escape(default_name)}(?:-(\d+))?", name):
                if not (changed_paths := self._find_changed_inputs(header)):
                    self._changed_input_notice = None
                    return name
                max_suffix = max(max_suffix, int(match[1] or 1))
                self._changed_input_notice = self._changed_input_notice or (
                    f"{format_paths(changed_paths)} changed after the trials of {name} read it, "
                    "so this is a new sweep."
                )
        return f"{default_name}-{max_suffix + 1}" if max_suffix else default_name

    def _find_changed_inputs(self, header: SweepHeader) -> list[str]:
        return [path for stage in self.stages for path in stage.find_changed_inputs(header)]

    def _check_inputs(self, header: SweepHeader, *, accept_change: bool) -> None:
        """Reject an explicitly named sweep if a file that its trials read has changed."""
        if accept_change:
            for stage in self.stages:
                stage.accept_changed_inputs(header)
        elif self.spec.name and (changed_paths := self._find_changed_inputs(header)):
            raise InputError(
                f"{format_paths(changed_paths)} changed after the trials of {self.name} read "
                "it. Give this sweep a new name, or keep those trials with --accept-code-change "
                "(in Python, accept_code_change=True)."
            )

    def _iter_headers(self, name_prefix: str = "") -> Iterator[tuple[str, SweepHeader]]:
        """Yield the name and header of the sweep that the spec names, or else of every sweep."""
        from sweep.study.storage import StudyStorage

        if not StudyStorage.exists():
            return
        with append_remedy("database"):
            storage = StudyStorage()
        for name in [self.spec.name] if self.spec.name else reversed(storage.list_sweep_names()):
            if name.startswith(name_prefix) and (header := storage.load_header(name)):
                yield name, header

    def _would_resume(self, identity: SweepIdentity, name: str, header: SweepHeader) -> bool:
        """Return whether `identity`, with the stored sweep's data, would get that sweep's name."""
        if self.spec.name:
            return name == self.spec.name
        full_identity = identity.model_copy(update={"data": header.identity.data})
        return name == header.to_stored_identity(full_identity).compute_default_name(self.source)

    def _list_resumable_headers(self, identity: SweepIdentity) -> list[SweepHeader]:
        """Return the sweeps that `identity` resumes if their data is the same, the latest first."""
        return [
            header
            for name, header in self._iter_headers()
            if self._would_resume(identity, name, header)
        ]

    def _find_legacy_identity(self, identity: SweepIdentity) -> SweepIdentity | None:
        """Return the identity under which an earlier release stored this sweep, if it did."""
        if not self._legacy_code:
            return None
        from sweep.study.migrations import to_legacy_identity

        for name, header in self._iter_headers():
            legacy_identity = to_legacy_identity(identity, self._legacy_code, header)
            if legacy_identity and self._would_resume(legacy_identity, name, header):
                return legacy_identity
        return None

    def _list_source_sweeps(self) -> list[str]:
        names = [name for stage in self.stages for name in stage.list_source_sweeps()]
        source = self.spec.learn_from
        return [*names, source] if source and isinstance(source, str) else names

    @functools.cached_property
    def _warm_start_source(self) -> ExternalStudy | str | None:
        """The name of the sweep in `learn_from`, or its Optuna study if a stage can use that."""
        from sweep.tuning.external_study import ExternalStudy

        spec = self.spec
        if not isinstance(spec.learn_from, OptunaSource):
            return spec.learn_from
        study, mismatches = ExternalStudy.load(spec.learn_from), []
        for path, config in spec.get_stage_configs().items():
            # A built-in stage minimises a metric whose name depends on its data.
            stage_metric = "score" if path in spec.get_builtin_configs() else None
            objective_spec = config.create_objective_spec(stage_metric)
            if study.select_trials(config.space, objective_spec):
                return study
            mismatches.append(
                f"For {path}, {study.explain_mismatch(config.space, objective_spec)}."
            )
        raise InputError(" ".join([f"learn_from: no stage can use {study}.", *mismatches]))

    def _check_source_sweeps(self, storage: StudyStorage) -> None:
        """Check that the source sweeps exist, and that `learn_from` has a stage in common."""
        from sweep.study.reader import require_header

        spec = self.spec
        headers = {name: require_header(storage, name) for name in self._list_source_sweeps()}
        if (source := self._warm_start_source) and isinstance(source, str):
            source_stages = headers[source].stages
            if source_stages.keys().isdisjoint([*spec.get_builtin_configs(), *spec.custom]):
                raise InputError(
                    f"learn_from: the sweep {source} has none of this spec's stages; "
                    f"it has {', '.join(source_stages) or 'none'}"
                )

    def _log_start(self, session: SweepSession) -> None:
        session.log(f"{'Resuming' if session.is_resumed else 'Starting'} the sweep {session.name}")
        for path, (old, new) in session.widened_settings.items():
            session.log(f"{path} is widened from {old} to {new}; the finished trials are kept")
        if self._changed_input_notice:
            session.log(self._changed_input_notice)
        if session.is_resumed or self.spec.name:
            return
        if narrower_name := self._find_narrower_sweep(session):
            session.log(
                f"This spec widens the search space of {narrower_name}. "
                f"To reuse its trials, set `name` to {narrower_name}."
            )

    def _find_narrower_sweep(self, session: SweepSession) -> str | None:
        """Return the latest sweep of the same source that this one widens, if its code matches."""
        stem = session.name.rpartition("-")[0]
        for name in reversed(session.storage.list_sweep_names()):
            header = session.storage.load_header(name) if name.rpartition("-")[0] == stem else None
            if header and self.identity.is_widening_of(header.identity):
                return None if self.identity.find_changed_code(header.identity) else name
        return None

    def _open_store(self) -> ObjectStore:
        store_url = environment.resolve_store_url(self.spec.store)
        with append_remedy("store"):
            return open_store(store_url)

    def _connect_to_services(self, store: ObjectStore) -> tuple[StudyStorage, MlflowClient]:
        """Connect to the study database and MLflow, and run the checks that need no cluster."""
        with append_remedy("store"):
            store.check_access()
        from sweep.study.storage import StudyStorage
        from sweep.tracking.client import connect_to_mlflow

        with append_remedy("database"):
            storage = StudyStorage()
        with append_remedy("MLflow"):
            client = connect_to_mlflow()
        self._check_source_sweeps(storage)
        check_further_trials(self.spec, self.name, self.stages)
        return storage, client

    def check_before_submission(self, *, accept_code_change: bool) -> None:
        """Run the checks that need no cluster, for a sweep whose driver starts on another host.

        Raises:
            InputError: A service is unusable, or the spec conflicts with the stored sweep.
        """
        name = self.name
        storage, _ = self._connect_to_services(self._open_store())
        if storage.is_running(name):
            raise InputError(f"the sweep {name} is already running")
        if (header := storage.load_header(name)) is None:
            return
        self.identity.check_can_resume(header.identity, name, accept_code=accept_code_change)
        if not accept_code_change:
            self._check_inputs(header, accept_change=False)

    def _connect_to_cluster(
        self, local_cluster: LocalCluster | None, exit_stack: contextlib.ExitStack
    ) -> Cluster:
        """Connect to Ray, and check that it can provide every stage's resources."""
        from sweep.execution.ray_backend.cluster import Cluster

        with append_remedy("Ray"):
            cluster = Cluster.connect(local_cluster)
        exit_stack.callback(cluster.close)
        for path, config in self.spec.get_stage_configs().items():
            cluster.resolve_resources(path, config, can_use_gpu=False)
        return cluster

    def run(self, display: ProgressDisplay, *, accept_code_change: bool = False) -> FinishedSweep:
        """Run or resume the sweep.

        Args:
            display: Receives the progress output.
            accept_code_change: Resume even if the user's code or input files have changed.

        Raises:
            InputError: A service is unusable, or the spec conflicts with the stored sweep.
            SweepFailed: The sweep started but cannot continue.
        """
        spec, store = self.spec, self._open_store()
        install_sigterm_handler()
        with contextlib.ExitStack() as exit_stack:
            # The local cluster starts while the data is validated. It must be created before Ray
            # is imported.
            local_cluster = None
            if not environment.get_ray_address():
                local_cluster = LocalCluster(preload_tune=not spec.get_builtin_configs())
                exit_stack.callback(local_cluster.stop)
            name = self.name
            storage, client = self._connect_to_services(store)
            from sweep.doctor.preflight import check_model_registration, run_preflight_checks
            from sweep.execution.ray_backend.node_types import check_store_on_all_nodes
            from sweep.reporting.report_writer import ReportWriter, get_report_path
            from sweep.session import LaunchConfig, SweepSession

            cluster = self._connect_to_cluster(local_cluster, exit_stack)
            check_store_on_all_nodes(cluster, store, display.log)
            for warning in run_preflight_checks(store.url):
                display.log(f"Warning: {warning}")
            launch = LaunchConfig(
                name=name,
                identity=self.identity,
                spec=spec.dump_explicit_settings(),
                release=get_release(),
                seed=spec.seed,
                learn_from=self._warm_start_source,
                accept_code_change=accept_code_change,
                source_sweeps=self._list_source_sweeps(),
                stage_groups={
                    name: group
                    for stage in self.stages
                    for name, group in stage.STAGE_GROUPS.items()
                },
                summary_spec_keys=SUMMARY_SPEC_KEYS,
            )
            session = SweepSession(launch, store, storage, client, cluster, display)
            self._check_inputs(session.header, accept_change=accept_code_change)
            with ReportWriter(session.load_stored_sweep) as report_writer, session:
                self._log_start(session)
                session.log(f"HTML report (updated as the sweep runs): {get_report_path(name)}")
                for stage in self.stages:
                    check_model_registration(session, stage.estimate_model_sizes())
                    stage.prepare(session)
                for stage in self.stages:
                    stage.run(session)
                stored_sweep = session.load_stored_sweep()
                report_writer.publish(stored_sweep, session.mirror)
        final_sweep = replace(stored_sweep, header=session.header)
        return FinishedSweep(final_sweep, session.mirror.find_run_id)
