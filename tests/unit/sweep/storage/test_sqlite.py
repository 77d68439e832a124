import contextlib
import sqlite3

import pytest

from sweep.environment import parse_sqlite_path, to_sqlite_url
from sweep.storage.sqlite import prepare_sqlite


def test_interrupted_database_creation_is_repeated_with_a_complete_schema(tmp_path):
    url, calls = to_sqlite_url(tmp_path / "a?b%41" / "db"), []

    def create_tables(temporary_url):
        calls.append(temporary_url)
        with contextlib.closing(sqlite3.connect(parse_sqlite_path(temporary_url))) as connection:
            connection.execute("CREATE TABLE first (a)")
            if len(calls) == 1:
                raise KeyboardInterrupt
            connection.execute("CREATE TABLE second (a)")

    with pytest.raises(KeyboardInterrupt):
        prepare_sqlite(url, create_tables)
    for _ in range(2):
        prepare_sqlite(url, create_tables)
    with contextlib.closing(sqlite3.connect(tmp_path / "a?b%41" / "db")) as connection:
        assert connection.execute("SELECT * FROM first, second").fetchall() == []
    assert len(calls) == 2
