"""The commands that inspect one trial: `show` and `log`."""

import sys
import time
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from sweep.cli.arguments import JsonOption, SweepOption, TrialArgument, open_trial
from sweep.cli.output import print_json
from sweep.naming import escape_unprintable
from sweep.results.formatting import format_duration, format_state, format_value

if TYPE_CHECKING:
    from sweep.results.records import ReportRecord
    from sweep.study.trial_lookup import TrialHandle

FOLLOW_INTERVAL_S = 0.5
MAX_REPORTS, MAX_METRICS, MAX_FILES, MAX_LOG_LINES = 12, 6, 12, 10


def _serialize_trial(trial: TrialHandle, files: list[str]) -> dict[str, Any]:
    record = trial.record
    return {
        "sweep": trial.sweep.name,
        "trial": trial.name,
        "state": record.state,
        "error": record.error,
        "rerun_of": record.rerun_of,
        "continues": record.continued_from,
        "settings": record.settings,
        "metrics": record.metrics,
        "reports": [{"step": report.step, "metrics": report.metrics} for report in record.reports],
        "files": files,
    }


def _build_report_rows(trial: TrialHandle) -> list[dict[str, Any]]:
    """Return one row for each of the latest reports, with the objectives first."""
    objectives = trial.result.objective_spec.directions
    names = list(dict.fromkeys([*objectives, *trial.record.metrics]))[:MAX_METRICS]
    reports = [report for report in trial.record.reports if report.metrics][-MAX_REPORTS:]
    return [
        {"at step": report.step} | {name: report.metrics.get(name) for name in names}
        for report in reports
    ]


def _print_trial(trial: TrialHandle, files: list[str]) -> None:
    import yaml

    from sweep.reporting.progress import build_table, create_console
    from sweep.storage.logs import LogReader

    console, record = create_console(), trial.record
    state = format_state(record.state, is_sweep_running=trial.sweep.state == "running")
    title = f"{trial.sweep.name}/{trial.name}: {state}, {format_duration(record.seconds)}"
    console.print(title, style="bold")
    if record.error:
        console.print(record.error, soft_wrap=True)
    if record.rerun_of is not None:
        console.print(f"This is a rerun of trial {record.rerun_of}.")
    rows = _build_report_rows(trial)
    file_lines = list(map(escape_unprintable, files[:MAX_FILES]))
    if len(files) > MAX_FILES:
        file_lines.append(f"and {len(files) - MAX_FILES} more")
    log = LogReader(trial.sweep.store, trial.prefix).read().decode(errors="replace")
    settings_yaml = yaml.safe_dump(record.flat_settings, sort_keys=False, allow_unicode=True)
    sections = {
        "Settings": settings_yaml.strip() if record.flat_settings else "",
        "Latest reports": build_table(rows) if rows else "",
        "Files (download them with --save DIR)": "\n".join(file_lines),
        "Last lines of the log": "\n".join(log.splitlines()[-MAX_LOG_LINES:]),
    }
    for heading, content in sections.items():
        if content:
            console.print(f"\n{heading}", style="bold")
            console.print(content, soft_wrap=isinstance(content, str))


def show_trial(
    reference: TrialArgument,
    sweep_name: SweepOption = None,
    save: Annotated[
        Path | None,
        typer.Option(metavar="DIR", help="Download the trial's files to a new or empty directory."),
    ] = None,
    as_json: JsonOption = False,
) -> None:
    """Show a trial's settings, latest metrics, files and last log lines."""
    from sweep.reporting.trial_outputs import TrialOutputs
    from sweep.stages.user_models.downloads import download_trial

    trial = open_trial(reference, sweep_name)
    outputs = TrialOutputs(trial)
    if save:
        download_trial(trial, save)
    if as_json:
        print_json(_serialize_trial(trial, outputs.names), sys.stdout)
    else:
        _print_trial(trial, outputs.names)


def _format_report_line(trial: TrialHandle, report: ReportRecord) -> str:
    """Return a line with the objectives in `report`, or "" if it has none."""
    scores = ", ".join(
        f"{metric} {format_value(report.metrics[metric])}"
        for metric in trial.result.objective_spec.directions
        if metric in report.metrics
    )
    return f"[step {report.step}: {scores}]\n" if scores else ""


def print_log(
    reference: TrialArgument,
    sweep_name: SweepOption = None,
    follow: Annotated[
        bool,
        typer.Option("--follow", "-f", help="Stream new output and scores until the trial ends."),
    ] = False,
) -> None:
    """Print a trial's stdout and stderr, and its traceback if it failed."""
    from sweep.storage.layout import ERROR_FILE
    from sweep.storage.logs import LogReader

    trial = open_trial(reference, sweep_name)
    sweep, record = trial.sweep, trial.record
    reader, printed_count = LogReader(sweep.store, trial.prefix), len(record.reports)
    while True:
        print(reader.read().decode(errors="replace"), end="", flush=True)
        new_reports = record.reports[printed_count:]
        sys.stderr.writelines(_format_report_line(trial, report) for report in new_reports)
        printed_count = len(record.reports)
        if not (follow and record.state == "running" and sweep.is_running()):
            break
        time.sleep(FOLLOW_INTERVAL_S)
        record = sweep.reload_trial(trial.result, record)
    error_details = sweep.store.get(f"{trial.prefix}/{ERROR_FILE}") or b""
    # A command's error file only repeats the end of its log; a function's has Python's traceback.
    if error_details.startswith(b"Traceback"):
        print(error_details.decode(), end="", flush=True)
    state = format_state(record.state, is_sweep_running=sweep.is_running())
    suffix = f": {record.error}" if record.error else "."
    print(f"{trial.name} is {state}{suffix}", file=sys.stderr)
