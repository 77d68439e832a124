"""The commands that show one sweep's results: `status`, `ui`, `report` and `trials`."""

import logging
import sys
import webbrowser
from pathlib import Path
from typing import Annotated

import typer

from ipd.errors import InputError
from ipd.files import check_suffix, write_atomically
from sweep.cli.arguments import JsonOption, SweepArgument, create_run_id_lookup, open_sweep
from sweep.cli.output import print_json, reserve_stdout
from sweep.cli.slurm import show_job_status

logger = logging.getLogger(__name__)


def show_status(name: SweepArgument = None, as_json: JsonOption = False) -> None:
    """Show a sweep's state, and its best, running, paused and failed trials."""
    if show_job_status(name, as_json=as_json):
        return
    sweep = open_sweep(name)
    if as_json:
        from sweep.reporting.json_output import serialize_sweep

        json_stream = reserve_stdout()
        print_json(serialize_sweep(sweep, create_run_id_lookup(sweep)), json_stream)
    else:
        from sweep.reporting.terminal import print_status

        print_status(sweep, list_other_sweeps=name is None)


def serve_ui(
    name: SweepArgument = None,
    port: Annotated[
        int | None,
        typer.Option(
            help="The port of MLflow or optuna-dashboard on 127.0.0.1. Default: the first free "
            "port from 5000.",
            min=1,
            max=65535,
        ),
    ] = None,
    live_port: Annotated[
        int | None,
        typer.Option(
            help="The port of the live pages. Default: the next free port.", min=1, max=65535
        ),
    ] = None,
    use_optuna: Annotated[
        bool, typer.Option("--optuna", help="Serve optuna-dashboard instead.")
    ] = False,
    open_browser: Annotated[
        bool, typer.Option("--browser/--no-browser", help="Open the first page in a browser.")
    ] = True,
) -> None:
    """Serve live pages on which to watch, stop and promote, and MLflow's UI beside them."""
    from sweep.web.server import serve_live_pages, serve_optuna_dashboard

    if not use_optuna:
        serve_live_pages(name, live_port, port, open_browser)
    elif live_port:
        raise InputError("--live-port cannot be combined with --optuna; use --port")
    else:
        serve_optuna_dashboard(open_sweep(name), port, open_browser)


def write_report(
    name: SweepArgument = None,
    output_path: Annotated[
        Path | None,
        typer.Option("--out", help="The HTML file. Default: reports/NAME.html in SWEEP_HOME."),
    ] = None,
    open_browser: Annotated[
        bool, typer.Option("--open", help="Open the report in a browser.")
    ] = False,
) -> None:
    """Write a running or finished sweep's report as one HTML file that works offline."""
    from sweep.reporting.report_writer import get_report_path, render_report

    if output_path:
        check_suffix(output_path, ".html", ".htm")
    sweep = open_sweep(name)
    output_path = output_path or get_report_path(sweep.name)
    write_atomically(output_path, render_report(sweep, sweep.state))
    print(output_path)
    if open_browser and not webbrowser.open(output_path.absolute().as_uri()):
        logger.warning("No browser was found. Copy the file to a machine that has one.")


def export_trials(
    name: SweepArgument = None,
    output_path: Annotated[
        Path | None, typer.Option("--out", help="The CSV file. Default: stdout.")
    ] = None,
) -> None:
    """Export a sweep's trials as CSV, with their settings and latest metrics."""
    from sweep.results.tables import rows_to_csv

    if output_path:
        check_suffix(output_path, ".csv", ".txt")
    content = rows_to_csv(list(open_sweep(name).iter_trial_rows()))
    if output_path:
        write_atomically(output_path, content)
    else:
        sys.stdout.buffer.write(content)
