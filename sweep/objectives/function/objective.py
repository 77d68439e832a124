"""A user's function as an objective, on a node that may lack the project directory."""

import functools
import tempfile
from collections.abc import Callable, Generator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from sweep.objectives.directory_snapshot import DirectorySnapshot
from sweep.objectives.function.signature import CallSignature
from sweep.objectives.function.trial_launcher import TrialLauncher
from sweep.objectives.function.trial_process import TrialProgram
from sweep.objectives.function.user_function import UserFunction
from sweep.objectives.inputs.recorder import InputRecorder
from sweep.tracking.run_redirect import TrackingConfig
from sweep.trial import Trial


@dataclass
class FunctionObjective:
    """Runs each trial of `function` in a new process."""

    function: UserFunction
    signature: CallSignature
    has_seeds: bool
    """Whether the stage repeats its finalists with more seeds."""
    tracking: TrackingConfig
    working_directory: str
    """The driver's working directory."""
    fetch_snapshot: Callable[[], DirectorySnapshot] | None
    """Fetches the project directory. None if every node has it."""

    def _has_project_files(self) -> bool:
        code = self.function.code
        paths = (file.path for file in code.files.values() if file.path.startswith(code.directory))
        return all(Path(path).exists() for path in (code.directory, self.working_directory, *paths))

    def _locate_function(self) -> tuple[UserFunction, str]:
        """Return the function and its working directory on this node."""
        if self.fetch_snapshot is None or self._has_project_files():
            return self.function, self.working_directory
        self._temporary_directory = tempfile.TemporaryDirectory(prefix="sweep-code-")
        project_copy = self.fetch_snapshot().unpack(Path(self._temporary_directory.name))
        code, working_directory = self.function.code, project_copy
        if Path(self.working_directory).is_relative_to(code.directory):
            subdirectory = project_copy / Path(self.working_directory).relative_to(code.directory)
            if subdirectory.is_dir():
                working_directory = subdirectory
        function = replace(self.function, code=code.with_directory(project_copy))
        return function, str(working_directory)

    @functools.cached_property
    def _worker_state(self) -> tuple[TrialLauncher, InputRecorder]:
        function, directory = self._locate_function()
        code_paths = [file.path for file in function.code.files.values()]
        recorder = InputRecorder(Path(function.code.directory), code_paths)
        program = TrialProgram(
            function, self.signature, self.has_seeds, self.tracking, directory, recorder.log_path
        )
        return TrialLauncher(program), recorder

    def __call__(self, trial: Trial) -> Generator[Any, Any, Any]:
        launcher, recorder = self._worker_state
        with recorder.record_attempt(trial):
            return (yield from launcher.run_trial(trial))
