"""The commands that manage sweeps: `list`, `compare`, `stop` and `delete`."""

import contextlib
import re
import sys
import time
from typing import TYPE_CHECKING, Annotated, Any

import typer

from ipd.errors import InputError
from sweep.cli.arguments import JsonOption, create_run_id_lookup, open_sweep, open_trial
from sweep.cli.output import print_json
from sweep.cli.slurm import check_no_job
from sweep.results.formatting import format_best_scores, format_duration, format_scores
from sweep.results.ranking import list_leading_trials
from sweep.slurm.submission import delete_job_files, find_sweep_job, list_sweep_jobs

if TYPE_CHECKING:
    from sweep.cleanup.deletion import SweepDeletion
    from sweep.results.records import SearchResult
    from sweep.study.reader import StoredSweep
    from sweep.study.storage import StudyStorage

DEFAULT_LIST_LIMIT = 30
_QUALIFIED_TRIAL_PATTERN = re.compile(r".+/.+|[0-9a-f]{32}")
"""Matches the trial references that also identify their sweep."""
_TRIAL_PATTERN = re.compile(rf"(.+-)?[0-9]+|{_QUALIFIED_TRIAL_PATTERN.pattern}")


def _serialize_overviews(sweeps: list[StoredSweep]) -> list[dict[str, Any]]:
    from sweep.reporting.json_output import serialize_sweep_overview

    with contextlib.redirect_stdout(sys.stderr):  # stdout is reserved for the JSON document
        return [serialize_sweep_overview(sweep, create_run_id_lookup(sweep)) for sweep in sweeps]


def _format_trial_count(result: SearchResult) -> str:
    count = sum(result.count_states().values())
    return str(count) if result.total_reports else f"{count} of {result.budget}"


def list_sweeps(
    show_all: Annotated[
        bool,
        typer.Option("--all", help=f"List all sweeps, not only the last {DEFAULT_LIST_LIMIT}."),
    ] = False,
    as_json: JsonOption = False,
) -> None:
    """List the sweeps with their states and best scores, most recent first."""
    from sweep.reporting.progress import build_table, create_console
    from sweep.study.reader import StoredSweep
    from sweep.study.storage import StudyStorage

    storage = StudyStorage()
    names = storage.list_sweep_names()[::-1]
    limit = None if show_all else DEFAULT_LIST_LIMIT
    sweeps = [StoredSweep.open(name, storage) for name in names[:limit]]
    if as_json:
        print_json({"sweeps": _serialize_overviews(sweeps)}, sys.stdout)
        return
    rows = [
        {
            "sweep": sweep.name,
            "state": sweep.state.partition(":")[0],
            "last started": time.strftime(
                "%Y-%m-%d %H:%M", time.localtime(sweep.header.start_time)
            ),
            "stage": "\n".join(sweep.stages),
            "trials": "\n".join(map(_format_trial_count, sweep.stages.values())),
            "best": "\n".join(map(format_best_scores, sweep.stages.values())),
        }
        for sweep in sweeps
    ]
    create_console().print(
        build_table(rows) if rows else "There is no sweep yet. Start one with `sweep run`."
    )
    if len(names) > len(sweeps):
        print(f"Add --all to list {len(names) - len(sweeps)} older sweeps.")


def _build_stage_column(result: SearchResult | None) -> dict[str, Any]:
    """Return one sweep's cells in a stage's comparison table, by row title."""
    if result is None:
        return {}
    column = {"trials": _format_trial_count(result), "time": format_duration(result.seconds)}
    leading_trials = list_leading_trials(result)
    if len(leading_trials) > 1:
        column["best score"] = format_best_scores(result)
    elif leading_trials:
        best = leading_trials[0]
        column["best trial"] = result.format_trial_name(best)
        column["best score"] = format_scores(result, best)
        column |= {f"params.{name}": value for name, value in best.flat_settings.items()}
    return column


def _find_spec_differences(sweeps: list[StoredSweep]) -> list[dict[str, Any]]:
    """Return each sweep's values for the settings, datasets and source files that differ."""
    identities = [sweep.header.identity.to_flat_dict() for sweep in sweeps]
    differing_paths = [
        path
        for path in dict.fromkeys(path for identity in identities for path in identity)
        if any(identity.get(path) != identities[0].get(path) for identity in identities)
    ]
    return [{path: identity.get(path) for path in differing_paths} for identity in identities]


