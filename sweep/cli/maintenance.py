"""The `clean` and `schema` commands."""

import json
import sys
from typing import Annotated

import typer

from sweep import environment
from sweep.cli.arguments import StoreOption


def clean_store(
    should_delete: Annotated[
        bool, typer.Option("--yes", help="Delete the objects. Otherwise, only show their size.")
    ] = False,
    store_url: StoreOption = None,
) -> None:
    """Show or delete obsolete checkpoints, and shards that no running sweep uses."""
    from sweep.cleanup.garbage_collection import find_garbage
    from sweep.storage.backends import open_store

    store = open_store(environment.resolve_store_url(store_url))
    for category, sizes in find_garbage(store).items():
        if should_delete:
            for key in sizes:
                store.delete(key)
        action, megabytes = "Freed" if should_delete else "Would free", sum(sizes.values()) / 1e6
        print(f"{action} {megabytes:,.1f} MB: {len(sizes)} {category}")
    if not should_delete:
        print("Add --yes to delete them. Shards are regenerated when a sweep needs them.")


def print_schema(
    as_markdown: Annotated[
        bool, typer.Option("--markdown", help="Print the settings reference as Markdown instead.")
    ] = False,
) -> None:
    """Print the JSON Schema of spec files, for completion and validation in an editor."""
    from sweep.cli.schema import build_spec_schema, render_settings_reference

    if as_markdown:
        sys.stdout.write(render_settings_reference())
    else:
        print(json.dumps(build_spec_schema(), indent=1))
