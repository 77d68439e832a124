"""The `ipd` command.

Subcommands import NumPy, torch and other slow libraries only when they run, so `--help` is fast.
"""

import sys

import typer

from ipd.cli.decompose import decompose
from ipd.cli.evaluate import evaluate
from ipd.cli.illuminant import illuminant
from ipd.cli.train import draw_paradigms, train
from ipd.errors import InputError
from ipd.runtime import tune_garbage_collector
from ipd.version import VersionOption

app = typer.Typer(
    help="Decompose photos into albedo and shading, and estimate their illuminant.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
app.command("decompose")(decompose)
app.command("evaluate")(evaluate)
app.command("illuminant")(illuminant)
app.command("train")(train)
app.command("paradigms")(draw_paradigms)


@app.callback()
def _parse_global_options(version: VersionOption = False) -> None:
    pass


def main() -> None:
    tune_garbage_collector()
    try:
        app()
    except InputError as error:
        print(error, file=sys.stderr)
        sys.exit(2)
    except OSError as error:
        sys.exit(str(error))