def compare_sweeps(
    names: Annotated[
        list[str], typer.Argument(metavar="NAME NAME...", help="The names of two or more sweeps.")
    ],
    as_json: JsonOption = False,
) -> None:
    """Compare sweeps: each stage's best trial, and the differences between their specs."""
    from sweep.reporting.progress import build_table, create_console

    names = list(dict.fromkeys(names))
    if len(names) < 2:
        raise InputError("expected two or more different sweep names. `sweep list` shows them.")
    sweeps = list(map(open_sweep, names))
    differences = _find_spec_differences(sweeps)
    if as_json:
        pairs = zip(_serialize_overviews(sweeps), differences, strict=True)
        entries = [overview | {"differences": values} for overview, values in pairs]
        print_json({"sweeps": entries}, sys.stdout)
        return
    columns_by_title = {
        f"stage {stage}": [_build_stage_column(sweep.stages.get(stage)) for sweep in sweeps]
        for stage in dict.fromkeys(stage for sweep in sweeps for stage in sweep.stages)
    }
    console = create_console()
    for title, columns in (columns_by_title | {"differences": differences}).items():
        columns_by_sweep = dict(zip(names, columns, strict=True))
        rows = [
            {title: key} | {name: column.get(key) for name, column in columns_by_sweep.items()}
            for key in dict.fromkeys(key for column in columns for key in column)
        ]
        console.print(
            build_table(rows) if rows else "Their settings, data and code are the same.", ""
        )
    if any(path.startswith("data.") for path in differences[0]):
        console.print("Their data differs, so their scores may not be comparable.")


def _find_only_running_sweep(storage: StudyStorage) -> str:
    running = sorted({*filter(storage.is_running, storage.list_sweep_names()), *list_sweep_jobs()})
    if not running:
        raise InputError("no sweep is running")
    if len(running) > 1:
        raise InputError(f"several sweeps are running; specify one of {', '.join(running)}")
    return running[0]


def stop_sweep(
    name: Annotated[
        str | None,
        typer.Argument(metavar="[NAME]", help="The sweep's name. Default: the only running sweep."),
    ] = None,
    reference: Annotated[
        str | None,
        typer.Argument(
            metavar="[TRIAL]",
            help="Stop only this trial: a name such as train-3 or NAME/train-3, a trial number, "
            "or an MLflow run id.",
        ),
    ] = None,
) -> None:
    """Stop a running sweep so that it can be resumed later, or stop one trial permanently.

    This works from any machine that can connect to the study database. It also cancels the
    sweep's Slurm job.
    """
    from sweep import stopping
    from sweep.study.storage import StudyStorage

    storage = StudyStorage()
    # A single argument is a trial only if no sweep has that name.
    if (
        name
        and reference is None
        and _TRIAL_PATTERN.fullmatch(name)
        and not (storage.load_header(name) or find_sweep_job(name))
    ):
        name, reference = None, name
    if name is None and not (reference and _QUALIFIED_TRIAL_PATTERN.fullmatch(reference)):
        name = _find_only_running_sweep(storage)
    if reference is None:
        assert name is not None
        print(stopping.stop_sweep(storage, name))
    else:
        print(stopping.stop_trial(open_trial(reference, name)))


def _describe_deletion(name: str, deletion: SweepDeletion) -> list[str]:
    suffix = ", plus the runs' files on the MLflow server" if deletion.server_artifact_uris else ""
    lines = [
        f"Deleting {name} removes its trials and {deletion.run_count:,} MLflow runs, "
        f"and frees {deletion.size_bytes / 1e6:,.1f} MB{suffix}."
    ]
    if versions := ", ".join(deletion.model_versions):
        lines.append(f"These registered models and their runs are retained: {versions}.")
    if dependents := ", ".join(deletion.dependent_sweeps):
        lines.append(f"These sweeps depend on it and cannot be run again: {dependents}.")
    return lines


def _confirm_deletion() -> bool:
    print("Delete? This cannot be undone. [y/N] ", end="", flush=True)
    response = sys.stdin.readline()
    if not response:
        raise InputError("\nNothing was deleted: there is no input to confirm with. Add --yes.")
    return response.strip().lower() in ("y", "yes")


def delete_sweeps(
    names: Annotated[
        list[str], typer.Argument(metavar="NAME...", help="The names of the sweeps to delete.")
    ],
    is_confirmed: Annotated[
        bool, typer.Option("--yes", help="Skip the confirmation prompt.")
    ] = False,
) -> None:
    """Delete sweeps with their trials, MLflow runs and files. Registered models are retained."""
    from sweep.cleanup.deletion import prepare_deletion
    from sweep.reporting.report_writer import get_report_path
    from sweep.study.storage import StudyStorage

    for name in names:
        check_no_job(name)
    storage = StudyStorage()
    with contextlib.ExitStack() as stack:
        deletions = {
            name: stack.enter_context(prepare_deletion(storage, name, get_report_path(name)))
            for name in dict.fromkeys(names)
        }
        for name, deletion in deletions.items():
            print("\n".join(_describe_deletion(name, deletion)))
        if not (is_confirmed or _confirm_deletion()):
            print("Nothing was deleted.")
            raise typer.Exit(1)
        for name, deletion in deletions.items():
            deletion.execute()
            delete_job_files(name)
            print(f"Deleted {name}.")
