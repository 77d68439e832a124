"""An importer for in-memory source files, which behave the same on any node and after any edit."""

import contextlib
import functools
import importlib.abc
import importlib.util
import site
import sys
import sysconfig
from collections.abc import Sequence
from dataclasses import dataclass, replace
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from pathlib import Path
from types import CodeType, ModuleType
from typing import Any, NamedTuple


class SourceFile(NamedTuple):
    path: str
    source: bytes


@functools.lru_cache(maxsize=4096)
def is_installed(path: Path) -> bool:
    """Return True if `path` belongs to the standard library or to an installed package."""
    libraries = [sysconfig.get_path("stdlib"), site.getusersitepackages(), *site.getsitepackages()]
    is_in_site_packages = not {"site-packages", "dist-packages"}.isdisjoint(path.parts)
    return is_in_site_packages or any(path.is_relative_to(library) for library in libraries)


@dataclass(frozen=True, eq=False)
class SourceBundle:
    """A snapshot of the source files of some user code, with an optional entry point."""

    entry: str
    """The entry point as `module:name`, or an empty string if there is none."""
    files: dict[str, SourceFile]
    """The files by module name. It is empty if the entry point is in an installed library."""
    directory: str
    """The directory that Python would search first for the code's imports."""
    is_script: bool = False
    """True if the entry point names a file, which is executed on every load. A module is imported
    only once."""

    def with_directory(self, directory: Path) -> "SourceBundle":
        """Return a bundle whose `__file__` paths are in `directory`, a copy of the original."""

        def relocate_file(file: SourceFile) -> SourceFile:
            path = Path(file.path)
            if not path.is_relative_to(self.directory):
                return file
            return file._replace(path=str(directory / path.relative_to(self.directory)))

        files = {name: relocate_file(file) for name, file in self.files.items()}
        return replace(self, files=files, directory=str(directory))

    def install(self) -> None:
        """Make later imports of these modules use the bundled source."""
        imported_files = {
            name: getattr(sys.modules[name].__loader__, "file", None)
            for name in self.files
            if _is_local_module(sys.modules.get(name))
        }
        if self.is_script or not imported_files.items() <= self.files.items():
            for name in imported_files:
                _unload_module(name)
        _FINDER.files.update(self.files)
        if _FINDER not in sys.meta_path:
            sys.meta_path.insert(0, _FINDER)

    def precompile(self) -> None:
        """Cache the bytecode of each file, for the processes that are forked from this one."""
        for file in self.files.values():
            with contextlib.suppress(SyntaxError, ValueError):  # raised again if it is imported
                _compile_file(file)

    def load(self) -> Any:
        """Install the bundle, and import and return its entry point. This runs user code."""
        self.install()
        module, separator, name = self.entry.partition(":")
        if not separator:
            module, _, name = self.entry.rpartition(".")
        return functools.reduce(getattr, name.split("."), importlib.import_module(module))


def _unload_module(name: str) -> None:
    """Remove the module from the import cache, so that the next import executes it again."""
    del sys.modules[name]
    package, _, attribute = name.rpartition(".")
    getattr(sys.modules.get(package), "__dict__", {}).pop(attribute, None)


def _is_local_module(module: ModuleType | None) -> bool:
    file = getattr(module, "__file__", None)
    return file is not None and not _is_installed_file(file)


@functools.cache
def _is_installed_file(file: str) -> bool:
    return is_installed(Path(file))


@functools.lru_cache(maxsize=1000)
def _compile_file(file: SourceFile) -> CodeType:
    return compile(file.source, file.path, "exec", dont_inherit=True)


class _InMemoryLoader(importlib.abc.Loader):
    def __init__(self, file: SourceFile) -> None:
        self.file = file

    def exec_module(self, module: ModuleType) -> None:
        exec(_compile_file(self.file), vars(module))

    def get_source(self, name: str) -> str:
        """Supply the source for tracebacks on a node that lacks the file."""
        return importlib.util.decode_source(self.file.source)

    def get_data(self, path: str) -> bytes:
        """Support `pkgutil.get_data`."""
        return Path(path).read_bytes()

    def get_resource_reader(self, name: str) -> Any:
        """Support `importlib.resources`."""
        return SourceFileLoader(name, self.file.path).get_resource_reader(name)


class _InMemoryFinder(importlib.abc.MetaPathFinder):
    def __init__(self) -> None:
        self.files: dict[str, SourceFile] = {}

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if file := self.files.get(name):
            is_package = Path(file.path).name == "__init__.py"
            return importlib.util.spec_from_file_location(
                name,
                file.path,
                loader=_InMemoryLoader(file),
                submodule_search_locations=[str(Path(file.path).parent)] if is_package else None,
            )
        if any(module.startswith(f"{name}.") for module in self.files):  # a namespace package
            return PathFinder.find_spec(name, path) or ModuleSpec(name, None, is_package=True)
        return None


_FINDER = _InMemoryFinder()
