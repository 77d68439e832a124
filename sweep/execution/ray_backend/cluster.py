"""The connection to a Ray cluster: its current and potential nodes, and remote function calls."""

import functools
import logging
import pickle
import socket
import uuid
from collections.abc import Callable
from typing import Any

import cloudpickle
import ray

from ipd.errors import InputError
from sweep import environment
from sweep.errors import NodeTimeoutError, UnsharedStoreError, format_error
from sweep.execution.gpus import set_inductor_cache_directory
from sweep.execution.processes import install_sigterm_handler
from sweep.execution.ray_backend import ray_internals
from sweep.execution.ray_backend.local_cluster import LocalCluster
from sweep.execution.resources import NodeResources, Resources, resolve_resources
from sweep.spec.stage_config import StageConfig
from sweep.storage.backends import DirectoryStore
from sweep.storage.object_store import ObjectStore
from sweep.storage.retry import connect_to_service

MAX_NODES_PER_GROUP = 256
"""Caps the size of an autoscaler group, which may be unlimited."""
NODE_ID_LABEL = "ray.io/node-id"
CONNECTION_TIMEOUT_S = 5
MAX_CALL_RETRIES = 10
STORE_PROBE_TIMEOUT_S = 120
_PROBE_REQUEST_NAME = "request"


def _init_ray(address: str) -> None:
    if "://" in address:
        raise InputError(
            f"RAY_ADDRESS must be HOST:PORT or auto, not {address}; "
            "use `ray job submit` from outside the cluster"
        )
    host, _, port = address.rpartition(":")
    if port.isdigit():  # Fail fast: Ray would retry an unreachable address for minutes.
        socket.create_connection((host.strip("[]"), int(port)), CONNECTION_TIMEOUT_S).close()
    ray.init(address, logging_level=logging.ERROR, include_dashboard=False)


def run_pickled_call(pickled_call: bytes) -> Any:
    """Configure the worker's environment, and only then unpickle the call and its imports."""
    environment.configure_libraries()
    if ray.get_gpu_ids():
        set_inductor_cache_directory()
    return pickle.loads(pickled_call)()


def submit_call(call: Callable[[], Any], **task_options: Any) -> ray.ObjectRef:
    """Start `call` as a Ray task."""
    # With GPUs passed to `ray.remote` instead of `.options`, Ray ends the worker after the task,
    # which frees their memory.
    return ray.remote(**task_options)(run_pickled_call).remote(cloudpickle.dumps(call))


def submit_call_to_node(call: Callable[[], Any], node_id: str) -> ray.ObjectRef:
    """Start `call` on a node, even a busy one, in a worker process that exits afterwards."""
    options = {"num_cpus": 0, "max_calls": 1, "max_retries": 0}
    return submit_call(call, label_selector={NODE_ID_LABEL: node_id}, **options)


def get_result_or_error(reference: ray.ObjectRef, timeout_s: float) -> Any:
    """Return the result or the exception of a call for which the caller has waited `timeout_s`."""
    try:
        return ray.get(reference, timeout=0)
    except ray.exceptions.GetTimeoutError:
        ray.cancel(reference, force=True)
        return NodeTimeoutError(f"a worker did not respond within {timeout_s:g} s")
    except ray.exceptions.RayTaskError as error:
        return error.cause
    except ray.exceptions.RayError as error:
        return error


def _reply_to_probe(store: ObjectStore, prefix: str, node_id: str) -> None:
    if store.exists(f"{prefix}/{_PROBE_REQUEST_NAME}"):
        store.write(f"{prefix}/{node_id}", b"")


def _fetch_object(references: list[ray.ObjectRef]) -> Any:
    return ray.get(references[0])


