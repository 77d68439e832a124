"""Shards, which trials share, and the heartbeats that protect them from `sweep clean`."""

import json
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass

from sweep.hashing import compute_digest
from sweep.storage.object_store import ObjectStore

HEARTBEAT_TIMEOUT_S = 120
"""A sweep whose last heartbeat is older than this is considered dead."""


@dataclass(frozen=True)
class ShardRequest:
    """A shard that a trial needs. An actor generates it once, before the trial takes resources."""

    key: str
    """A content address under `shards/`."""
    generate: Callable[[ObjectStore], bytes]

    def load(self, store: ObjectStore) -> bytes:
        """Return the shard's payload, regenerating it if it is missing or corrupt."""
        payload = store.get(self.key)
        if payload is None:
            payload = self.generate(store)
            store.put(self.key, payload)
        return payload


class Heartbeat:
    """A timestamped object in the store that lists the keys that a running sweep uses."""

    def __init__(self, store: ObjectStore, sweep_prefix: str) -> None:
        self._store, self._key = store, f"live/{compute_digest(sweep_prefix)}"
        self._used_keys: frozenset[str] = frozenset()

    def add_keys(self, keys: Iterable[str]) -> None:
        """Mark `keys` as in use, and store the heartbeat immediately if any is new."""
        used_keys = self._used_keys.union(keys)
        if used_keys != self._used_keys:
            self._used_keys = used_keys
            self.send()

    def send(self) -> None:
        """Store the heartbeat with the current time."""
        heartbeat = {"time": time.time(), "keys": sorted(self._used_keys)}
        self._store.put(self._key, json.dumps(heartbeat).encode())

    def delete(self) -> None:
        self._store.delete(self._key)


def list_keys_in_use(store: ObjectStore) -> set[str]:
    """Return the keys in all heartbeats that are newer than `HEARTBEAT_TIMEOUT_S`."""
    payloads = filter(None, map(store.get, store.list_sizes("live")))
    heartbeats = [json.loads(payload) for payload in payloads]
    return {
        key
        for heartbeat in heartbeats
        if time.time() - heartbeat["time"] < HEARTBEAT_TIMEOUT_S
        for key in heartbeat["keys"]
    }
