"""The types of node that a cluster has or can add, and function calls on one node of each type."""

import contextlib
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import ray

from sweep.errors import UnsharedStoreError
from sweep.execution.ray_backend.cluster import Cluster, get_result_or_error, submit_call_to_node
from sweep.execution.resources import Resources
from sweep.storage.backends import DirectoryStore
from sweep.storage.object_store import ObjectStore
from sweep.trial import GpuProbe

PROBE_TIMEOUT_S = 120
PROVISIONING_TIMEOUT_S = 900
NODE_TYPE_LABELS = ("ray.io/accelerator-type", "ray.io/node-group")


@dataclass(frozen=True)
class NodeType:
    """Nodes with the same resources and labels. `node_id` and `address` are those of one node."""

    resources: Resources
    count: int
    node_id: str
    address: str
    is_driver_node: bool

    def __str__(self) -> str:
        subject = "The driver's node" if self.is_driver_node else "The node"
        suffix = f", one of {self.count} of its type" if self.count > 1 else ""
        return f"{subject} {self.address}, with {self.resources}{suffix}"


def list_node_types() -> list[NodeType]:
    """Return the types of the running nodes.

    The driver's node comes first. It is a separate type, since it often has software and files
    that the other nodes lack.
    """
    driver_node_id = ray.get_runtime_context().get_node_id()
    groups: dict[tuple[Any, ...], list[dict[str, Any]]] = {}
    for node in ray.nodes():
        if node["Alive"]:
            resources = Resources.from_node(node["Resources"])
            labels = map(node["Labels"].get, NODE_TYPE_LABELS)
            key = (resources, node["NodeID"] == driver_node_id, *labels)
            groups.setdefault(key, []).append(node)
    node_types = [
        NodeType(
            resources, len(nodes), nodes[0]["NodeID"], nodes[0]["NodeManagerAddress"], is_driver
        )
        for (resources, is_driver, *_), nodes in groups.items()
    ]
    return sorted(node_types, key=lambda node_type: (not node_type.is_driver_node, str(node_type)))


def list_absent_node_resources(cluster: Cluster) -> list[Resources]:
    """Return the resources of each node type that the autoscaler can add but is not running."""
    potential = set(map(Resources.from_node, cluster.list_potential_nodes()))
    absent = potential - set(map(Resources.from_node, cluster.list_nodes()))
    return sorted((resources for resources in absent if resources.cpus), key=str)


@contextlib.contextmanager
def provision_nodes(node_resources: list[Resources], timeout_s: float) -> Iterator[None]:
    """Reserve an entire node of each size, so that the autoscaler adds it and retains it.

    The `with` block starts when all the nodes are ready, or after `timeout_s`.
    """
    placement_groups = [
        ray.util.placement_group([{"CPU": resources.cpus, "GPU": resources.gpus}])
        for resources in node_resources
    ]
    try:
        deadline = time.monotonic() + timeout_s
        for group in placement_groups:
            group.wait(max(1, round(deadline - time.monotonic())))
        yield
    finally:
        for group in placement_groups:
            ray.util.remove_placement_group(group)


def check_store_on_all_nodes(
    cluster: Cluster, store: ObjectStore, log: Callable[[str], None]
) -> None:
    """Check that a directory store is shared, also with each node type that is not running yet.

    Raises:
        UnsharedStoreError: A node does not share `store`, or the autoscaler did not add one.
    """
    if not isinstance(store, DirectoryStore):
        return
    absent_resources = list_absent_node_resources(cluster)
    for resources in absent_resources:
        log(f"Asking the autoscaler for a node with {resources}, to check that it has {store.url}")
    with provision_nodes(absent_resources, PROVISIONING_TIMEOUT_S):
        cluster.check_store(store)
        if absent_resources := list_absent_node_resources(cluster):
            raise UnsharedStoreError(
                f"the autoscaler added no node with {absent_resources[0]} within "
                f"{PROVISIONING_TIMEOUT_S} s, so it is unknown whether such nodes share the store "
                f"{store.url}. Start one, or set SWEEP_STORE to an s3:// URL."
            )


def call_on_nodes(calls: list[tuple[NodeType, Callable[[], Any]]], timeout_s: float) -> list[Any]:
    """Run each call on the node of its type, and return the result or the exception of each.

    The calls reserve no resources, so they also run on busy nodes. Each worker process exits after
    its call, so no trial inherits its state.
    """
    references = [submit_call_to_node(call, node_type.node_id) for node_type, call in calls]
    ray.wait(references, num_returns=len(references), timeout=timeout_s)
    return [get_result_or_error(reference, timeout_s) for reference in references]


def find_cluster_gpu_error(cluster: Cluster, probe: GpuProbe) -> str | None:
    """Return an error from `probe` if it fails on every type of GPU node, and otherwise None.

    A type that is absent or does not respond counts as usable. Its workers run `probe` themselves.
    """
    if any(resources.gpus for resources in list_absent_node_resources(cluster)):
        return None
    calls = [(node_type, probe) for node_type in list_node_types() if node_type.resources.gpus]
    results = call_on_nodes(calls, PROBE_TIMEOUT_S) if calls else [None]
    return results[0] if all(isinstance(result, str) for result in results) else None
