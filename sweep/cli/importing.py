"""The `import` command."""

import sys
from pathlib import Path
from typing import Annotated

import typer

from ipd.errors import InputError
from ipd.files import check_suffix, write_atomically
from sweep.naming import escape_unprintable


def import_sweep(
    source_path: Annotated[Path, typer.Argument(metavar="FILE", help="A W&B sweep file.")],
    output_path: Annotated[
        Path | None, typer.Option("--out", help="The new spec file. Default: stdout.")
    ] = None,
) -> None:
    """Convert a W&B sweep file to a spec, and name whatever has no equivalent."""
    from sweep.spec.wandb.converter import import_wandb_sweep

    if output_path:
        check_suffix(output_path, ".yaml", ".yml")
        if output_path.is_file():
            raise InputError(f"--out: {output_path} exists. Delete it, or choose another name.")
    spec = import_wandb_sweep(source_path, output_path.parent if output_path else Path.cwd())
    if output_path:
        write_atomically(output_path, spec.to_yaml().encode())
        print(f"Wrote {output_path}. Run it with `sweep run {output_path}`.", file=sys.stderr)
    else:
        print(spec.to_yaml(), end="")
    print("It differs from the W&B sweep as follows:", file=sys.stderr)
    for note in spec.notes:
        print(f"- {escape_unprintable(note)}.", file=sys.stderr)
