"""Creation, journal mode and compaction of the SQLite files of the study and of MLflow.

A write-ahead log is fast, but its index is in shared memory, so a second host would corrupt the
database. A database that several hosts may open therefore uses a rollback journal. A marker file
records this, because a host that exports a directory sees it as local.
"""

import contextlib
import sqlite3
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING

from ipd.errors import InputError
from ipd.files import write_atomically
from sweep import environment
from sweep.storage.filesystems import find_mount
from sweep.storage.locks import FileLock

if TYPE_CHECKING:
    from sqlalchemy import Engine

BUSY_TIMEOUT_S = 60


def _execute_statements(path: Path, *statements: str) -> None:
    with contextlib.closing(sqlite3.connect(path, timeout=BUSY_TIMEOUT_S)) as connection:
        for statement in statements:
            connection.execute(statement)


def _get_marker_path(path: Path) -> Path:
    return Path(f"{path}.shared")


def _create_setup_lock(path: Path) -> FileLock:
    return FileLock(Path(f"{path}.lock"))


def _share_database(path: Path) -> None:
    """Give the database at `path` a rollback journal, now or when it is created."""
    try:
        if path.exists():
            _execute_statements(path, "PRAGMA journal_mode=DELETE")
    except sqlite3.OperationalError as error:
        if error.sqlite_errorcode != sqlite3.SQLITE_BUSY:
            raise
        raise InputError(
            f"{path} must change its journal mode to be shared between hosts, but another process "
            "has it open. Stop any running sweep and `sweep ui`, and repeat the command."
        ) from None
    _get_marker_path(path).touch()


def list_sqlite_paths() -> list[Path]:
    """Return the files of the study database and of MLflow, omitting any that is a server."""
    urls = (environment.get_study_url(), environment.get_tracking_uri())
    return [path for url in urls if (path := environment.parse_sqlite_path(url))]


def create_lock_error(path: Path, cause: str) -> InputError:
    """Return the error for a SQLite file whose locks do not reach other hosts."""
    return InputError(
        f"several hosts cannot safely use {path}: {cause}. Set SWEEP_HOME to a directory on a "
        "shared file system with cluster-wide locks, or set SWEEP_STUDY_DB and "
        "MLFLOW_TRACKING_URI to servers."
    )


def prepare_shared_databases() -> None:
    """Make the SQLite files safe for use from several hosts. Call before opening them.

    Raises:
        InputError: A file is in use with a write-ahead log, or is mounted with local locks.
    """
    for path in list_sqlite_paths():
        mount = find_mount(path)
        if options := ", ".join(mount.local_lock_options):
            raise create_lock_error(path, f"{mount.path} is mounted with {options}")
        with _create_setup_lock(path).hold():
            _share_database(path)


def set_synchronous_mode(connection: sqlite3.Connection) -> None:
    """Select the fastest mode in which a power failure cannot corrupt the database."""
    (journal_mode,) = connection.execute("PRAGMA journal_mode").fetchone()
    connection.execute(f"PRAGMA synchronous={'NORMAL' if journal_mode == 'wal' else 'FULL'}")


def prepare_sqlite(url: str, create_tables: Callable[[str], object]) -> None:
    """Create the SQLite file at `url` if it is missing, and give it a safe journal mode.

    Other kinds of URL are ignored.

    Args:
        url: The database URL.
        create_tables: Creates the schema at the URL that it receives. That is a temporary file, so
            a full disk or Ctrl-C cannot leave the real database with a partial schema.
    """
    path = environment.parse_sqlite_path(url)
    if path is None:
        return
    with _create_setup_lock(path).hold():
        if not path.exists():
            with tempfile.TemporaryDirectory() as directory:
                temporary_path = Path(directory, "new.db")
                create_tables(environment.to_sqlite_url(temporary_path))
                # These files of a deleted database would corrupt the new one.
                for suffix in ("-wal", "-shm", "-journal"):
                    Path(f"{path}{suffix}").unlink(missing_ok=True)
                write_atomically(path, temporary_path.read_bytes())
        if find_mount(path).is_local and not _get_marker_path(path).exists():
            _execute_statements(path, "PRAGMA journal_mode=WAL")
        else:
            _share_database(path)


def erase_free_pages(engine: Engine) -> None:
    """Remove overwritten values from a SQLite file and its log, unless the file is locked."""
    if engine.dialect.name != "sqlite":
        return
    with contextlib.suppress(sqlite3.OperationalError):
        path = Path(str(engine.url.database))
        _execute_statements(path, "VACUUM", "PRAGMA wal_checkpoint(TRUNCATE)")