class Cluster:
    """A connected Ray cluster."""

    def __init__(self, address: str, *, is_private: bool = False) -> None:
        """`is_private` means that the cluster is a `LocalCluster`, which runs only this sweep."""
        self.is_private = is_private
        connect_to_service(f"The Ray cluster at {address}", lambda: _init_ray(address))
        if is_private:
            ray_internals.reuse_prestarted_workers()

    @classmethod
    def connect(cls, local_cluster: LocalCluster | None) -> Cluster:
        """Connect to `local_cluster`, or to the cluster at RAY_ADDRESS if it is None."""
        if local_cluster is None:
            cluster = cls(str(environment.get_ray_address()))
        else:
            cluster = cls(local_cluster.wait_for_address(), is_private=True)
        install_sigterm_handler()  # `ray.init` has replaced the handler.
        return cluster

    def close(self) -> None:
        ray.shutdown()

    def list_nodes(self) -> list[NodeResources]:
        """Return the resources of each running node."""
        return [node["Resources"] for node in ray.nodes() if node["Alive"]]

    def list_coreless_node_ids(self) -> list[str]:
        """Return the ids of the running nodes that offer no CPU, such as a KubeRay head."""
        nodes = ray.nodes()
        return [
            node["NodeID"] for node in nodes if node["Alive"] and "CPU" not in node["Resources"]
        ]

    def count_cores(self) -> int:
        return int(sum(node.get("CPU", 0) for node in self.list_nodes()))

    def _list_scalable_nodes(self) -> list[NodeResources]:
        """Return the nodes of every autoscaler group at its maximum size."""
        nodes: list[NodeResources] = []
        for node, max_count in ray_internals.list_autoscaler_groups():
            count = max_count if 0 <= max_count < MAX_NODES_PER_GROUP else MAX_NODES_PER_GROUP
            nodes += [node] * count
        return nodes

    def list_potential_nodes(self, resources: Resources | None = None) -> list[NodeResources]:
        """Return every autoscaler group at its maximum size, and the running nodes outside them.

        With `resources` that have no GPU, the autoscaler's GPU nodes are omitted, except for one if
        no other node is large enough.
        """
        scalable_nodes = self._list_scalable_nodes()
        scalable_resources = set(map(Resources.from_node, scalable_nodes))
        fixed_nodes = [
            node
            for node in self.list_nodes()
            if Resources.from_node(node) not in scalable_resources
        ]
        if resources is None or resources.gpus:
            return scalable_nodes + fixed_nodes
        nodes = [node for node in scalable_nodes if not node.get("GPU")] + fixed_nodes
        if resources.count_slots(*nodes):
            return nodes
        gpu_nodes = filter(resources.count_slots, scalable_nodes)
        return nodes + sorted(gpu_nodes, key=lambda node: node["GPU"])[:1]

    def check_store(self, store: ObjectStore) -> None:
        """Check that every running node shares `store` with the driver, if it is a directory.

        Raises:
            UnsharedStoreError: A node cannot read the driver's object or reply to it.
        """
        driver_node_id = ray.get_runtime_context().get_node_id()
        nodes = [node for node in ray.nodes() if node["Alive"] and node["NodeID"] != driver_node_id]
        if not (nodes and isinstance(store, DirectoryStore)):
            return
        prefix = f"check-{uuid.uuid4().hex}"
        try:
            store.write(f"{prefix}/{_PROBE_REQUEST_NAME}", b"")
            references = [
                submit_call_to_node(
                    functools.partial(_reply_to_probe, store, prefix, node["NodeID"]),
                    node["NodeID"],
                )
                for node in nodes
            ]
            ray.wait(references, num_returns=len(references), timeout=STORE_PROBE_TIMEOUT_S)
            for node, reference in zip(nodes, references, strict=True):
                if not store.exists(f"{prefix}/{node['NodeID']}"):
                    error = get_result_or_error(reference, STORE_PROBE_TIMEOUT_S)
                    cause = f" ({format_error(error)})" if error else ""
                    raise UnsharedStoreError(
                        f"the node {node['NodeManagerHostname']} cannot read and write the "
                        f"driver's store {store.url}{cause}. Set "
                        "SWEEP_STORE, or `store` in the spec, to a directory that every node "
                        "mounts at the same path, or to an s3:// URL."
                    )
        finally:
            store.delete_prefix(prefix)

    def resolve_resources(self, stage: str, config: StageConfig, *, can_use_gpu: bool) -> Resources:
        """Return the resources of one trial of `stage`, given the potential nodes."""
        resolve = functools.partial(resolve_resources, stage, config, can_use_gpu=can_use_gpu)
        resources = resolve(self.list_potential_nodes())
        if resources.gpus or config.cpus != "auto":
            return resources
        return resolve(self.list_potential_nodes(Resources(1, 0)))

    def share_object[T](self, value: T) -> Callable[[], T]:
        """Put `value` in Ray's object store, and return a picklable function that fetches it."""
        return functools.partial(_fetch_object, [ray.put(value)])

    def run_function(
        self, resources: Resources, function: Callable[..., Any], *arguments: Any
    ) -> Any:
        """Call `function` on a worker with `resources`. Return its result or raise its error."""
        reference = submit_call(
            functools.partial(function, *arguments),
            num_cpus=resources.cpus,
            num_gpus=resources.gpus,
            max_retries=MAX_CALL_RETRIES,
        )
        try:
            return ray.get(reference)
        except ray.exceptions.RayTaskError as error:
            raise error.cause from None
