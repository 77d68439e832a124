"""The promotions that the live pages start.

Each runs `sweep promote` in a new process. It can take minutes, and it imports the sweep's own
code, which must not be confused with a module of the same name from another sweep.
"""

import os
import subprocess
import sys
from concurrent.futures import Future, ThreadPoolExecutor
from typing import NamedTuple

from sweep.redaction import redact_text
from sweep.study.trial_lookup import TrialHandle

MAX_ERROR_LINES = 3


class PromotionStatus(NamedTuple):
    """The progress or the result of a promotion."""

    message: str
    is_running: bool = False
    is_rejected: bool = False
    """Whether the model was registered, but did not become the champion."""


class PromotionQueue:
    """Runs promotions one at a time, and retains each trial's latest result."""

    def __init__(self) -> None:
        self._env_vars = dict(os.environ)
        self._executor = ThreadPoolExecutor(1, "promotion")
        self._futures: dict[str, Future[PromotionStatus]] = {}

    def _run_command(self, arguments: list[str]) -> PromotionStatus:
        process = subprocess.run(
            [sys.executable, "-P", "-m", "sweep.cli", "promote", *arguments],
            env=self._env_vars,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            errors="replace",
        )
        if output := redact_text(process.stdout.strip()):
            return PromotionStatus(output, is_rejected=process.returncode == 1)
        error = " ".join(process.stderr.strip().splitlines()[-MAX_ERROR_LINES:])
        return PromotionStatus(
            f"The promotion failed with exit status {process.returncode}: {redact_text(error)}"
        )

    def submit(self, trial: TrialHandle, *, force: bool) -> None:
        """Queue the promotion of `trial`, unless it is already queued or running."""
        if (future := self._futures.get(trial.prefix)) and not future.done():
            return
        reference = f"{trial.sweep.name}/{trial.result.short_name}-{trial.record.number}"
        arguments = ["--force", reference] if force else [reference]
        self._futures[trial.prefix] = self._executor.submit(self._run_command, arguments)

    def get_status(self, trial: TrialHandle) -> PromotionStatus | None:
        """Return the status of the latest promotion of `trial`, or None if it has had none."""
        if (future := self._futures.get(trial.prefix)) is None:
            return None
        if future.done():
            return future.result()
        return PromotionStatus("Comparing the model with the champion…", is_running=True)
