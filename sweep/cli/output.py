"""The command line's output streams: redaction, logging and machine-readable JSON."""

import json
import logging
import os
import sys
from typing import Any, TextIO

from sweep.redaction import RedactingStream

_LOGGER_NAMES = ("sweep", "ipd")


class _StderrHandler(logging.Handler):
    """Writes each message to the current `sys.stderr`, which the live progress table replaces."""

    def emit(self, record: logging.LogRecord) -> None:
        try:
            print(self.format(record), file=sys.stderr, flush=True)
        except Exception:
            self.handleError(record)


def configure_output() -> None:
    """Redact secrets from stdout and stderr, and log this project's diagnostics to stderr."""
    sys.stdout, sys.stderr = RedactingStream(sys.stdout), RedactingStream(sys.stderr)
    for name in _LOGGER_NAMES:
        logger = logging.getLogger(name)
        logger.handlers = [_StderrHandler()]
        logger.setLevel(logging.INFO)
        logger.propagate = False  # a library's root handler would print each message again


def reserve_stdout() -> TextIO:
    """Redirect file descriptor 1 to stderr, and return a stream to the original stdout.

    Output from workers and libraries then cannot corrupt a JSON document.
    """
    sys.stdout.flush()
    original_stdout = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    return original_stdout


def print_json(document: dict[str, Any], file: TextIO) -> None:
    """Print `document` as one line of strict JSON. NaN and infinities become strings."""
    strict_document = json.loads(json.dumps(document), parse_constant=str)
    print(json.dumps(strict_document), file=file, flush=True)
