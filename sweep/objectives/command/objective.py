"""A user's command as an objective. Each trial runs it in a copy of the project directory."""

import contextlib
import functools
import itertools
import math
import os
import shlex
import signal
import socket
import sys
from collections.abc import Generator
from dataclasses import dataclass, replace
from pathlib import Path

from sweep.errors import MAX_LINE_LENGTH, TrialError
from sweep.objectives.command.checkpointer import QUIET_PERIOD_S, Checkpointer
from sweep.objectives.command.event_files import ScalarGrouper
from sweep.objectives.command.metric_parser import MetricParser, get_step
from sweep.objectives.command.process import PrintedReport, RunningCommand
from sweep.objectives.command.template import CommandTemplate
from sweep.objectives.command.workspace import Workspace, has_checkpoint_files, open_workspace
from sweep.objectives.command.workspace_template import WorkspaceTemplate
from sweep.objectives.inputs.recorder import InputRecorder
from sweep.redaction import COMMAND_KEY, mask_secrets, redact_text, register_secrets_from_settings
from sweep.tracking.run_redirect import create_tag_env_vars
from sweep.trial import Report, Trial

MAX_QUEUED_REPORTS = 1000
"""Above this, reports without the primary metric are merged, so that the driver can keep up."""
MAX_BURST_S = 1
"""A command that prints continuously runs this far ahead of the decision to stop it."""
_THREAD_COUNT_ENV_VARS = ("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS")
_MAX_ERROR_PREFIX_LENGTH = 60


def get_executable_search_path() -> str:
    """Return a PATH on which `python` is the activated environment's, or else the sweep's."""
    user_path, interpreter_directory = (
        os.environ.get("PATH", os.defpath),
        Path(sys.executable).parent,
    )
    if os.environ.get("VIRTUAL_ENV") or os.environ.get("CONDA_PREFIX"):
        return f"{user_path}{os.pathsep}{interpreter_directory}"
    return f"{interpreter_directory}{os.pathsep}{user_path}"


