"""Running checks on one node of each type."""

from collections.abc import Callable, Sequence
from dataclasses import replace

from sweep.doctor.remedies import DEFAULT_REMEDIES
from sweep.doctor.results import CheckGroup, CheckResult
from sweep.execution.ray_backend.node_types import NodeType, call_on_nodes

NodeCheckFactory = Callable[[NodeType], Callable[[], list[CheckResult]]]
"""Returns the function that a worker on that type of node calls."""
_RAY_IMPORT_FAILURE = "failed to import"
"""Ray raises a RuntimeError with this text if a worker cannot unpickle a function."""


def _to_results(response: list[CheckResult] | Exception) -> list[CheckResult]:
    if isinstance(response, list):
        return [replace(result) for result in response]  # which redacts the driver's secrets
    if isinstance(response, ImportError | AttributeError) or _RAY_IMPORT_FAILURE in str(response):
        last_line = str(response).strip().rpartition("\n")[2]
        detail = f"this node cannot load the driver's ipd-sweep: {last_line}"
        return [CheckResult("package", "failed", detail, DEFAULT_REMEDIES["package"])]
    return [CheckResult.from_error("Ray", response)]


def check_nodes(
    node_types: list[NodeType], check_factories: Sequence[NodeCheckFactory], timeout_s: float
) -> list[CheckGroup]:
    """Run each check in a separate process, so that a crash or a hang affects no other check."""
    calls = [
        (node_type, factory(node_type)) for node_type in node_types for factory in check_factories
    ]
    responses = iter(call_on_nodes(calls, timeout_s))
    groups = []
    for node_type in node_types:
        results: list[CheckResult] = []
        for _ in check_factories:
            results += [result for result in _to_results(next(responses)) if result not in results]
        groups.append(CheckGroup(str(node_type), results))
    return groups
