"""The status of the shards that a search's trials depend on."""

from collections.abc import Iterable

from sweep.execution.messages import ShardResult
from sweep.storage.shards import ShardRequest


class ShardTracker:
    """Queues each distinct shard request once, and records its result."""

    def __init__(self) -> None:
        self._results: dict[str, ShardResult | None] = {}
        """The result of each requested shard, by key, or None while it is pending."""
        self._new_requests: list[ShardRequest] = []

    def add_requests(self, requests: Iterable[ShardRequest]) -> None:
        for request in requests:
            if request.key not in self._results:
                self._results[request.key] = None
                self._new_requests.append(request)

    def pop_requests(self) -> list[ShardRequest]:
        """Return the requests added since the last call. Each must be answered by `set_result`."""
        requests, self._new_requests = self._new_requests, []
        return requests

    def set_result(self, result: ShardResult) -> None:
        self._results[result.key] = result

    def has_results(self, keys: Iterable[str]) -> bool:
        return all(self._results[key] for key in keys)

    def find_error(self, keys: Iterable[str]) -> str | None:
        """Return the error of the first of `keys` that has failed, if any."""
        results = (self._results[key] for key in keys)
        return next((result.error for result in results if result and result.error), None)
