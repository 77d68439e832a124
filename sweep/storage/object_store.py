"""The interface of the object store."""

import hashlib
from abc import ABC, abstractmethod

from sweep.errors import SweepFailed

_MAGIC = b"sweep\0\0\1"
"""The start of a checksummed object. Its last byte is the format version, and a SHA-256 follows."""
_PAYLOAD_OFFSET = len(_MAGIC) + 32


def _create_object_header(payload: bytes) -> bytes:
    return _MAGIC + hashlib.sha256(payload).digest()


class ObjectStore(ABC):
    """A store of byte strings under slash-separated keys.

    `write` and `read` transfer raw bytes, while `put` and `get` add and verify a checksum. Every
    write is atomic. Transient errors are retried, and any other storage error raises SweepFailed.
    """

    def __init__(self, url: str) -> None:
        self.url = url

    @abstractmethod
    def write(self, key: str, data: bytes) -> None:
        """Create or replace the object `key`."""

    @abstractmethod
    def read(self, key: str) -> bytes | None:
        """Return the content of the object `key`, or None if it does not exist."""

    @abstractmethod
    def exists(self, key: str) -> bool:
        """Return whether the object `key` exists."""

    @abstractmethod
    def list_sizes(self, prefix: str) -> dict[str, int]:
        """Return the size in bytes of each object under `prefix`, by key."""

    @abstractmethod
    def delete(self, key: str) -> None:
        """Delete the object `key` if it exists."""

    @abstractmethod
    def delete_prefix(self, prefix: str) -> None:
        """Delete every object under `prefix`."""

    @abstractmethod
    def check_access(self) -> None:
        """Raise InputError unless an object can be written, read back and deleted."""

    @abstractmethod
    def get_uri(self, prefix: str) -> str:
        """Return the URI by which other programs can access `prefix`."""

    def put(self, key: str, payload: bytes) -> None:
        """Write `payload` with a checksum."""
        self.write(key, _create_object_header(payload) + payload)

    def get(self, key: str) -> bytes | None:
        """Return the payload that `put` wrote, or None if it is missing, truncated or corrupt."""
        data = self.read(key) or b""
        payload = data[_PAYLOAD_OFFSET:]
        return payload if data[:_PAYLOAD_OFFSET] == _create_object_header(payload) else None

    def get_required(self, key: str) -> bytes:
        """Return the payload that `put` wrote.

        Raises:
            SweepFailed: The object is missing or corrupt.
        """
        payload = self.get(key)
        if payload is None:
            raise SweepFailed(f"{self.url}/{key} is missing or corrupt, and cannot be regenerated")
        return payload