def _find_free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def _create_env_vars(trial: Trial, workspace: Workspace) -> dict[str, str]:
    thread_count = max(1, trial.cpus // max(1, math.ceil(trial.gpus)))
    port = str(_find_free_port())
    return {
        **os.environ,
        **dict.fromkeys(_THREAD_COUNT_ENV_VARS, str(thread_count)),
        **dict.fromkeys(("MASTER_PORT", "PET_MASTER_PORT"), port),  # torchrun reads the second
        **create_tag_env_vars(trial.prefix),
        "PATH": get_executable_search_path(),
        "PWD": str(workspace.working_directory),
        "TERM": "dumb",
        "SWEEP_TRIAL": str(trial.number),
        "SWEEP_CHECKPOINTS": str(workspace.checkpoint_directory),
    }


def _select_cause_lines(lines: list[str]) -> list[str]:
    """Return the last three `lines`, without the frames of a Python traceback that ends there."""
    tail = lines[-3:]
    if any(line.startswith('  File "') for line in lines):
        return list(itertools.dropwhile(lambda line: line.startswith("  "), tail)) or tail
    return tail


def _create_exit_error(command: RunningCommand) -> TrialError:
    """Return an error with the end of the output in its first line, and more output below it."""
    assert command.exit_code is not None
    reason = f"exited with status {command.exit_code}"
    if command.exit_code < 0:
        reason = f"was terminated by a signal ({signal.strsignal(-command.exit_code)})"
    lines = [redact_text(line) for line in command.last_lines]
    tail = " | ".join(line.strip() for line in _select_cause_lines(lines))
    tail = tail[_MAX_ERROR_PREFIX_LENGTH - MAX_LINE_LENGTH :]
    return TrialError("\n".join([f"the command {reason}: {tail or 'no output'}", "", *lines]))


@dataclass(frozen=True)
class CommandObjective:
    """Runs the command for one trial, and yields a report for each line of metrics."""

    command_template: CommandTemplate
    parser: MetricParser | None
    """None if the metrics come from TensorBoard event files."""
    primary_metric: str
    required_metrics: tuple[str, ...]
    """The objectives and the constrained metrics."""
    workspace_template: WorkspaceTemplate
    is_resumable: bool
    keeps_best_step: bool = False
    """Whether the files of the best step are kept, for which every step needs a checkpoint."""

    @functools.cached_property
    def _recorder(self) -> InputRecorder:
        return InputRecorder(self.workspace_template.project.original)

    def _start_command(self, trial: Trial, workspace: Workspace) -> RunningCommand:
        builtin_values = {
            "trial": trial.number,
            "cpus": trial.cpus,
            "gpus": math.ceil(trial.gpus),
            "checkpoints": str(workspace.checkpoint_directory),
            "seed": 0,
        }
        template = self.command_template
        # Secrets are masked before quoting, which would change their spelling.
        masked_arguments = template.render(mask_secrets(trial.settings), builtin_values)
        masked_arguments = mask_secrets({COMMAND_KEY: masked_arguments})[COMMAND_KEY]
        print(f"$ {shlex.join(masked_arguments)}", flush=True)  # the first line of the trial's log
        register_secrets_from_settings({COMMAND_KEY: template.words})
        arguments = template.render(trial.settings, builtin_values)
        env_vars = _create_env_vars(trial, workspace) | self._recorder.create_hook_env_vars()
        metric_source = self.parser or ScalarGrouper(self.primary_metric, self.required_metrics)
        return RunningCommand(arguments, workspace, env_vars, metric_source)

    def _get_next_report(self, command: RunningCommand) -> PrintedReport | None:
        """Return None once the command has exited and its reports are consumed."""
        command.wait_for_event()
        if command.parse_error:
            raise command.parse_error
        if not command.reports:
            return None
        report = command.reports.popleft()
        while (
            len(command.reports) > MAX_QUEUED_REPORTS and self.primary_metric not in report.metrics
        ):
            next_report = command.reports.popleft()
            report = next_report._replace(metrics=report.metrics | next_report.metrics)
        return report

    def __call__(self, trial: Trial) -> Generator[Report, None, Report]:
        with contextlib.ExitStack() as stack:
            workspace = stack.enter_context(open_workspace(self.workspace_template, trial))
            command = stack.enter_context(contextlib.closing(self._start_command(trial, workspace)))
            # This exits before the command is closed, which deletes the workspace.
            stack.enter_context(
                self._recorder.record_attempt(
                    trial, workspace.list_read_files, workspace.find_original
                )
            )
            workspace.keeps_best_step = self.keeps_best_step
            saves_steps = self.is_resumable or self.keeps_best_step
            checkpointer = Checkpointer(workspace, command) if saves_steps else None
            if checkpointer:
                checkpointer.wait_for_first_report()
            report_count, last_report = trial.reports, Report({})
            while printed := self._get_next_report(command):
                report_count += 1
                step = get_step(printed.metrics)
                report = Report(printed.metrics, report_count if step is None else step)
                if checkpointer:
                    checkpoint = checkpointer.capture_checkpoint(printed.time)
                    report = replace(report, checkpoint=checkpoint)
                else:
                    command.wait_for_event(QUIET_PERIOD_S)  # it may be about to exit
                # A burst of reports may be the end of the work, followed only by a slow exit.
                is_superseded = bool(command.reports) and command.wait_until_quiet(
                    QUIET_PERIOD_S, printed.time + MAX_BURST_S
                )
                if command.exit_code == 0 and not command.reports:
                    last_report = report  # it is returned, so that the trial is not pruned
                else:
                    last_report = Report({}, report.step)
                    yield replace(report, is_draining=is_superseded)
            if command.exit_code:
                raise _create_exit_error(command)
            snapshot = workspace.save_final_snapshot()
            has_state = has_checkpoint_files(snapshot) or (saves_steps and snapshot.entries)
            return replace(last_report, checkpoint=snapshot.to_bytes() if has_state else None)
