"""Logs the files that a Python process opens, as records of `r` or `w`, a path and a NUL.

A command's interpreter imports this file at start-up, so it must run on Python 3.8.
"""

# ruff: noqa: PTH100, PTH120  # importing pathlib would slow the start of every Python process
from __future__ import annotations

import contextlib
import importlib
import os
import sys

LOG_ENV_VAR = "SWEEP_OPEN_LOG"
MAX_RECORDS = 20_000
"""The limit per process, for reads and for writes."""


def install_open_hook(log_path: str) -> None:
    """Log to `log_path` every file that this process or its forks open from now on."""
    library_paths = (os.path.dirname(os.__file__) + os.sep, log_path)
    logged_paths: dict[bytes, set[str]] = {b"r": set(), b"w": set()}

    def log_access(access_mode: bytes, name: str | bytes) -> None:
        path = os.path.abspath(os.fsdecode(name))
        if path in logged_paths[access_mode] or len(logged_paths[access_mode]) >= MAX_RECORDS:
            return
        if path.startswith(library_paths) or "/site-packages/" in path:
            return
        logged_paths[access_mode].add(path)
        descriptor = os.open(log_path, os.O_WRONLY | os.O_APPEND)
        try:
            os.write(descriptor, access_mode + os.fsencode(path) + b"\0")
        finally:
            os.close(descriptor)

    def on_audit_event(event: str, arguments: tuple) -> None:
        if event not in ("open", "os.rename"):
            return
        with contextlib.suppress(Exception):  # such as for a descriptor in place of a path
            if event == "os.rename":
                log_access(b"w", arguments[1])
            elif arguments[2] & (os.O_WRONLY | os.O_RDWR):
                log_access(b"w", arguments[0])
            # `os.open` has no mode, and is used for locks. `tokenize` reads sources for tracebacks.
            elif arguments[1] and sys._getframe(1).f_globals.get("__name__") != "tokenize":
                log_access(b"r", arguments[0])

    sys.addaudithook(on_audit_event)


def _import_shadowed_module() -> None:
    """Run the `sitecustomize` that the interpreter would have imported without this one."""
    sys.path[:] = [path for path in sys.path if path != os.path.dirname(__file__)]
    this_module = sys.modules.pop(__name__)
    try:
        importlib.import_module(__name__)
    except ImportError:
        sys.modules[__name__] = this_module


if __name__ == "sitecustomize":
    if LOG_ENV_VAR in os.environ and hasattr(sys, "addaudithook"):
        install_open_hook(os.environ[LOG_ENV_VAR])
    _import_shadowed_module()
