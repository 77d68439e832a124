"""The worker's side of a trial: one attempt, starting from the latest intact checkpoint."""

import contextlib
import functools
import inspect
import logging
import sys
import traceback
from collections.abc import Generator
from dataclasses import dataclass, replace
from typing import Any

from sweep.errors import SweepFailed, TrialError, format_error
from sweep.execution.gpus import CPU_FALLBACK_MESSAGE, is_cuda_error
from sweep.execution.messages import (
    SweepHalted,
    TrialAssignment,
    TrialRaised,
    TrialReported,
    TrialResumed,
    TrialReturned,
    WorkerMessage,
)
from sweep.execution.report_recorder import ReportRecorder, to_report
from sweep.redaction import redact_text, register_secrets_from_settings
from sweep.results.device_usage import Phase
from sweep.results.objective_spec import ObjectiveSpec
from sweep.storage.object_store import ObjectStore
from sweep.timing import PhaseTimer
from sweep.trial import GpuProbe, Objective, Trial

logger = logging.getLogger(__name__)

MessageStream = Generator[WorkerMessage]


@dataclass(frozen=True)
class WorkerContext:
    """What a worker needs for every trial of a search. See `SearchDefinition` for the options."""

    objective: Objective
    primary_metric: str
    store: ObjectStore
    search_prefix: str
    cpus: int
    gpus: float = 0
    find_gpu_error: GpuProbe | None = None
    phase: Phase = "training"
    echo_output: bool = True
    saves_final_checkpoint: bool = False
    """Whether a trial saves its last checkpoint when it returns, for continued training."""
    best_by: ObjectiveSpec | None = None
    """With `aggregate: best`, the objectives that select the step whose checkpoint is saved."""

    def get_trial_prefix(self, number: int) -> str:
        return f"{self.search_prefix}/{number}"


def run_attempt(context: WorkerContext, assignment: TrialAssignment) -> MessageStream:
    """Run the objective. Yield a message for each report, and then one that ends the attempt.

    Raises:
        TrialError: The objective raised a CUDA error, so this process must be replaced.
    """
    register_secrets_from_settings(assignment.settings)
    timer = PhaseTimer()
    with contextlib.closing(_run_catching_errors(context, assignment, timer)) as messages:
        for message in messages:
            yield replace(message, phase_seconds=timer.collect_seconds())


def _run_catching_errors(
    context: WorkerContext, assignment: TrialAssignment, timer: PhaseTimer
) -> MessageStream:
    recorder = ReportRecorder(
        context.store,
        context.get_trial_prefix(assignment.number),
        assignment,
        saves_final_checkpoint=context.saves_final_checkpoint,
        best_by=context.best_by,
    )
    try:
        with contextlib.closing(recorder):
            last_message = yield from _run_objective(context, assignment, recorder, timer)
        yield last_message
    except SweepFailed as error:
        yield SweepHalted(str(error))
    except TrialError as error:
        yield TrialRaised(format_error(error), redact_text(str(error)))
    except (Exception, SystemExit) as error:
        formatted_traceback = redact_text(traceback.format_exc())
        if context.gpus and is_cuda_error(error):
            print(formatted_traceback, file=sys.stderr)  # This goes to the trial's log.
            # Tune replaces an actor that raises. The driver may be unable to unpickle `error`.
            raise TrialError(format_error(error)) from None
        diverged = isinstance(error, FloatingPointError)
        yield TrialRaised(format_error(error), formatted_traceback, diverged)


def _run_objective(
    context: WorkerContext, assignment: TrialAssignment, recorder: ReportRecorder, timer: PhaseTimer
) -> Generator[WorkerMessage, None, TrialReturned]:
    parent_number = assignment.continued_from
    parent_prefix = None if parent_number is None else context.get_trial_prefix(parent_number)
    checkpoint = recorder.restore_checkpoint(parent_prefix)
    if recorder.reports:
        yield TrialResumed(tuple(recorder.reports))
    trial = Trial(
        number=assignment.number,
        settings=assignment.settings,
        checkpoint=checkpoint,
        reports=len(recorder.reports),
        cpus=context.cpus,
        device=_select_device(context.gpus > 0, context.find_gpu_error),
        store=context.store,
        gpus=context.gpus,
        prefix=context.get_trial_prefix(assignment.number),
        timer=timer,
        attempt_directory=recorder.attempt_directory,
    )
    recorder.start_clock()
    with timer.measure(context.phase):
        result = context.objective(trial)
    if inspect.isgenerator(result):
        result = yield from _stream_reports(result, recorder, context, timer)
    final_reports = []
    if result is not None:
        final_reports.append(recorder.record(to_report(result, context.primary_metric), final=True))
    recorder.save_final_checkpoint()
    return TrialReturned(tuple(final_reports))


def _stream_reports(
    generator: Generator[Any, Any, Any],
    recorder: ReportRecorder,
    context: WorkerContext,
    timer: PhaseTimer,
) -> Generator[WorkerMessage, None, Any]:
    """Yield a message for each value of the objective's `generator`, and return its result."""
    try:
        while True:
            with timer.measure(context.phase):
                report = to_report(next(generator), context.primary_metric)
            record = recorder.record(report, final=False)
            yield TrialReported((record,), report.checkpoint is not None, report.is_draining)
            recorder.start_clock()
    except StopIteration as stop:
        return stop.value
    finally:
        # An error in the objective's cleanup must not stop the actor from running the next trial.
        with contextlib.suppress(Exception):
            generator.close()


@functools.cache
def _select_device(has_gpu: bool, find_gpu_error: GpuProbe | None) -> str:
    """Return `Trial.device`. It is cached, so a worker warns about an unusable GPU only once."""
    if has_gpu and find_gpu_error and (error := find_gpu_error()):
        logger.warning(CPU_FALLBACK_MESSAGE.format(error))
        return "cpu"
    return "cuda" if has_gpu else "cpu"
