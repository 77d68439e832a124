"""Saving and loading MLflow models that include their source code and contain no pickle."""

import importlib.metadata
import shutil
import sys
import tempfile
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from mlflow import pyfunc

import ipd
from ipd.usercode.discovery import PROJECT_PACKAGES, find_imports
from ipd.usercode.importer import SourceBundle


def find_required_distributions(bundle: SourceBundle) -> list[str]:
    """Return the installed distributions that `bundle` imports or that contain its entry point."""
    modules = {name for module, file in bundle.files.items() for name in find_imports(module, file)}
    modules.add(bundle.entry.partition(":")[0])
    packages = {module.partition(".")[0] for module in modules}
    external_packages = packages - PROJECT_PACKAGES - bundle.files.keys()
    providers = importlib.metadata.packages_distributions()
    return sorted({name for package in external_packages for name in providers.get(package, ())})


def save_model(
    path: Path, script: Path, file_name: str, content: bytes, distributions: Iterable[str]
) -> None:
    """Save an MLflow pyfunc model with a copy of the `ipd` package.

    Args:
        path: The model directory to create.
        script: The Python file that defines the model. It reads the artifact named `file`.
        file_name: The file name of that artifact.
        content: The content of that artifact.
        distributions: The requirements, which are pinned to their installed versions.
    """
    requirements = [
        f"{name}=={importlib.metadata.version(name).partition('+')[0]}"
        for name in ("mlflow", *distributions)
    ]
    with tempfile.TemporaryDirectory() as temp_directory:
        artifact_path, package_path = Path(temp_directory, file_name), Path(temp_directory, "ipd")
        artifact_path.write_bytes(content)
        excluded = shutil.ignore_patterns("__pycache__", "rooms", "*.safetensors")
        shutil.copytree(ipd.__path__[0], package_path, ignore=excluded)
        pyfunc.save_model(
            str(path),
            python_model=str(script),
            artifacts={"file": str(artifact_path)},
            code_paths=[str(package_path)],
            pip_requirements=requirements,
        )


def load_model(directory: Path) -> Any:
    """Load an MLflow pyfunc model, and remove its copy of `ipd` from `sys.path` afterwards."""
    original_path = list(sys.path)
    try:
        return pyfunc.load_model(str(directory))
    finally:
        sys.path[:] = original_path
