"""The terminal output of `sweep status`, and the summary that is printed when a sweep finishes."""

import os
import shlex
import shutil
import sys
from pathlib import Path

from rich.console import Console

from sweep import environment
from sweep.analysis.eta import format_remaining_time
from sweep.analysis.importance import subsample_evenly
from sweep.analysis.improvement import summarize_outcome
from sweep.reporting.progress import build_table, create_console
from sweep.reporting.summary_builder import build_search_groups, get_scored_split
from sweep.reporting.trial_outputs import TrialOutputs
from sweep.results.formatting import (
    build_trial_rows,
    format_assignments,
    format_best_scores,
    format_duration,
    format_scores,
    format_state,
    format_trial_counts,
    get_searched_values,
)
from sweep.results.ranking import has_pareto_front, rank_leading_first
from sweep.results.records import SearchResult, State
from sweep.results.stage_summary import ReportSection
from sweep.results.sweep_summary import SearchGroup
from sweep.study.reader import StoredSweep
from sweep.study.trial_lookup import TrialHandle

MAX_LINE_LENGTH = 120
"""A stage's summary line omits the best trial's parameters if they would make it longer."""
MAX_TRIALS_PER_STATE, MAX_OTHER_SWEEPS, MAX_FRONT_ROWS = 8, 20, 20
_UNRANKED_STATES: tuple[State, ...] = ("running", "paused", "stopped", "failed")


def _format_executable() -> str:
    """Return the shell words that run this installation's `sweep` with the current SWEEP_HOME."""
    path = str(Path(sys.executable).with_name("sweep"))
    executable = "sweep" if shutil.which("sweep") == path else shlex.quote(path)
    if "SWEEP_HOME" in os.environ:
        return f"SWEEP_HOME={shlex.quote(str(environment.get_sweep_home()))} {executable}"
    return executable


def _format_stage_line(result: SearchResult, split: str) -> str:
    counts, best = format_trial_counts(result), result.get_best_trial()
    if best is None:
        return f"{counts}. No trial is complete and feasible."
    if has_pareto_front(result):
        return f"{counts}. {format_best_scores(result)}:"
    line = f"{counts}. Best: {result.format_trial_name(best)}, {format_scores(result, best)}"
    line += f" ({split})" if split else ""
    detailed_line = f"{line}  {format_assignments(get_searched_values(result, best))}".rstrip()
    return detailed_line if len(detailed_line) <= MAX_LINE_LENGTH else line


def _print_stage(console: Console, result: SearchResult, split: str) -> None:
    console.print(_format_stage_line(result, split), soft_wrap=True)
    if has_pareto_front(result) and (front := result.compute_pareto_front()):
        listed = subsample_evenly(front[:-1], MAX_FRONT_ROWS - 1) + front[-1:]
        console.print(build_table(build_trial_rows(result, listed)))
        if len(listed) < len(front):
            console.print(f"These are {len(listed)} of them; `sweep trials` lists all.")


def _print_section(console: Console, section: ReportSection) -> None:
    console.print(f"{section.title}:", style="bold", end=" " if section.text else "\n")
    if section.text:
        console.print(section.text, soft_wrap=True)
    if section.table:
        console.print(build_table(section.table))


def _list_commands(sweep: StoredSweep, groups: list[SearchGroup], executable: str) -> list[str]:
    """Return one line for each command that retrieves the sweep's results."""
    lines = []
    for group in groups:
        result, stage = group.result, group.result.stage
        best = result.get_best_trial() if sweep.header.is_custom_stage(stage) else None
        if best and TrialOutputs(TrialHandle(sweep, result, best)).names:
            command = f"{executable} show {sweep.name}/{stage}-{best.number} --save DIR"
            owner = "the best trial" if group.has_single_winner else "a trial"
            lines.append(f"Get {owner}'s files with: {command}")
    return [*lines, f"Compare the runs with: {executable} ui {sweep.name}"]


def print_summary(sweep: StoredSweep) -> None:
    """Print a finished sweep's results, with the main outcome last."""
    console, executable = create_console(), _format_executable()
    console.print(f"\nThe sweep {sweep.name} has finished.", style="bold")
    comparison = sweep.load_comparison()
    if comparison and not comparison.improved:
        console.print(comparison.text, soft_wrap=True)
    for stage, result in sweep.stages.items():
        _print_stage(console, result, get_scored_split(sweep, stage))
    if usage := sweep.header.device_usage:
        console.print(usage.format_summary(), soft_wrap=True)
    for summary in sweep.load_stage_summaries().values():
        for section in summary.sections:
            if section.in_summary:
                _print_section(console, section)
    main_group, *other_groups = groups = build_search_groups(sweep, "finished")
    for group in other_groups:
        text = " ".join(summarize_outcome(group, "finished").sentences)
        _print_section(console, ReportSection("winner", f"Result of {group.name}", text))
    console.print("\n".join(_list_commands(sweep, groups, executable)), soft_wrap=True)
    sentences = "\n".join(summarize_outcome(main_group, "finished").sentences)
    console.print(f"\n{sentences}", style="bold", soft_wrap=True)
    console.print(f"Open the report with: {executable} report {sweep.name} --open", soft_wrap=True)


def _print_search_status(console: Console, result: SearchResult, is_sweep_running: bool) -> None:
    title = f"{format_trial_counts(result)} in {format_duration(result.seconds)}"
    remaining_time = format_remaining_time(result, result.seconds) if is_sweep_running else ""
    console.print(f"\n{title}; {remaining_time}" if remaining_time else f"\n{title}")
    groups = [rank_leading_first(result), *map(result.filter_by_state, _UNRANKED_STATES)]
    records = (record for group in groups for record in group[:MAX_TRIALS_PER_STATE])
    rows = build_trial_rows(result, records)
    for row in rows:
        row["state"] = format_state(row["state"], is_sweep_running=is_sweep_running)
    console.print(build_table(rows))


def print_status(sweep: StoredSweep, *, list_other_sweeps: bool) -> None:
    """Print a sweep's state, the leading trials of each search, and where its data is stored."""
    console, state = create_console(), sweep.state
    console.print(f"{sweep.name}: {state}", style="bold")
    if state == "finished" and (groups := build_search_groups(sweep, state)):
        console.print("\n".join(summarize_outcome(groups[0], state).sentences), soft_wrap=True)
    for result in sweep.searches.values():
        _print_search_status(console, result, state == "running")
    locations = {
        "MLflow": environment.get_tracking_uri(),
        "Studies": environment.get_study_url(),
        "Store": sweep.store.url,
    }
    console.print()
    for label, location in locations.items():
        console.print(f"{label:8} {location}", soft_wrap=True)
    if list_other_sweeps:
        names = [name for name in sweep.storage.list_sweep_names() if name != sweep.name]
        if names:
            console.print(f"\nOther sweeps: {', '.join(names[-MAX_OTHER_SWEEPS:])}")
