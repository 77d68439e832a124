"""Generate the API, command and settings references from the code: python -m docs.generate"""

import html
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import griffe
import typer.main

import ipd.cli
import sweep.cli
from sweep.cli.schema import render_settings_reference

DOCS_DIRECTORY = Path(__file__).parent
NOTICE = "Generated from the code by `make docs`."
GRIFFE_OPTIONS = {"warnings": False, "returns_multiple_items": False, "returns_named_value": False}
PUBLIC_API = (
    "sweep.search",
    "sweep.trials",
    "sweep.Trial",
    "sweep.Trial.report",
    "sweep.TrialStopped",
    "sweep.Report",
    "sweep.callbacks.lightning.LightningCallback",
    "sweep.callbacks.transformers.TransformersCallback",
    "sweep.api.result.SearchOutcome",
    "sweep.api.result.BestTrial",
    "sweep.BadInput",
    "sweep.SweepFailed",
    "ipd.decompose",
    "ipd.inference.full_size.Decomposition",
    "ipd.inference.conversion.TensorDecomposition",
    "ipd.Model.load",
    "ipd.Model.__call__",
    "ipd.images.read_image",
    "ipd.images.write_image",
)


def _join_lines(text: str) -> str:
    return " ".join(text.split())


def _render_table(header: list[str], rows: list[list[str]]) -> Iterator[str]:
    if rows:
        cells = [[_join_lines(cell).replace("|", "\\|") for cell in row] for row in rows]
        lines = [header, ["---"] * len(header), *cells]
        yield "\n".join(f"| {' | '.join(line)} |" for line in lines)


def _render_object(name: str, member: Any) -> Iterator[str]:
    """Yield the Markdown blocks of one function or class."""
    yield f"## `{name}`"
    if member.is_function:
        yield f"```python\n{member.signature(name=name)}\n```"
    for section in member.docstring.parse("google", **GRIFFE_OPTIONS) if member.docstring else ():
        title = section.kind.value.capitalize()
        if title == "Text":
            yield section.value
        elif title == "Admonition":
            yield section.value.description
        elif title in ("Parameters", "Attributes"):
            rows = [[f"`{item.name}`", item.description] for item in section.value]
            yield from _render_table([title[:-1], "Meaning"], rows)
        else:
            for item in section.value:
                error_class = f" `{item.annotation}`" if title == "Raises" else ""
                yield f"**{title}**{error_class}: {_join_lines(item.description)}"
    if member.is_class:
        rows = [
            [f"`{attribute.name}`", attribute.docstring.value]
            for attribute in member.attributes.values()
            if attribute.docstring and attribute.is_public
        ]
        yield from _render_table(["Attribute", "Meaning"], rows)


def render_api_reference() -> str:
    loader = griffe.GriffeLoader(search_paths=[DOCS_DIRECTORY.parent])
    for package in ("ipd", "sweep"):
        loader.load(package)
    blocks = ["# Python API", NOTICE]
    for name in PUBLIC_API:
        blocks += _render_object(name, loader.modules_collection[name])
    return "\n\n".join(blocks) + "\n"


def _render_command(name: str, command: Any) -> Iterator[str]:
    """Yield the Markdown blocks of one command."""
    yield f"## `{name}`"
    yield command.help.strip()
    rows = []
    for parameter in command.params:
        names = [*parameter.opts, *parameter.secondary_opts]
        if parameter.param_type_name == "argument":
            names = [parameter.metavar or parameter.name.upper()]
        default = "required" if parameter.required else ""
        if parameter.default:
            default = f"`{parameter.default}`"
        description = html.escape(parameter.help or "", quote=False)
        rows.append([f"`{', '.join(names)}`", default, description])
    yield from _render_table(["Argument", "Default", "Meaning"], rows)


def render_command_reference() -> str:
    blocks = ["# Commands", NOTICE]
    for program, app in {"sweep": sweep.cli.app, "ipd": ipd.cli.app}.items():
        group: Any = typer.main.get_command(app)
        for name, command in group.commands.items():
            if not command.hidden:
                blocks += _render_command(f"{program} {name}", command)
    return "\n\n".join(blocks) + "\n"


PAGES = {
    "api.md": render_api_reference,
    "commands.md": render_command_reference,
    "settings.md": render_settings_reference,
}

if __name__ == "__main__":
    for file_name, render_page in PAGES.items():
        (DOCS_DIRECTORY / file_name).write_text(render_page())
