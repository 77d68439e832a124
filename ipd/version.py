"""The `--version` option of the `ipd` and `sweep` commands."""

import importlib.metadata
from typing import Annotated

import typer


def _print_version(is_requested: bool) -> None:
    if is_requested:
        print(f"ipd-sweep {importlib.metadata.version('ipd-sweep')}")
        raise typer.Exit


VersionOption = Annotated[
    bool,
    typer.Option("--version", callback=_print_version, is_eager=True, help="Print the version."),
]
