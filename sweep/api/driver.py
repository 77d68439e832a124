"""The driver process of `sweep.search`. When its standard input closes, it stops as on Ctrl-C."""

import os
import pickle
import sys
import threading
from pathlib import Path
from typing import Any

from ipd.errors import InputError
from ipd.runtime import tune_garbage_collector
from sweep import environment
from sweep.api.events import send_event
from sweep.api.request import SearchRequest
from sweep.api.result import INTERRUPT_MESSAGE
from sweep.errors import SweepFailed, format_stop_reason
from sweep.execution.processes import install_sigterm_handler, interrupt_main_thread
from sweep.pipeline import FinishedSweep, Pipeline
from sweep.redaction import RedactingStream, redact_text
from sweep.results.formatting import build_leading_rows, format_trial_counts

TOP_TRIAL_COUNT = 5


class _RemoteDisplay:
    """A `ProgressDisplay` that forwards each call to the caller's process."""

    def __init__(self, is_live: bool) -> None:
        self.is_live = is_live

    def log(self, line: str) -> None:
        send_event("log", redact_text(line))

    def draw(self, title: str, rows: list[dict[str, Any]]) -> None:
        send_event("draw", title, rows)

    def clear(self) -> None:
        send_event("clear")


def _serialize_outcome(finished: FinishedSweep, stage: str) -> dict[str, Any]:
    """Return the fields of a `SearchOutcome`, with `best` and `trials` as built-in types."""
    # These are slow to import, and would delay the start of Ray.
    from sweep.analysis.improvement import summarize_outcome
    from sweep.reporting.json_output import serialize_sweep
    from sweep.reporting.report_writer import get_report_path
    from sweep.reporting.summary_builder import build_search_groups

    sweep = finished.stored
    result = sweep.stages[stage]
    search_group = build_search_groups(sweep, "finished")[0]
    stage_document = serialize_sweep(sweep, finished.find_run_id)["stages"][stage]
    return {
        "name": sweep.name,
        "best": stage_document["best"],
        "pareto_front": stage_document.get("pareto_front", []),
        "trials": list(sweep.iter_trial_rows()),
        "report": get_report_path(sweep.name),
        "headline": summarize_outcome(search_group, "finished").sentences,
        "trial_counts": format_trial_counts(result),
        "top_trials": build_leading_rows(result, TOP_TRIAL_COUNT),
    }


def _interrupt_on_stdin_close() -> None:
    os.read(0, 1)
    interrupt_main_thread()


def _run_request(request: SearchRequest, display: _RemoteDisplay) -> dict[str, Any] | BaseException:
    """Return the serialized outcome, or the exception that the caller should raise."""
    try:
        threading.Thread(target=_interrupt_on_stdin_close, daemon=True).start()
        pipeline = Pipeline(request.spec, request.stage, request.legacy_code)
        for warning in pipeline.warnings:
            display.log(f"Warning: {warning}")
        finished = pipeline.run(display, accept_code_change=request.accept_code_change)
        return _serialize_outcome(finished, request.stage)
    except InputError as error:
        return InputError(redact_text(str(error)))
    except (SweepFailed, OSError) as error:
        notes = getattr(error, "__notes__", ())
        return SweepFailed("\n\n".join([format_stop_reason(error), *notes]))
    except KeyboardInterrupt:
        return KeyboardInterrupt(INTERRUPT_MESSAGE)


def main(result_path: Path) -> None:
    environment.configure_libraries()
    tune_garbage_collector()
    install_sigterm_handler()
    sys.stdout, sys.stderr = RedactingStream(sys.stdout), RedactingStream(sys.stderr)
    request, is_live = pickle.load(sys.stdin.buffer)
    result_path.write_bytes(pickle.dumps(_run_request(request, _RemoteDisplay(is_live))))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
