"""Loading and validation of a custom stage's function, before the sweep starts."""

import contextlib
import functools
import re
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from ipd.config.nested_dict import NestedDict
from ipd.errors import InputError
from ipd.usercode.discovery import bundle_entry_point
from ipd.usercode.importer import SourceBundle
from sweep.objectives.ambiguous_settings import resolve_added_keys
from sweep.objectives.directory_snapshot import DirectorySnapshot
from sweep.objectives.function.case_labels import add_case_labels, collect_setting_names
from sweep.objectives.function.objective import FunctionObjective
from sweep.objectives.function.signature import SEED_KEY, CallSignature
from sweep.objectives.function.signature_probe import probe_signature
from sweep.objectives.function.user_function import UserFunction
from sweep.spec.code_digest import compute_code_digests
from sweep.spec.custom_config import CustomStageConfig
from sweep.storage.backends import DirectoryStore
from sweep.tracking.run_redirect import TrackingConfig
from sweep.trial import Objective

if TYPE_CHECKING:
    from sweep.session import SweepSession


class PreparedFunction(NamedTuple):
    """A function whose signature has been checked against the stage's settings."""

    function: UserFunction
    signature: CallSignature
    digests: dict[str, str]
    """Its contribution to the sweep's identity, by module name."""


def _find_setting_evidence(signature: CallSignature, code: SourceBundle, key: str) -> str | None:
    """Return a clause that says how a function is known to take the setting `key`, if it is."""
    if key in signature.keyword_names:
        return "the function has a parameter with that name"
    lookup = re.compile(rf"""(settings|kwargs)(\[|\.get\(|\.pop\()["']{key}["']""".encode())
    if signature.takes_trial or signature.has_var_keyword:
        for file in code.files.values():
            if lookup.search(file.source):
                return f"{Path(file.path).name} reads a setting with that name"
    return None


class FunctionObjectiveFactory:
    """The `ObjectiveFactory` of a stage with a `function`, or of a `sweep.search` call.

    Args:
        stage_path: The stage's path in the spec, for error messages.
        config: The stage's config.
        probes: Settings that together cover every value that a trial may have.
    """

    def __init__(
        self, stage_path: str, config: CustomStageConfig, probes: list[NestedDict]
    ) -> None:
        self._stage_path, self._config, self._probes = stage_path, config, probes
        self._has_seeds = config.seeds > 1

    @contextlib.contextmanager
    def _prefix_errors(self) -> Iterator[None]:
        try:
            yield
        except InputError as error:
            location = f"{self._stage_path}.function: {self._config.function}"
            raise InputError(f"{location}: {error}") from error

    def _prepare_function(self) -> PreparedFunction:
        config = self._config
        assert config.function is not None
        names = collect_setting_names(config, self._probes).union(config.list_ambiguous_keys())
        with self._prefix_errors():
            function = UserFunction(bundle_entry_point(config.function, Path.cwd()))
            signature = probe_signature(function, names)
        self._probes = resolve_added_keys(
            self._stage_path,
            config,
            self._probes,
            functools.partial(_find_setting_evidence, signature, function.code),
            lambda key: signature.takes_trial or signature.accepts_keyword(key),
        )
        with self._prefix_errors():
            self._probes = add_case_labels(config, signature, self._probes)
            for settings in self._probes:
                signature.check_settings(settings, has_seeds=self._has_seeds)
        return PreparedFunction(function, signature, compute_code_digests(function.code))

    def load_code(self) -> dict[str, str]:
        prepared: PreparedFunction = self._config.python_function or self._prepare_function()
        self._function, self._signature = prepared.function, prepared.signature
        return prepared.digests

    @property
    def takes_seed(self) -> bool:
        return self._signature.takes_trial or self._signature.accepts_keyword(SEED_KEY)

    @property
    def can_use_gpu(self) -> bool:
        return self._function.can_use_gpu

    @property
    def reads_device(self) -> bool:
        return self._signature.takes_trial

    @property
    def is_resumable(self) -> bool:
        return self._signature.takes_trial

    @property
    def defaults(self) -> NestedDict:
        return self._signature.defaults

    @property
    def project_directory(self) -> Path:
        return Path(self._function.code.directory)

    def create_objective(self, session: SweepSession) -> Objective:
        fetch_snapshot = None
        if not isinstance(session.store, DirectoryStore):  # which implies a single machine
            snapshot = DirectorySnapshot.read(self.project_directory, must_be_complete=False)
            fetch_snapshot = session.cluster.share_object(snapshot)
        return FunctionObjective(
            function=self._function,
            signature=self._signature,
            has_seeds=self._has_seeds,
            tracking=TrackingConfig.from_environment(session.mirror.experiment.id),
            working_directory=str(Path.cwd()),
            fetch_snapshot=fetch_snapshot,
        )
