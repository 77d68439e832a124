"""Discovery of user code: an entry point's file, and the local modules that it imports.

Imports are found by parsing the source, which is never executed. So an import inside a function is
included, and a file that the code generates is not. Installed libraries are excluded, unless the
entry point itself is in one.
"""

import ast
import importlib.util
import sys
from collections.abc import Iterable, Iterator
from importlib.machinery import PathFinder
from pathlib import Path

from ipd.errors import InputError
from ipd.usercode.importer import SourceBundle, SourceFile, is_installed

MAX_FILES, MAX_BYTES = 5000, 50 * 10**6
PROJECT_PACKAGES = {"sweep", "ipd", "dashboards"}
_RENAMED_MODULE_PREFIX = "own_"
"""Stored code digests and model files contain this prefix, so it must not change."""


def _list_local_directories() -> list[Path]:
    """Return the directories on `sys.path` that do not contain installed libraries."""
    directories = (Path(entry).absolute() for entry in sys.path)
    return [directory for directory in directories if not is_installed(directory)]


def find_package_paths(package: str) -> list[Path]:
    """Return the directories of a top-level package, or the file of a top-level module.

    The list is empty for this project's packages, and for a name that cannot be imported.
    """
    if package in PROJECT_PACKAGES:
        return []
    spec = PathFinder.find_spec(package)
    if spec is None and package not in sys.modules:
        spec = importlib.util.find_spec(package)  # an editable install has a separate finder
    if spec is None:
        return []
    return list(map(Path, spec.submodule_search_locations or [spec.origin or ""]))


def _find_module_files(module: str, directories: list[Path]) -> Iterator[tuple[str, Path]]:
    """Yield the name and source file of each parent package of `module`, and of `module`."""
    components = module.split(".")
    for depth, component in enumerate(components, 1):
        spec = PathFinder.find_spec(component, list(map(str, directories)))
        if spec is None:
            return
        if spec.origin and spec.origin.endswith(".py"):
            yield ".".join(components[:depth]), Path(spec.origin)
        if spec.submodule_search_locations is None:
            return
        directories = [path / component for path in directories if (path / component).is_dir()]


def _parse_imports(source: bytes, package: str) -> Iterator[str]:
    """Yield each name that `source` may import as a module. Relative imports use `package`."""
    for node in ast.walk(ast.parse(source)):
        match node:
            case ast.Import(names=names):
                yield from (alias.name for alias in names)
            case ast.ImportFrom(module=module, names=names, level=level):
                parents = package.split(".")[: package.count(".") + 2 - level] if level else []
                prefix = [*filter(None, parents), *filter(None, [module])]
                yield from (".".join([*prefix, alias.name]) for alias in names)
            case ast.Call(func=function, args=[ast.Constant(value=str(name)), *_]):
                if ast.unparse(function).endswith(("import_module", "__import__")):
                    yield name


def find_imports(module: str, file: SourceFile) -> set[str]:
    """Return the absolute names that `file`, the source of `module`, may import as modules."""
    is_package = Path(file.path).name == "__init__.py"
    try:
        return set(_parse_imports(file.source, module if is_package else module.rpartition(".")[0]))
    except (SyntaxError, ValueError):  # the user's code may never import this file
        return set()


def _collect_source_files(
    roots: Iterable[tuple[str, Path]], directories: list[Path]
) -> dict[str, SourceFile]:
    """Read the `roots`, and every module in `directories` that they import transitively."""
    files: dict[str, SourceFile] = {}
    pending, total_bytes = list(roots), 0
    while pending:
        module, path = pending.pop()
        if module in files or module.partition(".")[0] in PROJECT_PACKAGES:
            continue
        total_bytes += path.stat().st_size
        if len(files) == MAX_FILES or total_bytes > MAX_BYTES:
            raise InputError(
                f"your code imports more than the limit of {MAX_FILES:,} local files "
                f"or {MAX_BYTES // 10**6} MB"
            )
        files[module] = SourceFile(str(path), path.read_bytes())
        for name in find_imports(module, files[module]):
            pending += _find_module_files(name, directories)
    return dict(sorted(files.items()))


def _choose_module_name(file: Path) -> str:
    """Return the file's stem, with a prefix if the stem would shadow a library."""
    name = file.stem.replace(".", "_")
    shadows_library = (
        name in PROJECT_PACKAGES
        or name in sys.stdlib_module_names
        or any(map(is_installed, find_package_paths(name)))
    )
    return _RENAMED_MODULE_PREFIX + name if shadows_library else name


def bundle_entry_point(entry: str, directory: Path) -> SourceBundle:
    """Read the source of an entry point, and of the local modules that it imports.

    Args:
        entry: `file.py:name` or `package.module:name`.
        directory: The directory that is searched first.

    Raises:
        InputError: `entry` is malformed, its file does not exist, or the source is too large.
    """
    location, separator, name = entry.rpartition(":")
    if not separator:
        location, _, name = entry.rpartition(".")
    is_valid_name = all(component.isidentifier() for component in name.split("."))
    if not (location and is_valid_name) or entry.endswith(".py"):
        raise InputError(f"{entry} must be written as file.py:name or package.module:name")
    if location.endswith(".py"):
        file = (directory / Path(location).expanduser()).resolve()
        if not file.is_file():
            raise InputError(f"there is no file {file}")
        module = _choose_module_name(file)
        files = _collect_source_files([(module, file)], [file.parent, *_list_local_directories()])
        return SourceBundle(f"{module}:{name}", files, str(file.parent), is_script=True)
    parents = [path.parent for path in find_package_paths(location.partition(".")[0])]
    files = {}
    if not any(map(is_installed, parents)):  # an installed library may be as large as torch
        directories = [directory.absolute(), *parents, *_list_local_directories()]
        files = _collect_source_files(_find_module_files(location, directories), directories)
    return SourceBundle(f"{location}:{name}", files, str(directory.absolute()))


def bundle_modules(names: Iterable[str], directory: Path) -> SourceBundle:
    """Read the source of the local modules among `names`, and of the local modules they import.

    A module that this process has imported is read from the file that it was imported from.

    Raises:
        InputError: The source is too large.
    """
    directories = [directory, *_list_local_directories()]
    roots: list[tuple[str, Path]] = []
    for name in names:
        roots += _find_module_files(name, directories)
        file = Path(getattr(sys.modules.get(name), "__file__", None) or "")
        if file.suffix == ".py" and not is_installed(file):
            roots.append((name, file.absolute()))
    return SourceBundle("", _collect_source_files(roots, directories), str(directory))
