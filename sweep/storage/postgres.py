"""Direct psycopg connections to the PostgreSQL database at a SQLAlchemy URL."""

from typing import Any

import psycopg
import sqlalchemy

from sweep.errors import TransactionPoolerError

DEFAULT_OPTIONS = {
    "connect_timeout": 10,
    # Detect an unresponsive host within 30 s. The kernel's defaults take 15 minutes to 2 hours.
    "keepalives_idle": 10,
    "keepalives_interval": 5,
    "keepalives_count": 4,
    "tcp_user_timeout": 30_000,
}


def get_default_options(url: str) -> dict[str, Any]:
    """Return the default connection options that `url` does not override."""
    query = sqlalchemy.make_url(url).query
    return {name: value for name, value in DEFAULT_OPTIONS.items() if name not in query}


def reconnect_when_read_only(engine: sqlalchemy.Engine) -> None:
    """Discard the pool of `engine` when a write is rejected as read-only.

    After a failover, the open connections may be to a replica, and only new ones reach the primary.
    """

    @sqlalchemy.event.listens_for(engine, "handle_error")
    def handle_error(context: sqlalchemy.engine.ExceptionContext) -> None:
        if isinstance(context.original_exception, psycopg.errors.ReadOnlySqlTransaction):
            context.is_disconnect = True  # type: ignore[misc]


def connect(url: str) -> psycopg.Connection:
    """Open an autocommit connection to `url`.

    SQLAlchemy parses the URL, because libpq would unescape its query string differently.
    """
    parsed_url = sqlalchemy.make_url(url).set(drivername="postgresql+psycopg")
    _, options = sqlalchemy.create_engine(parsed_url).dialect.create_connect_args(parsed_url)
    return psycopg.connect(autocommit=True, **options, **get_default_options(url))


def query_scalar(connection: psycopg.Connection, query: str, *arguments: Any) -> Any:
    """Execute `query`, and return the first column of its first row, or None if it has no rows."""
    row = connection.execute(query, arguments).fetchone()
    return row[0] if row else None


def _query_backend_pid(connection: psycopg.Connection) -> int:
    return query_scalar(connection, "SELECT pg_backend_pid()")


def connect_for_session(url: str) -> psycopg.Connection:
    """Open a connection with a dedicated server process, as an advisory lock requires.

    Raises:
        TransactionPoolerError: `url` is a connection pooler in transaction mode.
    """
    connection = connect(url)
    backend_pid = _query_backend_pid(connection)
    if backend_pid == connection.info.backend_pid:  # A pooler would announce a fake process id.
        return connection
    with connect(url) as second_connection:
        is_shared = (
            _query_backend_pid(second_connection) == backend_pid
            or _query_backend_pid(connection) != backend_pid
        )
    if is_shared:
        connection.close()
        raise TransactionPoolerError(
            "SWEEP_STUDY_DB points to a pooler in transaction mode, through which a sweep cannot "
            "hold its lock. Use the database's direct URL, or the pooler's session mode."
        )
    return connection
