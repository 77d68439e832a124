"""Checks that the package and its dependencies are installed, and match the driver's."""

import importlib
import importlib.metadata
import platform
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from packaging.requirements import Requirement

from sweep.doctor.remedies import DEFAULT_REMEDIES
from sweep.doctor.results import CheckResult, CheckStatus
from sweep.errors import SweepFailed
from sweep.hashing import compute_digest, compute_file_digest

PACKAGE_NAME = "ipd-sweep"
DISPLAYED_PACKAGES = (PACKAGE_NAME, "Python", "ray", "torch")
COMPILED_LIBRARIES = ("torch", "cv2", "safetensors")
"""These can be installed and still fail to import, if a system library is missing."""
_PROJECT_ROOT = Path(__file__).parents[2]


def _get_version(name: str) -> str | None:
    """Return the version without its local label, so that CPU and CUDA builds of torch match."""
    try:
        return importlib.metadata.version(name).partition("+")[0]
    except importlib.metadata.PackageNotFoundError:
        return None


def _iter_requirements() -> Iterator[Requirement]:
    """Yield the requirements outside the extras. A checkout that is not installed has none."""
    declared = importlib.metadata.requires(PACKAGE_NAME) if _get_version(PACKAGE_NAME) else None
    for requirement in map(Requirement, declared or []):
        if requirement.marker is None or requirement.marker.evaluate({"extra": ""}):
            yield requirement


@dataclass(frozen=True)
class PackageVersions:
    """The versions of Python, this package and its dependencies on one machine."""

    versions: dict[str, str | None]
    """None for a package that is not installed."""
    source_digest: str
    """The digest of this package's code, which can change while its version does not."""

    @classmethod
    def from_environment(cls) -> PackageVersions:
        names = [PACKAGE_NAME, "mitsuba", *(item.name for item in _iter_requirements())]
        versions = {name: _get_version(name) for name in names}
        directories = (_PROJECT_ROOT / name for name in ("sweep", "ipd"))
        paths = sorted(path for directory in directories for path in directory.rglob("*.py"))
        source_digest = compute_digest([compute_file_digest(path) for path in paths])
        return cls({"Python": platform.python_version(), **versions}, source_digest)

    def __str__(self) -> str:
        return ", ".join(f"{name} {self.versions.get(name)}" for name in DISPLAYED_PACKAGES)

    def compare_with_driver(self, driver: PackageVersions) -> CheckResult:
        """Report another release of this package as a failure, and anything else as a warning."""
        differences = [
            f"{name} is {self.versions.get(name) or 'not installed'} on this node, "
            f"but {driver_version} on the driver"
            for name, driver_version in driver.versions.items()
            if driver_version not in (None, self.versions.get(name))
        ]
        if self.source_digest != driver.source_digest:
            differences.insert(0, f"the code of {PACKAGE_NAME} differs from the driver's")
        if not differences:
            return CheckResult("package", "ok", f"{self}; same as the driver")
        is_other_release = self.versions[PACKAGE_NAME] not in (None, driver.versions[PACKAGE_NAME])
        status: CheckStatus = "failed" if is_other_release else "warning"
        return CheckResult("package", status, "; ".join(differences), DEFAULT_REMEDIES["package"])


def check_installation() -> str:
    """Check the requirements, import the compiled libraries, and return the main versions.

    Raises:
        SweepFailed: A requirement is not satisfied.
    """
    problems = []
    for requirement in _iter_requirements():
        version = _get_version(requirement.name)
        if version is None or not requirement.specifier.contains(version, prereleases=True):
            problems.append(f"{requirement} is required, but {version or 'none'} is installed")
    if problems:
        raise SweepFailed("; ".join(problems))
    for library in COMPILED_LIBRARIES:
        importlib.import_module(library)
    return str(PackageVersions.from_environment())
