"""Opening a benchmark by name, archive or directory, and downloading IIW."""

import hashlib
import os
import shutil
import tempfile
import zipfile
import zlib
from pathlib import Path

from ipd.errors import InputError
from ipd.evaluation.benchmark import ROOMS_DIRECTORY, Benchmark

IIW_URL = "https://labelmaterial.s3.amazonaws.com/release/iiw-dataset-release-0.zip"
MAX_EXTRACTED_BYTES = 50 * 10**9


def get_cache_directory() -> Path:
    """Return IPD_CACHE, which defaults to the user's cache directory."""
    import platformdirs  # a bare GPU image lacks it

    return Path(os.environ.get("IPD_CACHE") or platformdirs.user_cache_dir("ipd"))


def find_benchmark(name: str) -> Benchmark:
    """Open a benchmark, first downloading or extracting it into the cache if necessary.

    Args:
        name: `rooms`, `iiw` (Intrinsic Images in the Wild), a zip archive or a directory.

    Raises:
        InputError: The download failed, or the archive or the benchmark is invalid.
    """
    if name == "rooms":
        return Benchmark.open(ROOMS_DIRECTORY)
    if name == "iiw":
        return Benchmark.open(_download_iiw())
    path = Path(name).expanduser()
    if not path.is_file():
        return Benchmark.open(path)
    stat = path.stat()
    digest = hashlib.sha256(f"{path.resolve()} {stat.st_size} {stat.st_mtime_ns}".encode())
    directory = get_cache_directory() / f"archive-{digest.hexdigest()[:16]}"
    return Benchmark.open(_extract_archive(path, directory))


def _download_iiw() -> Path:
    import pooch  # a bare GPU image lacks it

    directory = get_cache_directory() / "iiw"
    if directory.exists():
        return directory
    url = os.environ.get("IPD_IIW_URL", IIW_URL)
    digest = os.environ.get("IPD_IIW_SHA256")
    directory.parent.mkdir(parents=True, exist_ok=True)
    pooch.get_logger().setLevel("WARNING")
    with tempfile.TemporaryDirectory(dir=directory.parent) as download_directory:
        try:
            archive = pooch.retrieve(url, digest, "iiw.zip", download_directory, progressbar=True)
        except (OSError, ValueError) as error:
            raise InputError(
                f"the download of IIW failed ({error}). Retry, set IPD_IIW_URL to a mirror, "
                "or use a local archive or directory as the benchmark."
            ) from error
        return _extract_archive(Path(archive), directory)


def _extract_archive(archive: Path, directory: Path) -> Path:
    """Extract `archive`, creating `directory` only if the CRCs and the benchmark are valid."""
    if directory.exists():
        return directory
    directory.parent.mkdir(parents=True, exist_ok=True)
    temporary_directory = Path(tempfile.mkdtemp(dir=directory.parent))
    try:
        with zipfile.ZipFile(archive) as zip_file:
            if sum(member.file_size for member in zip_file.infolist()) > MAX_EXTRACTED_BYTES:
                raise InputError(
                    f"{archive.name}: the extracted size is over the limit of "
                    f"{MAX_EXTRACTED_BYTES // 10**9} GB"
                )
            zip_file.extractall(temporary_directory)
        Benchmark.open(temporary_directory)
        if not directory.exists():
            temporary_directory.rename(directory)
    except (zipfile.BadZipFile, zlib.error) as error:
        raise InputError(f"{archive.name}: corrupt or incomplete zip archive ({error})") from error
    finally:
        shutil.rmtree(temporary_directory, ignore_errors=True)
    return directory
