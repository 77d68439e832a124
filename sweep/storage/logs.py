"""Trial logs in the store. Objects cannot be appended to, so a log is a sequence of parts."""

import time

from sweep.storage.layout import LOG
from sweep.storage.object_store import ObjectStore

PART_BYTES = 2**18
MAX_RECENT_PARTS = 40
"""An attempt's log retains its first part and this many of its most recent parts."""
TRUNCATION_NOTICE = b"[The middle of this log was dropped.]\n"


class LogWriter:
    """Writes the log of one attempt of a trial."""

    def __init__(self, store: ObjectStore, trial_prefix: str) -> None:
        self._store, self._prefix = store, f"{trial_prefix}/{LOG}/{time.time_ns()}"
        self._part_index, self._part = 0, b""

    def _get_part_key(self, part_index: int) -> str:
        return f"{self._prefix}-{part_index:08}"

    def write(self, text: bytes) -> None:
        """Append `text` to the log."""
        while text:
            if len(self._part) == PART_BYTES:
                self._start_next_part()
            free_bytes = PART_BYTES - len(self._part)
            self._part, text = self._part + text[:free_bytes], text[free_bytes:]
            self._store.write(self._get_part_key(self._part_index), self._part)

    def _start_next_part(self) -> None:
        self._part_index, self._part = self._part_index + 1, b""
        expired_index = self._part_index - MAX_RECENT_PARTS
        if expired_index == 1:
            self._store.write(self._get_part_key(expired_index), b"\n" + TRUNCATION_NOTICE)
        elif expired_index > 1:
            self._store.delete(self._get_part_key(expired_index))


class LogReader:
    """Reads the logs of all attempts of a trial incrementally."""

    def __init__(self, store: ObjectStore, trial_prefix: str) -> None:
        self._store, self._prefix = store, f"{trial_prefix}/{LOG}"
        self._read_offsets: dict[str, int] = {}

    def read(self) -> bytes:
        """Return the output that was written since the previous call."""
        new_parts = []
        for key, size in sorted(self._store.list_sizes(self._prefix).items()):
            offset = self._read_offsets.get(key, 0)
            if size > offset and (part := self._store.read(key)):
                new_parts.append(part[offset:])
                self._read_offsets[key] = len(part)
        return b"".join(new_parts)
