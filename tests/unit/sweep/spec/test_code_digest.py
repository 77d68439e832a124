"""The code digests cover the entry file and its local imports, but no output files."""

import shutil
from pathlib import Path

import pytest

from ipd.usercode.discovery import bundle_entry_point
from sweep.spec import code_digest


def compute_entry_digests(entry):
    return code_digest.compute_code_digests(bundle_entry_point(entry, Path()))


FILES = {
    "entry.py": "import json, numpy, sweep, first\ndef fit(trial):\n    from kit import lazy\n",
    "first.py": "import importlib, entry\nimportlib.import_module('named')\n",
    "named.py": "from loose.part import thing\n",
    "loose/part.py": "thing = 1\n",
    "kit/__init__.py": "from . import eager\n",
    "kit/eager.py": "",
    "kit/lazy.py": "from .inner.deep import value\n",
    "kit/inner/__init__.py": "",
    "kit/inner/deep.py": "from ..sibling import value\n",
    "kit/sibling.py": "value = 1\n",
}
UNUSED_FILES = {"kit/unused.py": "", "other.py": "", "results.csv": "1,2", "model.pt": ""}


@pytest.fixture
def project(tmp_path):
    for name, source in (FILES | UNUSED_FILES).items():
        (tmp_path / "a" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "a" / name).write_text(source)
    return tmp_path / "a"


@pytest.mark.parametrize("as_module", [False, True])
def test_only_imported_files_affect_the_digests(project, as_module, monkeypatch):
    if as_module:
        monkeypatch.syspath_prepend(project)
    entry = "entry:fit" if as_module else f"{project}/entry.py:fit"
    for name in FILES | UNUSED_FILES:
        before = compute_entry_digests(entry)
        with (project / name).open("a") as file:
            file.write("\nedited = True\n")
        assert (compute_entry_digests(entry) != before) == (name in FILES), name
    assert len(before) == len(FILES)


def test_a_shadowed_module_name_resolves_as_in_python(project, monkeypatch):
    (path_directory := project.with_name("on the path")).mkdir()
    (path_directory / "named.py").write_text("")
    monkeypatch.syspath_prepend(path_directory)
    assert "loose.part" in compute_entry_digests(f"{project}/entry.py:fit")


def test_a_copy_with_other_line_endings_has_the_same_digests(project):
    copy = shutil.copytree(project, project.with_name("b"))
    (copy / "first.py").write_bytes(
        b"\xef\xbb\xbf" + FILES["first.py"].replace("\n", "\r\n").encode()
    )
    assert compute_entry_digests(f"{copy}/entry.py:fit") == compute_entry_digests(
        f"{project}/entry.py:fit"
    )


def test_an_entry_point_in_an_installed_package_is_hashed_with_the_entire_package(
    project, monkeypatch
):
    site_packages = shutil.move(project, project.with_name("site-packages"))
    monkeypatch.syspath_prepend(site_packages)
    before = compute_entry_digests("kit.eager:fit")
    (site_packages / "kit/unused.py").write_text("edited = True")
    assert list(before) == ["kit"] and compute_entry_digests("kit.eager:fit") != before


def test_an_imported_file_with_a_syntax_error_is_still_hashed(project):
    (project / "named.py").write_text("print 'from an older Python'")
    assert "named" in compute_entry_digests(f"{project}/entry.py:fit")
