"""The `sweep` command. To keep `--help` fast, subcommands import their dependencies lazily."""

import sys
from collections.abc import Callable
from pathlib import Path

import typer

from ipd.errors import InputError
from ipd.runtime import require_posix, tune_garbage_collector
from ipd.version import VersionOption
from sweep import environment
from sweep.cli import doctor, importing, maintenance, models, reports, run, slurm, sweeps, trial
from sweep.cli.output import configure_output
from sweep.errors import SweepFailed, format_stop_reason

_COMMAND_GROUPS: dict[str, dict[str, Callable[..., None]]] = {
    "Running sweeps": {
        "run": run.run_sweep,
        "further": run.continue_trial,
        "rescore": run.rescore_sweep,
        "import": importing.import_sweep,
        "stop": sweeps.stop_sweep,
        "doctor": doctor.check_environment,
    },
    "Inspecting sweeps": {
        "list": sweeps.list_sweeps,
        "status": reports.show_status,
        "compare": sweeps.compare_sweeps,
        "ui": reports.serve_ui,
        "report": reports.write_report,
        "trials": reports.export_trials,
    },
    "Inspecting trials": {"show": trial.show_trial, "log": trial.print_log},
    "Model registry": {
        "promote": models.promote_trial,
        "rollback": models.roll_back_model,
        "export": models.export_model,
    },
    "Maintenance": {
        "delete": sweeps.delete_sweeps,
        "clean": maintenance.clean_store,
        "schema": maintenance.print_schema,
    },
}

app = typer.Typer(
    help="Run resumable hyperparameter sweeps, compare their trials and promote the best models.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
for group_title, commands in _COMMAND_GROUPS.items():
    for command_name, function in commands.items():
        app.command(command_name, rich_help_panel=group_title)(function)
slurm.internal_app.command("driver")(run.run_submitted_sweep)
app.add_typer(slurm.internal_app, name="slurm", hidden=True)


@app.callback()
def _parse_global_options(version: VersionOption = False) -> None:
    pass


def main(arguments: list[str] | None = None) -> None:
    """Run the command line. Exit with status 2 for invalid input, and 1 for a failed sweep."""
    environment.configure_libraries()
    tune_garbage_collector()
    configure_output()
    # Like `python -m sweep.run`, `sweep run` must find modules in the working directory.
    sys.path.append(str(Path.cwd()))
    try:
        require_posix("sweep")
        app(arguments, prog_name="sweep")
    except InputError as error:
        print(error, file=sys.stderr)
        sys.exit(2)
    except (SweepFailed, OSError) as error:
        sys.exit(f"Stopped: {format_stop_reason(error)}")
