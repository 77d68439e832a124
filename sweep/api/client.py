"""The caller's side of `sweep.search`: starts the driver process and displays its progress."""

import contextlib
import pickle
import subprocess
import sys
import tempfile
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import IO, Any

from sweep.api.events import parse_output_line
from sweep.api.notebook import NotebookDisplay, is_in_notebook
from sweep.api.request import SearchRequest, create_request
from sweep.api.result import INTERRUPT_MESSAGE, BestTrial, SearchOutcome, create_trial_frame
from sweep.errors import SweepFailed
from sweep.reporting.progress import ProgressDisplay, TerminalDisplay

STOP_TIMEOUT_S = 30
"""The time that an interrupted driver has to update its MLflow runs and stop its processes."""


def _display_output(output: IO[bytes], display: ProgressDisplay) -> None:
    for line in output:
        text, event = parse_output_line(line.decode(errors="replace"))
        if text:
            display.log(text.removesuffix("\n"))
        if event:
            method_name, *arguments = event
            getattr(display, method_name)(*arguments)


def _run_driver(request: SearchRequest, display: ProgressDisplay, result_path: Path) -> int:
    """Run the driver process, which writes to `result_path`, and return its exit code."""
    process = subprocess.Popen(
        [sys.executable, "-P", "-u", "-m", f"{__package__}.driver", result_path],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        start_new_session=True,  # so that Ctrl-C reaches it only once, through this process
    )
    assert process.stdin is not None and process.stdout is not None
    try:
        with contextlib.suppress(BrokenPipeError):  # the driver's output has the cause
            pickle.dump((request, display.is_live), process.stdin)
            process.stdin.flush()
        _display_output(process.stdout, display)
    finally:
        try:
            process.communicate(timeout=STOP_TIMEOUT_S)  # closes stdin, which stops the driver
        finally:
            process.kill()
            display.clear()
    return process.returncode


def run_search(
    function: Callable[..., Any], space: Any, options: Mapping[str, Any]
) -> SearchOutcome:
    """Implement `sweep.search`. `options` includes `minimize` and `trials`."""
    request = create_request(function, space, options)
    display: ProgressDisplay = NotebookDisplay() if is_in_notebook() else TerminalDisplay()
    with tempfile.TemporaryDirectory() as directory:
        result_path = Path(directory, "result.pickle")
        try:
            exit_code = _run_driver(request, display, result_path)
        except KeyboardInterrupt:
            raise KeyboardInterrupt(INTERRUPT_MESSAGE) from None
        if not result_path.exists():
            raise SweepFailed(
                f"the sweep's driver process exited with status {exit_code}; "
                "repeat the call to resume"
            )
        result = pickle.loads(result_path.read_bytes())
    if isinstance(result, BaseException):
        raise result
    best, *front = (
        BestTrial(**fields, sweep_name=result["name"])
        for fields in (result["best"], *result["pareto_front"])
    )
    result.update(best=best, pareto_front=front, trials=create_trial_frame(result["trials"]))
    return SearchOutcome(**result)
