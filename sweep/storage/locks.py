"""Inter-process locks that are scoped to the study database and released when the holder exits."""

import contextlib
import sqlite3
import time
from abc import ABC, abstractmethod
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from sweep.environment import parse_sqlite_path
from sweep.errors import StudyUrlError
from sweep.hashing import compute_digest

# Without keepalives, the server would keep the lock of a driver whose machine has gone offline.
_KEEPALIVE_SQL = (
    "SET tcp_keepalives_idle = 20; SET tcp_keepalives_interval = 5; SET tcp_keepalives_count = 4"
)


class NamedLock(ABC):
    """An exclusive inter-process lock."""

    @abstractmethod
    def acquire(self) -> bool:
        """Acquire the lock or confirm that it is still held, and return False if it is taken."""

    @abstractmethod
    def release(self) -> None:
        """Release the lock if it is held."""

    def is_free(self) -> bool:
        """Return whether the lock is available, by acquiring and releasing it."""
        try:
            return self.acquire()
        finally:
            self.release()

    @contextlib.contextmanager
    def hold(self) -> Iterator[None]:
        """Wait for the lock, and hold it for the duration of the `with` block."""
        try:
            while not self.acquire():
                time.sleep(0.1)
            yield
        finally:
            self.release()


class FileLock(NamedLock):
    """A lock that is a write transaction on an empty SQLite file.

    It is therefore visible to every host that can safely use a database in the same directory.
    `flock` is not: GPFS keeps it local, and an NFS server does not see its clients' `flock`.
    """

    def __init__(self, path: Path) -> None:
        self._path = path
        self._connection: sqlite3.Connection | None = None

    def acquire(self) -> bool:
        if self._connection:
            return True
        self._path.parent.mkdir(parents=True, exist_ok=True)
        connection = sqlite3.connect(
            self._path, timeout=0, autocommit=True, check_same_thread=False
        )
        try:
            connection.execute("PRAGMA journal_mode=OFF")
            connection.execute("BEGIN IMMEDIATE")
        except sqlite3.Error as error:
            connection.close()
            if error.sqlite_errorcode == sqlite3.SQLITE_BUSY:
                return False
            raise
        self._connection = connection
        return True

    def release(self) -> None:
        if self._connection:
            self._connection.close()
            self._connection = None


class _AdvisoryLock(NamedLock):
    def __init__(self, url: str, key: int) -> None:
        self._url, self._key = url, key
        self._connection: Any = None

    def acquire(self) -> bool:
        from sweep.storage import postgres  # psycopg is slow to import.

        if self._connection is None or self._connection.closed:
            self._connection = postgres.connect_for_session(self._url)
            self._connection.execute(_KEEPALIVE_SQL)
        return postgres.query_scalar(self._connection, "SELECT pg_try_advisory_lock(%s)", self._key)

    def release(self) -> None:
        if self._connection is not None:
            self._connection.close()


def create_lock(name: str, url: str) -> NamedLock:
    """Return a file lock or an advisory lock, depending on the study database's `url`.

    Raises:
        StudyUrlError: `url` is neither a SQLite nor a PostgreSQL URL.
    """
    key = compute_digest(name)[:15]
    if path := parse_sqlite_path(url):
        return FileLock(path.parent / "locks" / key)
    if url.startswith("postgresql"):
        return _AdvisoryLock(url, int(key, 16))
    raise StudyUrlError("SWEEP_STUDY_DB must be a sqlite:/// or postgresql:// URL")
