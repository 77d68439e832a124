"""The `__main__` module of a trial, and of the processes that `multiprocessing` starts from it.

`pickle` looks up the calling script's classes and functions there. A process that is started by
`spawn` or `forkserver` rebuilds it by running the module that `__main__.__spec__` names.
"""

import functools
import multiprocessing.forkserver
import os
import pickle
import sys
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import ModuleType
from typing import Any

from sweep.objectives.function.user_function import UserFunction

_FUNCTION_ENV_VAR = "SWEEP_FUNCTION_FILE"
_PROJECT_ROOT = str(Path(__file__).parents[3])
_BOOTSTRAP_SPEC = ModuleSpec(f"{__package__}.spawned_main", None)


class _MainModule(ModuleType):
    @property
    def __spec__(self) -> ModuleSpec:  # type: ignore[override]
        """A property, so that the script's globals, which relative imports read, lack it."""
        return _BOOTSTRAP_SPEC


def publish_function(function: UserFunction, directory: Path) -> None:
    """Write `function` to a file in `directory`, where this process's descendants can find it."""
    path = directory / "function.pickle"
    with path.open("wb") as file:
        pickle.dump(function, file)
    os.environ[_FUNCTION_ENV_VAR] = str(path)


def _install_main_module(function: UserFunction) -> ModuleType:
    def get_script_attribute(name: str) -> Any:
        """Resolve names in pickles that the file wrote when it ran as `python FILE`."""
        script = sys.modules.get(function.entry_module)
        if script is None or name.startswith("__"):
            raise AttributeError(f"module '__main__' has no attribute {name!r}")
        return getattr(script, name)

    main_module = sys.modules["__main__"] = sys.modules["__mp_main__"] = _MainModule("__main__")
    vars(main_module)["__getattr__"] = get_script_attribute
    return main_module


def load_as_main(function: UserFunction) -> Any:
    """Load the function in a trial's process, with a new `__main__` module."""
    function.extend_import_path()
    if any(os.path.lexists(f"{function.code.directory}/{name}") for name in ("sweep", "sweep.py")):
        sys.path.insert(0, _PROJECT_ROOT)  # otherwise it would shadow this package in a child
    _install_main_module(function)
    loaded_function = function.load()
    # As under `python FILE`, processes that `forkserver` starts inherit the imports.
    preloaded_modules = [_BOOTSTRAP_SPEC.name, *filter(None, [function.entry_module])]
    multiprocessing.forkserver.set_forkserver_preload(preloaded_modules)
    return loaded_function


@functools.cache
def restore_main_globals() -> dict[str, Any]:
    """Return the globals of `__main__`, in a process that a trial started by `multiprocessing`."""
    function: UserFunction = pickle.loads(Path(os.environ[_FUNCTION_ENV_VAR]).read_bytes())
    main_module = _install_main_module(function)
    function.code.install()
    if function.pickled:
        function.load()
    return vars(main_module)
