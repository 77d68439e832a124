"""Project conventions that the linters cannot check."""

import ast
import re
from collections import defaultdict
from pathlib import Path

import pytest

from docs.generate import PAGES

ROOT = Path(__file__).parents[2]
SOURCE_FILES = [
    path
    for package in ("ipd", "sweep", "dashboards", "infra")
    for path in (ROOT / package).rglob("*.py")
]


def list_anchors(page):
    headings = re.findall(r"^#+ (.+)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", heading).lower().replace(" ", "-") for heading in headings}


def test_public_class_names_are_unique():
    paths_by_name = defaultdict(list)
    for path in SOURCE_FILES:
        for node in ast.parse(path.read_text()).body:
            if isinstance(node, ast.ClassDef) and not node.name.startswith("_"):
                paths_by_name[node.name].append(path)
    assert len(paths_by_name) > 100
    assert not {name: paths for name, paths in paths_by_name.items() if len(paths) > 1}


def test_only_internals_modules_use_private_library_attributes():
    attributes = "storage|trial_id|study_id|tracking_client"
    pattern = re.compile(rf"\b(optuna|ray|torch)(\.\w+)*\._[a-z]|(?<!self)\._({attributes})\b")
    matching_files = {path.name for path in SOURCE_FILES if pattern.search(path.read_text())}
    libraries = ("mlflow", "optuna", "ray", "torch")
    assert matching_files == {f"{library}_internals.py" for library in libraries}


def test_documentation_links_resolve():
    pages = [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md"), ROOT / "ipd/data/MODEL_CARD.md"]
    broken_links = []
    for page in pages:
        for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
            target = page.parent / file if file else page
            if not target.exists() or (anchor and anchor not in list_anchors(target)):
                broken_links.append(f"{page.name}: {file}#{anchor}")
    assert not broken_links


@pytest.mark.parametrize("file_name", PAGES)
def test_generated_reference_is_current(file_name):
    assert (ROOT / "docs" / file_name).read_text() == PAGES[file_name](), "run `make docs`"
