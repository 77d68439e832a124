"""Inspection of a function's signature before the sweep starts.

The top level of the user's file can have any side effect, so it runs in a subprocess, whose entry
point is this module.
"""

import os
import pickle
import subprocess
import sys
import tempfile
from pathlib import Path

from ipd.errors import InputError
from sweep import environment
from sweep.errors import format_error
from sweep.objectives.function.signature import CallSignature
from sweep.objectives.function.user_function import UserFunction


def probe_signature(function: UserFunction, setting_names: set[str]) -> CallSignature:
    """Load `function` in a subprocess, and return its signature.

    Raises:
        InputError: The function cannot be loaded, or is not callable.
    """
    with tempfile.TemporaryDirectory() as directory:
        result_path = Path(directory, "result.pickle")
        env_vars = {
            "MLFLOW_REGISTRY_URI": environment.get_tracking_uri(),
            **os.environ,
            # Anything that the file's top level logs to MLflow belongs to no trial.
            "MLFLOW_TRACKING_URI": environment.to_sqlite_url(Path(directory, "mlflow.db")),
        }
        process = subprocess.run(
            [sys.executable, "-P", "-m", __name__, result_path],
            input=pickle.dumps((function, setting_names)),
            env=env_vars,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
        )
        if not result_path.exists():
            raise InputError(
                f"cannot load the function (Python exited with status {process.returncode})"
            )
        result = pickle.loads(result_path.read_bytes())
    if isinstance(result, str):
        raise InputError(result)
    return result


def _load_signature(function: UserFunction, setting_names: set[str]) -> CallSignature | str:
    """Return the function's signature, or an error message."""
    try:
        function.set_argv()
        function.extend_import_path()
        return CallSignature.from_function(function.load(), setting_names)
    except InputError as error:
        return str(error)
    except (Exception, SystemExit) as error:
        return f"cannot load the function ({format_error(error)})"


if __name__ == "__main__":
    Path(sys.argv[1]).write_bytes(pickle.dumps(_load_signature(*pickle.load(sys.stdin.buffer))))
    os._exit(0)  # without waiting for threads that the user's file started
