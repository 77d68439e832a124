from pathlib import Path

import platformdirs
import pytest

from ipd.errors import InputError
from ipd.runtime import get_home_directory


def test_home_directory_defaults_to_the_user_data_directory(monkeypatch):
    monkeypatch.delenv("SWEEP_HOME", raising=False)
    assert get_home_directory() == Path(platformdirs.user_data_dir("ipd-sweep")).resolve()


def test_relative_home_directory_is_resolved_but_not_created(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("SWEEP_HOME", "state")
    assert get_home_directory() == tmp_path / "state"
    assert not list(tmp_path.iterdir())


def test_home_directory_under_a_file_is_rejected(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("SWEEP_HOME", str(tmp_path / "file" / "state"))
    with pytest.raises(InputError, match="SWEEP_HOME must be a directory"):
        get_home_directory()
