"""The process's environment: the home directory, the platform and the garbage collector."""

import atexit
import gc
import os
import sys
from pathlib import Path

from ipd.errors import InputError


def resolve_directory(path: str, setting_name: str) -> Path:
    """Return `path` as an absolute directory path, which need not exist yet.

    Args:
        path: The setting's value. A leading `~` is expanded.
        setting_name: The name to use in error messages.

    Raises:
        InputError: `path` is invalid, or it or one of its parents is a file.
    """
    try:
        directory = Path(path).expanduser().resolve()
        str(directory).encode()
        files = [part for part in (directory, *directory.parents) if part.is_file()]
    except (OSError, RuntimeError, ValueError) as error:
        raise InputError(f"{setting_name} cannot be {path!r}: {error}") from error
    if files:
        raise InputError(f"{setting_name} must be a directory, but {files[0]} is a file")
    return directory


def get_home_directory() -> Path:
    """Return SWEEP_HOME, which defaults to the user's data directory. It is not created.

    Raises:
        InputError: SWEEP_HOME cannot be a directory.
    """
    path = os.environ.get("SWEEP_HOME")
    if not path:
        import platformdirs  # a bare GPU image lacks it

        path = platformdirs.user_data_dir("ipd-sweep")
    return resolve_directory(path, "SWEEP_HOME")


def require_posix(feature: str) -> None:
    """Raise InputError on native Windows, which lacks POSIX system calls that `feature` needs."""
    if sys.platform == "win32":
        raise InputError(
            f"{feature} does not run on native Windows. "
            "Install WSL 2 with `wsl --install`, and run it there."
        )


def _skip_final_collection() -> None:
    # Triton's bindings print a leak report for every object that is not collected at exit.
    if "triton" not in sys.modules:
        gc.freeze()


def tune_garbage_collector() -> None:
    """Make garbage collections less frequent, and skip the collection at exit.

    Each full collection traverses every object that torch, Ray and MLflow have loaded.
    """
    gc.set_threshold(20_000)
    atexit.register(_skip_final_collection)
