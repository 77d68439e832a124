"""Implementations of the object store: a local directory, and S3."""

import contextlib
import functools
import io
import shutil
import uuid
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from ipd.errors import InputError
from ipd.files import PARTIAL_MARKER, write_atomically
from sweep import environment
from sweep.errors import SweepFailed, to_sweep_failure
from sweep.storage.object_store import ObjectStore
from sweep.storage.retry import call_with_retry, connect_to_service

MULTIPART_CHUNK_BYTES = 2**26
"""Larger objects are uploaded in parts of this size. S3 accepts at most 5 GB in one request."""


def _create_probe_key() -> str:
    return f"check-{uuid.uuid4().hex}"


def _check_round_trip(actual: bytes, expected: bytes) -> None:
    if actual != expected:
        raise SweepFailed("a test object's content changed between writing and reading it")


class DirectoryStore(ObjectStore):
    """An object store in a local directory, with one file per key."""

    def __reduce__(self) -> tuple[Any, ...]:
        return open_store, (self.url,)

    def get_path(self, key: str) -> Path:
        """Return the path of the file or directory for `key`."""
        return Path(self.url, key)

    @contextlib.contextmanager
    def _convert_os_errors(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise to_sweep_failure("the store", error) from error

    def write(self, key: str, data: bytes) -> None:
        with self._convert_os_errors():
            write_atomically(self.get_path(key), data)

    def read(self, key: str) -> bytes | None:
        with self._convert_os_errors(), contextlib.suppress(FileNotFoundError):
            return self.get_path(key).read_bytes()
        return None

    def exists(self, key: str) -> bool:
        with self._convert_os_errors():
            return self.get_path(key).exists()

    def list_sizes(self, prefix: str) -> dict[str, int]:
        sizes = {}
        with self._convert_os_errors():
            for path in self.get_path(prefix).rglob("*"):
                # A running trial may delete a checkpoint during the listing.
                with contextlib.suppress(FileNotFoundError):
                    if path.is_file() and PARTIAL_MARKER not in path.name:
                        sizes[path.relative_to(self.url).as_posix()] = path.stat().st_size
        return sizes

    def delete(self, key: str) -> None:
        with self._convert_os_errors():
            self.get_path(key).unlink(missing_ok=True)

    def delete_prefix(self, prefix: str) -> None:
        with self._convert_os_errors(), contextlib.suppress(FileNotFoundError):
            shutil.rmtree(self.get_path(prefix))

    def check_access(self) -> None:
        def probe_store() -> None:
            path = self.get_path(_create_probe_key())
            write_atomically(path, path.name.encode())
            _check_round_trip(path.read_bytes(), path.name.encode())
            path.unlink()

        connect_to_service(f"The store {self.url}", probe_store)

    def get_uri(self, prefix: str) -> str:
        return self.get_path(prefix).as_uri()


class S3Store(ObjectStore):
    """An object store under a prefix of an S3 bucket."""

    def __init__(self, url: str) -> None:
        # Ray unpickles a store before any other code of this package has run on the worker.
        environment.configure_aws()
        import boto3
        from botocore.config import Config

        super().__init__(url)
        self.bucket, _, prefix = url.removeprefix("s3://").partition("/")
        self.prefix = f"{prefix}/" if prefix else ""
        config = Config(retries={"mode": "standard", "total_max_attempts": 2}, connect_timeout=3)
        self.client = boto3.session.Session().client("s3", config=config)

    def __reduce__(self) -> tuple[Any, ...]:
        return open_store, (self.url,)

    def _get_object_args(self, key: str) -> dict[str, str]:
        return {"Bucket": self.bucket, "Key": self.prefix + key}

    def write(self, key: str, data: bytes) -> None:
        if len(data) > MULTIPART_CHUNK_BYTES:
            call_with_retry("S3", lambda: self._upload_multipart(key, data))
        else:
            call_with_retry(
                "S3", lambda: self.client.put_object(**self._get_object_args(key), Body=data)
            )

    def _upload_multipart(self, key: str, data: bytes) -> None:
        """Upload in parts. The object appears only when complete; a failed upload is aborted."""
        from boto3.s3.transfer import TransferConfig

        config = TransferConfig(
            multipart_threshold=MULTIPART_CHUNK_BYTES, multipart_chunksize=MULTIPART_CHUNK_BYTES
        )
        self.client.upload_fileobj(io.BytesIO(data), **self._get_object_args(key), Config=config)

    def read(self, key: str) -> bytes | None:
        def read_object() -> bytes | None:
            try:
                return self.client.get_object(**self._get_object_args(key))["Body"].read()
            except self.client.exceptions.NoSuchKey:
                return None
            except self.client.exceptions.ClientError as error:
                # Without permission to list the bucket, S3 reports a missing key as AccessDenied.
                if error.response["Error"].get("Code") == "AccessDenied" and not self.exists(key):
                    return None
                raise

        return call_with_retry("S3", read_object)

    def exists(self, key: str) -> bool:
        # A HEAD response has no body, so it cannot distinguish transient from permanent errors.
        def list_first_object() -> list[dict[str, Any]]:
            response = self.client.list_objects_v2(Bucket=self.bucket, Prefix=full_key, MaxKeys=1)
            return response.get("Contents", [])

        full_key = self.prefix + key
        return any(entry["Key"] == full_key for entry in call_with_retry("S3", list_first_object))

    def list_objects(self, prefix: str) -> dict[str, dict[str, Any]]:
        """Return S3's metadata for each object under `prefix`, by key, without retrying."""
        full_prefix = self.prefix + (f"{prefix}/" if prefix else "")
        paginator = self.client.get_paginator("list_objects_v2")
        return {
            entry["Key"].removeprefix(self.prefix): entry
            for page in paginator.paginate(Bucket=self.bucket, Prefix=full_prefix)
            for entry in page.get("Contents", [])
        }

    def list_sizes(self, prefix: str) -> dict[str, int]:
        listing = call_with_retry("S3", lambda: self.list_objects(prefix))
        return {key: entry["Size"] for key, entry in listing.items()}

    def delete(self, key: str) -> None:
        call_with_retry("S3", lambda: self.client.delete_object(**self._get_object_args(key)))

    def delete_prefix(self, prefix: str) -> None:
        with ThreadPoolExecutor(8) as pool:
            list(pool.map(self.delete, self.list_sizes(prefix)))

    def check_access(self) -> None:
        def probe_store() -> None:
            # List first: on some servers, a write would create a bucket with a misspelt name.
            self.client.list_objects_v2(Bucket=self.bucket, Prefix=self.prefix, MaxKeys=1)
            key = _create_probe_key()
            self.client.put_object(**self._get_object_args(key), Body=key.encode())
            _check_round_trip(
                self.client.get_object(**self._get_object_args(key))["Body"].read(), key.encode()
            )
            self.client.delete_object(**self._get_object_args(key))

        connect_to_service(f"The store {self.url}", probe_store)

    def get_uri(self, prefix: str) -> str:
        return f"{self.url}/{prefix}"


@functools.cache
def open_store(url: str) -> ObjectStore:
    """Return the store at `url`, an absolute path or an s3:// URL. Instances are cached.

    Raises:
        InputError: `url` has another scheme, or the S3 client cannot be created.
    """
    if url.startswith("s3://"):
        return connect_to_service(f"The store {url}", lambda: S3Store(url))
    if "://" in url:
        raise InputError(f"the store must be a directory or an s3:// URL, not {url}")
    return DirectoryStore(url)
