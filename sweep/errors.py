"""The exceptions that end a sweep or a trial, and single-line formatting of errors."""

import contextlib
import errno
from collections.abc import Iterator

from ipd.errors import InputError
from sweep.naming import escape_unprintable
from sweep.redaction import redact_text

MAX_LINE_LENGTH = 500
_SQLITE_FULL, _POSTGRESQL_FULL = "SQLITE_FULL", "53100"


class SweepFailed(RuntimeError):
    """The sweep cannot continue. Its finished work is stored, and the same command resumes it."""


class ServiceUnavailableError(SweepFailed):
    """A service was unavailable for longer than the retry timeout, SWEEP_PATIENCE_S."""


class TrialError(RuntimeError):
    """One trial cannot continue. The message is shown without a traceback."""


class NodeTimeoutError(SweepFailed):
    """A call on a cluster node did not return in time."""


class ArtifactUploadError(SweepFailed):
    """MLflow accepts runs, but not their artifacts."""


class RegistryAccessError(SweepFailed):
    """MLflow does not allow the user to add a version to a registered model."""


class StudyUrlError(InputError):
    """SWEEP_STUDY_DB is not the URL of a supported database."""


class TransactionPoolerError(InputError):
    """SWEEP_STUDY_DB is a connection pooler in transaction mode."""


class DatabricksError(InputError):
    """MLflow is configured to use Databricks, which is not supported."""


class UnsharedStoreError(InputError):
    """The object store is a directory that some node of the cluster does not share."""


def iter_causes(error: BaseException | None) -> Iterator[BaseException]:
    """Yield `error` and then each exception in its chain of causes."""
    visited_ids = set()
    while error is not None and id(error) not in visited_ids:
        visited_ids.add(id(error))
        yield error
        error = error.__cause__ or (None if error.__suppress_context__ else error.__context__)


def to_single_line(text: str) -> str:
    """Return the first line of `text`, redacted, truncated and escaped."""
    lines = redact_text(text).strip().splitlines()
    return escape_unprintable(lines[0][:MAX_LINE_LENGTH]) if lines else ""


def format_error(error: BaseException) -> str:
    """Format `error` as one line, which includes its type unless this package defines it."""
    if isinstance(error, InputError | SweepFailed | TrialError):
        return to_single_line(str(error))
    text = ""
    with contextlib.suppress(Exception):  # A user-defined exception's __str__ may raise.
        text = str(error).strip()
    return to_single_line(f"{type(error).__name__}: {text}")


def is_disk_full(error: BaseException) -> bool:
    """Return whether any cause of `error` is a disk-full error of the OS, SQLite or PostgreSQL."""
    return any(
        getattr(cause, "errno", None) in (errno.ENOSPC, errno.EDQUOT)
        or getattr(cause, "sqlite_errorname", None) == _SQLITE_FULL
        or getattr(cause, "sqlstate", None) == _POSTGRESQL_FULL
        for cause in iter_causes(error)
    )


def to_sweep_failure(service: str, error: BaseException) -> SweepFailed:
    """Convert a permanent error of `service` to a SweepFailed that names its root cause."""
    reason = format_error(list(iter_causes(error))[-1])
    if is_disk_full(error):
        return SweepFailed(
            "A disk is full. Free some space, for example with `sweep clean`, and run the same "
            f"command to resume. ({service}: {reason})"
        )
    return SweepFailed(f"{service} refused a request ({reason})")


def format_stop_reason(error: SweepFailed | OSError) -> str:
    """Format the error that stopped a sweep, with a remedy if a disk is full."""
    if isinstance(error, OSError) and is_disk_full(error):
        return format_error(to_sweep_failure(error.filename or "a file", error))
    return format_error(error)
