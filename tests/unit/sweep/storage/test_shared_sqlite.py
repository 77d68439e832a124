import contextlib
import sqlite3
import subprocess
import sys
from types import SimpleNamespace

import psutil
import pytest

from ipd.errors import InputError
from sweep.environment import parse_sqlite_path, to_sqlite_url
from sweep.storage.locks import FileLock
from sweep.storage.sqlite import prepare_shared_databases, prepare_sqlite

POSIX_LOCK_SCRIPT = """
import fcntl, sys
fcntl.lockf(open(sys.argv[1], "r+"), fcntl.LOCK_EX | fcntl.LOCK_NB)
"""


@pytest.fixture
def mount_home(tmp_path, monkeypatch):
    """Return a function that sets the file system which the mount table lists for SWEEP_HOME."""
    monkeypatch.setenv("SWEEP_HOME", str(tmp_path))
    for name in ("SWEEP_STUDY_DB", "MLFLOW_TRACKING_URI"):
        monkeypatch.delenv(name, raising=False)

    def set_mount(filesystem_type, options="rw"):
        entries = [
            SimpleNamespace(mountpoint="/", fstype="ext4", opts="rw"),
            SimpleNamespace(mountpoint=str(tmp_path), fstype="autofs", opts="rw"),
            SimpleNamespace(mountpoint=str(tmp_path), fstype=filesystem_type, opts=options),
            SimpleNamespace(mountpoint=str(tmp_path / "studies"), fstype="ext4", opts="rw"),
        ]
        monkeypatch.setattr(psutil, "disk_partitions", lambda all: entries)

    return set_mount


def run_query(path, query):
    with contextlib.closing(sqlite3.connect(path, autocommit=True)) as connection:
        return connection.execute(query).fetchall()


def prepare_database(path):
    """Create or open a database as a sweep does, and return its journal mode."""
    query = "CREATE TABLE numbers AS SELECT 1"
    prepare_sqlite(to_sqlite_url(path), lambda url: run_query(parse_sqlite_path(url), query))
    assert run_query(path, "SELECT * FROM numbers") == [(1,)]
    return run_query(path, "PRAGMA journal_mode")[0][0]


@pytest.mark.parametrize("filesystem_type", ["nfs4", "lustre", "gpfs", "fuse.unknown"])
def test_database_loses_its_write_ahead_log_once_any_host_sees_it_as_remote(
    tmp_path, mount_home, filesystem_type
):
    modes = []
    for current_type in ("xfs", filesystem_type, "xfs"):
        mount_home(current_type)
        modes.append(prepare_database(tmp_path / "studies.db"))
    assert modes == ["wal", "delete", "delete"]


def test_submission_needs_exclusive_access_and_applies_to_missing_databases(tmp_path, mount_home):
    mount_home("ext4")
    prepare_database(path := tmp_path / "studies.db")
    with contextlib.closing(sqlite3.connect(path)) as connection:
        connection.execute("SELECT * FROM numbers").fetchall()
        with pytest.raises(InputError, match="another process has it open"):
            prepare_shared_databases()
    prepare_shared_databases()
    assert prepare_database(path) == prepare_database(tmp_path / "mlflow.db") == "delete"


@pytest.mark.parametrize("option", ["nolock", "local_lock=all", "localflock"])
def test_submission_rejects_a_mount_with_local_locks(mount_home, option):
    mount_home("nfs", f"rw,{option}")
    with pytest.raises(InputError, match=f"is mounted with {option}"):
        prepare_shared_databases()


def test_file_lock_is_a_posix_lock_that_survives_a_probe_by_its_own_process(tmp_path):
    def is_locked_for_other_processes():
        command = [sys.executable, "-c", POSIX_LOCK_SCRIPT, tmp_path / "lock"]
        return b"BlockingIOError" in subprocess.run(command, capture_output=True).stderr

    with FileLock(tmp_path / "lock").hold():
        assert not FileLock(tmp_path / "lock").is_free()
        assert is_locked_for_other_processes()
    assert not is_locked_for_other_processes()
