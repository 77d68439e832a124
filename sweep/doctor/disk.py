"""The check of free space on the disks that a sweep writes to."""

import shutil
import tempfile
from pathlib import Path

from ipd.errors import InputError
from sweep import environment
from sweep.doctor.remedies import DEFAULT_REMEDIES
from sweep.doctor.results import CheckResult, CheckStatus

MIN_FREE_BYTES, RECOMMENDED_FREE_BYTES = 10**9, 10 * 10**9


def _get_free_bytes(directory: Path) -> int:
    """Return the free space on the disk of `directory`, which need not exist yet."""
    existing_path = next(path for path in (directory, *directory.parents) if path.exists())
    return shutil.disk_usage(existing_path).free


def check_disk(store_url: str) -> CheckResult:
    """Check the fullest of the disks that hold SWEEP_HOME, temporary files and a local store."""
    try:
        directories = [environment.get_sweep_home(), Path(tempfile.gettempdir())]
        if "://" not in store_url:
            directories.append(Path(store_url))
        fullest_directory = min(directories, key=_get_free_bytes)
        free_bytes = _get_free_bytes(fullest_directory)
    except (InputError, OSError) as error:
        return CheckResult.from_error("disk", error)
    detail = f"{free_bytes / 1e9:,.1f} GB free in {fullest_directory}"
    if free_bytes >= RECOMMENDED_FREE_BYTES:
        return CheckResult("disk", "ok", detail)
    status: CheckStatus = "failed" if free_bytes < MIN_FREE_BYTES else "warning"
    return CheckResult("disk", status, detail, DEFAULT_REMEDIES["disk"])
