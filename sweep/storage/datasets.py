"""Transfer of users' files to workers through the object store, addressed by content."""

import functools
import hashlib
import shutil
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

from ipd.errors import InputError
from ipd.files import write_atomically
from sweep import environment
from sweep.errors import SweepFailed
from sweep.hashing import compute_digest, compute_file_digest
from sweep.storage.backends import DirectoryStore, S3Store
from sweep.storage.object_store import ObjectStore
from sweep.storage.retry import connect_to_service

THREAD_COUNT = 8


@dataclass(frozen=True)
class StoredDataset:
    """A reference to a set of files in the store, small enough to pickle with an objective."""

    digest: str

    @property
    def prefix(self) -> str:
        return f"data/{self.digest}"

    def fetch(self, store: ObjectStore) -> Path:
        """Return a local directory that contains the files, downloading them if necessary.

        Raises:
            SweepFailed: A stored file is missing or corrupt.
        """
        if isinstance(store, DirectoryStore):
            return store.get_path(f"{self.prefix}/files")
        directory = environment.get_sweep_home() / "cache" / self.digest
        if not (directory / "complete").exists():
            manifest_lines = store.get_required(f"{self.prefix}/manifest").decode().splitlines()

            def download_file(line: str) -> None:
                checksum, name = line.split(" ", 1)
                data = store.read(f"{self.prefix}/files/{name}")
                if data is None or hashlib.sha256(data).hexdigest() != checksum:
                    # Deleting the manifest makes the next run upload the files again.
                    store.delete(f"{self.prefix}/manifest")
                    raise SweepFailed(
                        f"{store.url}/{self.prefix}/files/{name} is missing or corrupt"
                    )
                write_atomically(directory / "files" / name, data)

            with ThreadPoolExecutor(THREAD_COUNT) as pool:
                list(pool.map(download_file, manifest_lines))
            write_atomically(directory / "complete", b"")
        return directory / "files"


@dataclass(frozen=True)
class LocalFiles:
    """Files on the driver's machine, keyed by their relative paths in the dataset."""

    paths: Mapping[str, Path]
    convert: Callable[[Path], bytes] = Path.read_bytes
    """Returns the content to store for a file, such as a downscaled copy."""
    version: str = ""
    """Identifies `convert` in the dataset's digest."""
    known_digests: dict[str, str] | None = None

    @functools.cached_property
    def digests(self) -> dict[str, str]:
        """The SHA-256 of each source file, by relative path."""
        if self.known_digests is not None:
            return self.known_digests
        with ThreadPoolExecutor(THREAD_COUNT) as pool:
            return dict(
                zip(self.paths, pool.map(compute_file_digest, self.paths.values()), strict=True)
            )

    @property
    def dataset(self) -> StoredDataset:
        return StoredDataset(compute_digest([self.version, self.digests]))

    def upload(self, store: ObjectStore) -> StoredDataset:
        """Upload the files unless their manifest, which is written last, is already stored."""
        dataset = self.dataset
        if store.get(f"{dataset.prefix}/manifest") is None:

            def upload_file(name: str) -> str:
                data = self.convert(self.paths[name])
                store.write(f"{dataset.prefix}/files/{name}", data)
                return f"{hashlib.sha256(data).hexdigest()} {name}"

            pool = ThreadPoolExecutor(THREAD_COUNT // 2)
            try:
                manifest = "\n".join(pool.map(upload_file, self.paths))
                store.put(f"{dataset.prefix}/manifest", manifest.encode())
            finally:
                pool.shutdown(cancel_futures=True)
        return dataset


def resolve_local_directory(location: str) -> Path:
    """Return a local directory for `location`, which is a path or an s3:// URL.

    An S3 prefix is downloaded to a cache, which is reused until its objects change.

    Raises:
        InputError: The S3 prefix is inaccessible or empty, or has a key that is not a safe path.
    """
    if not location.startswith("s3://"):
        return Path(location).expanduser()
    source = connect_to_service(location, lambda: S3Store(location.rstrip("/")))
    listing = connect_to_service(location, lambda: source.list_objects(""))
    etags = {key: entry["ETag"] for key, entry in listing.items() if not key.endswith("/")}
    if not etags:
        raise InputError(f"{location}: there are no objects under this URL")
    for key in etags:
        if key.startswith("/") or ".." in Path(key).parts:
            raise InputError(
                f"{location}: the object {key!r} has a key that is not a safe relative path"
            )
    cache_directory = environment.get_sweep_home() / "cache" / f"s3-{compute_digest(source.url)}"
    directory = cache_directory / compute_digest(etags)
    for stale_directory in (path for path in cache_directory.glob("*") if path != directory):
        shutil.rmtree(stale_directory, ignore_errors=True)
    missing_keys = [key for key in etags if not (directory / key).exists()]

    def download_object(key: str) -> None:
        write_atomically(directory / key, source.read(key) or b"")

    with ThreadPoolExecutor(THREAD_COUNT) as pool:
        list(pool.map(download_object, missing_keys))
    return directory
