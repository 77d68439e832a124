"""The `doctor` command."""

import sys
from collections import Counter
from dataclasses import asdict
from typing import TYPE_CHECKING, Annotated

import typer

from sweep import environment
from sweep.cli.arguments import JsonOption, StoreOption
from sweep.cli.output import print_json, reserve_stdout
from sweep.execution.processes import install_sigterm_handler

if TYPE_CHECKING:
    from sweep.doctor.results import CheckGroup

_STATUS_STYLES = {"ok": "green", "skipped": "dim", "warning": "yellow", "failed": "bold red"}
WaitMinutesOption = Annotated[
    float,
    typer.Option(
        min=0,
        max=600,
        help="Minutes to wait for the autoscaler to start one node of each type that is not "
        "running. With 0, no node is requested.",
    ),
]


def _print_check_group(group: CheckGroup) -> None:
    from rich.table import Table
    from rich.text import Text

    from sweep.reporting.progress import create_console

    table = Table(box=None, show_header=False)
    table.add_column(min_width=len("warning"))
    table.add_column(min_width=len("database"))
    table.add_column(overflow="fold")
    for result in group.checks:
        status = Text(result.status, _STATUS_STYLES[result.status])
        table.add_row(status, result.check, result.detail)
        if result.advice:
            table.add_row("", "", Text(f"Fix: {result.advice}", "bold"))
    console = create_console()
    console.print(group.place, style="bold")
    console.print(table)
    console.print()


def check_environment(
    store: StoreOption = None, wait_minutes: WaitMinutesOption = 10, as_json: JsonOption = False
) -> None:
    """Check the installation, GPUs, object store, database, MLflow and disks.

    The checks run on this machine and on one node of each type in the Ray cluster.
    The exit status is 1 if any check fails.
    """
    from sweep.doctor.runner import run_checks

    json_stream = reserve_stdout() if as_json else None
    install_sigterm_handler()
    store_url, groups = environment.resolve_store_url(store), []
    for group in run_checks(
        store_url, 60 * wait_minutes, lambda line: print(line, file=sys.stderr)
    ):
        groups.append(group)
        _print_check_group(group)
    counts = Counter[str](result.status for group in groups for result in group.checks)
    is_ready = not counts["failed"]
    totals = ", ".join(f"{counts[status]} {status}" for status in _STATUS_STYLES if counts[status])
    print(f"{'Ready' if is_ready else 'Not ready'}: {totals}.")
    if json_stream:
        print_json({"ready": is_ready, "places": list(map(asdict, groups))}, json_stream)
    raise typer.Exit(0 if is_ready else 1)
