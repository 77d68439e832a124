"""Parsing and validation of a custom stage's command, before the sweep starts."""

import os
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

from ipd.config.nested_dict import NestedDict, flatten_dict
from ipd.errors import InputError
from sweep.naming import format_suggestion
from sweep.objectives.ambiguous_settings import resolve_added_keys
from sweep.objectives.command.digest import compute_command_digests
from sweep.objectives.command.metric_parser import MetricParser
from sweep.objectives.command.objective import CommandObjective, get_executable_search_path
from sweep.objectives.command.template import CommandTemplate
from sweep.objectives.command.workspace_template import WorkspaceTemplate
from sweep.objectives.directory_snapshot import DirectorySnapshot
from sweep.objectives.function.signature import SEED_KEY
from sweep.spec.custom_config import CustomStageConfig
from sweep.trial import Objective

if TYPE_CHECKING:
    from sweep.session import SweepSession


class CommandObjectiveFactory:
    """The `ObjectiveFactory` of a stage with a `command`.

    Args:
        stage_path: The stage's path in the spec, for error messages.
        config: The stage's config.
        probes: Settings that together cover every value that a trial may have.

    Raises:
        InputError: `command`, `pattern` or `shared` is invalid.
    """

    can_use_gpu, reads_device = True, False

    def __init__(
        self, stage_path: str, config: CustomStageConfig, probes: list[NestedDict]
    ) -> None:
        assert config.command is not None
        self._stage_path, self._config, self._probes = stage_path, config, probes
        self.project_directory = Path(config.folder).absolute()
        try:
            self._command = CommandTemplate(
                config.command, {name for probe in probes for name in probe}
            )
        except InputError as error:
            raise InputError(f"{stage_path}.command: {error}") from None
        self._probes = resolve_added_keys(
            stage_path, config, probes, self._find_placeholder, self._command.uses_setting
        )
        self._objective_spec = config.create_objective_spec()
        if config.pattern and config.metrics_from != "output":
            raise InputError(
                f"{stage_path}.pattern: the output is not parsed, since metrics_from is "
                f"{config.metrics_from}. Remove one of the two."
            )
        try:
            self._parser = MetricParser(config.pattern, self._objective_spec.primary_metric)
        except InputError as error:
            raise InputError(f"{stage_path}.pattern: {error}") from None
        try:
            self._check_settings()
        except InputError as error:
            raise InputError(f"{stage_path}.command: {error}") from None
        for path in config.shared:
            is_ancestor = set(Path(os.path.normpath(path)).parts) <= {".."}
            if Path(path).is_absolute() or is_ancestor:
                raise InputError(
                    f"{stage_path}.shared: expected a relative path such as data or ../out, "
                    f"got {path}"
                )

    def _find_placeholder(self, key: str) -> str | None:
        has_placeholder = any(path.partition(".")[0] == key for path in self._command.placeholders)
        return "the command has a placeholder for it" if has_placeholder else None

    def _check_settings(self) -> None:
        paths = dict.fromkeys(path for settings in self._probes for path in flatten_dict(settings))
        self._command.check_placeholders(paths)
        for path in paths:
            if not self._command.uses_setting(path):
                hint = format_suggestion(path, self._config.stage_keys)
                raise InputError(
                    f"the command has no placeholder for the setting {path}. Add {{{path}}}, or "
                    f"{{settings}} to pass every setting as --name=value, or {{overrides}} for "
                    f"Hydra's name=value.{hint}"
                )

    def _iter_probe_commands(self) -> Iterator[list[str]]:
        return (self._command.render(settings, {}) for settings in self._probes)

    def _check_executables(self) -> None:
        for name in {arguments[0] for arguments in self._iter_probe_commands() if arguments}:
            executable = str(self.project_directory / name) if os.sep in name else name
            if not shutil.which(executable, path=get_executable_search_path()):
                hint = " To set an environment variable, begin with `env`." if "=" in name else ""
                raise InputError(f"{name} is not an executable program.{hint}")

    def load_code(self) -> dict[str, str]:
        directory = self.project_directory
        if not directory.is_dir():
            raise InputError(f"{self._stage_path}.folder: no such directory: {directory}")
        try:
            self._check_executables()
            self._snapshot = DirectorySnapshot.read(directory, self._config.shared)
            return compute_command_digests(self._iter_probe_commands(), self._snapshot)
        except InputError as error:
            raise InputError(f"{self._stage_path}.command: {error}") from None

    @property
    def takes_seed(self) -> bool:
        return self._command.uses_setting(SEED_KEY)

    @property
    def is_resumable(self) -> bool:
        return self._config.resumable

    @property
    def defaults(self) -> NestedDict:
        return {}

    def create_objective(self, session: SweepSession) -> Objective:
        return CommandObjective(
            command_template=self._command,
            parser=self._parser if self._config.metrics_from == "output" else None,
            primary_metric=self._objective_spec.primary_metric,
            required_metrics=(*self._objective_spec.directions, *self._objective_spec.constraints),
            workspace_template=WorkspaceTemplate.create(
                self._snapshot, self._iter_probe_commands()
            ),
            is_resumable=self.is_resumable,
            keeps_best_step=self._objective_spec.aggregate == "best",
        )
